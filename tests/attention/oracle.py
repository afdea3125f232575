"""The op's contract in NumPy float64, pair by pair, with hand-derived gradients. It shares no code with the op."""

import numpy as np


def pattern(length, heads, batch, *, left, right, dilation, causal, mask, segments, global_indices, global_rows=True):
    """For each pair: whether it is attended, and the bias column that it uses (-1 for none)."""
    attended = np.zeros((batch, heads, length, length), bool)
    column = np.full(attended.shape, -1)
    for b in range(batch):
        is_global = np.zeros(length, bool)
        if global_indices is not None:
            is_global[[g for g in global_indices[b] if g >= 0]] = True
        for h in range(heads):
            for t in range(max(-left, -length), min(right, length) + 1):
                i = np.arange(length)
                i = i[(i + dilation[h] * t >= 0) & (i + dilation[h] * t < length)]
                attended[b, h, i, i + dilation[h] * t] = True
                column[b, h, i, i + dilation[h] * t] = t + left
        attended[b][:, :, is_global] = True
        column[b][:, :, is_global] = -1
        if global_rows:
            attended[b][:, is_global] = True
            column[b][:, is_global] = -1
        if mask is not None:
            attended[b] &= np.outer(mask[b], mask[b]).astype(bool)
        if segments is not None:
            attended[b] &= np.equal.outer(segments[b], segments[b])
    if causal:
        attended &= np.tri(length, dtype=bool)
    return attended, np.where(attended, column, -1)


def attention(query, key, value, bias, d_out, attended, column, scale, dropout=1.0):
    """The output, and the gradients of sum(output * d_out). `dropout` multiplies the weights."""
    query, key, value, d_out = (np.asarray(x, np.float64).transpose(0, 2, 1, 3) for x in (query, key, value, d_out))
    scores = scale * query @ key.swapaxes(2, 3)
    if bias is not None:
        b, h, i, j = np.nonzero(column >= 0)
        entries = (b % bias.shape[0], h % bias.shape[1], i % bias.shape[2], column[b, h, i, j])
        scores[b, h, i, j] += np.asarray(bias, np.float64)[entries]
    scores = np.where(attended, scores, -np.inf)
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)

    d_weights = d_out @ value.swapaxes(2, 3) * dropout
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    results = {
        "out": (weights * dropout) @ value,
        "query": scale * d_scores @ key,
        "key": scale * d_scores.swapaxes(2, 3) @ query,
        "value": (weights * dropout).swapaxes(2, 3) @ d_out,
    }
    results = {name: x.transpose(0, 2, 1, 3) for name, x in results.items()}
    if bias is not None:
        results["bias"] = np.zeros(bias.shape)
        np.add.at(results["bias"], entries, d_scores[b, h, i, j])
    return results
