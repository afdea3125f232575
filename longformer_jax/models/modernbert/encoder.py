"""The ModernBERT encoder: its layers, the whole, and its heads."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from longformer_jax.attention.checks import PerToken
from longformer_jax.attention.inspection import explained
from longformer_jax.devices.sharding import by_token
from longformer_jax.errors import UsageError
from longformer_jax.layers import inputs
from longformer_jax.layers.dense import DType, Linear, activate, layer_norm, look_up_tokens, named_dtype, new_table
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.layers.plan import Documents
from longformer_jax.layers.self_attention import Context, SelfAttention, call_layers
from longformer_jax.models import heads
from longformer_jax.models.heads import EncoderOutput
from longformer_jax.models.modernbert.config import FULL, NAMES, ModernBertConfig
from longformer_jax.models.pretrained import Pretrained


class ModernBertLayer(nnx.Module):
    """Pre-LN, with a gated feed-forward layer. The first layer reads the embeddings' own norm."""

    def __init__(
        self, config: ModernBertConfig, number: int, *, dtype: DType, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        size, wide, is_full = config.hidden_size, config.intermediate_size, config.types[number] == FULL
        linear = functools.partial(Linear, spread=config.initializer_range, dtype=dtype, rngs=rngs)
        self.config, self.has_global_tokens = config, is_full and config.needs_global_tokens
        self.attention_norm = layer_norm(config, rngs, use_bias=config.norm_bias) if number else None
        self.attention = SelfAttention(
            config,
            config.bands[number],
            dtype=dtype,
            implementation=implementation,
            rngs=rngs,
            use_bias=config.attention_bias,
            rope_theta=config.global_rope_theta if is_full else config.local_rope_theta,
        )
        self.attention_output = linear(size, size, use_bias=config.attention_bias)
        self.mlp_norm = layer_norm(config, rngs, use_bias=config.norm_bias)
        self.intermediate = linear(size, 2 * wide, use_bias=config.mlp_bias)
        self.output = linear(wide, size, use_bias=config.mlp_bias)

    def __call__(
        self, hidden: Float[Array, "batch length hidden"], context: Context, dropout: DropoutKeys
    ) -> Float[Array, "batch length hidden"]:
        config = self.config
        with jax.named_scope("attention"):
            normed = hidden if self.attention_norm is None else self.attention_norm(hidden)
            own = context if self.has_global_tokens else context._replace(global_indices=None)
            weights = getattr(self.attention, "attention_weights", None)  # a user's module may have that
            attended = explained(self.attention(normed, own, dropout.at(0)), weights and (lambda: weights(normed, own)))
            hidden += dropout.at(1).drop(self.attention_output(attended), config.attention_dropout)
        with jax.named_scope("feed_forward"):
            wide, gate = jnp.split(self.intermediate(self.mlp_norm(hidden)), 2, axis=-1)
            gated = dropout.at(2).drop(activate(config.hidden_activation, wide) * gate, config.mlp_dropout)
            return by_token(hidden + self.output(gated))


class ModernBertModel(Pretrained):
    """ModernBERT without a head. It is built and called as `LongformerModel` is, and has no pooler.

    Its hidden states stay float32 whatever `residual_dtype` is, as no norm comes between one layer's sum and the next.

    Example:
        >>> import longformer_jax as lf
        >>> from flax import nnx
        >>> config = lf.ModernBertConfig(vocab_size=99, pad_token_id=0, hidden_size=48, num_hidden_layers=2)
        >>> lf.ModernBertModel(config, rngs=nnx.Rngs(0))([[1, 7, 8, 2]]).last_hidden_state.shape
        (1, 4, 48)
    """

    CONFIG = ModernBertConfig
    NAMES = NAMES
    PER_TOKEN = ("words",)

    config: ModernBertConfig

    def __init__(
        self,
        config: ModernBertConfig,
        *,
        rngs: nnx.Rngs,
        dtype: DType = None,
        implementation: str | None = None,
        remat: bool = False,
        residual_dtype: DType = None,
        add_pooling_layer: bool = False,
    ) -> None:
        self.config, self.dtype, self.remat = config, inputs.compute_dtype(dtype, implementation), remat
        named_dtype("residual_dtype", residual_dtype, ("float32", "bfloat16"))
        self.words = new_table(config, config.vocab_size, rngs)
        self.embedding_norm = layer_norm(config, rngs, use_bias=config.norm_bias)
        layer = functools.partial(ModernBertLayer, config, dtype=self.dtype, implementation=implementation, rngs=rngs)
        self.layers = nnx.List([layer(n) for n in range(config.num_hidden_layers)])
        self.final_norm = layer_norm(config, rngs, use_bias=config.norm_bias)

    @property
    def word_embeddings(self) -> Array:
        return self.words[...]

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
        """Encodes a batch. It has no use for `token_type_ids`, nor for global tokens without `attention_window`."""
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise UsageError("Pass either input_ids or inputs_embeds.")
        with jax.named_scope("embeddings"):
            if input_ids is None:
                hidden = inputs.vectors("inputs_embeds", inputs_embeds, config.hidden_size).astype(jnp.float32)
            else:
                ids = inputs.token_ids("input_ids", input_ids, config.vocab_size)
                hidden = look_up_tokens(self.word_embeddings, ids, config.pad_token_id)
        is_unnamed = global_attention_mask is None and global_indices is None
        if is_unnamed and config.needs_global_tokens and config.global_tokens != "none":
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
        )
        dropout = inputs.dropout_keys(dropout_key, len(hidden), context.positions)
        hidden = by_token(dropout.at(0).drop(self.embedding_norm(hidden), config.embedding_dropout))
        own_dropouts = dropout.for_layers(1, len(self.layers), sites=3, heads=config.num_attention_heads)
        options = {"remat": self.remat, "keep_all": output_hidden_states, "with_weights": output_attentions}
        states, attentions = call_layers(list(self.layers), hidden, [(context, x) for x in own_dropouts], **options)
        last = self.final_norm(states[-1])
        return EncoderOutput(
            last,
            None,
            (*states[:-1], last) if output_hidden_states else None,
            attentions,
        )


class PredictionHead(nnx.Module):
    """What every head starts with. Pretraining has trained it."""

    def __init__(self, config: ModernBertConfig, dtype: DType, rngs: nnx.Rngs) -> None:
        size, spread, self.config = config.hidden_size, config.initializer_range, config
        self.dense = Linear(size, size, use_bias=config.classifier_bias, spread=spread, dtype=dtype, rngs=rngs)
        self.norm = layer_norm(config, rngs, use_bias=config.norm_bias)

    def __call__(self, hidden: Array) -> Array:
        return self.norm(activate(self.config.classifier_activation, self.dense(hidden)))

    def pooled(self, hidden: Array, texts: PerToken | Documents | None) -> Float[Array, "batch texts hidden"]:
        if self.config.classifier_pooling == "cls":
            return self(inputs.first_states(hidden, texts))
        if isinstance(texts, Documents):
            real = texts.members(hidden.shape[1])
        else:
            real = (jnp.ones(hidden.shape[:2], bool) if texts is None else jnp.asarray(texts) != 0)[:, None]
        return self(inputs.weighted_sums(hidden, real) / jnp.maximum(1, real.sum(axis=2, keepdims=True)))


class ModernBertForMaskedLM(heads.ForMaskedLM, encoder=ModernBertModel):
    """Predicts masked tokens. The arguments are those of `ModernBertModel`."""

    config: ModernBertConfig

    def _add_head(self, rngs: nnx.Rngs) -> None:
        config = self.config
        biases = (config.classifier_bias, config.norm_bias, config.decoder_bias)
        self.lm_head = heads.LMHead(config, self.dtype, rngs, config.classifier_activation, biases)


class ModernBertForSequenceClassification(heads.ForSequenceClassification, encoder=ModernBertModel):
    """Scores a whole text or a pair, for `config.num_labels` labels. The arguments are those of `ModernBertModel`."""

    config: ModernBertConfig

    def _add_head(self, rngs: nnx.Rngs) -> None:
        self.head = PredictionHead(self.config, self.dtype, rngs)
        self.classifier = nnx.Dict(out_proj=self._linear(self.config.num_labels, rngs))

    def _summary(self, out: EncoderOutput, texts: PerToken | Documents | None, key: Array | None) -> Array:
        return self.head.pooled(out.last_hidden_state, texts)


class ModernBertForTokenClassification(heads.ForTokenClassification, encoder=ModernBertModel):
    """Scores each token, for `config.num_labels` labels. The arguments are those of `ModernBertModel`."""

    config: ModernBertConfig

    def _add_head(self, rngs: nnx.Rngs) -> None:
        self.head = PredictionHead(self.config, self.dtype, rngs)
        self.classifier = self._linear(self.config.num_labels, rngs)

    def _token_logits(self, hidden: Array, key: Array | None) -> Array:
        return self.classifier(self._drop(self.head(hidden), key))


class ModernBertForQuestionAnswering(heads.ForQuestionAnswering, encoder=ModernBertModel):
    """Scores each token as the start and as the end of an answer. The arguments are those of `ModernBertModel`."""

    config: ModernBertConfig

    def _add_head(self, rngs: nnx.Rngs) -> None:
        self.head, self.classifier = PredictionHead(self.config, self.dtype, rngs), self._linear(2, rngs)

    def _token_logits(self, hidden: Array, key: Array | None) -> Array:
        return self.classifier(self._drop(self.head(hidden), key))


class ModernBertForMultipleChoice(heads.ForMultipleChoice, encoder=ModernBertModel):
    """Scores one sequence for each candidate answer. The arguments are those of `ModernBertModel`."""

    config: ModernBertConfig

    def _add_head(self, rngs: nnx.Rngs) -> None:
        self.head, self.classifier = PredictionHead(self.config, self.dtype, rngs), self._linear(1, rngs)

    def _summary(self, out: EncoderOutput, texts: PerToken | Documents | None, key: Array | None) -> Array:
        return self.head.pooled(out.last_hidden_state, texts)
