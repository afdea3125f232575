"""Frozen, validated model configs. Field names follow transformers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar, get_args

from longformer_jax.attention.band import Band, parse_dilation
from longformer_jax.errors import UsageError, one_of, real_number, suggestion, whole_number
from longformer_jax.files import Json, JsonDict, read_json
from longformer_jax.layers.plan import InputPlan
from longformer_jax.weights.folder import Source, read_config
from longformer_jax.weights.sentence_modules import pools_by_first_token

FORMAT_VERSION = 1
NEWEST_VERSION = 3  # a model is stored with the oldest whose releases read it rightly
PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")
PerLayer = int | Sequence[int | Sequence[int]]  # a layer's dilation may be one for each head
GlobalTokens = Literal["none", "special", "first"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What loading and the tasks ask of every family's config.

    Attributes:
        MODEL_TYPE: The `model_type` in config.json of a model that transformers cannot express.
        TORCH_CONFIG: For such a model, its config's class in the PyTorch file that its folder carries, if it does.
        EXTRA_FILES: Keys of `to_dict` that are stored in a JSON file of their own, with that file's name.
        PACKS: Whether the encoder takes `documents`, so that a row may hold several.
    """

    MODEL_TYPE: ClassVar[str]
    TORCH_CONFIG: ClassVar[str] = ""
    EXTRA_FILES: ClassVar[Mapping[str, str]] = {}
    PACKS: ClassVar[bool] = False

    vocab_size: int

    @property
    def max_length(self) -> int | None:
        """The longest input, or None if there is no limit."""
        return None

    @property
    def input_plan(self) -> InputPlan:
        return InputPlan()

    def to_dict(self) -> JsonDict:
        """What config.json holds."""
        return refused_by_transformers(self.MODEL_TYPE, dataclasses.asdict(self))

    @classmethod
    def from_dict(cls, stored: Json, **overrides: object) -> Self:
        if stored["model_type"] != cls.MODEL_TYPE:
            raise UsageError(f"The model is a {stored['model_type']!r}, not a {cls.MODEL_TYPE!r}. Check the path.")
        return from_fields(cls, stored, overrides)

    @classmethod
    def read(cls, source: Source) -> JsonDict:
        """What `from_dict` takes, from a model's files."""
        stored, paths = read_config(source, NEWEST_VERSION), {x: source.file(y) for x, y in cls.EXTRA_FILES.items()}
        return stored | {key: read_json(path) for key, path in paths.items() if path is not None}

    def _store(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


Config = TypeVar("Config", bound=ModelConfig)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BandedConfig(ModelConfig):
    """What every stack of banded attention layers has."""

    CAUSAL: ClassVar[bool] = False
    POSITION_TYPES: ClassVar[tuple[str, ...]] = ("absolute", "rotary")
    LATER_FIELDS: ClassVar[Mapping[str, int]] = {"attn_logit_softcapping": 3, "attention_sinks": 3}  # by format version

    hidden_size: int
    num_hidden_layers: int = 12
    num_attention_heads: int
    intermediate_size: int
    attention_window: PerLayer = 512
    attention_dilation: PerLayer = 1
    position_embedding_type: str
    rope_theta: float = 10_000.0
    hidden_dropout_prob: float
    attention_probs_dropout_prob: float
    layer_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    attn_logit_softcapping: float | None = None
    attention_sinks: bool = False

    def __post_init__(self) -> None:
        for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
            self._store(name, whole_number(name, getattr(self, name), 1))
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "layer_norm_eps", "initializer_range"):
            self._store(name, real_number(name, getattr(self, name), 0, below=1))
        self._store("rope_theta", real_number("rope_theta", self.rope_theta, 1))
        one_of("position_embedding_type", self.position_embedding_type, self.POSITION_TYPES)
        one_of("attention_sinks", self.attention_sinks, (True, False))
        if (cap := self.attn_logit_softcapping) is not None:
            self._store("attn_logit_softcapping", real_number("attn_logit_softcapping", cap, 1e-6))
        in_pairs = self.position_embedding_type in ("relative", "rotary")
        if self.hidden_size % ((1 + in_pairs) * self.num_attention_heads):
            raise UsageError(
                f"hidden_size ({self.hidden_size}) must be a multiple of {'twice ' * in_pairs}num_attention_heads "
                f"({self.num_attention_heads}){': positions are encoded in pairs of features' * in_pairs}."
            )
        self._check_bands()

    def to_dict(self) -> JsonDict:
        return self._as_stored(super().to_dict())

    def _as_stored(self, stored: JsonDict) -> JsonDict:
        """An earlier release would pass over a later field, so each is stored only where it is used."""
        for name, version in sorted(self.LATER_FIELDS.items(), key=lambda own: own[1]):
            if getattr(self, name) == getattr(type(self), name):
                del stored[name]
            else:
                stored["format_version"] = version
        return stored

    def _check_bands(self) -> None:
        windows, dilations = self.per_layer("attention_window"), self.per_layer("attention_dilation")
        windows = tuple(whole_number("attention_window", window, 0) for window in windows)
        dilations = tuple(parse_dilation(dilation, self.num_attention_heads) for dilation in dilations)
        # One spelling for each meaning, and the shortest, so that configs compare equal and survive `replace`.
        self._store("attention_window", _shortest(windows))
        per_head = any(len(set(strides)) > 1 for strides in dilations)
        per_layer = _shortest(tuple(strides[0] for strides in dilations))
        self._store("attention_dilation", dilations if per_head else per_layer)

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def bands(self) -> tuple[Band, ...]:
        layers = zip(self.per_layer("attention_window"), self.per_layer("attention_dilation"), strict=True)
        return tuple(Band.parse(window, dilation, self.CAUSAL, self.num_attention_heads) for window, dilation in layers)

    def per_layer(self, name: str) -> tuple[Any, ...]:
        value = getattr(self, name)
        if not isinstance(value, Sequence) or isinstance(value, str):
            return (value,) * self.num_hidden_layers
        if len(value) != self.num_hidden_layers:
            raise UsageError(
                f"{name} has {len(value)} entries for {self.num_hidden_layers} layers. Give one int, or one per layer."
            )
        return tuple(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig(BandedConfig):
    """What the heads and the end tasks need besides. The defaults are those of a base-size RoBERTa."""

    LATER_FIELDS: ClassVar[Mapping[str, int]] = {
        **BandedConfig.LATER_FIELDS,
        **dict.fromkeys(("global_tokens", "dense_length", "classifier_activation"), 2),
    }

    vocab_size: int = 50265
    hidden_size: int = 768
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    position_embedding_type: str = "rotary"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    type_vocab_size: int = 1
    pad_token_id: int = 1
    tie_word_embeddings: bool = True
    num_labels: Any = None
    id2label: Any = None
    problem_type: str | None = None
    classifier_activation: str = "tanh"
    sep_token_id: int | None = None
    global_tokens: str = "none"
    dense_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("tie_word_embeddings", self.tie_word_embeddings, (True, False))
        self._store("type_vocab_size", whole_number("type_vocab_size", self.type_vocab_size, 1))
        self._store("pad_token_id", whole_number("pad_token_id", self.pad_token_id, 0))
        if self.pad_token_id >= self.vocab_size:
            raise UsageError(f"pad_token_id ({self.pad_token_id}) must be below vocab_size ({self.vocab_size}).")
        one_of("global_tokens", self.global_tokens, get_args(GlobalTokens))
        if self.dense_length is not None:
            self._store("dense_length", whole_number("dense_length", self.dense_length, 1))
        one_of("problem_type", self.problem_type, (None, *PROBLEM_TYPES))
        self._store("id2label", _label_names(self.id2label))
        counted = 2 if self.id2label is None else len(self.id2label)
        self._store(
            "num_labels", whole_number("num_labels", counted if self.num_labels is None else self.num_labels, 1)
        )
        if self.id2label is not None and self.num_labels != counted:
            raise UsageError(f"num_labels is {self.num_labels}, but id2label has {counted} names. Set one to None.")

    @property
    def word_size(self) -> int:
        """The width of the word embeddings."""
        return self.hidden_size

    @property
    def needs_global_tokens(self) -> bool:
        """False if some layers have full attention."""
        return True

    @property
    def input_plan(self) -> InputPlan:
        return InputPlan(
            has_global_tokens=self.needs_global_tokens,
            special_are_global=self.global_tokens == "special",
            first_is_global=self.global_tokens == "first",
            pad_token_id=self.pad_token_id,
            sep_token_id=self.sep_token_id,
            dense_length=self.dense_length or 0,
        )

    def pooled_by(self, poolings: Sequence[str]) -> Self:
        """For an embedder. A first token that is not global would know only its neighbours."""
        is_needed = "first" in poolings and self.needs_global_tokens and self.global_tokens == "none"
        return dataclasses.replace(self, global_tokens="first") if is_needed else self

    @classmethod
    def read(cls, source: Source) -> JsonDict:
        """Before format version 3, what `pooled_by` records went without saying."""
        stored = super().read(source)
        is_earlier = stored.get("format_version") in (1, 2) and not stored.keys() & {"transformers_version", "auto_map"}
        if is_earlier and stored.get("global_tokens", "none") == "none" and pools_by_first_token(source):
            return stored | {"global_tokens": "first"}
        return stored

    @property
    def label_names(self) -> tuple[str, ...]:
        """Those of `id2label`. Labels that have none, or only transformers' LABEL_0, go by their numbers."""
        numbers = tuple(map(str, range(self.num_labels)))
        return numbers if self.id2label in (None, tuple(f"LABEL_{number}" for number in numbers)) else self.id2label

    def _as_stored(self, stored: JsonDict) -> JsonDict:
        stored = super()._as_stored(stored)
        if stored.pop("id2label") is not None:
            stored["id2label"] = {str(number): name for number, name in enumerate(self.id2label)}
            stored["label2id"] = {name: number for number, name in enumerate(self.id2label)}
        return stored

    @classmethod
    def from_dict(cls, stored: Json, **overrides: object) -> Self:
        return super().from_dict(cls._without_replaced_labels(stored, overrides), **overrides)

    @staticmethod
    def _without_replaced_labels(stored: Json, overrides: Json) -> Json:
        if overrides.get("id2label") is not None or stored.get("id2label"):
            stored = {**stored, "num_labels": None}
        if overrides.get("num_labels") not in (None, len(stored.get("id2label") or ())):
            stored = {**stored, "id2label": None}
        return stored


def refused_by_transformers(model_type: str, fields: Json) -> JsonDict:
    """For a model that it cannot express. Our type stops its `AutoModel`, and the null window its named classes."""
    ours = {"attention_window": None, "layer_windows": fields["attention_window"]}
    return {"model_type": model_type, "format_version": FORMAT_VERSION, **fields, **ours}


def from_fields(kind: type[Config], stored: Json, overrides: Json) -> Config:
    """A config of the class `kind`, from those of config.json's keys that it has."""
    names = [field.name for field in dataclasses.fields(kind) if field.init]
    for name in overrides.keys() - names:
        raise UsageError(f"{kind.__name__} has no field {name}. {suggestion(name, names)}")
    fields = {name: stored[name] for name in names if name in stored}
    if stored["model_type"] == kind.MODEL_TYPE:
        fields["attention_window"] = stored.get("layer_windows")
    return kind(**fields | dict(overrides))


def _shortest(values: tuple[int, ...]) -> int | tuple[int, ...]:
    return values[0] if len(set(values)) == 1 else values


def _label_names(given: object) -> tuple[str, ...] | None:
    if isinstance(given, Mapping):
        by_number = {str(number): name for number, name in given.items()}
        if by_number.keys() != {str(number) for number in range(len(given))}:
            raise UsageError(f"id2label must number its labels from 0 with no gap, not {sorted(by_number)[:9]}.")
        given = [by_number[str(number)] for number in range(len(given))]
    if given is not None and not isinstance(given, list | tuple):
        raise UsageError(f"id2label must be a list of names, or a dict from numbers to names, not {given!r}.")
    return tuple(map(str, given)) if given else None
