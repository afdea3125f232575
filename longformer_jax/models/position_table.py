"""Lengthens a model that has a learned table of positions, and gives it Poolingformer's second level."""

import abc
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import psutil

from longformer_jax.errors import UsageError
from longformer_jax.files import Json
from longformer_jax.layers.config import Config
from longformer_jax.models.lengthen import Lengthener, Plan, Read, Request
from longformer_jax.models.pretrained import Checkpoint
from longformer_jax.weights.folder import Arrays

Tabled = Any  # a LongformerConfig or an LEDConfig, whose folders import this file

_FIRST_LEVEL_WINDOW = 256  # Poolingformer's
_COPIES_OF_THE_TABLE = 3  # of positions, while it is written
_MOST_CHECKED_TOKENS = 64


class TableLengthener(Lengthener[Config, Read]):
    """
    Attributes:
        POSITIONS: The table's name.
        ATTENTION: The name of a layer's attention, with {} for its number.
    """

    POSITIONS: ClassVar[str]
    ATTENTION: ClassVar[str]

    @abc.abstractmethod
    def layers(self, config: Tabled) -> Tabled:
        """The config of the banded layers."""

    def check(self, name: str, config: Tabled, request: Request) -> None:
        changed = dataclasses.replace(config, **request.changes)
        if changed.pooling_fields() != config.pooling_fields():
            if config.pooling_layers:
                raise UsageError(
                    f"{name} already has a second level, which stays as it is. Leave out the pooling options."
                )
            if not changed.pooling_layers:
                raise UsageError("The pooling options need pooling_layers. Give their numbers, or 'auto'.")
        # The system may grant any amount, and kill the process once it is used.
        needed = _COPIES_OF_THE_TABLE * 4 * (request.length or 0) * self.layers(config).hidden_size
        if needed > (total := psutil.virtual_memory().total):
            raise UsageError(
                f"A max_length of {request.length:,} needs {needed / 1e9:,.0f} GB of memory, and there are "
                f"{total / 1e9:,.0f}. Lower it."
            )

    def length_and_changes(self, original: Read, request: Request) -> tuple[int, Json]:
        own, changes = original.config, request.changes
        if not original.is_short:
            usual = own.max_length if "pooling_layers" in changes else max(self.USUAL_LENGTH, own.max_length)
            return request.length or usual, changes
        window = {"attention_window": _FIRST_LEVEL_WINDOW} if dataclasses.replace(own, **changes).pooling_layers else {}
        return request.length or self.USUAL_LENGTH, {**window, **changes}

    def position_rows(self, original: Read) -> np.ndarray:
        return original.arrays[self.POSITIONS][original.reserved :]

    def with_new_attention(self, original: Read, config: Tabled) -> Arrays:
        """The original's tensors, with global projections and a second level where it gains them."""
        arrays = (global_copies(original.arrays) if original.is_short else {}) | original.arrays
        weights = (
            config.pooling_method.endswith("ldconv") * self.layers(config).num_attention_heads * config.pooling_kernel
        )
        for layer in () if original.config.pooling_layers else config.pooling_layers:
            arrays |= second_level(arrays, self.ATTENTION.format(layer), not config.pooling_shares_weights, weights)
        return arrays

    def neutral(self, original: Read, plan: Plan, long: Checkpoint, length: int) -> Checkpoint:
        """Without what makes it differ from the original by design, on so many tokens."""
        pooling_counts = bool(original.config.pooling_layers or long.config.pooling_shares_weights)
        kept = {name: array for name, array in long.arrays.items() if not (pooling_counts and ".pooled." in name)}
        if plan.positions == "interpolate" or getattr(long.config, "moved_positions", 0) > 0:
            first, kept[self.POSITIONS] = getattr(long.config, "first_position", 0), kept[self.POSITIONS].copy()
            kept[self.POSITIONS][first : first + length] = self.position_rows(original)[:length]
        layers = () if pooling_counts else long.config.pooling_layers
        config = dataclasses.replace(long.config, attention_dilation=1, pooling_layers=layers)
        return long._replace(config=config, arrays=kept)

    def sample_length(self, original: Read, config: Tabled) -> int:
        """On so few tokens, every token's window holds all the others."""
        reach = min(self.layers(config).per_layer("attention_window")) // 2
        return min(reach + 1, config.max_length, original.config.max_length, _MOST_CHECKED_TOKENS)

    def notes(self, original: Read, plan: Plan) -> list[str]:
        notes, config = [], plan.config
        if plan.positions == "interpolate" and config.max_length != original.config.max_length:
            notes.append("By design it differs from the source on short input too: its positions are interpolated.")
        if config.attention_dilation != 1:
            notes.append("By design it differs from full attention on short input too: its attention is dilated.")
        if config.pooling_layers and not original.config.pooling_layers:
            effect = "Its values start at zero, so it changes no output until it is trained"
            if config.pooling_shares_weights:
                effect = "By design it changes the outputs at once: it shares the first level's weights"
            notes.append(f"Layers {list(config.pooling_layers)} gained a second level. {effect}.")
        if lacking := self.layers(config).beyond_transformers:
            cure = (
                "so open it there with trust_remote_code=True" if config.TORCH_CONFIG else "and will refuse this folder"
            )
            notes.append(f"transformers has no {lacking[0]}, {cure}.")
        return notes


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
