"""What both kernels know about tiles: their sizes, and which of them meet the band.

A kernel owns a tile of queries (or of keys) from one of a head's interleaved subsequences, and walks the tiles of
the other side. Distances here are steps along that subsequence, counted from the own tile's first row.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

# Every query sees the global keys. A program takes this many queries, and XLA adds up the programs' gradients.
QUERIES_PER_GLOBAL_PROGRAM = 512


@dataclasses.dataclass(frozen=True)
class Tiling:
    own: int  # rows in the tile that a program owns
    other: int  # rows in each tile that it walks
    stages: int  # depth of the load pipeline
    warps: int = 4  # for Triton; Mosaic takes four for every 64 own rows

    def __str__(self) -> str:
        return f"{self.own}x{self.other}, {self.stages} stages" + (f", {self.warps} warps" if self.warps != 4 else "")


class Tilings(NamedTuple):
    forward: Tiling
    queries: Tiling  # the backward kernel that owns queries
    keys: Tiling  # and the one that owns keys


class TileRange(NamedTuple):
    """The tiles from `first` to `stop` meet the band. The inner ones lie wholly in it, and need no band mask."""

    first: Array
    inner_first: Array
    inner_stop: Array
    stop: Array


def tiles_in_band(
    origin: Array, own: int, other: int, *, sides: tuple[int, int], own_left: Array, other_left: Array
) -> TileRange:
    """Tile t of the other side has `other` rows from step `origin + t * other`, and the own tile has `own`.

    The band spans `sides` steps before and after an own row. The two sequences end at `own_left` and `other_left`.
    """
    before, after = sides
    first = divide(jnp.maximum(-before - origin, 0), other)
    stop = ceil_div(jnp.minimum(jnp.minimum(own_left, own) + after, other_left) - origin, other)
    stop = lax.select(own_left > 0, jnp.maximum(stop, first), first)
    inner_first = lax.clamp(first, ceil_div(own - 1 - before - origin, other), stop)
    inner_stop = lax.clamp(inner_first, divide(jnp.minimum(after + 1, other_left) - origin, other), stop)
    return TileRange(first, inner_first, inner_stop, stop)


def divide(number: Array, divisor: Array | int) -> Array:
    """Rounds toward zero, which is one instruction where `//` is several."""
    return lax.div(number, jnp.asarray(divisor, jnp.int32))


def ceil_div(number: Array, divisor: Array | int) -> Array:
    """Right for negative numbers too, unlike `pl.cdiv`."""
    return divide(lax.select(number > 0, number + (divisor - 1), number), divisor)
