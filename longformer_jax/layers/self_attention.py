"""The self-attention module: projections, positions, global tokens and the key/value cache around the op."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from longformer_jax import scores
from longformer_jax.attention.backends.recompute import KEEP_ATTENTION_RESULTS
from longformer_jax.attention.backends.reference import beside_sinks, global_weights
from longformer_jax.attention.band import FULL_REACH, Band
from longformer_jax.attention.call import (
    Attended,
    Operands,
    Relative,
    Settings,
    TokenArrays,
    Tokens,
    describe_tokens,
    times_validity,
)
from longformer_jax.attention.inspection import AttentionWeights, local_weights, noted, noting
from longformer_jax.attention.op import attend, attend_rows_in_kernel
from longformer_jax.attention.score_mod.tracing import Scoring, Terms, prepare
from longformer_jax.devices.cards import einsum_to_float32
from longformer_jax.devices.sharding import BY_ROW, BY_TOKEN, SHARED, SequenceShard, over_mesh
from longformer_jax.errors import UsageError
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
    offsets: Array | None = None  # in packed rows, from each token's own document's start


class SelfAttention(nnx.Module):
    """Banded attention with its projections, and no output projection.

    Args:
        config: Gives the sizes, the dropout rate, and the kind of positions.
        band: One of `config.bands`.
        use_bias: Whether the projections have biases.
        global_projections: Whether global tokens have projections of their own, as in Longformer.
        rope_theta: This layer's own rotary base, in place of the config's.
        distance_buckets: The rows of a learned bias for the distance between two tokens, as in MPNet.

    Attributes:
        score_mod: A user's own function of the scores, which comes after the config's cap and ALiBi.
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
        self.config, self.band = config, band
        self.dtype, self.implementation = jnp.dtype(dtype or "float32"), implementation
        size, spread = config.hidden_size, config.initializer_range
        linear = functools.partial(Linear, size, size, use_bias=use_bias, spread=spread, dtype=dtype, rngs=rngs)
        self.query, self.key, self.value = linear(), linear(), linear()
        self.has_global_projections = global_projections
        if global_projections:
            self.query_global, self.key_global, self.value_global = linear(), linear(), linear()
        self.position = linear() if config.position_embedding_type == "relative" else None
        self.rope_theta, heads = rope_theta or config.rope_theta, config.num_attention_heads
        self.distance_bias = None if distance_buckets is None else new_table(config, distance_buckets, rngs, heads)
        self.sinks = nnx.Param(jnp.zeros(heads, jnp.float32)) if config.attention_sinks else None
        self.score_mod: scores.ScoreMod | None = None

    def __call__(
        self, hidden: Array, context: Context, dropout: DropoutKeys, cache: LayerCache | None = None
    ) -> PyTree:
        """An array like `hidden`. With a cache, that and the next cache."""
        out, cache = self.attend(hidden, context, dropout, cache)
        return noted(out, lambda: self.weights(hidden, context)) if cache is None else (out, cache)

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
        relative = global_out = global_lse = None
        scoring = self.scoring(context, batch, past)
        distances = self._distances(band) if cache is None else cache.distances
        if distances is not None and context.query_shifts is not None:
            content_shift, position_shift = context.query_shifts
            query = (query + content_shift).astype(query.dtype)
            relative = Relative(distances, position_shift - content_shift)
        table, scale = self._bias_table(), config.head_dim**-0.5
        if context.global_indices is not None and (self.has_global_projections or table is not None):
            arrays, positions = _token_arrays(context, seeds, scoring), self.rotary_positions(context)
            inputs = (self._global_projections(), hidden, arrays, positions, table)
            rows = projected_rows(self._settings(scoring), self.implementation, self.dtype, self.rope_theta, *inputs)
            global_out, global_lse = rows
            if table is not None:
                query, key = with_bias_to_globals(table, query, key, context.global_indices, scale)
                wider = ((0, 0), (0, 0), (0, 0), (0, key.shape[3] - config.head_dim))
                value, global_out = jnp.pad(value, wider), jnp.pad(rows.out, wider)

        def within(band: Band, mask: Array | None) -> Array:
            bias = None if table is None else band_bias(table, band)
            return attend(
                Operands(query, key, value, bias, relative, global_out, global_lse),
                band,
                scale=scale,
                attention_mask=mask,
                segment_ids=context.segment_ids,
                global_indices=context.global_indices,
                dropout_rate=0.0 if seeds is None else config.attention_probs_dropout_prob,
                dropout_seeds=seeds,
                scoring=scoring,
                sinks=None if self.sinks is None else self.sinks[...],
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

    def scoring(self, context: Context, batch: int, past: int = 0) -> Scoring | None:
        """For keys that start `past` tokens before the queries."""
        cap, heads = self.config.attn_logit_softcapping, self.config.num_attention_heads
        alibi = scores.alibi(heads) if self.config.position_embedding_type == "alibi" else None
        if not (own := [x for x in (scores.soft_cap(cap) if cap else None, alibi, self.score_mod) if x is not None]):
            return None
        keys = context.positions[0] + jnp.arange(-past, len(context.positions), dtype=jnp.int32)[None]
        keys = keys if context.offsets is None else context.offsets
        return prepare(scores.chain(*own), batch, heads, keys[:, past:], keys)

    def share_global_projections(self) -> None:
        """For inference, where they equal the local ones: the global rows then need no matmul of their own."""
        self.has_global_projections = False
        del self.query_global, self.key_global, self.value_global

    def weights(self, hidden: Float[Array, "batch length hidden"], context: Context) -> AttentionWeights:
        """For the encoder: it knows neither the cache nor relative positions."""
        batch, length, _ = hidden.shape
        scoring = self.scoring(context, batch)
        shard, settings, table = SequenceShard(length), self._settings(scoring), self._bias_table()
        if self.band.left == FULL_REACH:
            settings = dataclasses.replace(settings, band=self.band.trimmed(length))
        elif context.reach.dense:
            wide = dataclasses.replace(context.reach, dense=min(context.reach.dense, length - 1)).widened(self.band)
            settings = dataclasses.replace(settings, band=wide)
        tokens = describe_tokens(shard, batch, _token_arrays(context, None, scoring))
        query, key, _ = self._project(hidden, context)
        if (places := tokens.global_indices) is None:
            places = jnp.zeros((batch, 0), jnp.int32)
            from_globals = jnp.zeros((batch, len(self.band.dilation), 0, length))
            rows_lse = jnp.zeros((batch, 0, len(self.band.dilation)))
        else:
            inputs = (self._global_projections(), hidden, tokens, self.rotary_positions(context), table)
            (_, rows_lse), from_globals = cast(
                Any, attend_from_globals(shard, settings, self.dtype, self.rope_theta, *inputs)
            )
            if table is not None:
                query, key = with_bias_to_globals(table, query, key, places, settings.scale)
        bias = None if table is None else band_bias(table, settings.band)
        if context.is_dense is not None:  # the other rows keep the window
            in_window = abs(jnp.arange(settings.band.slots) - settings.band.left) <= self.band.left
            hides = jnp.where(context.is_dense[:, None, :, None] | in_window, 0.0, -jnp.inf)
            bias = hides if bias is None else bias + hides
        *parts, lse = local_weights(settings, query, key, tokens, places, bias)
        parts.append(from_globals)
        if self.sinks is not None:
            shares = (beside_sinks(own, self.sinks[...])[0].swapaxes(1, 2) for own in (lse, lse, rows_lse))
            parts = [part * share[..., None] for part, share in zip(parts, shares, strict=True)]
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

    def _settings(self, scoring: Scoring | None) -> Settings:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        rate = self.config.attention_probs_dropout_prob
        scale, function, with_lse = self.config.head_dim**-0.5, scoring and scoring.function, self.sinks is not None
        return Settings(self.band, scale, rate, precision=precision, score_mod=function, with_lse=with_lse)

    def _distances(self, band: Band) -> Array | None:
        if self.position is None:
            return None
        return project_distances(self.position, self.config.hidden_size, band).astype(self.dtype)


def call_layer(layer: Callable[..., PyTree], *arguments: PyTree, remat: bool) -> PyTree:
    """With `remat`, the backward pass computes the layer again, except for its attention."""
    return (jax.checkpoint(_call, policy=KEEP_ATTENTION_RESULTS) if remat else _call)(layer, *arguments)


def _call(layer: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    return layer(*arguments)


def call_layers(
    layers: Sequence[Callable[..., Array]],
    hidden: Array,
    arguments: Sequence[tuple[PyTree, ...]],
    *,
    remat: bool,
    keep_all: bool = False,
    with_weights: bool = False,
) -> tuple[list[Array], tuple[AttentionWeights, ...] | None]:
    """The last output, with `keep_all` after the input and the others. `arguments` has each layer's further ones."""
    states, weights = [hidden], []
    for number, (layer, own) in enumerate(zip(layers, arguments, strict=True)):
        hidden = states[-1] if keep_all else states.pop()
        if not with_weights:
            states.append(call_layer(layer, hidden, *own, remat=remat))
            continue
        with noting() as notes:
            states.append(layer(hidden, *own))
        if len(notes) != 1:
            raise UsageError(
                f"Layer {number}'s attention gives a result of its own, which the usual weights do not explain. "
                "Give its class a method attention_weights, or leave out output_attentions."
            )
        weights.append(notes[0].weights)
    return states, tuple(weights) if with_weights else None


def _token_arrays(context: Context, dropout_seeds: Array | None, scoring: Scoring | None) -> TokenArrays:
    masks = (context.attention_mask, context.segment_ids, context.global_indices)
    return TokenArrays(*masks, dropout_seeds, context.positions[0], scoring.terms if scoring else Terms())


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
) -> Attended:
    """For the op to write into its output."""

    def on_one_device(
        shard: SequenceShard, hidden: Array, positions: Array | None, arrays: TokenArrays, weights: PyTree
    ) -> Attended:
        own, table = weights
        in_kernel = functools.partial(attend_rows_in_kernel, implementation=implementation)
        attend = functools.partial(
            attend_from_globals, shard, settings, dtype, rope_theta, kernel=in_kernel if shard.parts == 1 else None
        )
        assert arrays.global_indices is not None
        # A few folded rows keep next to nothing for the backward pass, and recomputing them reads all tokens twice.
        is_small = positions is None and settings.score_mod is None and arrays.global_indices.shape[1] <= _FEW_GLOBALS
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
) -> tuple[Attended, Float[Array, "batch heads globals length"] | None]:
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
    is_plain = all(type(x) is Linear and x.bias is not None for x in (to_key, to_value))  # or they must be called
    folded = is_plain and rotary_positions is None and indices.shape[1] * heads < size
    if folded:
        products = einsum("bhgf,bkf->bhgk", einsum("bghd,fhd->bhgf", query, by_head(to_key.kernel[...])), hidden)
        if settings.score_mod is not None or settings.with_lse:  # a plain softmax cancels this constant
            products += einsum("bghd,hd->bhg", query, by_head(to_key.bias[...]))[..., None]
    else:
        key, value = by_head(to_key(hidden)), by_head(to_value(hidden))
        if rotary_positions is not None:
            positions = jnp.broadcast_to(rotary_positions, (batch, length))
            query = rotate(query, shard.read_rows(positions, indices), rope_theta)
            key = rotate(key, positions, rope_theta)
        if kernel and bias_table is None and (out := kernel(settings, query, key, value, tokens)) is not None:
            return Attended(out), None
        products = einsum("bghd,bkhd->bhgk", query, key)

    bias = None
    if bias_table is not None:
        bias = jnp.moveaxis(distance_bias(bias_table, shard.positions() - indices[..., None]), 3, 1)
    weights, kept, lse = global_weights(shard, settings, tokens, products, bias)
    if folded and to_value.bias is not None:
        out = einsum("bhgf,fhd->bghd", einsum("bhgk,bkf->bhgf", kept, hidden), by_head(to_value.kernel[...]))
        out += kept.sum(-1).swapaxes(1, 2)[..., None] * by_head(to_value.bias[...])  # dropout moves that sum off 1
    else:
        out = einsum("bhgk,bkhd->bghd", kept, value)
    return Attended(shard.sum(out).astype(dtype), lse if settings.with_lse else None), weights
