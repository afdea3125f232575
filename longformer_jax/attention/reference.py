"""The dense formula: the specification of the op. Time and memory are quadratic in the length."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from longformer_jax.attention.call import LOWEST_SCORE, PADDING, Operands, Settings, Tokens
from longformer_jax.attention.dropout import pair_mask
from longformer_jax.attention.matmul import einsum_to_float32


def attend(settings: Settings, operands: Operands, tokens: Tokens) -> Float[Array, "batch queries heads head_dim"]:
    query, key, value, bias = operands
    band = settings.band
    i = settings.query_start + jnp.arange(query.shape[1]).reshape(1, 1, -1, 1)
    j = jnp.arange(key.shape[1]).reshape(1, 1, 1, -1)

    slot, remainder = jnp.divmod(j - i, jnp.array(band.dilation).reshape(1, -1, 1, 1))
    local = (remainder == 0) & (-band.left <= slot) & (slot <= band.right)

    either_global = jnp.zeros((), bool)
    if tokens.global_indices is not None:
        indices = tokens.global_indices[:, None, None, None, :]
        either_global = (j[..., None] == indices).any(-1)
        if settings.global_rows:
            either_global |= (i[..., None] == indices).any(-1)

    if bias is not None:
        bias = jnp.take_along_axis(bias.astype(jnp.float32), slot + band.left, axis=-1, mode="clip")
        bias = jnp.where(local & ~either_global, bias, 0)

    return attend_densely(settings, query, key, value, tokens, i, local | either_global, bias)


def attend_densely(
    settings: Settings,
    query: Float[Array, "batch queries heads head_dim"],
    key: Float[Array, "batch keys heads head_dim"],
    value: Float[Array, "batch keys heads head_dim"],
    tokens: Tokens,
    i: Int[Array, "#batch 1 queries 1"],
    pattern: Bool[Array, "#batch #heads queries #keys"],
    bias: Float[Array, "#batch #heads queries keys"] | None,
) -> Float[Array, "batch queries heads head_dim"]:
    """Attention from the tokens at key indices `i` to the keys in `pattern` that they may see."""
    einsum = functools.partial(einsum_to_float32, precision=settings.precision)
    j = jnp.arange(key.shape[1]).reshape(1, 1, 1, -1)
    scores = settings.scale * einsum("bqhd,bkhd->bhqk", query, key)
    weights = softmax(scores if bias is None else scores + bias, pattern & visible(settings, tokens, i, j))
    return einsum("bhqk,bkhd->bqhd", with_dropout(weights, settings, tokens, i, j), value).astype(query.dtype)


def visible(settings: Settings, tokens: Tokens, i: Array, j: Array) -> Array:
    """Whether causality, padding and segments let i see j. Both broadcast to [batch, heads, queries, keys]."""
    allowed = j <= i if settings.band.causal else jnp.ones((), bool)
    if tokens.segments is None:
        return allowed
    own, other = (jnp.take_along_axis(tokens.segments[:, None, None, :], x, axis=-1, mode="clip") for x in (i, j))
    return allowed & (own == other) & (own != PADDING)


def softmax(scores: Array, pattern: Array) -> Array:
    """Over the keys in `pattern`. A query with no key gets zeros."""
    scores = jnp.where(pattern, scores, -jnp.inf)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True, initial=LOWEST_SCORE)))
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


def with_dropout(weights: Array, settings: Settings, tokens: Tokens, i: Array, j: Array) -> Array:
    if tokens.dropout_seeds is None:
        return weights
    keep = pair_mask(tokens.dropout_seeds, tokens.position_offset, i, j, settings.dropout_rate)
    return jnp.where(keep, weights / (1 - settings.dropout_rate), 0)
