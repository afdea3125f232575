"""What a family supplies to be made long, and the steps that families share. Tensor names are canonical."""

import abc
import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic

import numpy as np
import psutil
from jax.typing import ArrayLike

from longformer_jax.errors import UsageError
from longformer_jax.layers.config import BandedConfig, Config
from longformer_jax.models.pretrained import Checkpoint
from longformer_jax.weights.folder import Arrays, Json, Source
from longformer_jax.weights.tokenizer import Tokenizer

POSITION_METHODS = ("copy", "inner", "interpolate", "random")

_FIRST_LEVEL_WINDOW = 256  # Poolingformer's
_COPIES_OF_THE_TABLE = 3  # of positions, while it is written
_MOST_CHECKED_TOKENS = 64


class Lengthener(abc.ABC, Generic[Config]):
    """Makes one model long.

    Attributes:
        SHORT_TYPES: The `model_type`s of the short models that the family is made from.
        NEEDS_MASK_TOKEN: Whether the vocabulary must have the tokenizer's mask token.
        config: The source's, as a long model's of its own length.
        left_out: What `lengthen` had no place for, each with the reason.
        lost_head: The name of a task's head that is among those.
        encoder_only: Whether it leaves out even a head that it could keep.
    """

    SHORT_TYPES: ClassVar[tuple[str, ...]] = ()
    NEEDS_MASK_TOKEN: ClassVar[bool] = True

    def __init__(self, source: Source, stored: Json, tokenizer: Tokenizer) -> None:
        self.source, self.stored = source, stored
        self.config, self.is_short = self.as_long_config(stored, tokenizer)
        self.left_out: list[str] = []
        self.lost_head: str | None = None
        self.encoder_only = False

    @classmethod
    @abc.abstractmethod
    def as_long_config(cls, stored: Json, tokenizer: Tokenizer | None) -> tuple[Config, bool]:
        """A stored config as a long model's of its own length, and whether it is a short model's."""

    @abc.abstractmethod
    def lengthen(self, length: int | None, changes: Json, positions: str | None, seed: int) -> Checkpoint:
        """`changes` has fields of the config. None takes what suits the model."""

    @abc.abstractmethod
    def outputs(
        self, long: Checkpoint, encoding: Mapping[str, list[int]]
    ) -> tuple[int, list[ArrayLike], list[ArrayLike]]:
        """The length of a sample, the long model's outputs on it, and the source's by a dense formula."""

    def as_source(self, long: Checkpoint) -> tuple[Checkpoint, int] | None:
        """A model that computes what the source does, and up to which length. None leaves out the check at length."""
        return None

    def notes(self, config: Config) -> list[str]:
        """For the report."""
        return []

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        if listed := ", ".join(sorted(names)):
            self.left_out.append(f"{listed} ({reason})")


class TableLengthener(Lengthener[Any]):
    """For a family with a learned table of positions, and Poolingformer's second level.

    Attributes:
        USUAL_LENGTH: What a short model is made by default.
        ATTENTION: The name of a layer's attention, with {} for its number.
    """

    USUAL_LENGTH: ClassVar[int]
    ATTENTION: ClassVar[str]

    @property
    def layers(self) -> BandedConfig:
        """The config of the banded layers."""
        return self.config

    @abc.abstractmethod
    def resized(self, length: int, changes: Json) -> Any:
        """The new config."""

    @abc.abstractmethod
    def read(self) -> tuple[Arrays, np.ndarray]:
        """The tensors, with global projections; and the position rows that are not reserved."""

    @abc.abstractmethod
    def checkpoint(self, config: Any, arrays: Arrays, rows: np.ndarray) -> Checkpoint:
        """With these position rows."""

    def new_positions(self, config: Any, rows: np.ndarray, method: str | None, seed: int) -> tuple[Any, np.ndarray]:
        """The long table, and the config with what it must record of that. Called after `read`."""
        return config, lengthen_positions(rows, config.max_length, method or "copy", config.initializer_range, seed)

    def lengthen(self, length: int | None, changes: Json, positions: str | None, seed: int) -> Checkpoint:
        original = self.config
        if length is None and not self.is_short:
            length = original.max_length if "pooling_layers" in changes else max(self.USUAL_LENGTH, original.max_length)
        length, self.positions = length or self.USUAL_LENGTH, positions
        config = self.resized(length, changes)
        if self.is_short and config.pooling_layers and "attention_window" not in changes:
            config = dataclasses.replace(config, attention_window=_FIRST_LEVEL_WINDOW)
        self._check_pooling(config)
        _check_memory(length, self.layers.hidden_size)

        arrays, source_rows = self.read()
        config, rows = self.new_positions(config, source_rows, positions, seed)
        weights = config.pooling_method.endswith("ldconv") * self.layers.num_attention_heads * config.pooling_kernel
        for layer in () if original.pooling_layers else config.pooling_layers:
            arrays |= second_level(arrays, self.ATTENTION.format(layer), not config.pooling_shares_weights, weights)
        return self.checkpoint(config, arrays, rows)

    def neutral(self, long: Checkpoint, positions: str, first: int, source_rows: np.ndarray) -> Checkpoint:
        """Without what makes it differ from its source by design."""
        pooling_counts = bool(self.config.pooling_layers or long.config.pooling_shares_weights)
        kept = {name: array for name, array in long.arrays.items() if not (pooling_counts and ".pooled." in name)}
        if self.positions == "interpolate" or getattr(long.config, "moved_positions", 0) > 0:
            kept[positions] = kept[positions].copy()
            kept[positions][first : first + len(source_rows)] = source_rows
        layers = () if pooling_counts else long.config.pooling_layers
        config = dataclasses.replace(long.config, attention_dilation=1, pooling_layers=layers)
        return long._replace(config=config, arrays=kept)

    def notes(self, config: Any) -> list[str]:
        notes = []
        if self.positions == "interpolate" and config.max_length != self.config.max_length:
            notes.append("By design it differs from the source on short input too: its positions are interpolated.")
        if config.attention_dilation != 1:
            notes.append("By design it differs from full attention on short input too: its attention is dilated.")
        if config.pooling_layers and not self.config.pooling_layers:
            effect = "Its values start at zero, so it changes no output until it is trained"
            if config.pooling_shares_weights:
                effect = "By design it changes the outputs at once: it shares the first level's weights"
            notes.append(f"Layers {list(config.pooling_layers)} gained a second level. {effect}.")
        if lacking := self.beyond_transformers(config):
            notes.append(f"transformers has no {lacking[0]}, and will refuse this folder.")
        return notes

    def beyond_transformers(self, config: Any) -> list[str]:
        return config.beyond_transformers

    def _check_pooling(self, config: Any) -> None:
        if config.pooling_fields() != self.config.pooling_fields():
            if self.config.pooling_layers:
                name = self.source.name
                raise UsageError(
                    f"{name} already has a second level, which stays as it is. Leave out the pooling options."
                )
            if not config.pooling_layers:
                raise UsageError("The pooling options need pooling_layers. Give their numbers, or 'auto'.")

    def sample_length(self, layers: BandedConfig, *limits: int) -> int:
        """On so few tokens, every token's window holds all the others."""
        return min(min(layers.per_layer("attention_window")) // 2 + 1, *limits, _MOST_CHECKED_TOKENS)

    def require_shape(self, arrays: Arrays, name: str, shape: tuple[int, ...]) -> None:
        if name not in arrays or arrays[name].shape != shape:
            raise UsageError(
                f"{self.source.name} has no tensor {name} of shape {shape}. "
                "Check that its config.json is the weights' own."
            )


def _check_memory(length: int, width: int) -> None:
    """The system may grant any amount, and kill the process once it is used."""
    if (needed := _COPIES_OF_THE_TABLE * 4 * length * width) > (total := psutil.virtual_memory().total):
        raise UsageError(
            f"A max_length of {length:,} needs {needed / 1e9:,.0f} GB of memory, and there are {total / 1e9:,.0f}. "
            "Lower it."
        )


def as_float32(array: np.ndarray) -> np.ndarray:
    """A quantised tensor stays as it is, to be refused by name when it is loaded."""
    return array if array.dtype.kind in "iub" else array.astype(np.float32, copy=False)


def lengthen_positions(rows: np.ndarray, length: int, method: str, spread: float, seed: int) -> np.ndarray:
    """`length` position rows from the source's, which come without their reserved rows."""
    if method == "copy":
        return rows[np.arange(length) % len(rows)]
    if method == "inner":
        return repeat_inner(rows, length, len(rows) // 16)
    if method == "interpolate":
        places = np.linspace(0, len(rows) - 1, length)
        below, share = places.astype(int), (places % 1)[:, None].astype(np.float32)
        return (1 - share) * rows[below] + share * rows[np.minimum(below + 1, len(rows) - 1)]
    new = np.random.default_rng(seed).standard_normal((max(0, length - len(rows)), rows.shape[1]), np.float32)
    return np.concatenate([rows[:length], spread * new])


def repeat_inner(rows: np.ndarray, length: int, first: int) -> np.ndarray:
    """The rows, and then those from `first` on again and again, without the last."""
    cycle = rows[first:-1] if len(rows) > 1 else rows
    return np.concatenate([rows[:length], cycle[np.arange(max(0, length - len(rows))) % len(cycle)]])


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
