"""Which keys lie in a query's band, and the groups of heads that share a dilation."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from longformer_jax.errors import UsageError, whole_number

FULL_REACH = 2**30  # as a band's sides, full attention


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


def take_heads(array: Array, heads: tuple[int, ...], axis: int) -> Array:
    parts = [lax.slice_in_dim(array, first, first + count, axis=axis) for _, first, count in _runs(heads)]
    return jnp.concatenate(parts, axis)


def put_heads(array: Array, heads: tuple[int, ...], values: Array, axis: int) -> Array:
    """In place, if nothing else reads `array`."""
    for member, first, count in _runs(heads):
        run = lax.slice_in_dim(values, member, member + count, axis=axis)
        array = lax.dynamic_update_slice_in_dim(array, run, first, axis)
    return array


def by_dilation(band: Band, function: Callable[[int, tuple[int, ...]], PyTree], axis: int) -> PyTree:
    """Calls `function(dilation, heads)` on each group, and joins the results in the heads' order."""
    groups = band.heads_by_dilation()
    runs = sorted((first, n, at, count) for n, heads in enumerate(groups.values()) for at, first, count in _runs(heads))

    def joined(*results: Array) -> Array:
        return jnp.concatenate(
            [lax.slice_in_dim(results[n], at, at + count, axis=axis) for _, n, at, count in runs], axis
        )

    return jax.tree.map(joined, *(function(*group) for group in groups.items()))


def _runs(heads: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """For each run of neighbours: where it starts in `heads`, its first head, and its length."""
    starts = [member for member, head in enumerate(heads) if head - 1 not in heads]
    for start, stop in zip(starts, [*starts[1:], len(heads)], strict=True):
        yield start, heads[start], stop - start
