"""The op's contract in NumPy, with hand-derived gradients. It compiles nothing, and shares no fault with XLA."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from longformer_jax.attention.band import Band


class Head(NamedTuple):
    """One head of one row, in float32."""

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    d_out: np.ndarray
    bias: np.ndarray | None  # [length, slots]
    distances: np.ndarray | None  # [slots, head_dim]
    shift: np.ndarray | None
    segments: np.ndarray  # negative at padding
    is_global: np.ndarray
    seeds: np.ndarray | None
    d_lse: np.ndarray | None = None  # [length, 1]
    score_mod: Callable[[np.ndarray], list[np.ndarray]] | None = None  # gives the new scores and their slopes


def attention(head: Head, band: Band, stride: int, *, dropout_rate: float, global_rows: bool) -> dict[str, np.ndarray]:
    """The output, and the gradient of `sum(output * d_out) + sum(lse * d_lse)` for each input."""
    query, key, value, d_out = head[:4]
    scale, positions = np.float32(query.shape[1] ** -0.5), np.arange(len(query), dtype=np.int32)
    slot, remainder = np.divmod(positions - positions[:, None], stride)
    either_global = head.is_global | (head.is_global[:, None] & global_rows)
    local = (remainder == 0) & (-band.left <= slot) & (slot <= band.right) & ~either_global
    attended = (local | either_global) & (head.segments == head.segments[:, None]) & (head.segments >= 0)
    attended &= (positions <= positions[:, None]) | (not band.causal)

    scores, bias = scale * query @ key.T, head.bias
    if head.distances is not None:
        bias = scale * (query + head.shift) @ head.distances.T
    i, j = np.nonzero(local) if bias is not None else ((), ())
    if bias is not None:
        scores[i, j] += bias[i, slot[i, j] + band.left]
    slopes = np.ones((), np.float32)
    if head.score_mod is not None:
        scores, slopes, _ = np.broadcast_arrays(*head.score_mod(scores), scores)
        attended &= scores != -np.inf
        slopes = np.where(attended, slopes, 0)
    highest = scores.max(axis=1, keepdims=True, where=attended, initial=np.finfo(np.float32).min)
    weights = np.exp(scores - highest, where=attended, out=np.zeros_like(scores))
    weights /= np.maximum(total := weights.sum(axis=1, keepdims=True), 1e-30)
    kept = np.float32(1) if head.seeds is None else _survivors(head.seeds, len(query), dropout_rate)

    d_weights = d_out @ value.T * kept
    delta = (weights * d_weights).sum(axis=1, keepdims=True) - (0 if head.d_lse is None else head.d_lse)
    d_scores = weights * slopes * (d_weights - delta)
    results = {
        "output": (weights * kept) @ value,
        "query": scale * d_scores @ key,
        "key": scale * d_scores.T @ query,
        "value": (weights * kept).T @ d_out,
    }
    if head.d_lse is not None:
        results["lse"] = np.where(total == 0, 0, highest + np.log(np.maximum(total, 1e-30)))
    if bias is None:
        return results
    d_bias = np.zeros_like(bias)
    d_bias[i, slot[i, j] + band.left] = d_scores[i, j]
    if head.distances is None:
        return results | {"bias": d_bias}
    d_shifted = scale * d_bias @ head.distances
    by_distance = {"distances": scale * d_bias.T @ (query + head.shift), "shift": d_shifted.sum(axis=0, keepdims=True)}
    return results | by_distance | {"query": results["query"] + d_shifted}


def _survivors(seeds: np.ndarray, length: int, rate: float) -> np.ndarray:
    """The hash of `attention/dropout.py`, as factors on the weights."""

    def mix(bits: np.ndarray) -> np.ndarray:
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ bits >> shift) * np.uint32(factor)
        return bits

    mixed = mix(np.arange(length, dtype=np.uint32))
    bits = (mix(mixed ^ seeds[0])[:, None] ^ mix(mixed + seeds[1])) * np.uint32(0x9E3779B1)
    return ((bits ^ bits >> 15) * np.uint32(0x85EBCA6B) >= round(rate * 2**32)) / np.float32(1 - rate)
