"""LED's decoder layer, which is BART's: full causal attention, and full attention to the encoder's output."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from longformer_jax.attention.backends.reference import softmax
from longformer_jax.attention.dropout import pair_mask
from longformer_jax.devices.cards import einsum_to_float32
from longformer_jax.layers.dense import DType, Linear, activate, layer_norm
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.models.led.config import LEDConfig


class Memory(NamedTuple):
    """Heads come first, so that a decoding step multiplies these as they lie."""

    key: Float[Array, "batch heads length head_dim"]
    value: Float[Array, "batch heads length head_dim"]


class FullAttention(nnx.Module):
    def __init__(self, config: LEDConfig, dtype: DType, rngs: nnx.Rngs) -> None:
        size, self.heads, self.dropout_rate = config.d_model, config.decoder_attention_heads, config.attention_dropout
        self.query, self.key, self.value, self.output = (
            Linear(size, size, use_bias=True, spread=config.init_std, dtype=dtype, rngs=rngs) for _ in range(4)
        )

    def remember(self, hidden: Float[Array, "batch length hidden"]) -> Memory:
        return Memory(self._by_head(self.key(hidden)), self._by_head(self.value(hidden)))

    def __call__(
        self,
        hidden: Float[Array, "batch queries hidden"],
        memory: Memory,
        visible: Bool[Array, "#batch #queries keys"],
        dropout: DropoutKeys,
    ) -> Float[Array, "batch queries hidden"]:
        seeds = dropout.seeds(self.heads) if self.dropout_rate else None
        # Kept for the backward pass, the weights over a long input would be most of a layer's memory.
        attend = jax.checkpoint(functools.partial(_attend, dropout_rate=self.dropout_rate))
        out = attend(self._by_head(self.query(hidden)), memory, visible, seeds)
        return self.output(out.swapaxes(1, 2).reshape(hidden.shape))

    def _by_head(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)


class DecoderLayer(nnx.Module):
    def __init__(self, config: LEDConfig, dtype: DType, rngs: nnx.Rngs) -> None:
        self.config = config
        linear = functools.partial(Linear, use_bias=True, spread=config.init_std, dtype=dtype, rngs=rngs)
        self.attention, self.cross_attention = (FullAttention(config, dtype, rngs) for _ in range(2))
        self.attention_norm, self.cross_norm, self.output_norm = (layer_norm(config.encoder, rngs) for _ in range(3))
        self.intermediate = linear(config.d_model, config.decoder_ffn_dim)
        self.output = linear(config.decoder_ffn_dim, config.d_model)

    def __call__(
        self,
        hidden: Float[Array, "rows length hidden"],
        visible: Bool[Array, "#rows length keys"],
        source: Memory,
        source_mask: Bool[Array, "batch source"],
        dropout: DropoutKeys,
        cache: Memory | None = None,
    ) -> tuple[Float[Array, "rows length hidden"], Memory]:
        """With a cache, `dropout.positions` says where the tokens go in it."""
        rate, own = self.config.dropout, self.attention.remember(hidden)
        if cache is not None:
            own = jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, dropout.positions[0], 2), cache, own
            )
        hidden = self.attention_norm(
            hidden + dropout.at(1).drop(self.attention(hidden, own, visible, dropout.at(0)), rate)
        )
        # An input's beams are further queries on its one source, which is so never copied.
        queries = hidden.reshape(len(source_mask), -1, hidden.shape[2])
        read = self.cross_attention(queries, source, source_mask[:, None], dropout.at(2)).reshape(hidden.shape)
        hidden = self.cross_norm(hidden + dropout.at(3).drop(read, rate))
        wide = activate(self.config.activation_function, self.intermediate(hidden))
        wide = dropout.at(4).drop(wide, self.config.activation_dropout)
        return self.output_norm(hidden + dropout.at(5).drop(self.output(wide), rate)), own


def _attend(query: Array, memory: Memory, visible: Array, seeds: Array | None, dropout_rate: float) -> Array:
    scores = einsum_to_float32("bhqd,bhkd->bhqk", query, memory.key) * query.shape[-1] ** -0.5
    weights = softmax(scores, visible[:, None])
    if seeds is not None:
        i, j = jnp.arange(scores.shape[2]).reshape(1, 1, -1, 1), jnp.arange(scores.shape[3]).reshape(1, 1, 1, -1)
        weights = jnp.where(pair_mask(seeds, jnp.int32(0), i, j, dropout_rate), weights / (1 - dropout_rate), 0)
    return einsum_to_float32("bhqk,bhkd->bhqd", weights, memory.value)
