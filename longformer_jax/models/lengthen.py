"""What a family supplies to be made long, and the steps that families share. Tensor names are canonical."""

import abc
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from longformer_jax.errors import UsageError
from longformer_jax.layers.config import BandedConfig
from longformer_jax.models.pretrained import Checkpoint
from longformer_jax.weights.folder import Arrays, Json, Source
from longformer_jax.weights.tokenizer import Tokenizer

POSITION_METHODS = ("copy", "interpolate", "random")

_MOST_CHECKED_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class Neutral:
    """Takes out of a converted model what makes it differ from its source by design."""

    interpolated: bool
    pooling_counts: bool  # whether the second level already changes the outputs

    def __call__(
        self, config: Any, arrays: Mapping[str, np.ndarray], positions: str, first: int, source_rows: np.ndarray
    ) -> tuple[Any, dict[str, np.ndarray]]:
        kept = {name: array for name, array in arrays.items() if not (self.pooling_counts and ".pooled." in name)}
        if self.interpolated:
            kept[positions] = kept[positions].copy()
            kept[positions][first : first + len(source_rows)] = source_rows
        layers = () if self.pooling_counts else config.pooling_layers
        return dataclasses.replace(config, attention_dilation=1, pooling_layers=layers), kept


class Lengthener(abc.ABC):
    """Makes one model long.

    Attributes:
        SHORT_TYPES: The `model_type`s of the short models that the family is made from.
        USUAL_LENGTH: What they are made by default.
        ATTENTION: The name of a layer's attention, with {} for its number.
        NEEDS_MASK_TOKEN: Whether the vocabulary must have the tokenizer's mask token.
        config: The source's, as a long model's of its own length.
    """

    SHORT_TYPES: ClassVar[tuple[str, ...]]
    USUAL_LENGTH: ClassVar[int]
    ATTENTION: ClassVar[str]
    NEEDS_MASK_TOKEN: ClassVar[bool] = True

    def __init__(self, source: Source, stored: Json, tokenizer: Tokenizer) -> None:
        self.source, self.stored = source, stored
        self.config, self.is_short = self.as_long_config(stored, tokenizer)

    @classmethod
    @abc.abstractmethod
    def as_long_config(cls, stored: Json, tokenizer: Tokenizer | None) -> tuple[Any, bool]:
        """A stored config as a long model's of its own length, and whether it is a short model's."""

    @property
    def layers(self) -> BandedConfig:
        """The config of the banded layers."""
        return self.config

    @abc.abstractmethod
    def resized(self, length: int, positions: str, changes: Json) -> Any:
        """The new config."""

    @abc.abstractmethod
    def read(self) -> tuple[Arrays, np.ndarray]:
        """The tensors, with global projections; and the position rows that are not reserved."""

    @abc.abstractmethod
    def checkpoint(self, config: Any, arrays: Arrays, rows: np.ndarray) -> Checkpoint:
        """With these position rows."""

    @abc.abstractmethod
    def outputs(
        self, long: Checkpoint, encoding: Mapping[str, list[int]], neutral: Neutral
    ) -> tuple[int, list[Any], list[Any]]:
        """The length of a sample, the long model's outputs on it, and the source's by a dense formula."""

    def sample_length(self, layers: BandedConfig, *limits: int) -> int:
        """On so few tokens, every token's window holds all the others."""
        return min(min(layers.per_layer("attention_window")) // 2 + 1, *limits, _MOST_CHECKED_TOKENS)

    def require_shape(self, arrays: Arrays, name: str, shape: tuple[int, ...]) -> None:
        if name not in arrays or arrays[name].shape != shape:
            raise UsageError(
                f"{self.source.name} has no tensor {name} of shape {shape}. "
                "Check that its config.json is the weights' own."
            )


def as_float32(array: np.ndarray) -> np.ndarray:
    """A quantised tensor stays as it is, to be refused by name when it is loaded."""
    return array if array.dtype.kind in "iub" else array.astype(np.float32, copy=False)


def lengthen_positions(rows: np.ndarray, length: int, method: str, spread: float, seed: int) -> np.ndarray:
    """`length` position rows from the source's, which come without their reserved rows."""
    if method == "copy":
        return rows[np.arange(length) % len(rows)]
    if method == "interpolate":
        places = np.linspace(0, len(rows) - 1, length)
        below, share = places.astype(int), (places % 1)[:, None].astype(np.float32)
        return (1 - share) * rows[below] + share * rows[np.minimum(below + 1, len(rows) - 1)]
    new = np.random.default_rng(seed).standard_normal((max(0, length - len(rows)), rows.shape[1]), np.float32)
    return np.concatenate([rows[:length], spread * new])


def global_copies(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Global projections that start as the local ones."""
    matches = (
        re.fullmatch(r"(.*\.(?:self|longformer_self_attn)\.(?:query|key|value))(\.weight|\.bias)", name)
        for name in arrays
    )
    return {f"{match[1]}_global{match[2]}": arrays[match[0]] for match in matches if match}


def second_level(
    arrays: Mapping[str, np.ndarray], attention: str, own_projections: bool, pool_weights: int
) -> dict[str, np.ndarray]:
    """Poolingformer's tensors for the layer whose attention is so named. With values of zero, it adds nothing yet."""
    new: dict[str, np.ndarray] = {}
    size = len(arrays[f"{attention}.query.bias"])
    if own_projections:
        for part in ("weight", "bias"):
            new |= {f"{name}.{part}": arrays[f"{attention}.{name}.{part}"] for name in ("query", "key")}
            new[f"value.{part}"] = np.zeros_like(new[f"key.{part}"])
    if pool_weights:  # zeros weigh a pool's tokens equally
        new |= {f"{name}_pool.weight": np.zeros((pool_weights, size), np.float32) for name in ("key", "value")}
    return {f"{attention}.pooled.{name}": array for name, array in new.items()}
