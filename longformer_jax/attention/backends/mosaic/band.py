"""Runs a program along the band, with one launch for each dilation, or for the global tokens against everything."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from longformer_jax.attention.backends.mosaic import layout
from longformer_jax.attention.backends.mosaic.api import ROW_GROUP, ROWS
from longformer_jax.attention.backends.mosaic.layout import Side, count_tiles, to_lanes
from longformer_jax.attention.backends.mosaic.pipeline import Inputs, Outputs, Program, launch
from longformer_jax.attention.backends.mosaic.relative import Table, build_table, with_spare_tiles
from longformer_jax.attention.backends.mosaic.schedule import TILES_IN_A_PART, Reach, Schedule
from longformer_jax.attention.backends.mosaic.tiling import GLOBAL_TILING
from longformer_jax.attention.band import put_heads, take_heads
from longformer_jax.attention.call import Relative, Settings
from longformer_jax.attention.tiles import Tiling
from longformer_jax.devices.cards import target_device

_BLOCKS_WHEN_INTERPRETED = 2  # so few that each takes several jobs


class Results(NamedTuple):
    matrices: list[Array]  # each [batch, length, heads, head_dim]
    vectors: Array | None  # [batch, heads, count, length]
    relative: Relative | None = None  # the gradient, without the program's last factor


def along_band(
    program: Program,
    tiling: Tiling,
    settings: Settings,
    own: Side,
    other: Side,
    gathered: Side | None = None,
    relative: Relative | None = None,
) -> Results:
    """`gathered` has the other side's global tokens."""
    (stride, heads), *others = settings.band.heads_by_dilation().items()
    launch_group = functools.partial(_launch_group, program, tiling, settings, own, other, gathered, relative)
    # The first launch leaves room for the others' heads, so that its own results are not copied.
    matrices, vectors, gradient = launch_group(stride, heads, has_room=True)
    for stride, heads in others:
        part = launch_group(stride, heads, has_room=False)
        matrices = [put_heads(x, heads, y, axis=2) for x, y in zip(matrices, part.matrices, strict=True)]
        if vectors is not None and part.vectors is not None:
            vectors = put_heads(vectors, heads, part.vectors, axis=1)
        gradient = jax.tree.map(jnp.add, gradient, part.relative)
    return Results(matrices, vectors, gradient)


def against_all(program: Program, settings: Settings, own: Side, other: Side) -> Results:
    """Where one side is gathered global tokens. The results have an axis for the other's parts, before the heads."""
    (batch, rows), (heads, group) = own.matrices[0].shape[:2], _heads_and_group(own, other)
    parts, own_tiles = -(-count_tiles(other.length, 1) // TILES_IN_A_PART), count_tiles(rows, 1)
    schedule = Schedule(1, GLOBAL_TILING.stages, batch, tuple(range(heads)), own_tiles, parts=parts, group=group)
    bounds = _bounds(batch, 0, TILES_IN_A_PART, 0, own_tiles, *other.real_tiles(1))
    inputs = Inputs(bounds, to_lanes(own, 1, is_own=True), to_lanes(other, 1, is_own=False))
    matrices, vectors, _ = _launch(program, schedule, settings, inputs)
    return Results(
        [matrix[:, :rows].reshape(batch, rows, parts, heads, -1) for matrix in matrices],
        None if vectors is None else vectors[..., :rows].reshape(batch, parts, heads, -1, rows),
    )


def _launch_group(
    program: Program,
    tiling: Tiling,
    settings: Settings,
    own: Side,
    other: Side,
    gathered: Side | None,
    relative: Relative | None,
    stride: int,
    heads: tuple[int, ...],
    *,
    has_room: bool,
) -> Results:
    band, (batch, length), (all_heads, group) = settings.band, own.matrices[0].shape[:2], _heads_and_group(own, other)
    sides, shift = (band.left, band.right), settings.query_start
    if not program.owns_queries:
        sides, shift = (band.right, band.left), -shift
    reach, numbers = Reach.of(sides, shift, stride), heads
    if not has_room and group == 1 and any(side.length % (ROW_GROUP * stride) for side in (own, other)):
        # Padding copies, so it takes these heads only.
        own, other, gathered = own.only(heads), other.only(heads), gathered and gathered.only(heads)
        numbers = tuple(range(len(heads)))
    bounds = _bounds(batch, reach.first, reach.tiles, *own.real_tiles(stride), *other.real_tiles(stride))
    # Past its end, a side's terms are 0, of which a score function may make NaN.
    if other.length % (ROWS * stride) or (settings.score_mod and relative and length % (ROWS * stride)):
        own, other = layout.with_segments(own), layout.with_segments(other)
    inputs = Inputs(
        bounds,
        to_lanes(own, stride, is_own=True),
        to_lanes(other, stride, is_own=False),
        gathered and to_lanes(gathered, 1, is_own=False),
    )
    if relative is not None:
        table, pull_back = jax.vjp(lambda x: build_table(_only(x, heads), settings, stride), _in_float32(relative))
        rounded = table._replace(distances=table.distances.astype(relative.distances.dtype))
        inputs, reach = inputs._replace(table=with_spare_tiles(rounded)), reach._replace(leading=(), trailing=())
    sizes = (tiling.own // ROWS, tiling.stages, batch, numbers, count_tiles(length, stride), stride, shift % stride)
    schedule = Schedule(
        *sizes, reach.leading, reach.trailing, result_heads=all_heads if has_room else None, group=group
    )

    matrices, vectors, sums = _launch(program, schedule, settings, inputs)
    gradient = None
    if sums is not None:
        lanes, tiles = table.offsets.shape[:2]
        (gradient,) = pull_back(
            Table._make(x.reshape(-1, lanes, *x.shape[1:])[:, :, :, :tiles].sum((0, 2)) for x in sums)
        )
    return Results(
        [layout.matrix_from_lanes(matrix, stride, length) for matrix in matrices],
        None if vectors is None else layout.vectors_from_lanes(vectors, stride, length),
        gradient,
    )


def _launch(program: Program, schedule: Schedule, settings: Settings, inputs: Inputs) -> Outputs:
    blocks = _BLOCKS_WHEN_INTERPRETED if settings.interpret else target_device().multiprocessors
    program = program._replace(score_mod=None if settings.score_mod is None else settings.score_mod.program)
    return launch(program, schedule, blocks, settings.interpret, inputs)


def _heads_and_group(*sides: Side) -> tuple[int, int]:
    """Every launch runs over the query's heads, whichever side it owns."""
    fewest, most = sorted(side.matrices[0].shape[2] for side in sides)
    return most, most // fewest


def _bounds(batch: int, *fields: Array | int) -> Array:
    return jnp.stack([jnp.broadcast_to(jnp.asarray(field, jnp.int32), (batch,)) for field in fields], axis=1)


def _only(relative: Relative, heads: tuple[int, ...]) -> Relative:
    return Relative._make(take_heads(x, heads, 0) for x in relative)


def _in_float32(relative: Relative) -> Relative:
    return Relative._make(x.astype(jnp.float32) for x in relative)
