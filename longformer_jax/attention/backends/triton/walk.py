"""Which tiles of the band a program visits.

Rows are addressed with the head's stride, so dilation needs no regrouped copy and wastes no work.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from longformer_jax.attention.band import Band
from longformer_jax.attention.tiles import TileRange, Tiling, ceil_div, divide, tiles_in_band

Carry = TypeVar("Carry")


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


def band_tiles(
    own: OwnTile, tiling: Tiling, sides: tuple[int, int], lengths: tuple[int, int], shift: int
) -> tuple[Array, Array, TileRange]:
    """The strides from the own tile's first row to the other side's first tile and to its end, and those tiles."""
    anchor = own.first + shift
    own_left, past_end = ceil_div(lengths[0] - own.first, own.stride), ceil_div(lengths[1] - anchor, own.stride)
    start = jnp.maximum(-sides[0], ceil_div(-anchor, own.stride))
    tiles = tiles_in_band(start, tiling.own, tiling.other, sides=sides, own_left=own_left, other_left=past_end)
    return start, past_end, tiles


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
    size, stride, anchor = tiling.other, own.stride, own.first + shift
    start, past_end, (_, inner_start, inner_stop, tiles) = band_tiles(own, tiling, sides, lengths, shift)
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
