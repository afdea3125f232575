"""Which keys lie in a query's band."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from longformer_jax.errors import UsageError, whole_number


@dataclasses.dataclass(frozen=True)
class Band:
    """Query i on head h sees the keys `i + dilation[h] * t` for the slots `-left <= t <= right`."""

    left: int
    right: int
    dilation: tuple[int, ...]
    causal: bool

    @classmethod
    def parse(cls, window: object, dilation: object, causal: bool, heads: int) -> "Band":
        """Checks the public `window` and `dilation` arguments."""
        return cls(*_sides(window, causal), parse_dilation(dilation, heads), bool(causal))

    @property
    def slots(self) -> int:
        return self.left + self.right + 1

    @property
    def reach(self) -> int:
        """How many positions back the widest head looks."""
        return self.left * max(self.dilation)

    def heads_by_dilation(self) -> dict[int, tuple[int, ...]]:
        return {
            stride: tuple(head for head, own in enumerate(self.dilation) if own == stride)
            for stride in sorted(set(self.dilation))
        }

    def trimmed(self, keys: int) -> "Band":
        """The same pattern without the slots that no query can use, so that cost follows the real length."""
        furthest = (keys - 1) // min(self.dilation)
        return Band(
            left=min(self.left, furthest),
            right=0 if self.causal else min(self.right, furthest),
            dilation=tuple(min(stride, keys) for stride in self.dilation),
            causal=self.causal,
        )


def parse_dilation(dilation: object, heads: int) -> tuple[int, ...]:
    strides = _items(dilation)
    if strides is None:
        strides = [dilation] * heads
    if len(strides) != heads:
        raise UsageError(f"dilation has {len(strides)} entries for {heads} heads. Give one int, or one per head.")
    return tuple(whole_number("dilation (a stride: 1 is contiguous)", stride, 1) for stride in strides)


def _sides(window: object, causal: bool) -> tuple[int, int]:
    sides = _items(window)
    if sides is not None:
        if len(sides) != 2:
            raise UsageError(f"window must be an int or a pair (left, right), not {window!r}.")
        return whole_number("window's left side", sides[0], 0), whole_number("window's right side", sides[1], 0)
    size = whole_number("window", window, 0)
    if causal:
        return size, 0
    if size % 2:
        raise UsageError(
            f"A two-sided window must be even, not {size}: it counts the keys on both sides together. "
            f"Use {size + 1}, or window=(left, right)."
        )
    return size // 2, size // 2


def _items(value: object) -> list[object] | None:
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return list(value)
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else None
