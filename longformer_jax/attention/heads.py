"""Takes apart and joins the groups of heads that share a dilation. Slices, unlike gathers, fuse with anything."""

from collections.abc import Callable, Iterator

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.band import Band


def take_heads(array: Array, heads: tuple[int, ...], axis: int) -> Array:
    parts = [lax.slice_in_dim(array, first, first + count, axis=axis) for _, first, count in _runs(heads)]
    return jnp.concatenate(parts, axis)


def put_heads(array: Array, heads: tuple[int, ...], values: Array, axis: int) -> Array:
    """In place, if nothing else reads `array`."""
    for member, first, count in _runs(heads):
        run = lax.slice_in_dim(values, member, member + count, axis=axis)
        array = lax.dynamic_update_slice_in_dim(array, run, first, axis)
    return array


def by_dilation(band: Band, function: Callable[[int, tuple[int, ...]], Array], axis: int) -> Array:
    """Calls `function(dilation, heads)` on each group, and joins the results in the heads' order."""
    runs: dict[int, Array] = {}
    for dilation, heads in band.heads_by_dilation().items():
        result = function(dilation, heads)
        runs |= {first: lax.slice_in_dim(result, at, at + count, axis=axis) for at, first, count in _runs(heads)}
    return jnp.concatenate([runs[first] for first in sorted(runs)], axis)


def _runs(heads: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """For each run of neighbours: where it starts in `heads`, its first head, and its length."""
    starts = [member for member, head in enumerate(heads) if head - 1 not in heads]
    for start, stop in zip(starts, [*starts[1:], len(heads)], strict=True):
        yield start, heads[start], stop - start
