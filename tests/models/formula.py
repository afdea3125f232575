"""The character LM as a dense float64 formula, written from Transformer-XL's and RoFormer's definitions."""

import numpy as np


def logits(config, arrays, ids, score_mod=lambda score, *_: score):
    weights = {name: np.asarray(array, np.float64) for name, array in arrays.items()}
    size, heads, length = config.hidden_size, config.num_attention_heads, len(ids)
    head_dim = size // heads
    distance = np.subtract.outer(np.arange(length), np.arange(length))

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config.layer_norm_eps)
        return x * weights[f"{name}.scale"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.kernel"] + weights.get(f"{name}.bias", 0)

    def as_complex_turned(x):
        turns = np.exp(1j * np.outer(np.arange(length), 10000.0 ** (-np.arange(0, head_dim, 2) / head_dim)))
        return (x[:, : head_dim // 2] + 1j * x[:, head_dim // 2 :]) * turns

    angles = np.outer(np.arange(length), 10000.0 ** (-np.arange(0, size, 2) / size))
    table = np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
    hidden = weights["embedding"][ids] * np.sqrt(size)
    for number, band in enumerate(config.bands):
        layer = f"layers.{number}"
        normed = norm(hidden, f"{layer}.attention_norm")
        attended = []
        for head, stride in enumerate(band.dilation):
            part = slice(head * head_dim, (head + 1) * head_dim)
            query, key, value = (
                linear(normed, f"{layer}.attention.{name}")[:, part] for name in ("query", "key", "value")
            )
            if config.position_embedding_type == "alibi":
                slope = {3: (2**-4, 2**-8, 2**-2)}[heads][head]
                scores = query @ key.T
            elif config.position_embedding_type == "rotary":
                scores = (as_complex_turned(query) @ as_complex_turned(key).conj().T).real
            else:
                u, v = weights["query_shifts"][:, head]
                projected = linear(table, f"{layer}.attention.position")[:, part]
                scores = (query + u) @ key.T + np.take_along_axis((query + v) @ projected.T, abs(distance), axis=1)
            visible = (distance >= 0) & (distance % stride == 0) & (distance <= band.left * stride)
            scores = scores / np.sqrt(head_dim)
            if cap := config.attn_logit_softcapping:
                scores = cap * np.tanh(scores / cap)
            if config.position_embedding_type == "alibi":
                scores -= slope * abs(distance)
            probabilities = np.exp(score_mod(scores, 0, head, *np.ogrid[:length, :length])) * visible
            sink = np.exp(weights[f"{layer}.attention.sinks"][head]) if config.attention_sinks else 0
            attended.append(probabilities / (probabilities.sum(1, keepdims=True) + sink) @ value)
        hidden = hidden + linear(np.concatenate(attended, axis=1), f"{layer}.attention_output")
        x = linear(norm(hidden, f"{layer}.feed_forward_norm"), f"{layer}.intermediate")
        gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        hidden = hidden + linear(gelu, f"{layer}.output")
    return norm(hidden, "final_norm") @ weights["embedding"].T + weights["logit_bias"]


def bits(config, arrays, context, text):
    """The cost of each byte of `text` after `context`."""
    ids = np.array([*context, *text])
    scores = logits(config, arrays, ids[:-1])[len(context) - 1 :]
    return (np.log(np.exp(scores).sum(1)) - scores[np.arange(len(text)), ids[len(context) :]]) / np.log(2)
