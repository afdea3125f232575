"""The dense formula, which specifies the op and is quadratic in the length; and the global queries' dense rows."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from longformer_jax.attention.call import (
    HIDDEN,
    LOWEST_SCORE,
    PADDING,
    Attended,
    Operands,
    Settings,
    Tokens,
    times_validity,
)
from longformer_jax.attention.dropout import pair_mask
from longformer_jax.attention.score_mod.tracing import Terms
from longformer_jax.devices.cards import einsum_to_float32
from longformer_jax.devices.sharding import SequenceShard, read_rows, write_rows


def attend(settings: Settings, operands: Operands, tokens: Tokens) -> Attended:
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

    if bias is not None:
        bias = jnp.take_along_axis(bias.astype(jnp.float32), slot + band.left, axis=-1, mode="clip")
        bias = jnp.where(local & ~either_global, bias, 0)

    places = j if tokens.key_places is None else tokens.key_places[:, None, None, :]
    pattern = (local | either_global) & same_segment(tokens, i, j)
    pattern = pattern & (places <= i) if band.causal else pattern
    weights, lse = weigh(settings, _products(settings, query, key), pattern, tokens.terms.for_all_pairs(), bias)
    out = _weighted_sums(settings, with_dropout(weights, settings, tokens, i, places), value)
    return finished(settings, operands, tokens, out, lse)


def weigh(
    settings: Settings,
    products: Float[Array, "batch heads queries keys"],
    pattern: Array,
    terms: Terms,
    bias: Array | None = None,
    shard: SequenceShard | None = None,
) -> tuple[Float[Array, "batch heads queries keys"], Float[Array, "batch queries heads"]]:
    """The weights and the log-sum-exp. All dense scores are computed here."""
    scores = settings.scale * products
    scores = jnp.where(pattern, scores if bias is None else scores + bias, -jnp.inf)
    weights, lse = softmax_with_lse(scores if settings.score_mod is None else settings.score_mod(scores, terms), shard)
    return weights, lse.swapaxes(1, 2)


def finished(settings: Settings, operands: Operands, tokens: Tokens, out: Array, lse: Array) -> Attended:
    """With the global rows that were computed apart."""
    out = out.astype(operands.query.dtype)
    if operands.global_out is not None and tokens.global_queries is not None:
        out = write_rows(out, tokens.global_queries, operands.global_out)
    return Attended(times_validity(out, tokens.validity), lse if settings.with_lse else None)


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


def softmax(scores: Array, pattern: Array) -> Array:
    """Over the keys in `pattern`."""
    return softmax_with_lse(jnp.where(pattern, scores, -jnp.inf))[0]


def softmax_with_lse(scores: Array, shard: SequenceShard | None = None) -> tuple[Array, Array]:
    """Other shards may hold a part of the keys. A query with none gets zeros and -inf."""
    shard = shard or SequenceShard(scores.shape[-1])
    highest = shard.max(lax.stop_gradient(scores).max(-1, keepdims=True, initial=LOWEST_SCORE))
    weights = jnp.exp(scores - highest)
    total = shard.sum(weights.sum(-1, keepdims=True))
    divisor = jnp.where(total == 0, 1, total)
    return weights / divisor, jnp.where(total == 0, -jnp.inf, highest + jnp.log(divisor))[..., 0]


def beside_sinks(lse: Array, sinks: Float[Array, " heads"]) -> tuple[Array, Array]:
    """The share of a query's weight that its keys keep, and the log-sum-exp with the sink."""
    shares, whole = softmax_with_lse(jnp.stack(jnp.broadcast_arrays(lse, sinks), axis=-1))
    return shares[..., 0], whole


def with_dropout(weights: Array, settings: Settings, tokens: Tokens, i: Array, j: Array) -> Array:
    if tokens.dropout_seeds is None:
        return weights
    keep = pair_mask(tokens.dropout_seeds, tokens.position_offset, i, j, settings.dropout_rate)
    return jnp.where(keep, weights / (1 - settings.dropout_rate), 0)


def to_global_keys(settings: Settings, operands: Operands, tokens: Tokens) -> tuple[Array, Array]:
    """Every query's attention to those alone, without dropout."""
    assert tokens.global_indices is not None
    indices, (query, key, value) = tokens.global_indices, operands[:3]
    i, j = settings.query_start + jnp.arange(query.shape[1]).reshape(1, 1, -1, 1), indices[:, None, None, :]
    pattern = (j >= 0) & same_segment(tokens, i, j)
    if settings.band.causal:
        pattern &= (j if tokens.key_places is None else read_rows(tokens.key_places, indices)[:, None, None, :]) <= i
    terms = tokens.terms.map(keys=lambda x: read_rows(x, indices)).for_all_pairs()
    weights, lse = weigh(settings, _products(settings, query, read_rows(key, indices)), pattern, terms)
    return _weighted_sums(settings, weights, read_rows(value, indices)), lse


def global_rows(shard: SequenceShard, settings: Settings, operands: Operands, tokens: Tokens) -> Attended:
    """They have an entry for each global token in place of each query."""
    assert tokens.global_indices is not None
    queries = tokens.global_indices - settings.query_start

    @jax.checkpoint
    def attend(query: Array, key: Array, value: Array, tokens: Tokens) -> Attended:
        _, kept, lse = global_weights(shard, settings, tokens, _products(settings, query, key))
        out = shard.sum(_weighted_sums(settings, kept, value)).astype(query.dtype)
        return Attended(out, lse if settings.with_lse else None)

    return attend(shard.read_rows(operands.query, queries), operands.key, operands.value, tokens)


def global_weights(
    shard: SequenceShard,
    settings: Settings,
    tokens: Tokens,
    products: Float[Array, "batch heads globals keys"],
    bias: Array | None = None,
) -> tuple[Array, Array, Float[Array, "batch globals heads"]]:
    """On the shard's keys, before and after dropout, and their log-sum-exp over all keys."""
    assert tokens.global_indices is not None
    assert tokens.segments is not None
    indices = tokens.global_indices
    i, j = indices[:, None, :, None], shard.positions().reshape(1, 1, 1, -1)
    own = shard.read_rows(tokens.segments, indices)[:, None, :, None]
    pattern = (i >= settings.query_start) & (own == tokens.segments[:, None, None, :])
    terms = tokens.terms.map(queries=lambda x: shard.read_rows(x, indices - settings.query_start)).for_all_pairs()
    weights, lse = weigh(
        settings, products, pattern & (j <= i) if settings.band.causal else pattern, terms, bias, shard
    )
    return weights, with_dropout(weights, settings, tokens, i, j), lse
