"""Frozen, validated model configs. Field names follow transformers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from longformer_jax.attention.band import Band, parse_dilation
from longformer_jax.errors import UsageError, one_of, real_number, suggestion, whole_number

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class CharLMConfig:
    """The character LM's architecture. The defaults have the size of the paper's small model.

    Attributes:
        attention_window: How many earlier tokens a token sees: an int, or one per layer.
        attention_dilation: The stride between them: an int, or one entry per layer, each an int or one per head.
        position_embedding_type: "relative" (Transformer-XL's, as in the paper) or "rotary".
    """

    MODEL_TYPE = "longformer_jax_char_lm"

    vocab_size: int = 256
    hidden_size: int = 512
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    intermediate_size: int = 2048
    attention_window: Any = 512
    attention_dilation: Any = 1
    position_embedding_type: str = "relative"
    hidden_dropout_prob: float = 0.2
    attention_probs_dropout_prob: float = 0.0
    layer_norm_eps: float = 1e-5
    initializer_range: float = 0.02

    def __post_init__(self) -> None:
        def store(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"):
            store(name, whole_number(name, getattr(self, name), 1))
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "layer_norm_eps", "initializer_range"):
            store(name, real_number(name, getattr(self, name), 0, below=1))
        one_of("position_embedding_type", self.position_embedding_type, ("relative", "rotary"))
        if self.hidden_size % (2 * self.num_attention_heads):
            raise UsageError(
                f"hidden_size ({self.hidden_size}) must be a multiple of twice num_attention_heads "
                f"({self.num_attention_heads}): positions are encoded in pairs of features."
            )
        windows, dilations = self._per_layer("attention_window"), self._per_layer("attention_dilation")
        windows = tuple(whole_number("attention_window", window, 0) for window in windows)
        dilations = tuple(parse_dilation(dilation, self.num_attention_heads) for dilation in dilations)
        # One spelling for each meaning, and the shortest, so that configs compare equal and survive `replace`.
        store("attention_window", _shortest(windows))
        per_head = any(len(set(strides)) > 1 for strides in dilations)
        store("attention_dilation", dilations if per_head else _shortest(tuple(strides[0] for strides in dilations)))

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def bands(self) -> tuple[Band, ...]:
        layers = zip(self._per_layer("attention_window"), self._per_layer("attention_dilation"), strict=True)
        return tuple(Band.parse(window, dilation, True, self.num_attention_heads) for window, dilation in layers)

    def to_dict(self) -> dict[str, Any]:
        """What config.json holds. transformers cannot express this model, so the first two keys make it refuse."""
        fields = dataclasses.asdict(self)
        windows = fields.pop("attention_window")
        ours = {"format_version": FORMAT_VERSION, "layer_windows": windows}
        return {"model_type": self.MODEL_TYPE, "attention_window": None, **ours, **fields}

    @classmethod
    def from_dict(cls, stored: dict[str, Any], **overrides: Any) -> "CharLMConfig":
        if stored["model_type"] != cls.MODEL_TYPE:
            raise UsageError(f"The model is a {stored['model_type']!r}, not a character LM. Check the path.")
        names = [field.name for field in dataclasses.fields(cls)]
        for name in overrides.keys() - names:
            raise UsageError(f"CharLMConfig has no field {name}. {suggestion(name, names)}")
        fields = {name: stored[name] for name in names if name in stored}
        fields["attention_window"] = stored.get("layer_windows")
        return cls(**fields | overrides)

    def _per_layer(self, name: str) -> tuple[Any, ...]:
        value = getattr(self, name)
        if not isinstance(value, Sequence) or isinstance(value, str):
            return (value,) * self.num_hidden_layers
        if len(value) != self.num_hidden_layers:
            raise UsageError(
                f"{name} has {len(value)} entries for {self.num_hidden_layers} layers. Give one int, or one per layer."
            )
        return tuple(value)


def _shortest(values: tuple[int, ...]) -> int | tuple[int, ...]:
    return values[0] if len(set(values)) == 1 else values
