"""The encoder's config, and how it reads and writes transformers' config.json."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from longformer_jax.attention.band import Band
from longformer_jax.errors import UsageError, one_of, whole_number
from longformer_jax.files import Json, JsonDict
from longformer_jax.layers.config import FORMAT_VERSION, BandedConfig, EncoderConfig, from_fields
from longformer_jax.layers.dense import ACTIVATIONS
from longformer_jax.layers.plan import InputPlan, Restarts
from longformer_jax.models.longformer.restarts import with_restarts
from longformer_jax.weights.folder import Source

logger = logging.getLogger(__name__)

_BAD_RESTARTS = "restarts is damaged, or does not fit into the table. Set it to None, or convert again."
POOLING_METHODS = ("mean", "max", "ldconv", "mean_ldconv")


SHORT_MODEL_TYPES = ("roberta", "xlm-roberta", "camembert", "bert", "distilbert", "electra", "mpnet")

_BEYOND_TRANSFORMERS = ("classifier_activation", "embedding_size", "relative_attention_num_buckets")


# What a key that a config.json leaves out means to transformers, where that is not our default.
TRANSFORMERS_DEFAULTS = {
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolingFields:
    """The defaults are the paper's.

    Attributes:
        pooling_layers: The layers that have a second level, counted from 0. "auto" takes a quarter of them.
        pooling_window: How far that level reaches, both sides together.
        pooling_kernel: How many tokens make one pool.
        pooling_stride: The distance between the pools that a query sees.
        pooling_method: "mean", "max", "ldconv" or "mean_ldconv".
        pooling_mix: The second level reads the layer's input, and not the first level's output.
        pooling_shares_weights: The second level uses the first one's projections.
    """

    pooling_layers: Any = ()
    pooling_window: int = 1024
    pooling_kernel: int = 5
    pooling_stride: int = 4
    pooling_method: str = "ldconv"
    pooling_mix: bool = False
    pooling_shares_weights: bool = False

    def pooling_fields(self) -> JsonDict:
        return {name: getattr(self, name) for name in POOLING_FIELDS}

    def pooling_band(self, heads: int) -> Band:
        """Over pools by their first token: those that lie wholly inside the window."""
        reach, stride = self.pooling_window // 2, self.pooling_stride
        return Band(reach // stride, (reach + 1 - self.pooling_kernel) // stride, (stride,) * heads, causal=False)

    def _check_pooling(self, layer_count: int) -> None:
        for name in ("pooling_window", "pooling_kernel", "pooling_stride"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        one_of("pooling_method", self.pooling_method, POOLING_METHODS)
        one_of("pooling_mix", self.pooling_mix, (True, False))
        one_of("pooling_shares_weights", self.pooling_shares_weights, (True, False))
        if self.pooling_window % (2 * self.pooling_stride) or self.pooling_window < 2 * (self.pooling_kernel - 1):
            raise UsageError(
                f"pooling_window ({self.pooling_window}) counts both sides together. Make each a multiple of "
                f"pooling_stride ({self.pooling_stride}), and at least pooling_kernel - 1 ({self.pooling_kernel - 1})."
            )
        object.__setattr__(self, "pooling_layers", _layers(self.pooling_layers, layer_count))


POOLING_FIELDS = tuple(field.name for field in dataclasses.fields(PoolingFields))


def _layers(given: object, count: int) -> tuple[int, ...]:
    if isinstance(given, str):
        one_of("pooling_layers", given, ("auto",))
        first = count * 14 // 24  # the paper takes the 15th to 20th of 24
        return tuple(range(first, first + max(1, round(count / 4))))
    layers = {whole_number("pooling_layers", x, 0) for x in (given if isinstance(given, Sequence) else (given,))}
    if max(layers, default=0) >= count:
        raise UsageError(f"pooling_layers has {max(layers)}, but the layers run from 0 to {count - 1}.")
    return tuple(sorted(layers))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongformerConfig(PoolingFields, EncoderConfig):
    """The encoder's architecture. The defaults are those of longformer-base-4096.

    Attributes:
        attention_window: How many other tokens a token sees, half on each side: an even int, or one per layer.
        attention_dilation: The stride between them: an int, or one entry per layer, each an int or one per head.
        position_embedding_type: "absolute" (a learned table) or "rotary", which has no length limit.
        rope_theta: The base of the rotary positions' wavelengths.
        attn_logit_softcapping: The soft cap on every score, or None.
        attention_sinks: Whether each layer learns a sink for each head.
        max_position_embeddings: The table's rows. The first `pad_token_id + 1` are reserved, as in transformers.
        source_max_length: Set by the converter: how many positions are the source model's own.
        moved_positions: Set by the converter: how many more of the source's position rows end the table.
        restarts: Set by the converter: where a long text's positions start again. None runs on through the table.
        num_labels: The outputs of a classification head: 2, or as many as `id2label` has.
        id2label: The labels' names, in order or by number.
        problem_type: How to read a sequence classifier's logits, in transformers' words.
        global_tokens: Which are global in a call that names none: "none", "first", or "special" for the first token
            and the separators. A head that reads a pair then adds one of its texts, as docs/converting.md says.
        dense_length: Set by the converter: a text of up to this length gets full attention. None turns that off.
        classifier_activation: Of the sequence classifier and the pooler. DistilBERT's is "relu" and ELECTRA's "gelu".
        embedding_size: Of the embeddings, where they are narrower than the layers, as ELECTRA's may be.
        relative_attention_num_buckets: Adds MPNet's learned bias for the distance between two tokens.
        pooling_layers: Those with Poolingformer's second level. `PoolingFields` has the other `pooling_` fields.
    """

    MODEL_TYPE = "longformer_jax"
    TORCH_CONFIG = "LongformerJaxConfig"
    PACKS = True
    LATER_FIELDS: ClassVar = {
        **EncoderConfig.LATER_FIELDS,
        **dict.fromkeys(("moved_positions", *_BEYOND_TRANSFORMERS), 2),
        "restarts": 3,
    }

    position_embedding_type: str = "absolute"
    hidden_act: str = "gelu"
    max_position_embeddings: int = 4098
    bos_token_id: int | None = 0
    eos_token_id: int | None = 2
    sep_token_id: int | None = 2
    source_max_length: int | None = None
    moved_positions: int = 0
    restarts: Restarts | None = None
    embedding_size: int | None = None
    relative_attention_num_buckets: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for window in self.per_layer("attention_window"):
            if window % 2 or not window:
                raise UsageError(
                    f"attention_window must be even and above 0, not {window}: it counts both sides together."
                )
        self._check_pooling(self.num_hidden_layers)
        one_of("hidden_act", self.hidden_act, ACTIVATIONS)
        one_of("classifier_activation", self.classifier_activation, ACTIVATIONS)
        for name, least in (("embedding_size", 1), ("relative_attention_num_buckets", 32)):
            if getattr(self, name) is not None:
                self._store(name, whole_number(name, getattr(self, name), least))
        rows = whole_number("max_position_embeddings", self.max_position_embeddings, self.first_position + 1)
        self._store("max_position_embeddings", rows)
        for name in ("bos_token_id", "eos_token_id", "sep_token_id", "source_max_length"):
            if getattr(self, name) is not None:
                self._store(name, whole_number(name, getattr(self, name), 0))
        self._store("moved_positions", whole_number("moved_positions", self.moved_positions, 0))
        if self.moved_positions and (self.source_max_length or rows) + self.moved_positions > (self.max_length or 0):
            raise UsageError("moved_positions and source_max_length do not fit into the table. Set the first to 0.")
        if (own := self.restarts) and not (
            0 <= own.first <= own.end - own.FEWEST and own.end <= (self.max_length or 0)
        ):
            raise UsageError(_BAD_RESTARTS)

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
    def input_plan(self) -> InputPlan:
        if self.max_length is None:
            return super().input_plan
        return dataclasses.replace(
            super().input_plan,
            first_position=self.first_position,
            moved_from=self.source_max_length or 0,
            moved_to=self.max_length - self.moved_positions,
            moved=self.moved_positions,
            restarts=self.restarts,
        )

    @property
    def word_size(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def beyond_transformers(self) -> list[str]:
        """What the model has that transformers' Longformer lacks."""
        features = {
            "rule for global tokens": self.global_tokens != "none",
            "positions that start again": self.restarts,
            "full attention on short text": self.dense_length,
            "second level": self.pooling_layers,
            "dilation": self.attention_dilation != 1,
            "rotary positions": self.position_embedding_type != "absolute",
            f"{self.classifier_activation} in its head": self.classifier_activation != "tanh",
            "narrower embeddings": self.embedding_size,
            "bias for distances": self.relative_attention_num_buckets,
            "soft cap": self.attn_logit_softcapping,
            "sinks": self.attention_sinks,
        }
        return [name for name, is_used in features.items() if is_used]

    def to_dict(self) -> JsonDict:
        if self.beyond_transformers:
            return super().to_dict()
        fields = dataclasses.asdict(self) | {"attention_window": list(self.per_layer("attention_window"))}
        for name in ("attention_dilation", "position_embedding_type", "rope_theta", *POOLING_FIELDS):
            del fields[name]
        return self._as_stored({"model_type": "longformer", "format_version": FORMAT_VERSION, **fields})

    @classmethod
    def read(cls, source: Source) -> JsonDict:
        return with_restarts(super().read(source), source)

    @classmethod
    def from_dict(cls, stored: Json, **overrides: object) -> Self:
        kind = stored["model_type"]
        if is_short(stored):
            raise UsageError(
                f"The model is a {kind!r}, not a Longformer. Make it one with convert_roberta.py or lf.convert."
            )
        if kind not in (*LONG_MODEL_TYPES, *SHORT_MODEL_TYPES):
            raise UsageError(f"The model is a {kind!r}, not a Longformer encoder. Check the path.")
        if kind in ("bert", "distilbert", "electra", "mpnet"):
            raise UsageError(
                "The model is a BERT that other code made long, so its positions may count from 0 or from after the "
                "padding id. Convert the short BERT again with convert_roberta.py."
            )
        if kind != cls.MODEL_TYPE:  # transformers carries along keys that it does not read
            stored = {
                key: value
                for key, value in stored.items()
                if key not in (*_BEYOND_TRANSFORMERS, *BandedConfig.LATER_FIELDS)
            }
        if "attention_dilation" in stored and "autoregressive" in stored:
            stored = _from_the_authors(stored)
        fields = TRANSFORMERS_DEFAULTS | dict(cls._without_replaced_labels(stored, overrides))
        restarts = _read_restarts(overrides.get("restarts", stored.get("restarts")))
        return from_fields(cls, fields, overrides | {"restarts": restarts})


LONG_MODEL_TYPES = ("longformer", LongformerConfig.MODEL_TYPE)


def is_short(stored: Json) -> bool:
    """The authors' code saved its long models with RoBERTa's model_type, so the type alone does not tell."""
    return stored["model_type"] in SHORT_MODEL_TYPES and "attention_window" not in stored


def _read_restarts(given: object) -> Restarts | None:
    if given is None or isinstance(given, Restarts):
        return given
    try:
        first, end, after, abbreviations = (given[x.name] for x in dataclasses.fields(Restarts))  # type: ignore[index]
        return Restarts(int(first), int(end), tuple(tuple(map(int, x)) for x in after), tuple(map(int, abbreviations)))
    except (KeyError, TypeError, ValueError):
        raise UsageError(_BAD_RESTARTS) from None


def _from_the_authors(stored: Json) -> JsonDict:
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
