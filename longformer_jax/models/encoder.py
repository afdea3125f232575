"""The Longformer encoder."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array

from longformer_jax.attention.inspection import AttentionWeights
from longformer_jax.models import inputs
from longformer_jax.models.embeddings import Embeddings
from longformer_jax.models.encoder_config import LongformerConfig
from longformer_jax.models.encoder_layer import EncoderLayer, run_layers
from longformer_jax.models.inputs import PerToken
from longformer_jax.models.linear import Linear
from longformer_jax.models.pretrained import Pretrained


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EncoderOutput:
    last_hidden_state: Array  # [batch, length, hidden], in float32
    pooler_output: Array | None  # [batch, hidden]
    hidden_states: tuple[Array, ...] | None  # the embeddings, then each layer's output
    attentions: tuple[AttentionWeights, ...] | None


class LongformerModel(Pretrained):
    """The encoder without a head.

    Args:
        config: The architecture.
        rngs: Draws the initial weights. The model keeps no random state.
        dtype: The dtype of matmuls; float32 by default. Weights and outputs stay float32.
        implementation: The attention back end, as in `banded_attention`.
        remat: Recompute each layer in the backward pass instead of keeping its activations.
        residual_dtype: The dtype of the hidden states inside the layers: float32, the default, or bfloat16.
        add_pooling_layer: Whether to have BERT's pooler, which gives `pooler_output`.

    Example:
        >>> import longformer_jax as lf
        >>> from flax import nnx
        >>> config = lf.LongformerConfig(vocab_size=99, hidden_size=48, num_hidden_layers=2, attention_window=(4, 8))
        >>> lf.LongformerModel(config, rngs=nnx.Rngs(0))([[0, 7, 8, 2]], global_indices=[[0]]).last_hidden_state.shape
        (1, 4, 48)
    """

    def __init__(
        self,
        config: LongformerConfig,
        *,
        rngs: nnx.Rngs,
        dtype: Any = None,
        implementation: str | None = None,
        remat: bool = False,
        residual_dtype: Any = None,
        add_pooling_layer: bool = True,
    ) -> None:
        dtype = inputs.compute_dtype(dtype, implementation)
        self.config, self.dtype, self.remat = config, dtype, remat
        self.embeddings = Embeddings(config, rngs)
        options = {"dtype": dtype, "implementation": implementation, "residual_dtype": residual_dtype}
        self.layers = nnx.List([EncoderLayer(config, n, rngs=rngs, **options) for n in range(config.num_hidden_layers)])
        size, spread = config.hidden_size, config.initializer_range
        self.pooler = (
            Linear(size, size, use_bias=True, spread=spread, dtype=dtype, rngs=rngs) if add_pooling_layer else None
        )

    def __call__(
        self,
        input_ids: PerToken | None = None,
        *,
        attention_mask: PerToken | None = None,
        token_type_ids: PerToken | None = None,
        position_ids: PerToken | None = None,
        segment_ids: PerToken | None = None,
        global_attention_mask: PerToken | None = None,
        global_indices: PerToken | None = None,
        max_global_tokens: int | None = None,
        inputs_embeds: ArrayLike | None = None,
        dropout_key: Array | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> EncoderOutput:
        """Encodes a batch. An id out of range, or too many global tokens, is an error, and gives NaN under `jit`.

        Args:
            input_ids: `[batch, length]`.
            attention_mask: `[batch, length]`, 1 at real tokens and 0 at padding.
            token_type_ids: `[batch, length]`; zeros by default.
            position_ids: `[batch, length]`. By default, tokens other than padding count from `pad_token_id + 1`.
            segment_ids: `[batch, length]`. Tokens see only their own segment.
            global_attention_mask: `[batch, length]`, 1 at global tokens. Padding is never global.
            global_indices: In place of that mask, `[batch, slots]` positions; -1 marks an unused slot.
            max_global_tokens: The most that a row of the mask may have. Needed under `jit`.
            inputs_embeds: `[batch, length, hidden_size]`, in place of `input_ids`.
            dropout_key: One PRNG key, or one per row. Without it there is no dropout.
            output_hidden_states: Also give the embeddings and every layer's output.
            output_attentions: Also give every layer's `AttentionWeights`.
        """
        hidden = self.embeddings(input_ids, inputs_embeds, token_type_ids, position_ids)
        context = inputs.encoder_context(
            (hidden.shape[0], hidden.shape[1]),
            attention_mask=attention_mask,
            segment_ids=segment_ids,
            position_ids=position_ids,
            global_attention_mask=global_attention_mask,
            global_indices=global_indices,
            max_global_tokens=max_global_tokens,
        )
        noise = inputs.noise(dropout_key, len(hidden), context.positions)
        hidden = noise.at(0).drop(hidden, self.config.hidden_dropout_prob)
        states = run_layers(self.layers, hidden, context, noise, self.remat, output_hidden_states or output_attentions)
        attentions = (
            layer.attention.weights(state, context) for layer, state in zip(self.layers, states, strict=False)
        )
        first = inputs.first_states(states[-1], context.attention_mask)[:, 0]
        return EncoderOutput(
            states[-1],
            None if self.pooler is None else jnp.tanh(self.pooler(first).astype(jnp.float32)),
            tuple(states) if output_hidden_states else None,
            tuple(attentions) if output_attentions else None,
        )
