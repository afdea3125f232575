"""The encoder's token, position and type embeddings."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from longformer_jax.attention.sharding import gathered, require_automatic_axes, running_count
from longformer_jax.errors import UsageError
from longformer_jax.models import inputs
from longformer_jax.models.encoder_config import LongformerConfig
from longformer_jax.models.encoder_layer import layer_norm


class Embeddings(nnx.Module):
    def __init__(self, config: LongformerConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.word = new_table(config, config.vocab_size, rngs)
        self.position = None if config.max_length is None else new_table(config, config.max_position_embeddings, rngs)
        self.token_type = new_table(config, config.type_vocab_size, rngs)
        self.norm = layer_norm(config, rngs)

    def __call__(
        self, input_ids: Any, inputs_embeds: Any, token_type_ids: Any, position_ids: Any
    ) -> Float[Array, "batch length hidden"]:
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise UsageError("Pass either input_ids or inputs_embeds.")
        if input_ids is None:
            hidden = inputs.vectors("inputs_embeds", inputs_embeds, config.hidden_size).astype(jnp.float32)
        else:
            input_ids = inputs.token_ids("input_ids", input_ids, config.vocab_size)
            hidden = look_up_tokens(self.word[...], input_ids, config.pad_token_id)
        shape = hidden.shape[:2]
        if self.position is not None:
            hidden += look_up_tokens(
                self.position[...], self._position_ids(position_ids, input_ids, shape), config.pad_token_id
            )
        if token_type_ids is None:
            return self.norm(hidden + gathered(self.token_type[...])[0])
        cure = f"The model's type_vocab_size is {config.type_vocab_size}; leave them out for RoBERTa."
        types = inputs.indices("token_type_ids", token_type_ids, config.type_vocab_size, cure, shape)
        return self.norm(hidden + inputs.look_up(gathered(self.token_type[...]), types))

    def _position_ids(self, given: Any, input_ids: Array | None, shape: tuple[int, ...]) -> Array:
        config = self.config
        if given is not None:
            cure = f"A text's first token has position {config.first_position}."
            return inputs.indices("position_ids", given, config.max_position_embeddings, cure, shape)
        inputs.check_length(shape[1], config.max_length)
        if input_ids is None:
            return config.first_position + jnp.arange(shape[1])[None]
        # As in transformers, these follow the token ids and not the mask.
        real = input_ids != config.pad_token_id
        return config.pad_token_id + real * running_count(real)


def look_up_tokens(table: Array, ids: Array, pad_token_id: int) -> Array:
    """Padding's row gets no gradient, as in transformers."""
    require_automatic_axes(ids)
    rows = inputs.look_up(gathered(table), ids)
    return jnp.where((ids == pad_token_id)[..., None], lax.stop_gradient(rows), rows)


def new_table(config: LongformerConfig, rows: int, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(
        config.initializer_range * jax.random.normal(rngs.params(), (rows, config.hidden_size), jnp.float32)
    )
