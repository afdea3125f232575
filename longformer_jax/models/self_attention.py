"""The self-attention module: projections, positions and the key/value cache around the op."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands
from longformer_jax.attention.op import attend
from longformer_jax.models.config import CharLMConfig
from longformer_jax.models.dropout import Noise
from longformer_jax.models.linear import Linear
from longformer_jax.models.positions import rotate
from longformer_jax.models.relative import attend_with_distances, project_distances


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


class SelfAttention(nnx.Module):
    def __init__(
        self, config: CharLMConfig, band: Band, *, dtype: Any, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        self.config, self.band, self.dtype, self.implementation = config, band, dtype, implementation
        size, spread = config.hidden_size, config.initializer_range
        linear = functools.partial(Linear, size, size, use_bias=False, spread=spread, dtype=dtype, rngs=rngs)
        self.query, self.key, self.value = linear(), linear(), linear()
        self.position = linear() if config.position_embedding_type == "relative" else None

    def __call__(
        self, hidden: Float[Array, "batch length hidden"], context: Context, noise: Noise, cache: LayerCache | None
    ) -> tuple[Float[Array, "batch length hidden"], LayerCache | None]:
        config = self.config
        batch, length, _ = hidden.shape
        heads = (batch, length, config.num_attention_heads, config.head_dim)
        query, key, value = (projection(hidden).reshape(heads) for projection in (self.query, self.key, self.value))
        if config.position_embedding_type == "rotary":
            query, key = rotate(query, context.positions), rotate(key, context.positions)

        if cache is None:
            band, past, mask = self.band.trimmed(length), 0, context.attention_mask
        else:
            band, past = self.band, self.band.reach
            key, value = jnp.concatenate([cache.key, key], axis=1), jnp.concatenate([cache.value, value], axis=1)
            mask = jnp.broadcast_to(jnp.arange(past + length) >= past - cache.filled, (batch, past + length))
            cache = LayerCache(
                key[:, length:], value[:, length:], jnp.minimum(cache.filled + length, past), cache.distances
            )

        scale = config.head_dim**-0.5
        seeds = noise.seeds(config.num_attention_heads)
        attend_here = functools.partial(
            attend,
            scale=scale,
            attention_mask=mask,
            segment_ids=context.segment_ids,
            dropout_rate=0.0 if seeds is None else config.attention_probs_dropout_prob,
            query_start=past,
            position_offset=context.positions[0] - past,
            implementation=self.implementation,
        )
        distances = self._distances(band) if cache is None else cache.distances
        if distances is None or context.query_shifts is None:
            out = attend_here(Operands(query, key, value, None), band, dropout_seeds=seeds)
        else:
            content_shift, position_shift = context.query_shifts
            operands = Operands((query + content_shift).astype(query.dtype), key, value, None)
            position_query = (scale * (query + position_shift)).astype(query.dtype)
            out = attend_with_distances(attend_here, operands, band, position_query, distances, seeds)
        return out.reshape(hidden.shape), cache

    def empty_cache(self, batch: int) -> LayerCache:
        shape = (batch, self.band.reach, self.config.num_attention_heads, self.config.head_dim)
        key, value = jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)
        return LayerCache(key, value, jnp.zeros((), jnp.int32), self._distances(self.band))

    def _distances(self, band: Band) -> Array | None:
        if self.position is None:
            return None
        return project_distances(self.position.kernel[...].astype(self.dtype), band)
