"""The encoder with RoBERTa's masked-language-model head."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from longformer_jax.errors import UsageError
from longformer_jax.models import inputs
from longformer_jax.models.activations import activate
from longformer_jax.models.embeddings import new_table
from longformer_jax.models.encoder_config import LongformerConfig
from longformer_jax.models.encoder_layer import layer_norm
from longformer_jax.models.heads import EncoderWithHead, HeadOutput
from longformer_jax.models.inputs import PerToken
from longformer_jax.models.linear import Linear, vocabulary_logits


class LMHead(nnx.Module):
    def __init__(self, config: LongformerConfig, dtype: Any, rngs: nnx.Rngs) -> None:
        size = config.hidden_size
        self.dense = Linear(size, size, use_bias=True, spread=config.initializer_range, dtype=dtype, rngs=rngs)
        self.norm = layer_norm(config, rngs)
        self.decoder = None if config.tie_word_embeddings else new_table(config, config.vocab_size, rngs)
        self.bias = nnx.Param(jnp.zeros(config.vocab_size, jnp.float32))

    def __call__(
        self, hidden: Float[Array, "batch length hidden"], word_embeddings: Float[Array, "vocabulary hidden"]
    ) -> Float[Array, "batch length vocabulary"]:
        table = word_embeddings if self.decoder is None else self.decoder[...]
        features = self.norm(activate("gelu", self.dense(hidden)))
        return vocabulary_logits(features, table, self.bias[...], self.dense.dtype)


class LongformerForMaskedLM(EncoderWithHead):
    """Predicts masked tokens. The arguments are those of `LongformerModel`."""

    def _add_head(self, rngs: nnx.Rngs) -> None:
        self.lm_head = LMHead(self.config, self.longformer.dtype, rngs)

    def __call__(
        self, input_ids: PerToken | None = None, *, logit_positions: PerToken | None = None, **arguments: Any
    ) -> HeadOutput:
        """Gives `logits` of shape `[batch, length, vocab_size]`.

        Args:
            input_ids: `[batch, length]`.
            logit_positions: `[batch, count]`. Computes the logits at these positions only, which saves most of the
                head's time and memory; they then have shape `[batch, count, vocab_size]`.
            **arguments: Those of `LongformerModel.__call__`.
        """
        out = self.longformer(input_ids, **arguments)
        hidden = out.last_hidden_state
        if logit_positions is not None:
            places = inputs.indices("logit_positions", logit_positions, hidden.shape[1], "Give positions in the input.")
            if len(places) != len(hidden):
                raise UsageError(f"logit_positions must have shape [{len(hidden)}, count], not {places.shape}.")
            hidden = jax.vmap(inputs.look_up)(hidden, places)
        return HeadOutput(self.lm_head(hidden, self.longformer.embeddings.word[...]), out.hidden_states, out.attentions)
