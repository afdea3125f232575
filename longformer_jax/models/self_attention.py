"""The self-attention module: projections, positions and the key/value cache around the op."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands, Relative, Settings, TokenArrays, describe_tokens
from longformer_jax.attention.inspection import AttentionWeights, local_weights
from longformer_jax.attention.op import attend
from longformer_jax.attention.rows import times_validity
from longformer_jax.attention.stretch import Stretch
from longformer_jax.models.config import BandedConfig
from longformer_jax.models.dropout import Noise
from longformer_jax.models.global_rows import Projections, attend_from_globals, projected_rows
from longformer_jax.models.linear import Linear
from longformer_jax.models.positions import rotate
from longformer_jax.models.relative import project_distances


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


class SelfAttention(nnx.Module):
    def __init__(
        self, config: BandedConfig, band: Band, *, dtype: Any, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.band, self.dtype, self.implementation = config, band, dtype, implementation
        size, spread = config.hidden_size, config.initializer_range
        encoder = not config.CAUSAL
        linear = functools.partial(Linear, size, size, use_bias=encoder, spread=spread, dtype=dtype, rngs=rngs)
        self.query, self.key, self.value = linear(), linear(), linear()
        if encoder:
            self.query_global, self.key_global, self.value_global = linear(), linear(), linear()
        self.position = linear() if config.position_embedding_type == "relative" else None

    def attend(
        self, hidden: Float[Array, "batch length hidden"], context: Context, noise: Noise, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch length hidden"], LayerCache | None]:
        config = self.config
        batch, length, _ = hidden.shape
        query, key, value = self._project(hidden, context)
        if cache is None:
            band, past, mask = self.band.trimmed(length), 0, context.attention_mask
        else:
            band, past = self.band, self.band.reach
            key, value = jnp.concatenate([cache.key, key], axis=1), jnp.concatenate([cache.value, value], axis=1)
            mask = jnp.broadcast_to(jnp.arange(past + length) >= past - cache.filled, (batch, past + length))
            cache = LayerCache(
                key[:, length:], value[:, length:], jnp.minimum(cache.filled + length, past), cache.distances
            )

        seeds = noise.seeds(config.num_attention_heads) if config.attention_probs_dropout_prob else None
        relative = global_out = None
        distances = self._distances(band) if cache is None else cache.distances
        if distances is not None and context.query_shifts is not None:
            content_shift, position_shift = context.query_shifts
            query = (query + content_shift).astype(query.dtype)
            relative = Relative(distances, position_shift - content_shift)
        if context.global_indices is not None:
            arrays, positions = _token_arrays(context, seeds), self.rotary_positions(context)
            inputs = (self._global_projections(), hidden, arrays, positions)
            global_out = projected_rows(self._settings(), self.implementation, *inputs)
        out = attend(
            Operands(query, key, value, None, relative, global_out),
            band,
            scale=config.head_dim**-0.5,
            attention_mask=mask,
            segment_ids=context.segment_ids,
            global_indices=context.global_indices,
            dropout_rate=0.0 if seeds is None else config.attention_probs_dropout_prob,
            dropout_seeds=seeds,
            query_start=past,
            position_offset=context.positions[0] - past,
            implementation=self.implementation,
        )
        return out.reshape(hidden.shape), cache

    def weights(self, hidden: Float[Array, "batch length hidden"], context: Context) -> AttentionWeights:
        """For the encoder: it knows neither the cache nor relative positions."""
        batch, length, _ = hidden.shape
        tokens = describe_tokens(Stretch(length), batch, _token_arrays(context, None))
        if (places := tokens.global_indices) is None:
            places = jnp.zeros((batch, 0), jnp.int32)
            from_globals = jnp.zeros((batch, len(self.band.dilation), 0, length))
        else:
            inputs = (self._global_projections(), hidden, tokens, self.rotary_positions(context))
            from_globals = cast(Array, attend_from_globals(Stretch(length), self._settings(), *inputs)[1])
        query, key, _ = self._project(hidden, context)
        parts = [*local_weights(self._settings(), query, key, tokens, places), from_globals]
        parts = [times_validity(part, tokens.validity) for part in parts]
        return AttentionWeights(parts[0], parts[1], parts[2], places, self.band.dilation)

    def empty_cache(self, batch: int) -> LayerCache:
        shape = (batch, self.band.reach, self.config.num_attention_heads, self.config.head_dim)
        key, value = jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)
        return LayerCache(key, value, jnp.zeros((), jnp.int32), self._distances(self.band))

    def _project(self, hidden: Array, context: Context) -> tuple[Array, Array, Array]:
        heads = (*hidden.shape[:2], self.config.num_attention_heads, self.config.head_dim)
        query, key, value = (projection(hidden).reshape(heads) for projection in (self.query, self.key, self.value))
        if (positions := self.rotary_positions(context)) is not None:
            query, key = rotate(query, positions), rotate(key, positions)
        return query, key, value

    def rotary_positions(self, context: Context) -> Array | None:
        if self.config.position_embedding_type != "rotary":
            return None
        return context.positions if context.position_ids is None else context.position_ids

    def _global_projections(self) -> Projections:
        return self.query_global, self.key_global, self.value_global

    def _settings(self) -> Settings:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        rate = self.config.attention_probs_dropout_prob
        return Settings(self.band, self.config.head_dim**-0.5, rate, precision=precision)

    def _distances(self, band: Band) -> Array | None:
        if self.position is None:
            return None
        return project_distances(self.position.kernel[...].astype(self.dtype), band)


def _token_arrays(context: Context, dropout_seeds: Array | None) -> TokenArrays:
    masks = (context.attention_mask, context.segment_ids, context.global_indices)
    return TokenArrays(*masks, dropout_seeds, context.positions[0])
