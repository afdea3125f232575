"""Poolingformer's second level: attention over pooled keys and values in a wider window.

Each query pools its own window. That equals pooling at every position once, and then a band dilated by the stride.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from longformer_jax.attention.backends.reference import softmax
from longformer_jax.attention.call import Operands
from longformer_jax.attention.op import attend
from longformer_jax.layers.dense import DType, Linear
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.layers.positions import rotate
from longformer_jax.layers.self_attention import Context, SelfAttention
from longformer_jax.models.longformer.config import LongformerConfig


class PooledAttention(nnx.Module):
    def __init__(self, config: LongformerConfig, *, dtype: DType, rngs: nnx.Rngs) -> None:
        self.config = config
        linear = functools.partial(Linear, config.hidden_size, spread=config.initializer_range, dtype=dtype, rngs=rngs)
        if not config.pooling_shares_weights:
            self.query, self.key, self.value = (linear(config.hidden_size, use_bias=True) for _ in range(3))
        weights, weighs = config.num_attention_heads * config.pooling_kernel, config.pooling_method.endswith("ldconv")
        self.key_pool, self.value_pool = (linear(weights, use_bias=False) if weighs else None for _ in range(2))

    def __call__(
        self,
        hidden: Float[Array, "batch length hidden"],
        first_level: SelfAttention,
        context: Context,
        dropout: DropoutKeys,
    ) -> Float[Array, "batch length hidden"]:
        config = self.config
        owner: SelfAttention | PooledAttention = first_level if config.pooling_shares_weights else self
        heads = (*hidden.shape[:2], config.num_attention_heads, config.head_dim)
        query, key, value = (
            x(hidden).astype(first_level.dtype).reshape(heads) for x in (owner.query, owner.key, owner.value)
        )
        members = _members(context, hidden.shape[:2], config.pooling_kernel)
        pool = jax.checkpoint(_pool, static_argnums=0)
        key = pool(config.pooling_method, key, members, self.key_pool)
        value = pool(config.pooling_method, value, members, self.value_pool)
        if (positions := first_level.rotary_positions(context)) is not None:
            query = rotate(query, positions, config.rope_theta)
            key = rotate(key, positions + config.pooling_kernel // 2, config.rope_theta)
        seeds = dropout.seeds(config.num_attention_heads) if config.attention_probs_dropout_prob else None
        out = attend(
            Operands(query, key, value, None),
            config.pooling_band(config.num_attention_heads),
            scale=config.head_dim**-0.5,
            attention_mask=context.attention_mask,
            segment_ids=context.segment_ids,
            dropout_rate=0.0 if seeds is None else config.attention_probs_dropout_prob,
            dropout_seeds=seeds,
            scoring=first_level.scoring(context, len(hidden)),
            position_offset=context.positions[0],
            implementation=first_level.implementation,
        )
        return out.reshape(hidden.shape)


def _members(context: Context, shape: tuple[int, ...], kernel: int) -> Bool[Array, "batch length kernel"]:
    """Which of the tokens from each position on are in its pool: the real ones of its own segment."""
    real = jnp.ones(shape, bool) if context.attention_mask is None else context.attention_mask.astype(bool)
    segments = jnp.zeros(shape, jnp.int32) if context.segment_ids is None else context.segment_ids
    members = [_ahead(real, step) & (_ahead(segments, step) == segments) for step in range(1, kernel)]
    return jnp.stack([jnp.ones(shape, bool), *members], axis=-1)  # the op leaves out a pool that starts at padding


def _pool(
    method: str,
    x: Float[Array, "batch length heads head_dim"],
    members: Bool[Array, "batch length kernel"],
    to_weights: Callable[[Array], Array] | None,
) -> Float[Array, "batch length heads head_dim"]:
    batch, length, kernel = members.shape
    absent = -jnp.inf if method == "max" else 0
    parts = [jnp.where(members[..., n, None, None], _ahead(x, n).astype(jnp.float32), absent) for n in range(kernel)]
    if method == "max":
        return functools.reduce(jnp.maximum, parts).astype(x.dtype)
    mean = functools.reduce(jnp.add, parts) / members.sum(axis=-1)[..., None, None]
    if to_weights is None:
        return mean.astype(x.dtype)
    summary = mean if method == "mean_ldconv" else parts[kernel // 2]
    scores = to_weights(summary.reshape(batch, length, -1)).reshape(batch, length, -1, kernel)
    weights = softmax(scores.astype(jnp.float32), members[:, :, None])
    return functools.reduce(jnp.add, (weights[..., n, None] * part for n, part in enumerate(parts))).astype(x.dtype)


def _ahead(x: Array, step: int) -> Array:
    """Position p holds what p + step held, and zeros past the end."""
    return jnp.pad(x, [(0, 0), (0, step), *[(0, 0)] * (x.ndim - 2)])[:, step:]
