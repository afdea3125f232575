"""The encoder's config, and how it reads and writes transformers' config.json."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Self

from longformer_jax.errors import UsageError, one_of, whole_number
from longformer_jax.models.activations import ACTIVATIONS
from longformer_jax.models.config import FORMAT_VERSION, BandedConfig, from_fields
from longformer_jax.models.pooling_config import POOLING_FIELDS, PoolingFields

logger = logging.getLogger(__name__)

SHORT_MODEL_TYPES = ("roberta", "xlm-roberta", "camembert", "bert")
PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")

# What a key that a config.json leaves out means to transformers, where that is not our default.
TRANSFORMERS_DEFAULTS = {
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongformerConfig(PoolingFields, BandedConfig):
    """The encoder's architecture. The defaults are those of longformer-base-4096.

    Attributes:
        attention_window: How many other tokens a token sees, half on each side: an even int, or one per layer.
        attention_dilation: The stride between them: an int, or one entry per layer, each an int or one per head.
        position_embedding_type: "absolute" (a learned table) or "rotary", which has no length limit.
        max_position_embeddings: The table's rows. The first `pad_token_id + 1` are reserved, as in transformers.
        source_max_length: Set by the converter: how many positions are the source model's own.
        num_labels: The outputs of a classification head: 2, or as many as `id2label` has.
        id2label: The labels' names, in order or by number.
        problem_type: How to read a sequence classifier's logits, in transformers' words.
        pooling_layers: Those with Poolingformer's second level. docs/poolingformer.md has the `pooling_` fields.
    """

    MODEL_TYPE = "longformer_jax"
    CAUSAL = False
    POSITION_TYPES = ("absolute", "rotary")

    vocab_size: int = 50265
    hidden_size: int = 768
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    position_embedding_type: str = "absolute"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    hidden_act: str = "gelu"
    max_position_embeddings: int = 4098
    type_vocab_size: int = 1
    pad_token_id: int = 1
    bos_token_id: int | None = 0
    eos_token_id: int | None = 2
    sep_token_id: int | None = 2
    tie_word_embeddings: bool = True
    source_max_length: int | None = None
    num_labels: Any = None
    id2label: Any = None
    problem_type: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for window in self.per_layer("attention_window"):
            if window % 2 or not window:
                raise UsageError(
                    f"attention_window must be even and above 0, not {window}: it counts both sides together."
                )
        self._check_pooling(self.num_hidden_layers)
        one_of("hidden_act", self.hidden_act, ACTIVATIONS)
        one_of("tie_word_embeddings", self.tie_word_embeddings, (True, False))
        self._store("type_vocab_size", whole_number("type_vocab_size", self.type_vocab_size, 1))
        self._store("pad_token_id", whole_number("pad_token_id", self.pad_token_id, 0))
        rows = whole_number("max_position_embeddings", self.max_position_embeddings, self.first_position + 1)
        self._store("max_position_embeddings", rows)
        for name in ("bos_token_id", "eos_token_id", "sep_token_id", "source_max_length"):
            if getattr(self, name) is not None:
                self._store(name, whole_number(name, getattr(self, name), 0))
        if self.pad_token_id >= self.vocab_size:
            raise UsageError(f"pad_token_id ({self.pad_token_id}) must be below vocab_size ({self.vocab_size}).")
        one_of("problem_type", self.problem_type, (None, *PROBLEM_TYPES))
        self._store("id2label", _label_names(self.id2label))
        counted = 2 if self.id2label is None else len(self.id2label)
        self._store(
            "num_labels", whole_number("num_labels", counted if self.num_labels is None else self.num_labels, 1)
        )
        if self.id2label is not None and self.num_labels != counted:
            raise UsageError(f"num_labels is {self.num_labels}, but id2label has {counted} names. Set one to None.")

    @property
    def first_position(self) -> int:
        """The position id of a text's first token."""
        return self.pad_token_id + 1

    @property
    def max_length(self) -> int | None:
        """The longest input, or None if there is no limit."""
        rotary = self.position_embedding_type == "rotary"
        return None if rotary else self.max_position_embeddings - self.first_position

    @property
    def label_names(self) -> tuple[str, ...]:
        """Those of `id2label`. Labels that have none, or only transformers' LABEL_0, go by their numbers."""
        numbers = tuple(map(str, range(self.num_labels)))
        return numbers if self.id2label in (None, tuple(f"LABEL_{number}" for number in numbers)) else self.id2label

    def to_dict(self) -> dict[str, Any]:
        if self.attention_dilation != 1 or self.position_embedding_type != "absolute" or self.pooling_layers:
            stored = super().to_dict()
        else:
            fields = dataclasses.asdict(self) | {"attention_window": list(self.per_layer("attention_window"))}
            for name in ("attention_dilation", "position_embedding_type", *POOLING_FIELDS):
                del fields[name]
            stored = {"model_type": "longformer", "format_version": FORMAT_VERSION, **fields}
        if stored.pop("id2label") is not None:
            stored["id2label"] = {str(number): name for number, name in enumerate(self.id2label)}
            stored["label2id"] = {name: number for number, name in enumerate(self.id2label)}
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], **overrides: Any) -> Self:
        kind = stored["model_type"]
        if is_short(stored):
            raise UsageError(
                f"The model is a {kind!r}, not a Longformer. Make it one with convert_roberta.py or lf.convert."
            )
        if kind not in (*LONG_MODEL_TYPES, *SHORT_MODEL_TYPES):
            raise UsageError(f"The model is a {kind!r}, not a Longformer encoder. Check the path.")
        if kind == "bert":
            raise UsageError(
                "The model is a BERT that other code made long, so its positions may count from 0 or from after the "
                "padding id. Convert the short BERT again with convert_roberta.py."
            )
        if "attention_dilation" in stored and "autoregressive" in stored:
            stored = _from_the_authors(stored)
        if overrides.get("id2label") is not None or stored.get("id2label"):
            stored = {**stored, "num_labels": None}
        if overrides.get("num_labels") not in (None, len(stored.get("id2label") or ())):
            stored = {**stored, "id2label": None}
        return from_fields(cls, TRANSFORMERS_DEFAULTS | dict(stored), overrides)


LONG_MODEL_TYPES = ("longformer", LongformerConfig.MODEL_TYPE)


def is_short(stored: Mapping[str, Any]) -> bool:
    """The authors' code saved its long models with RoBERTa's model_type, so the type alone does not tell."""
    return stored["model_type"] in SHORT_MODEL_TYPES and "attention_window" not in stored


def _label_names(given: Any) -> tuple[str, ...] | None:
    if isinstance(given, Mapping):
        by_number = {str(number): name for number, name in given.items()}
        if by_number.keys() != {str(number) for number in range(len(given))}:
            raise UsageError(f"id2label must number its labels from 0 with no gap, not {sorted(by_number)[:9]}.")
        given = [by_number[str(number)] for number in range(len(given))]
    if given is not None and not isinstance(given, list | tuple):
        raise UsageError(f"id2label must be a list of names, or a dict from numbers to names, not {given!r}.")
    return tuple(map(str, given)) if given else None


def _from_the_authors(stored: Mapping[str, Any]) -> dict[str, Any]:
    mode = stored.get("attention_mode")
    if stored["autoregressive"] or mode in ("n2", "sliding_chunks_no_overlap"):
        setting = "autoregressive" if stored["autoregressive"] else f"in attention_mode {mode!r}"
        raise UsageError(
            f"The model is {setting}, which is not a two-sided sliding window. "
            "To run it as one anyway, change that in its config.json."
        )
    if stored["model_type"] == "longformer" and stored.keys() & {"transformers_version", "sep_token_id"}:
        return {**stored, "attention_dilation": 1}  # transformers saved it, and only carried the authors' keys along
    given = stored.get("attention_window")
    sides = [whole_number("attention_window", side, 1) for side in (given if isinstance(given, list) else [given])]
    windows = [2 * side for side in sides] if isinstance(given, list) else 2 * sides[0]
    logger.warning("The config is the authors', whose windows count one side: doubling %s to %s.", given, windows)
    return {**stored, "attention_window": windows}
