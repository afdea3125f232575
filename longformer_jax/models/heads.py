"""The heads that any family's encoder can take. They hold transformers' tensors and give its logits."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from longformer_jax.attention.checks import PerToken
from longformer_jax.attention.dropout import row_keys
from longformer_jax.attention.inspection import AttentionWeights
from longformer_jax.errors import UsageError
from longformer_jax.layers import inputs
from longformer_jax.layers.config import EncoderConfig
from longformer_jax.layers.dense import (
    ACTIVATIONS,
    DType,
    HeadLinear,
    Linear,
    activate,
    layer_norm,
    look_up,
    new_table,
    vocabulary_logits,
)
from longformer_jax.layers.plan import Documents, Globals
from longformer_jax.models.pretrained import Pretrained

_GLOBAL_ARGUMENTS = ("global_attention_mask", "global_indices")
_PER_ROW_ARGUMENTS = ("attention_mask", "token_type_ids", "position_ids", "segment_ids", *_GLOBAL_ARGUMENTS)

Arguments = dict[str, Any]  # of the encoder's call


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EncoderOutput:
    last_hidden_state: Array  # [batch, length, hidden], in float32
    pooler_output: Array | None  # [batch, hidden]
    hidden_states: tuple[Array, ...] | None  # the embeddings, then each layer's output
    attentions: tuple[AttentionWeights, ...] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadOutput:
    logits: Array  # in float32
    hidden_states: tuple[Array, ...] | None
    attentions: tuple[AttentionWeights, ...] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SpanOutput:
    start_logits: Array  # [batch, length], in float32
    end_logits: Array
    hidden_states: tuple[Array, ...] | None
    attentions: tuple[AttentionWeights, ...] | None


class EncoderWithHead(Pretrained):
    """A family's class is `class ToyForMaskedLM(ForMaskedLM, encoder=ToyModel)`, with nothing in its body.

    The encoder is built and called as `LongformerModel` is, gives an `EncoderOutput`, and has `word_embeddings`. It is
    kept in the attribute that its table's `prefix` names. Given packed `documents`, a head that scores a whole text has
    an axis for them after the batch's.
    """

    ENCODER: ClassVar[Any]
    GLOBALS: ClassVar[Globals] = "none"
    _POOLS: ClassVar[bool] = False

    config: EncoderConfig

    def __init_subclass__(cls, encoder: type[Pretrained] | None = None, **options: bool) -> None:
        super().__init_subclass__(**options)
        if encoder is not None:
            cls.ENCODER, cls.CONFIG, cls.NAMES = encoder, encoder.CONFIG, encoder.NAMES
            cls.PER_TOKEN = (*encoder.PER_TOKEN, "lm_head.decoder", "lm_head.bias")

    def __init__(
        self,
        config: EncoderConfig,
        *,
        rngs: nnx.Rngs,
        dtype: DType = None,
        implementation: str | None = None,
        remat: bool = False,
        residual_dtype: DType = None,
    ) -> None:
        self.config, self.dtype = config, inputs.compute_dtype(dtype, implementation)
        options = {"dtype": dtype, "implementation": implementation, "remat": remat, "residual_dtype": residual_dtype}
        encoder = self.ENCODER(config, rngs=rngs, add_pooling_layer=self._POOLS, **options)
        setattr(self, self.NAMES.prefix.removesuffix("."), encoder)
        self._add_head(rngs)

    @property
    def backbone(self) -> Any:
        return getattr(self, self.NAMES.prefix.removesuffix("."))

    def _add_head(self, rngs: nnx.Rngs) -> None:
        raise NotImplementedError

    def _linear(self, outputs: int, rngs: nnx.Rngs) -> Linear:
        size, spread = self.config.hidden_size, self.config.initializer_range
        return HeadLinear(size, outputs, use_bias=True, spread=spread, dtype=self.dtype, rngs=rngs)

    def _drop(self, features: Array, dropout_key: Array | None, site: int = 0) -> Array:
        dropout = inputs.dropout_keys(dropout_key, len(features), jnp.arange(features.shape[1], dtype=jnp.int32))
        return dropout.at(self.config.num_hidden_layers + 1 + site).drop(features, self.config.hidden_dropout_prob)

    def _with_globals(self, input_ids: PerToken | None, arguments: Arguments, whose: str = "") -> Arguments:
        """Adds those of the model's plan, unless the caller has named some. A head with `whose` needs a pair's."""
        if _has_globals(arguments) or (input_ids is None) == (arguments.get("inputs_embeds") is None):
            return arguments
        # transformers finds them by counting separators, which fails on BERT's pairs and on a text that holds one.
        if whose and self.config.needs_global_tokens and (self.config.global_tokens != "special" or input_ids is None):
            raise UsageError(
                f"Pass global_attention_mask or global_indices to make {whose} tokens global. "
                "The tokenizer's sequence_ids() tells which they are."
            )
        given = (input_ids, arguments.get("inputs_embeds"), arguments.get("attention_mask"))
        return arguments | {"global_indices": inputs.planned_globals(self.config, *given, self.GLOBALS)}


class ForSequenceClassification(EncoderWithHead):
    """Scores a whole text or a pair, for `config.num_labels` labels."""

    GLOBALS = "first token"

    def _add_head(self, rngs: nnx.Rngs) -> None:
        dense, out_proj = self._linear(self.config.hidden_size, rngs), self._linear(self.config.num_labels, rngs)
        self.classifier = nnx.Dict(dense=dense, out_proj=out_proj)

    def __call__(self, input_ids: PerToken | None = None, **arguments: Any) -> HeadOutput:
        """Gives `logits` of shape `[batch, num_labels]`. The first real token is global by default."""
        out, key = self.backbone(input_ids, **self._with_globals(input_ids, arguments)), arguments.get("dropout_key")
        documents = arguments.get("documents")
        summary = self._summary(out, documents or arguments.get("attention_mask"), key)
        logits = self.classifier["out_proj"](self._drop(summary, key, site=1))
        return HeadOutput(logits if documents else logits[:, 0], out.hidden_states, out.attentions)

    def _summary(
        self, out: EncoderOutput, texts: PerToken | Documents | None, key: Array | None
    ) -> Float[Array, "batch texts hidden"]:
        first = self._drop(inputs.first_states(out.last_hidden_state, texts), key)
        return ACTIVATIONS[self.config.classifier_activation](self.classifier["dense"](first))


class ForTokenClassification(EncoderWithHead):
    """Scores each token, for `config.num_labels` labels."""

    def _add_head(self, rngs: nnx.Rngs) -> None:
        self.classifier = self._linear(self.config.num_labels, rngs)

    def __call__(self, input_ids: PerToken | None = None, **arguments: Any) -> HeadOutput:
        """Gives `logits` of shape `[batch, length, num_labels]`."""
        out = self.backbone(input_ids, **arguments)
        logits = self._token_logits(out.last_hidden_state, arguments.get("dropout_key"))
        return HeadOutput(logits, out.hidden_states, out.attentions)

    def _token_logits(self, hidden: Array, key: Array | None) -> Array:
        return self.classifier(self._drop(hidden, key))


class ForQuestionAnswering(EncoderWithHead):
    """Scores each token as the start and as the end of an answer."""

    GLOBALS = "first text"

    def _add_head(self, rngs: nnx.Rngs) -> None:
        self.qa_outputs = self._linear(2, rngs)

    def __call__(self, input_ids: PerToken | None = None, **arguments: Any) -> SpanOutput:
        """Gives `start_logits` and `end_logits`.

        The caller must make the question's tokens global, unless the config has `global_tokens`.
        """
        out = self.backbone(input_ids, **self._with_globals(input_ids, arguments, "the question's"))
        logits = self._token_logits(out.last_hidden_state, arguments.get("dropout_key"))
        return SpanOutput(logits[..., 0], logits[..., 1], out.hidden_states, out.attentions)

    def _token_logits(self, hidden: Array, key: Array | None) -> Array:
        return self.qa_outputs(hidden)


class ForMultipleChoice(EncoderWithHead):
    """Scores one sequence for each candidate answer."""

    GLOBALS = "second text"
    _POOLS = True

    def _add_head(self, rngs: nnx.Rngs) -> None:
        self.classifier = self._linear(1, rngs)

    def __call__(self, input_ids: PerToken | None = None, **arguments: Any) -> HeadOutput:
        """Gives `logits` of shape `[batch, choices]`.

        Every array has `[batch, choices]` in place of `[batch]`. The caller must make the question's and the
        candidate's tokens global, unless the config has `global_tokens`. `hidden_states` and `attentions` have
        `batch * choices` rows.
        """
        given = {name: arguments.get(name) for name in ("inputs_embeds", *_PER_ROW_ARGUMENTS)}
        (batch, choices), flat = _merge_choices({"input_ids": input_ids} | given)
        if (key := arguments.get("dropout_key")) is not None:
            key = flat["dropout_key"] = jax.vmap(lambda own: row_keys(own, choices))(row_keys(key, batch)).reshape(-1)
        ids = flat.pop("input_ids", None)
        out = self.backbone(ids, **self._with_globals(ids, arguments | flat, "the question's and the candidate's"))
        summary = self._summary(out, arguments.get("documents") or flat.get("attention_mask"), key)
        logits = self.classifier(self._drop(summary, key))
        return HeadOutput(logits.reshape(batch, -1), out.hidden_states, out.attentions)

    def _summary(
        self, out: EncoderOutput, texts: PerToken | Documents | None, key: Array | None
    ) -> Float[Array, "batch texts hidden"]:
        assert out.pooler_output is not None
        return out.pooler_output if isinstance(texts, Documents) else out.pooler_output[:, None]


def _has_globals(arguments: Arguments) -> bool:
    return any(arguments.get(name) is not None for name in _GLOBAL_ARGUMENTS)


def _merge_choices(given: Arguments) -> tuple[tuple[int, ...], Arguments]:
    """[batch, choices] and the arrays with those axes merged. Known values stay in NumPy, where they are checked."""
    leading, merged = None, {}
    for name, value in given.items():
        if value is None:
            continue
        try:
            array = value if isinstance(value, jax.Array) else np.asarray(value)
        except ValueError:
            raise UsageError(f"The rows of {name} differ in length. Pad them first.") from None
        leading = leading or array.shape[:2]
        if array.ndim != 3 + (name == "inputs_embeds") or array.shape[:2] != leading:
            raise UsageError(f"{name} has shape {array.shape}. Every input must start with [batch, choices].")
        merged[name] = array.reshape(leading[0] * leading[1], *array.shape[2:])
    if leading is None:
        raise UsageError("Pass either input_ids or inputs_embeds.")
    return leading, merged


class LMHead(nnx.Module):
    def __init__(
        self,
        config: EncoderConfig,
        dtype: DType,
        rngs: nnx.Rngs,
        activation: str = "gelu",
        biases: tuple[bool, bool, bool] = (True, True, True),
    ) -> None:
        """`biases` says whether the dense layer, the norm and the decoder have one."""
        size, spread, self.dtype, self.activation = config.word_size, config.initializer_range, dtype, activation
        self.dense = Linear(config.hidden_size, size, use_bias=biases[0], spread=spread, dtype=dtype, rngs=rngs)
        self.norm = layer_norm(config, rngs, size=size, use_bias=biases[1])
        self.decoder = None if config.tie_word_embeddings else new_table(config, config.vocab_size, rngs, size)
        self.bias = nnx.Param(jnp.zeros(config.vocab_size, jnp.float32)) if biases[2] else None

    def __call__(
        self, hidden: Float[Array, "batch length hidden"], word_embeddings: Float[Array, "vocabulary word"]
    ) -> Float[Array, "batch length vocabulary"]:
        table = word_embeddings if self.decoder is None else self.decoder[...]
        features = self.norm(activate(self.activation, self.dense(hidden)))
        return vocabulary_logits(features, table, jnp.zeros(()) if self.bias is None else self.bias[...], self.dtype)


class ForMaskedLM(EncoderWithHead):
    """Predicts masked tokens."""

    def _add_head(self, rngs: nnx.Rngs) -> None:
        self.lm_head = LMHead(self.config, self.dtype, rngs)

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
        out = self.backbone(input_ids, **arguments)
        hidden = out.last_hidden_state
        if logit_positions is not None:
            places = inputs.indices("logit_positions", logit_positions, hidden.shape[1], "Give positions in the input.")
            if len(places) != len(hidden):
                raise UsageError(f"logit_positions must have shape [{len(hidden)}, count], not {places.shape}.")
            hidden = jax.vmap(look_up)(hidden, places)
        return HeadOutput(self.lm_head(hidden, self.backbone.word_embeddings), out.hidden_states, out.attentions)
