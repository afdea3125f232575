"""The dense formula, which specifies the op and is quadratic in the length; and the global queries' dense rows."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from longformer_jax.attention.call import HIDDEN, LOWEST_SCORE, PADDING, Operands, Settings, Tokens, times_validity
from longformer_jax.attention.dropout import pair_mask
from longformer_jax.devices.cards import einsum_to_float32
from longformer_jax.devices.sharding import SequenceShard, write_rows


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

    scores = settings.scale * _products(settings, query, key)
    if bias is not None:
        bias = jnp.take_along_axis(bias.astype(jnp.float32), slot + band.left, axis=-1, mode="clip")
        scores += jnp.where(local & ~either_global, bias, 0)

    places = j if tokens.key_places is None else tokens.key_places[:, None, None, :]
    pattern = (local | either_global) & same_segment(tokens, i, j)
    weights = softmax(scores, pattern & (places <= i) if band.causal else pattern)
    out = _weighted_sums(settings, with_dropout(weights, settings, tokens, i, places), value).astype(query.dtype)
    if operands.global_out is not None and tokens.global_queries is not None:
        out = write_rows(out, tokens.global_queries, operands.global_out)
    return times_validity(out, tokens.validity)


def _products(settings: Settings, query: Array, key: Array) -> Float[Array, "batch heads queries keys"]:
    batch, queries, heads, head_dim = query.shape
    if heads == key.shape[2]:
        return einsum_to_float32("bqhd,bkhd->bhqk", query, key, settings.precision)
    grouped = query.reshape(batch, queries, key.shape[2], -1, head_dim)
    return einsum_to_float32("bqhgd,bkhd->bhgqk", grouped, key, settings.precision).reshape(batch, heads, queries, -1)


def _weighted_sums(settings: Settings, weights: Array, value: Array) -> Float[Array, "batch queries heads head_dim"]:
    batch, heads, queries, keys = weights.shape
    if heads == value.shape[2]:
        return einsum_to_float32("bhqk,bkhd->bqhd", weights, value, settings.precision)
    grouped = weights.reshape(batch, value.shape[2], -1, queries, keys)
    return einsum_to_float32("bhgqk,bkhd->bqhgd", grouped, value, settings.precision).reshape(batch, queries, heads, -1)


def same_segment(tokens: Tokens, i: Array, j: Array) -> Array:
    """Whether i and j are real tokens of one segment. Both broadcast to [batch, heads, queries, keys]."""
    if tokens.segments is None:
        return jnp.ones((), bool)
    own, other = (jnp.take_along_axis(tokens.segments[:, None, None, :], x, axis=-1, mode="clip") for x in (i, j))
    return (own == other) & (own != PADDING)


def softmax(scores: Array, pattern: Array, shard: SequenceShard | None = None) -> Array:
    """Over the keys in `pattern`, of which other shards may hold a part. A query with no key gets zeros."""
    shard = shard or SequenceShard(scores.shape[-1])
    scores = jnp.where(pattern, scores, -jnp.inf)
    weights = jnp.exp(scores - shard.max(lax.stop_gradient(scores).max(-1, keepdims=True, initial=LOWEST_SCORE)))
    total = shard.sum(weights.sum(-1, keepdims=True))
    return weights / jnp.where(total == 0, 1, total)


def with_dropout(weights: Array, settings: Settings, tokens: Tokens, i: Array, j: Array) -> Array:
    if tokens.dropout_seeds is None:
        return weights
    keep = pair_mask(tokens.dropout_seeds, tokens.position_offset, i, j, settings.dropout_rate)
    return jnp.where(keep, weights / (1 - settings.dropout_rate), 0)


def global_rows(
    shard: SequenceShard, settings: Settings, operands: Operands, tokens: Tokens
) -> Float[Array, "batch globals heads head_dim"]:
    assert tokens.global_indices is not None
    queries = tokens.global_indices - settings.query_start

    @jax.checkpoint
    def attend(query: Array, key: Array, value: Array, tokens: Tokens) -> Array:
        _, kept = global_weights(shard, settings, tokens, _products(settings, query, key))
        return shard.sum(_weighted_sums(settings, kept, value)).astype(query.dtype)

    return attend(shard.read_rows(operands.query, queries), operands.key, operands.value, tokens)


def global_weights(
    shard: SequenceShard, settings: Settings, tokens: Tokens, products: Float[Array, "batch heads globals keys"]
) -> tuple[Float[Array, "batch heads globals keys"], Float[Array, "batch heads globals keys"]]:
    """On the shard's keys, before and after dropout."""
    assert tokens.global_indices is not None
    assert tokens.segments is not None
    i, j = tokens.global_indices[:, None, :, None], shard.positions().reshape(1, 1, 1, -1)
    own = shard.read_rows(tokens.segments, tokens.global_indices)[:, None, :, None]
    pattern = (i >= 0) & (own == tokens.segments[:, None, None, :])
    weights = softmax(settings.scale * products, pattern & (j <= i) if settings.band.causal else pattern, shard)
    return weights, with_dropout(weights, settings, tokens, i, j)
