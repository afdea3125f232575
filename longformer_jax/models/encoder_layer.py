"""The encoder's layer, and its attention as a module of its own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from longformer_jax.attention.inspection import AttentionWeights
from longformer_jax.attention.recompute import KEEP_ATTENTION_RESULTS
from longformer_jax.attention.sharding import by_token
from longformer_jax.errors import UsageError, whole_number
from longformer_jax.models import inputs
from longformer_jax.models.activations import activate
from longformer_jax.models.dropout import Noise
from longformer_jax.models.encoder_config import LongformerConfig
from longformer_jax.models.inputs import PerToken
from longformer_jax.models.linear import Linear
from longformer_jax.models.pooled_attention import PooledAttention
from longformer_jax.models.self_attention import Context, SelfAttention


class LongformerSelfAttention(SelfAttention):
    """Sliding-window attention with its local and global projections. As in transformers, it has no output projection.

    Args:
        config: Gives the sizes, the dropout rate, and whether positions are rotary.
        layer_id: Which layer's window and dilation to take.
        rngs: Draws the initial weights. The module keeps no random state.
        dtype: The dtype of matmuls and of the result; float32 by default.
        implementation: The attention back end, as in `banded_attention`.

    Example:
        >>> import longformer_jax as lf, numpy as np
        >>> from flax import nnx
        >>> config = lf.LongformerConfig(hidden_size=64, num_attention_heads=4, attention_window=32)
        >>> layer = lf.LongformerSelfAttention(config, rngs=nnx.Rngs(0))
        >>> layer(np.ones((1, 100, 64)), global_indices=[[0]]).shape
        (1, 100, 64)
    """

    def __init__(
        self,
        config: LongformerConfig,
        layer_id: int = 0,
        *,
        rngs: nnx.Rngs,
        dtype: Any = None,
        implementation: str | None = None,
    ) -> None:
        if whole_number("layer_id", layer_id, 0) >= config.num_hidden_layers:
            raise UsageError(f"layer_id is {layer_id}, but the layers run from 0 to {config.num_hidden_layers - 1}.")
        dtype = inputs.compute_dtype(dtype, implementation)
        super().__init__(config, config.bands[layer_id], dtype=dtype, implementation=implementation, rngs=rngs)
        self.pooled = PooledAttention(config, dtype=dtype, rngs=rngs) if layer_id in config.pooling_layers else None

    def __call__(
        self,
        hidden_states: ArrayLike,
        *,
        attention_mask: PerToken | None = None,
        position_ids: PerToken | None = None,
        segment_ids: PerToken | None = None,
        global_attention_mask: PerToken | None = None,
        global_indices: PerToken | None = None,
        max_global_tokens: int | None = None,
        dropout_key: Array | None = None,
    ) -> Float[Array, "batch length hidden"]:
        """Attends over `[batch, length, hidden_size]`. The other arguments are those of `LongformerModel`."""
        hidden, context = self._checked(
            hidden_states,
            attention_mask=attention_mask,
            position_ids=position_ids,
            segment_ids=segment_ids,
            global_attention_mask=global_attention_mask,
            global_indices=global_indices,
            max_global_tokens=max_global_tokens,
        )
        return self._both_levels(hidden, context, inputs.noise(dropout_key, len(hidden), context.positions))

    def _both_levels(self, hidden: Array, context: Context, noise: Noise) -> Float[Array, "batch length hidden"]:
        out, _ = self.attend(hidden, context, noise, None)
        if self.pooled is None:
            return out
        return out + self.pooled(hidden if self.pooled.config.pooling_mix else out, self, context, noise.at(0))

    def attention_weights(self, hidden_states: ArrayLike, **arguments: Any) -> AttentionWeights:
        """The weights that a call with these arguments uses, before dropout. A second level is not among them."""
        return self.weights(*self._checked(hidden_states, **arguments))

    def _checked(self, hidden_states: ArrayLike, **arguments: Any) -> tuple[Array, Context]:
        hidden = inputs.vectors("hidden_states", hidden_states, self.config.hidden_size)
        if arguments.get("position_ids") is not None and self.config.position_embedding_type != "rotary":
            raise UsageError("This layer has no use for position_ids. Set position_embedding_type='rotary'.")
        return hidden, inputs.encoder_context((hidden.shape[0], hidden.shape[1]), **arguments)


class EncoderLayer(nnx.Module):
    """Post-LN, as in BERT."""

    def __init__(
        self,
        config: LongformerConfig,
        number: int,
        *,
        dtype: Any,
        implementation: str | None,
        rngs: nnx.Rngs,
        residual_dtype: Any = None,
        activation_dropout: float = 0.0,
    ) -> None:
        size, wide = config.hidden_size, config.intermediate_size
        linear = functools.partial(Linear, use_bias=True, spread=config.initializer_range, dtype=dtype, rngs=rngs)
        self.dropout_rate, self.activation = config.hidden_dropout_prob, config.hidden_act
        self.activation_dropout = activation_dropout
        self.attention = LongformerSelfAttention(config, number, dtype=dtype, implementation=implementation, rngs=rngs)
        self.attention_output = linear(size, size)
        self.attention_norm = layer_norm(config, rngs, residual_dtype)
        self.intermediate = linear(size, wide)
        self.output = linear(wide, size)
        self.output_norm = layer_norm(config, rngs, residual_dtype)

    def __call__(
        self, hidden: Float[Array, "batch length hidden"], context: Context, noise: Noise
    ) -> Float[Array, "batch length hidden"]:
        attended = self.attention._both_levels(hidden, context, noise.at(0))
        hidden = self.attention_norm(hidden + noise.at(1).drop(self.attention_output(attended), self.dropout_rate))
        wide = noise.at(3).drop(activate(self.activation, self.intermediate(hidden)), self.activation_dropout)
        return by_token(self.output_norm(hidden + noise.at(2).drop(self.output(wide), self.dropout_rate)))


def run_layers(
    layers: Any, hidden: Array, context: Context, noise: Noise, remat: bool, keep_all: bool = False
) -> list[Array]:
    """The last layer's output, in float32. With `keep_all`, the input and the other layers' come before it."""
    apply = jax.checkpoint(EncoderLayer.__call__, policy=KEEP_ATTENTION_RESULTS) if remat else EncoderLayer.__call__
    noises = noise.for_layers(1, len(layers), sites=4, heads=layers[0].attention.config.num_attention_heads)
    states = [by_token(hidden.astype(layers[0].output_norm.dtype))]
    for layer, own in zip(layers, noises, strict=True):
        states.append(apply(layer, states[-1] if keep_all else states.pop(), context, own))
    return [state.astype(jnp.float32) for state in states]


def layer_norm(config: LongformerConfig, rngs: nnx.Rngs, residual_dtype: Any = None) -> nnx.LayerNorm:
    """It computes in float32. Rounding to bfloat16 loses more than a variance in one pass does."""
    dtype = inputs.named_dtype("residual_dtype", residual_dtype, ("float32", "bfloat16"))
    return nnx.LayerNorm(
        config.hidden_size, epsilon=config.layer_norm_eps, dtype=dtype, use_fast_variance=dtype != "float32", rngs=rngs
    )
