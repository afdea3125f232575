"""The Longformer encoder: its embeddings, its attention, its layers and the whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from longformer_jax.attention.checks import PerToken
from longformer_jax.attention.inspection import AttentionWeights, explained, noted
from longformer_jax.devices.sharding import by_token, gathered, running_count
from longformer_jax.errors import UsageError, whole_number
from longformer_jax.layers import inputs
from longformer_jax.layers.dense import (
    ACTIVATIONS,
    DType,
    Linear,
    activate,
    layer_norm,
    look_up,
    look_up_tokens,
    named_dtype,
    new_table,
)
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.layers.plan import Documents
from longformer_jax.layers.self_attention import Context, SelfAttention, call_layers
from longformer_jax.models import heads
from longformer_jax.models.heads import EncoderOutput
from longformer_jax.models.longformer.config import LongformerConfig
from longformer_jax.models.longformer.names import NAMES
from longformer_jax.models.longformer.pooling import PooledAttention
from longformer_jax.models.pretrained import Pretrained


class Embeddings(nnx.Module):
    def __init__(self, config: LongformerConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        table = functools.partial(new_table, config, rngs=rngs, size=config.word_size)
        self.word = table(config.vocab_size)
        self.position = None if config.max_length is None else table(config.max_position_embeddings)
        self.token_type = table(config.type_vocab_size)
        self.norm = layer_norm(config, rngs, size=config.word_size)

    def words(self, input_ids: PerToken | None, inputs_embeds: ArrayLike | None) -> Float[Array, "batch length word"]:
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise UsageError("Pass either input_ids or inputs_embeds.")
        if input_ids is None:
            return inputs.vectors("inputs_embeds", inputs_embeds, config.word_size).astype(jnp.float32)
        ids = inputs.token_ids("input_ids", input_ids, config.vocab_size)
        return look_up_tokens(self.word[...], ids, config.pad_token_id)

    def __call__(
        self, hidden: Float[Array, "batch length word"], token_type_ids: PerToken | None, position_ids: PerToken | None
    ) -> Float[Array, "batch length word"]:
        """Adds positions and token types to the words' vectors."""
        config, shape = self.config, hidden.shape[:2]
        if self.position is not None:
            cure = f"A text's first token has position {config.first_position}."
            positions = inputs.indices("position_ids", position_ids, config.max_position_embeddings, cure, shape)
            hidden += look_up_tokens(self.position[...], positions, config.pad_token_id)
        if token_type_ids is None:
            return self.norm(hidden + gathered(self.token_type[...])[0])
        cure = f"The model's type_vocab_size is {config.type_vocab_size}; leave them out for RoBERTa."
        types = inputs.indices("token_type_ids", token_type_ids, config.type_vocab_size, cure, shape)
        return self.norm(hidden + look_up(gathered(self.token_type[...]), types))


def _position_ids(
    config: LongformerConfig, input_ids: PerToken | None, context: Context, documents: Documents | None
) -> Array:
    """Those of a call that gives none."""
    length = len(context.positions)
    ids = None if input_ids is None else jnp.asarray(input_ids)
    real = None if ids is None else ids != config.pad_token_id
    mask = context.attention_mask
    if documents is not None:
        offsets = documents.offsets(length)
    else:
        inputs.check_length(length, config.max_length)
        # As in transformers, these follow the token ids. The mask only tells where the text starts.
        counted = None if mask is None else inputs.has_begun(mask)
        if real is not None:
            counted = real if counted is None else real & counted
        offsets = context.positions[None] if counted is None else jnp.maximum(0, running_count(counted) - 1)
    is_dense = bool(context.reach.dense) if context.is_dense is None else context.is_dense
    is_text = real if mask is None else (mask != 0) & (True if real is None else real)
    positions = config.input_plan.position_ids(ids, offsets, is_text, is_dense)
    return positions if real is None else jnp.where(real, positions, config.pad_token_id)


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
        dtype: DType = None,
        implementation: str | None = None,
    ) -> None:
        if whole_number("layer_id", layer_id, 0) >= config.num_hidden_layers:
            raise UsageError(f"layer_id is {layer_id}, but the layers run from 0 to {config.num_hidden_layers - 1}.")
        dtype = inputs.compute_dtype(dtype, implementation)
        super().__init__(
            config,
            config.bands[layer_id],
            dtype=dtype,
            implementation=implementation,
            rngs=rngs,
            global_projections=True,
            distance_buckets=config.relative_attention_num_buckets,
        )
        self.pooled = PooledAttention(config, dtype=dtype, rngs=rngs) if layer_id in config.pooling_layers else None

    def __call__(  # type: ignore[override]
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
        return self._both_levels(hidden, context, inputs.dropout_keys(dropout_key, len(hidden), context.positions))

    def _both_levels(
        self, hidden: Array, context: Context, dropout: DropoutKeys
    ) -> Float[Array, "batch length hidden"]:
        out, _ = self.attend(hidden, context, dropout, None)
        if self.pooled is not None:
            out += self.pooled(hidden if self.pooled.config.pooling_mix else out, self, context, dropout.at(0))
        return noted(out, lambda: self.weights(hidden, context))

    def attention_weights(self, hidden_states: ArrayLike, **arguments: Any) -> AttentionWeights:
        """The weights that a call with these arguments uses, before dropout. A second level is not among them."""
        return self.weights(*self._checked(hidden_states, **arguments))

    def _checked(self, hidden_states: ArrayLike, **arguments: Any) -> tuple[Array, Context]:
        hidden = inputs.vectors("hidden_states", hidden_states, self.config.hidden_size)
        if arguments.get("position_ids") is not None and self.config.position_embedding_type != "rotary":
            raise UsageError("This layer has no use for position_ids. Set position_embedding_type='rotary'.")
        plan = cast(LongformerConfig, self.config).input_plan
        return hidden, inputs.encoder_context((hidden.shape[0], hidden.shape[1]), plan=plan, **arguments)


_OWN_CALL, _OWN_WEIGHTS = LongformerSelfAttention.__call__, LongformerSelfAttention.attention_weights


class EncoderLayer(nnx.Module):
    """Post-LN, as in BERT."""

    def __init__(
        self,
        config: LongformerConfig,
        number: int,
        *,
        dtype: DType,
        implementation: str | None,
        rngs: nnx.Rngs,
        residual_dtype: DType = None,
        activation_dropout: float = 0.0,
    ) -> None:
        size, wide = config.hidden_size, config.intermediate_size
        linear = functools.partial(Linear, use_bias=True, spread=config.initializer_range, dtype=dtype, rngs=rngs)
        self.dropout_rate, self.activation = config.hidden_dropout_prob, config.hidden_act
        self.activation_dropout, self.is_rotary = activation_dropout, config.position_embedding_type == "rotary"
        self.attention = LongformerSelfAttention(config, number, dtype=dtype, implementation=implementation, rngs=rngs)
        self.attention_output = linear(size, size)
        self.attention_norm = layer_norm(config, rngs, residual_dtype)
        self.intermediate = linear(size, wide)
        self.output = linear(wide, size)
        self.output_norm = layer_norm(config, rngs, residual_dtype)

    def __call__(
        self, hidden: Float[Array, "batch length hidden"], context: Context, dropout: DropoutKeys
    ) -> Float[Array, "batch length hidden"]:
        with jax.named_scope("attention"):
            attended = self.attention_output(self._attend(hidden, context, dropout.at(0)))
            hidden = self.attention_norm(hidden + dropout.at(1).drop(attended, self.dropout_rate))
        with jax.named_scope("feed_forward"):
            wide = dropout.at(3).drop(activate(self.activation, self.intermediate(hidden)), self.activation_dropout)
            return by_token(self.output_norm(hidden + dropout.at(2).drop(self.output(wide), self.dropout_rate)))

    def _attend(self, hidden: Array, context: Context, dropout: DropoutKeys) -> Array:
        given = {name: getattr(context, name) for name in ("attention_mask", "segment_ids", "global_indices")}
        given |= {"position_ids": context.position_ids} if self.is_rotary else {}
        if type(self.attention).__call__ is _OWN_CALL:  # the same result, from the seeds that are drawn already
            out = self.attention._both_levels(hidden, context, dropout)
        else:
            out = self.attention(hidden, **given, dropout_key=dropout.keys)
        has_its_own = getattr(type(self.attention), "attention_weights", _OWN_WEIGHTS) is not _OWN_WEIGHTS
        return explained(out, (lambda: self.attention.attention_weights(hidden, **given)) if has_its_own else None)


def run_layers(
    layers: Sequence[Callable[..., Array]],
    hidden: Array,
    context: Context,
    dropout: DropoutKeys,
    *,
    head_count: int,
    **options: bool,
) -> tuple[list[Array], tuple[AttentionWeights, ...] | None]:
    """As `call_layers`, with the outputs in float32."""
    arguments = [(context, own) for own in dropout.for_layers(1, len(layers), sites=4, heads=head_count)]
    states, weights = call_layers(layers, by_token(hidden), arguments, **options)
    return [state.astype(jnp.float32) for state in states], weights


class LongformerModel(Pretrained):
    """The encoder without a head.

    Args:
        config: The architecture.
        rngs: Draws the initial weights. The model keeps no random state.
        dtype: The dtype of matmuls; float32 by default. Weights and outputs stay float32.
        implementation: The attention back end, as in `banded_attention`.
        remat: Recompute each layer in the backward pass instead of keeping its activations.
        residual_dtype: The dtype of the hidden states inside the layers. By default bfloat16 if the matmuls are,
            and otherwise float32.
        add_pooling_layer: Whether to have BERT's pooler, which gives `pooler_output`.

    Example:
        >>> import longformer_jax as lf
        >>> from flax import nnx
        >>> config = lf.LongformerConfig(vocab_size=99, hidden_size=48, num_hidden_layers=2, attention_window=(4, 8))
        >>> lf.LongformerModel(config, rngs=nnx.Rngs(0))([[0, 7, 8, 2]], global_indices=[[0]]).last_hidden_state.shape
        (1, 4, 48)
    """

    CONFIG = LongformerConfig
    NAMES = NAMES
    PER_TOKEN = ("embeddings.word",)

    config: LongformerConfig

    def __init__(
        self,
        config: LongformerConfig,
        *,
        rngs: nnx.Rngs,
        dtype: DType = None,
        implementation: str | None = None,
        remat: bool = False,
        residual_dtype: DType = None,
        add_pooling_layer: bool = True,
    ) -> None:
        dtype = inputs.compute_dtype(dtype, implementation)
        self.config, self.dtype, self.remat = config, dtype, remat
        residual_dtype = "bfloat16" if residual_dtype is None and dtype == jnp.bfloat16 else residual_dtype
        self.residual_dtype = named_dtype("residual_dtype", residual_dtype, ("float32", "bfloat16"))
        self.embeddings = Embeddings(config, rngs)
        layer = functools.partial(EncoderLayer, config, dtype=dtype, implementation=implementation, rngs=rngs)
        self.layers = nnx.List([layer(n, residual_dtype=residual_dtype) for n in range(config.num_hidden_layers)])
        linear = functools.partial(Linear, use_bias=True, spread=config.initializer_range, dtype=dtype, rngs=rngs)
        self.pooler = linear(config.hidden_size, config.hidden_size) if add_pooling_layer else None
        self.widening = linear(config.word_size, config.hidden_size) if config.embedding_size else None

    @property
    def word_embeddings(self) -> Array:
        return self.embeddings.word[...]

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
        documents: Documents | None = None,
    ) -> EncoderOutput:
        """Encodes a batch. An id out of range, or too many global tokens, is an error, and gives NaN under `jit`.

        Args:
            input_ids: `[batch, length]`.
            attention_mask: `[batch, length]`, 1 at real tokens and 0 at padding.
            token_type_ids: `[batch, length]`; zeros by default.
            position_ids: `[batch, length]`. By default, tokens other than padding count from `pad_token_id + 1`.
            segment_ids: `[batch, length]`. Tokens see only their own segment.
            global_attention_mask: `[batch, length]`, 1 at global tokens. Padding is never global. Without it or
                `global_indices`, the config's `global_tokens` says which they are.
            global_indices: In place of that mask, `[batch, globals]` positions; -1 marks an unused entry.
            max_global_tokens: The most that a row of the mask may have. Needed under `jit`.
            inputs_embeds: `[batch, length, hidden_size]`, in place of `input_ids`.
            dropout_key: One PRNG key, or one per row. Without it there is no dropout.
            output_hidden_states: Also give the embeddings and every layer's output.
            output_attentions: Also give every layer's `AttentionWeights`.
            documents: Private. The tasks' packed rows, in which the plan and the heads take each document by itself.
        """
        config, hidden = self.config, self.embeddings.words(input_ids, inputs_embeds)
        if config.global_tokens != "none" and global_attention_mask is None and global_indices is None:
            global_indices = inputs.planned_globals(config, input_ids, inputs_embeds, attention_mask)
        context = inputs.encoder_context(
            (hidden.shape[0], hidden.shape[1]),
            attention_mask=attention_mask,
            segment_ids=segment_ids,
            position_ids=position_ids,
            global_attention_mask=global_attention_mask,
            global_indices=global_indices,
            max_global_tokens=max_global_tokens,
            documents=documents,
            plan=config.input_plan,
        )
        with jax.named_scope("embeddings"):
            if position_ids is None and config.max_length is not None:
                position_ids = _position_ids(config, input_ids, context, documents)
            hidden = self.embeddings(hidden, token_type_ids, position_ids)
        dropout = inputs.dropout_keys(dropout_key, len(hidden), context.positions)
        hidden = dropout.at(0).drop(hidden, self.config.hidden_dropout_prob)
        hidden = (hidden if self.widening is None else self.widening(hidden)).astype(self.residual_dtype)
        options = {"remat": self.remat, "keep_all": output_hidden_states, "with_weights": output_attentions}
        count = self.config.num_attention_heads
        states, attentions = run_layers(list(self.layers), hidden, context, dropout, head_count=count, **options)
        first = inputs.first_states(states[-1], documents or context.attention_mask)
        first = first if documents else first[:, 0]
        activation = ACTIVATIONS[self.config.classifier_activation]
        return EncoderOutput(
            states[-1],
            None if self.pooler is None else activation(self.pooler(first).astype(jnp.float32)),
            tuple(states) if output_hidden_states else None,
            attentions,
        )


class LongformerForMaskedLM(heads.ForMaskedLM, encoder=LongformerModel):
    """Predicts masked tokens. The arguments are those of `LongformerModel`."""


class LongformerForSequenceClassification(heads.ForSequenceClassification, encoder=LongformerModel):
    """Scores a whole text, for `config.num_labels` labels. The arguments are those of `LongformerModel`."""


class LongformerForTokenClassification(heads.ForTokenClassification, encoder=LongformerModel):
    """Scores each token, for `config.num_labels` labels. The arguments are those of `LongformerModel`."""


class LongformerForQuestionAnswering(heads.ForQuestionAnswering, encoder=LongformerModel):
    """Scores each token as the start and as the end of an answer. The arguments are those of `LongformerModel`."""


class LongformerForMultipleChoice(heads.ForMultipleChoice, encoder=LongformerModel):
    """Scores one sequence for each candidate answer. The arguments are those of `LongformerModel`."""
