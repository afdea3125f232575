"""The config fields of Poolingformer's second level of attention."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from longformer_jax.attention.band import Band
from longformer_jax.errors import UsageError, one_of, whole_number

POOLING_METHODS = ("mean", "max", "ldconv", "mean_ldconv")
FIRST_LEVEL_WINDOW = 256  # the paper's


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

    def pooling_fields(self) -> dict[str, Any]:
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


def _layers(given: Any, count: int) -> tuple[int, ...]:
    if isinstance(given, str):
        one_of("pooling_layers", given, ("auto",))
        first = count * 14 // 24  # the paper takes the 15th to 20th of 24
        return tuple(range(first, first + max(1, round(count / 4))))
    layers = {whole_number("pooling_layers", x, 0) for x in (given if isinstance(given, Sequence) else (given,))}
    if max(layers, default=0) >= count:
        raise UsageError(f"pooling_layers has {max(layers)}, but the layers run from 0 to {count - 1}.")
    return tuple(sorted(layers))
