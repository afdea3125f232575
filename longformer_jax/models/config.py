"""Frozen, validated model configs. Field names follow transformers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from longformer_jax.attention.band import Band, parse_dilation
from longformer_jax.errors import UsageError, one_of, real_number, suggestion, whole_number

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class BandedConfig:
    """What every stack of banded attention layers has."""

    MODEL_TYPE: ClassVar[str]
    CAUSAL: ClassVar[bool]
    POSITION_TYPES: ClassVar[tuple[str, ...]]

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int = 12
    num_attention_heads: int
    intermediate_size: int
    attention_window: Any = 512
    attention_dilation: Any = 1
    position_embedding_type: str
    hidden_dropout_prob: float
    attention_probs_dropout_prob: float
    layer_norm_eps: float = 1e-5
    initializer_range: float = 0.02

    def __post_init__(self) -> None:
        for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
            self._store(name, whole_number(name, getattr(self, name), 1))
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "layer_norm_eps", "initializer_range"):
            self._store(name, real_number(name, getattr(self, name), 0, below=1))
        one_of("position_embedding_type", self.position_embedding_type, self.POSITION_TYPES)
        in_pairs = self.position_embedding_type != "absolute"
        if self.hidden_size % ((1 + in_pairs) * self.num_attention_heads):
            raise UsageError(
                f"hidden_size ({self.hidden_size}) must be a multiple of {'twice ' * in_pairs}num_attention_heads "
                f"({self.num_attention_heads}){': positions are encoded in pairs of features' * in_pairs}."
            )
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

    def to_dict(self) -> dict[str, Any]:
        """What config.json holds."""
        return refused_by_transformers(self.MODEL_TYPE, dataclasses.asdict(self))

    def _store(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CharLMConfig(BandedConfig):
    """The character LM's architecture. The defaults have the size of the paper's small model.

    Attributes:
        attention_window: How many earlier tokens a token sees: an int, or one per layer.
        attention_dilation: The stride between them: an int, or one entry per layer, each an int or one per head.
        position_embedding_type: "relative" (Transformer-XL's, as in the paper) or "rotary".
    """

    MODEL_TYPE = "longformer_jax_char_lm"
    CAUSAL = True
    POSITION_TYPES = ("relative", "rotary")

    vocab_size: int = 256
    hidden_size: int = 512
    num_attention_heads: int = 8
    intermediate_size: int = 2048
    position_embedding_type: str = "relative"
    hidden_dropout_prob: float = 0.2
    attention_probs_dropout_prob: float = 0.0

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], **overrides: Any) -> Self:
        if stored["model_type"] != cls.MODEL_TYPE:
            raise UsageError(f"The model is a {stored['model_type']!r}, not a character LM. Check the path.")
        return from_fields(cls, stored, overrides)


def refused_by_transformers(model_type: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """For a model that it cannot express. Our type stops its `AutoModel`, and the null window its named classes."""
    ours = {"attention_window": None, "layer_windows": fields["attention_window"]}
    return {"model_type": model_type, "format_version": FORMAT_VERSION, **fields, **ours}


def from_fields(kind: Any, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    """A config of the class `kind`, from those of config.json's keys that it has."""
    names = [field.name for field in dataclasses.fields(kind)]
    for name in overrides.keys() - names:
        raise UsageError(f"{kind.__name__} has no field {name}. {suggestion(name, names)}")
    fields = {name: stored[name] for name in names if name in stored}
    if stored["model_type"] == kind.MODEL_TYPE:
        fields["attention_window"] = stored.get("layer_windows")
    return kind(**fields | dict(overrides))


def _shortest(values: tuple[int, ...]) -> int | tuple[int, ...]:
    return values[0] if len(set(values)) == 1 else values
