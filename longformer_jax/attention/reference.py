"""The dense formula: the specification of the op. Time and memory are quadratic in the length."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from longformer_jax.attention.call import HIDDEN, LOWEST_SCORE, PADDING, Operands, Settings, Tokens
from longformer_jax.attention.dropout import pair_mask
from longformer_jax.attention.matmul import einsum_to_float32
from longformer_jax.attention.rows import times_validity, write_rows
from longformer_jax.attention.stretch import Stretch


def attend(settings: Settings, operands: Operands, tokens: Tokens) -> Float[Array, "batch queries heads head_dim"]:
    query, key, value, bias = operands[:4]
    band = settings.band
    i = settings.query_start + jnp.arange(query.shape[1]).reshape(1, 1, -1, 1)
    j = jnp.arange(key.shape[1]).reshape(1, 1, 1, -1)

    slot, remainder = jnp.divmod(j - i, jnp.array(band.dilation).reshape(1, -1, 1, 1))
    local = (remainder == 0) & (-band.left <= slot) & (slot <= band.right)

    either_global = jnp.zeros((), bool)
    if tokens.global_indices is not None and tokens.band_segments is not None:
        indices = tokens.global_indices[:, None, None, None, :]
        local &= tokens.band_segments[:, None, None, :] != HIDDEN  # a global key counts only at its global index
        either_global = (j[..., None] == indices).any(-1)
        if settings.global_rows:
            either_global |= (i[..., None] == indices).any(-1)

    einsum = functools.partial(einsum_to_float32, precision=settings.precision)
    scores = settings.scale * einsum("bqhd,bkhd->bhqk", query, key)
    if bias is not None:
        bias = jnp.take_along_axis(bias.astype(jnp.float32), slot + band.left, axis=-1, mode="clip")
        scores += jnp.where(local & ~either_global, bias, 0)

    places = j if tokens.key_places is None else tokens.key_places[:, None, None, :]
    pattern = (local | either_global) & same_segment(tokens, i, j)
    weights = softmax(scores, pattern & (places <= i) if band.causal else pattern)
    out = einsum("bhqk,bkhd->bqhd", with_dropout(weights, settings, tokens, i, places), value).astype(query.dtype)
    if operands.global_out is not None and tokens.global_queries is not None:
        out = write_rows(out, tokens.global_queries, operands.global_out)
    return times_validity(out, tokens.validity)


def same_segment(tokens: Tokens, i: Array, j: Array) -> Array:
    """Whether i and j are real tokens of one segment. Both broadcast to [batch, heads, queries, keys]."""
    if tokens.segments is None:
        return jnp.ones((), bool)
    own, other = (jnp.take_along_axis(tokens.segments[:, None, None, :], x, axis=-1, mode="clip") for x in (i, j))
    return (own == other) & (own != PADDING)


def softmax(scores: Array, pattern: Array, stretch: Stretch | None = None) -> Array:
    """Over the keys in `pattern`, of which other stretches may hold a part. A query with no key gets zeros."""
    stretch = stretch or Stretch(scores.shape[-1])
    scores = jnp.where(pattern, scores, -jnp.inf)
    weights = jnp.exp(scores - stretch.max(lax.stop_gradient(scores).max(-1, keepdims=True, initial=LOWEST_SCORE)))
    total = stretch.sum(weights.sum(-1, keepdims=True))
    return weights / jnp.where(total == 0, 1, total)


def with_dropout(weights: Array, settings: Settings, tokens: Tokens, i: Array, j: Array) -> Array:
    if tokens.dropout_seeds is None:
        return weights
    keep = pair_mask(tokens.dropout_seeds, tokens.position_offset, i, j, settings.dropout_rate)
    return jnp.where(keep, weights / (1 - settings.dropout_rate), 0)
