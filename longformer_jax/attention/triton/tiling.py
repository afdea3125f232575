"""Tile sizes, and which tiles of the band a program visits.

A program owns one tile of queries (or of keys) from one of a head's interleaved subsequences, and walks the tiles
of the other side. Rows are addressed with the head's stride, so dilation needs no regrouped copy and wastes no work.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands

MAX_HEAD_DIM = 128
SMALLEST_TILE = 16  # of a tensor-core matmul, along every axis

Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True)
class Tiling:
    own: int  # rows in the tile that a program owns
    other: int  # rows in each tile that it walks
    stages: int  # depth of the load pipeline
    warps: int = 4


def padded_size(size: int) -> int:
    return max(SMALLEST_TILE, pl.next_power_of_2(size))


def choose_tiling(band: Band, operands: Operands, *, backward: bool) -> Tiling:
    """Sizes that fit the 99 KB of shared memory on the smallest supported card."""
    _, queries, _, head_dim = operands.query.shape
    row_bytes = padded_size(head_dim) * operands.query.dtype.itemsize
    own = 32 if backward and row_bytes > 256 else 64
    # A backward program holds two score tiles and up to two accumulators in registers.
    other = 32 if row_bytes > 256 or (backward and row_bytes > 128) or band.slots <= 33 else 64
    if not backward:
        own = min(own, padded_size(queries))
    return Tiling(own, other, stages=3 if row_bytes <= 128 and operands.bias is None else 2)


def count_tiles(band: Band, length: int, tile: int) -> int:
    """Programs per row and head. One with no rows of its own does no work."""
    return max(stride * pl.cdiv(pl.cdiv(length, stride), tile) for stride in band.dilation)


class OwnTile(NamedTuple):
    first: Array
    stride: Array | int
    rows: Array


def own_tile(band: Band, tile: int) -> OwnTile:
    index, head = pl.program_id(0), pl.program_id(1)
    stride: Array | int = band.dilation[0]
    for number, dilation in enumerate(band.dilation):
        if dilation != band.dilation[0]:
            stride = jnp.where(head == number, jnp.int32(dilation), stride)
    block = divide(index, stride)
    first = block * stride * tile + (index - block * stride)
    return OwnTile(first, stride, first + stride * iota(tile))


def walk_band(
    visit: Callable[[Array, Array | None, Carry], Carry],
    carry: Carry,
    own: OwnTile,
    tiling: Tiling,
    *,
    sides: tuple[int, int],
    lengths: tuple[int, int],
    shift: int,
) -> Carry:
    """Calls `visit(rows, in_band, carry)` for each tile of the other side that meets the own tile's band.

    `sides` is how many slots the band spans before and after an own row, `lengths` is the own and the other
    sequence's length, and own row r is row `r + shift` on the other side. `in_band` has shape [own, other], and is
    None inside the band, where no mask is needed.
    """
    before, after = sides
    own_length, other_length = lengths
    size, stride = tiling.other, own.stride

    # Everything here counts strides from the own tile's first row.
    anchor = own.first + shift
    own_rows = jnp.minimum(ceil_div(own_length - own.first, stride), tiling.own)
    past_end = ceil_div(other_length - anchor, stride)
    start = jnp.maximum(-before, ceil_div(-anchor, stride))
    stop = jnp.minimum(own_rows + after, past_end)
    tiles = jnp.where(own_rows > 0, jnp.maximum(ceil_div(stop - start, size), 0), 0)

    inner_start = jnp.clip(ceil_div(tiling.own - 1 - before - start, size), 0, tiles)
    inner_stop = jnp.clip(divide(jnp.minimum(after + 1, past_end) - start, size), inner_start, tiles)
    inner_tiles = inner_stop - inner_start

    def inner(tile: Array, carry: Carry) -> Carry:
        return visit(anchor + stride * (start + tile * size + iota(size)), None, carry)

    def edge(count: Array, carry: Carry) -> Carry:
        steps = start + jnp.where(count < inner_start, count, count + inner_tiles) * size + iota(size)
        slot = steps[None, :] - iota(tiling.own)[:, None]
        in_band = (-before <= slot) & (slot <= after) & (steps < past_end)[None, :]
        return visit(anchor + stride * steps, in_band, carry)

    if before + after + 2 >= tiling.own + size:
        carry = lax.fori_loop(inner_start, inner_stop, inner, carry)
    return lax.fori_loop(jnp.int32(0), tiles - inner_tiles, edge, carry)


def iota(size: int) -> Array:
    return jnp.arange(size, dtype=jnp.int32)


def divide(number: Array, divisor: Array | int) -> Array:
    """Rounds toward zero, which is one instruction where `//` is several."""
    return lax.div(number, jnp.asarray(divisor, jnp.int32))


def ceil_div(number: Array, divisor: Array | int) -> Array:
    """Right for negative numbers too, unlike `pl.cdiv`."""
    return divide(lax.select(number > 0, number + (divisor - 1), number), divisor)
