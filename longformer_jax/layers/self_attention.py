"""The self-attention module: projections, positions, global tokens and the key/value cache around the op."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from longformer_jax.attention.backends.recompute import KEEP_ATTENTION_RESULTS
from longformer_jax.attention.backends.reference import global_weights
from longformer_jax.attention.band import FULL_REACH, Band
from longformer_jax.attention.call import (
    Operands,
    Relative,
    Settings,
    TokenArrays,
    Tokens,
    describe_tokens,
    times_validity,
)
from longformer_jax.attention.inspection import AttentionWeights, local_weights
from longformer_jax.attention.op import attend, attend_rows_in_kernel
from longformer_jax.devices.cards import einsum_to_float32
from longformer_jax.devices.sharding import BY_ROW, BY_TOKEN, SHARED, SequenceShard, over_mesh
from longformer_jax.layers.config import BandedConfig
from longformer_jax.layers.dense import DType, Linear, new_table
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.layers.plan import Reach
from longformer_jax.layers.positions import band_bias, distance_bias, project_distances, rotate, with_bias_to_globals

Projections = tuple[Any, Any, Any]  # `Linear`s, or modules that a user has put in their place

_FEW_GLOBALS = 4


class LayerCache(NamedTuple):
    """The last `band.reach` tokens' keys and values. Its size never changes."""

    key: Float[Array, "batch reach heads head_dim"]
    value: Float[Array, "batch reach heads head_dim"]
    filled: Array  # how many of them, counted from the end, are real
    distances: Array | None  # projected once, since that costs more than a decoding step


class Context(NamedTuple):
    """What every layer is told about the input."""

    positions: Array
    attention_mask: Array | None
    segment_ids: Array | None
    query_shifts: tuple[Array, Array] | None  # Transformer-XL's u and v, which all layers share
    global_indices: Array | None = None
    position_ids: Array | None = None  # for rotary positions, in place of `positions`
    reach: Reach = Reach()
    is_dense: Array | None = None  # [batch, length or 1]. None is all tokens or none, as `reach` says.


class SelfAttention(nnx.Module):
    """Banded attention with its projections, and no output projection.

    Args:
        config: Gives the sizes, the dropout rate, and the kind of positions.
        band: One of `config.bands`.
        use_bias: Whether the projections have biases.
        global_projections: Whether global tokens have projections of their own, as in Longformer.
        rope_theta: This layer's own rotary base, in place of the config's.
        distance_buckets: The rows of a learned bias for the distance between two tokens, as in MPNet.
    """

    def __init__(
        self,
        config: BandedConfig,
        band: Band,
        *,
        dtype: DType,
        implementation: str | None,
        rngs: nnx.Rngs,
        use_bias: bool = True,
        global_projections: bool = False,
        rope_theta: float | None = None,
        distance_buckets: int | None = None,
    ) -> None:
        self.config, self.band, self.dtype, self.implementation = (
            config,
            band,
            jnp.dtype(dtype or "float32"),
            implementation,
        )
        size, spread = config.hidden_size, config.initializer_range
        linear = functools.partial(Linear, size, size, use_bias=use_bias, spread=spread, dtype=dtype, rngs=rngs)
        self.query, self.key, self.value = linear(), linear(), linear()
        self.has_global_projections = global_projections
        if global_projections:
            self.query_global, self.key_global, self.value_global = linear(), linear(), linear()
        self.position = linear() if config.position_embedding_type == "relative" else None
        self.rope_theta, heads = rope_theta or config.rope_theta, config.num_attention_heads
        self.distance_bias = None if distance_buckets is None else new_table(config, distance_buckets, rngs, heads)

    def __call__(
        self, hidden: Array, context: Context, dropout: DropoutKeys, cache: LayerCache | None = None
    ) -> PyTree:
        """An array like `hidden`. With a cache, that and the next cache."""
        out, cache = self.attend(hidden, context, dropout, cache)
        return out if cache is None else (out, cache)

    def attend(
        self,
        hidden: Float[Array, "batch length hidden"],
        context: Context,
        dropout: DropoutKeys,
        cache: LayerCache | None,
    ) -> tuple[Float[Array, "batch length hidden"], LayerCache | None]:
        config = self.config
        batch, length, _ = hidden.shape
        query, key, value = self._project(hidden, context)
        if cache is None:
            band, past, mask = context.reach.banded(self.band, length), 0, context.attention_mask
        else:
            band, past = self.band, self.band.reach
            key, value = jnp.concatenate([cache.key, key], axis=1), jnp.concatenate([cache.value, value], axis=1)
            mask = jnp.broadcast_to(jnp.arange(past + length) >= past - cache.filled, (batch, past + length))
            cache = LayerCache(
                key[:, length:], value[:, length:], jnp.minimum(cache.filled + length, past), cache.distances
            )

        seeds = dropout.seeds(config.num_attention_heads) if config.attention_probs_dropout_prob else None
        relative = global_out = None
        distances = self._distances(band) if cache is None else cache.distances
        if distances is not None and context.query_shifts is not None:
            content_shift, position_shift = context.query_shifts
            query = (query + content_shift).astype(query.dtype)
            relative = Relative(distances, position_shift - content_shift)
        table, scale = self._bias_table(), config.head_dim**-0.5
        if context.global_indices is not None and (self.has_global_projections or table is not None):
            arrays, positions = _token_arrays(context, seeds), self.rotary_positions(context)
            inputs = (self._global_projections(), hidden, arrays, positions, table)
            global_out = projected_rows(self._settings(), self.implementation, self.dtype, self.rope_theta, *inputs)
            if table is not None:
                query, key = with_bias_to_globals(table, query, key, context.global_indices, scale)
                wider = ((0, 0), (0, 0), (0, 0), (0, key.shape[3] - config.head_dim))
                value, global_out = jnp.pad(value, wider), jnp.pad(global_out, wider)

        def within(band: Band, mask: Array | None) -> Array:
            return attend(
                Operands(query, key, value, None if table is None else band_bias(table, band), relative, global_out),
                band,
                scale=scale,
                attention_mask=mask,
                segment_ids=context.segment_ids,
                global_indices=context.global_indices,
                dropout_rate=0.0 if seeds is None else config.attention_probs_dropout_prob,
                dropout_seeds=seeds,
                query_start=past,
                position_offset=context.positions[0] - past,
                implementation=self.implementation,
            )

        wide = context.reach.banded(context.reach.widened(self.band), length) if context.reach.dense else band
        if (is_dense := context.is_dense) is None or mask is None or wide == band:
            out = within(wide, mask)
        else:
            out = jax.lax.cond(
                is_dense.any(),
                lambda out: jnp.where(is_dense[..., None, None], within(wide, mask * is_dense), out),
                lambda out: out,
                within(band, mask),
            )
        return out[..., : config.head_dim].reshape(hidden.shape), cache

    def share_global_projections(self) -> None:
        """For inference, where they equal the local ones: the global rows then need no matmul of their own."""
        self.has_global_projections = False
        del self.query_global, self.key_global, self.value_global

    def weights(self, hidden: Float[Array, "batch length hidden"], context: Context) -> AttentionWeights:
        """For the encoder: it knows neither the cache nor relative positions."""
        batch, length, _ = hidden.shape
        shard, settings, table = SequenceShard(length), self._settings(), self._bias_table()
        if self.band.left == FULL_REACH:
            settings = dataclasses.replace(settings, band=self.band.trimmed(length))
        elif context.reach.dense:
            wide = dataclasses.replace(context.reach, dense=min(context.reach.dense, length - 1)).widened(self.band)
            settings = dataclasses.replace(settings, band=wide)
        tokens = describe_tokens(shard, batch, _token_arrays(context, None))
        query, key, _ = self._project(hidden, context)
        if (places := tokens.global_indices) is None:
            places = jnp.zeros((batch, 0), jnp.int32)
            from_globals = jnp.zeros((batch, len(self.band.dilation), 0, length))
        else:
            inputs = (self._global_projections(), hidden, tokens, self.rotary_positions(context), table)
            from_globals = cast(Array, attend_from_globals(shard, settings, self.dtype, self.rope_theta, *inputs)[1])
            if table is not None:
                query, key = with_bias_to_globals(table, query, key, places, settings.scale)
        bias = None if table is None else band_bias(table, settings.band)
        if context.is_dense is not None:  # the other rows keep the window
            in_window = abs(jnp.arange(settings.band.slots) - settings.band.left) <= self.band.left
            hides = jnp.where(context.is_dense[:, None, :, None] | in_window, 0.0, -jnp.inf)
            bias = hides if bias is None else bias + hides
        parts = [*local_weights(settings, query, key, tokens, places, bias), from_globals]
        parts = [times_validity(part, tokens.validity) for part in parts]
        return AttentionWeights(parts[0], parts[1], parts[2], places, self.band.dilation)

    def empty_cache(self, batch: int) -> LayerCache:
        shape = (batch, self.band.reach, self.config.num_attention_heads, self.config.head_dim)
        key, value = jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)
        return LayerCache(key, value, jnp.zeros((), jnp.int32), self._distances(self.band))

    def _project(self, hidden: Array, context: Context) -> tuple[Array, Array, Array]:
        heads = (*hidden.shape[:2], self.config.num_attention_heads, self.config.head_dim)
        query, key, value = (x(hidden).astype(self.dtype).reshape(heads) for x in (self.query, self.key, self.value))
        if (positions := self.rotary_positions(context)) is not None:
            query, key = (rotate(x, positions, self.rope_theta) for x in (query, key))
        return query, key, value

    def rotary_positions(self, context: Context) -> Array | None:
        if self.config.position_embedding_type != "rotary":
            return None
        return context.positions if context.position_ids is None else context.position_ids

    def _global_projections(self) -> Projections:
        if not self.has_global_projections:
            return self.query, self.key, self.value
        return self.query_global, self.key_global, self.value_global

    def _bias_table(self) -> Array | None:
        return None if self.distance_bias is None else self.distance_bias[...]

    def _settings(self) -> Settings:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        rate = self.config.attention_probs_dropout_prob
        return Settings(self.band, self.config.head_dim**-0.5, rate, precision=precision)

    def _distances(self, band: Band) -> Array | None:
        if self.position is None:
            return None
        return project_distances(self.position, self.config.hidden_size, band).astype(self.dtype)


def call_layer(layer: Callable[..., PyTree], *arguments: PyTree, remat: bool) -> PyTree:
    """With `remat`, the backward pass computes the layer again, except for its attention."""
    return (jax.checkpoint(_call, policy=KEEP_ATTENTION_RESULTS) if remat else _call)(layer, *arguments)


def _call(layer: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    return layer(*arguments)


def _token_arrays(context: Context, dropout_seeds: Array | None) -> TokenArrays:
    masks = (context.attention_mask, context.segment_ids, context.global_indices)
    return TokenArrays(*masks, dropout_seeds, context.positions[0])


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def projected_rows(
    settings: Settings,
    implementation: str | None,
    dtype: DType,
    rope_theta: float,
    projections: Projections,
    hidden: Float[Array, "batch length hidden"],
    arrays: TokenArrays,
    rotary_positions: Array | None,
    bias_table: Array | None,
) -> Float[Array, "batch globals heads head_dim"]:
    """For the op to write into its output."""

    def on_one_device(
        shard: SequenceShard, hidden: Array, positions: Array | None, arrays: TokenArrays, weights: PyTree
    ) -> Array:
        own, table = weights
        in_kernel = functools.partial(attend_rows_in_kernel, implementation=implementation)
        attend = functools.partial(
            attend_from_globals, shard, settings, dtype, rope_theta, kernel=in_kernel if shard.parts == 1 else None
        )
        assert arrays.global_indices is not None
        # A few folded rows keep next to nothing for the backward pass, and recomputing them reads all tokens twice.
        is_small = positions is None and arrays.global_indices.shape[1] <= _FEW_GLOBALS
        return (attend if is_small else jax.checkpoint(attend))(
            own, hidden, describe_tokens(shard, len(hidden), arrays), positions, table
        )[0]

    positions = None if rotary_positions is None else jnp.atleast_2d(rotary_positions)
    layouts = (BY_TOKEN, BY_TOKEN, TokenArrays.layouts(), SHARED)
    return over_mesh(on_one_device, (hidden, positions, arrays, (projections, bias_table)), layouts, BY_ROW)


def attend_from_globals(
    shard: SequenceShard,
    settings: Settings,
    dtype: DType,
    rope_theta: float,
    projections: Projections,
    hidden: Float[Array, "batch length hidden"],
    tokens: Tokens,
    rotary_positions: Array | None,
    bias_table: Array | None,
    kernel: Callable[..., Array | None] | None = None,
) -> tuple[Float[Array, "batch globals heads head_dim"], Float[Array, "batch heads globals length"] | None]:
    """The global queries' outputs, and their weights before dropout unless `kernel` computed them."""
    to_query, to_key, to_value = projections
    indices = tokens.global_indices
    assert indices is not None
    batch, length, size = hidden.shape
    heads = len(settings.band.dilation)
    einsum = functools.partial(einsum_to_float32, precision=settings.precision)

    def by_head(x: Array) -> Array:
        return x.reshape(*x.shape[:-1], heads, -1).astype(dtype)

    hidden = hidden.astype(dtype)
    query = by_head(to_query(shard.read_rows(hidden, indices)))
    # For few queries it is cheaper to move the key and value matrices to their side than to project every token.
    # The key bias then adds a constant to each query's scores, which the softmax cancels.
    is_plain = all(type(x) is Linear and x.bias is not None for x in (to_key, to_value))  # or they must be called
    folded = is_plain and rotary_positions is None and indices.shape[1] * heads < size
    if folded:
        scores = einsum("bhgf,bkf->bhgk", einsum("bghd,fhd->bhgf", query, by_head(to_key.kernel[...])), hidden)
    else:
        key, value = by_head(to_key(hidden)), by_head(to_value(hidden))
        if rotary_positions is not None:
            positions = jnp.broadcast_to(rotary_positions, (batch, length))
            query, key = (
                rotate(query, shard.read_rows(positions, indices), rope_theta),
                rotate(key, positions, rope_theta),
            )
        if kernel and bias_table is None and (out := kernel(settings, query, key, value, tokens)) is not None:
            return out, None
        scores = einsum("bghd,bkhd->bhgk", query, key)

    if bias_table is not None:
        scores += jnp.moveaxis(distance_bias(bias_table, shard.positions() - indices[..., None]), 3, 1) / settings.scale
    weights, kept = global_weights(shard, settings, tokens, scores)
    if folded and to_value.bias is not None:
        out = einsum("bhgf,fhd->bghd", einsum("bhgk,bkf->bhgf", kept, hidden), by_head(to_value.kernel[...]))
        out += kept.sum(-1).swapaxes(1, 2)[..., None] * by_head(to_value.bias[...])  # dropout moves that sum off 1
    else:
        out = einsum("bhgk,bkhd->bghd", kept, value)
    return shard.sum(out).astype(dtype), weights
