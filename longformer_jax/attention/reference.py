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

    if settings.band.causal:
        pattern &= j <= i
    if tokens.segments is not None:
        segments = tokens.segments[:, None, None, :]
        pattern &= (jnp.take_along_axis(segments, i, axis=-1, mode="clip") == segments) & (segments != PADDING)

    scores = settings.scale * einsum("bqhd,bkhd->bhqk", query, key)
    scores = jnp.where(pattern, scores if bias is None else scores + bias, -jnp.inf)

    # A softmax that gives zeros for a query with no key.
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True, initial=LOWEST_SCORE)))
    total = weights.sum(-1, keepdims=True)
    weights /= jnp.where(total == 0, 1, total)

    if tokens.dropout_seeds is not None:
        keep = pair_mask(tokens.dropout_seeds, tokens.position_offset, i, j, settings.dropout_rate)
        weights = jnp.where(keep, weights / (1 - settings.dropout_rate), 0)

    return einsum("bhqk,bkhd->bqhd", weights, value).astype(query.dtype)
