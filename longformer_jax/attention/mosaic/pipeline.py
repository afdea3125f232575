"""The frame of every kernel: who loads, who computes, and the barriers between them.

One block stays on each multiprocessor and takes jobs in turn. Its last thread only loads the other side's tiles into
a ring of buffers, and runs ahead into the next job. Each of the others owns 64 rows, computes on the tiles that meet
their band and lets the rest pass. They drift apart, so one's softmax overlaps another's matmul.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from longformer_jax.attention.call import Settings
from longformer_jax.attention.device import target_device
from longformer_jax.attention.mosaic import api
from longformer_jax.attention.mosaic.api import ROW_GROUP, ROWS, Ref
from longformer_jax.attention.mosaic.layout import Lanes, Side, count_steps, to_lanes
from longformer_jax.attention.mosaic.pairs import Edge, Pairs
from longformer_jax.attention.mosaic.schedule import Job, Schedule, share_of
from longformer_jax.attention.tiles import divide

# Registers for a computing and for the loading thread, by the number of computing ones. Together they use up what
# the block is launched with, and asking for more would wait for ever.
REGISTERS = {2: (232, 40), 3: (160, 32)}

_BLOCKS_WHEN_INTERPRETED = 2  # so few that each takes several jobs


class Program(NamedTuple):
    """A kernel's arithmetic, for one thread's rows."""

    name: str
    owns_queries: bool
    results: Sequence[jax.ShapeDtypeStruct]  # each [64, head_dim] or [64]
    start: Callable[[], list[Array]]
    visit: Callable[[Pairs, list[Array]], list[Array]]
    finish: Callable[[list[Array]], list[Array]]


class Inputs(NamedTuple):
    own: Lanes
    other: Lanes
    global_keys: Lanes | None  # whole tiles that follow the band's in every job


class Scratch(NamedTuple):
    own: Lanes  # a slot for each computing thread
    own_loaded: Any
    ring: Lanes  # a slot for each stage
    loaded: Any
    released: Any
    results: list[Any]


def launch(
    program: Program, schedule: Schedule, settings: Settings, own: Side, other: Side, global_keys: Side | None = None
) -> list[Array]:
    """The results by lane: matrices as [batch, steps, lanes, head_dim], vectors as [batch, lanes, steps]."""
    tiling, stride = schedule.tiling, schedule.stride
    computing = tiling.own // ROWS
    inputs = Inputs(to_lanes(own, stride), to_lanes(other, stride), global_keys and to_lanes(global_keys, 1))

    def whole(result: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        batch, lanes = schedule.batch, schedule.result_lanes
        if result.ndim == 1:
            return jax.ShapeDtypeStruct((batch, lanes, schedule.own_tiles * tiling.own), result.dtype)
        return jax.ShapeDtypeStruct((batch, count_steps(own.length, stride), lanes, result.shape[1]), result.dtype)

    scratch = Scratch(
        own=_buffers(own, computing, ROWS),
        own_loaded=api.barriers(computing, arrivals=len(jax.tree.leaves(inputs.own))),
        ring=_buffers(other, tiling.stages, tiling.other),
        loaded=api.barriers(tiling.stages, arrivals=len(jax.tree.leaves(inputs.other))),
        released=api.barriers(tiling.stages, arrivals=computing),
        results=[
            (api.plain_buffer if result.ndim == 1 else api.matrix_buffer)((computing, *result.shape), result.dtype)
            for result in program.results
        ],
    )
    blocks = min(schedule.jobs, _BLOCKS_WHEN_INTERPRETED if settings.interpret else target_device().multiprocessors)

    def body(block: Array, thread: Array, inputs: Inputs, outputs: list[Ref], scratch: Scratch) -> None:
        names = (sorted(own.vectors), sorted(other.vectors))
        kernel = _Block(program, schedule, settings, names, block, blocks, inputs, outputs, scratch)
        lax.cond(thread < computing, functools.partial(kernel.compute, thread), kernel.load)

    return api.run_kernel(
        body,
        inputs,
        [whole(result) for result in program.results],
        scratch,
        name=f"banded_attention_{program.name}",
        blocks=blocks,
        threads=computing + 1,
        interpret=settings.interpret,
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    program: Program
    schedule: Schedule
    settings: Settings
    vector_names: tuple[list[str], list[str]]  # the own side's and the other's
    number: Array
    blocks: int
    inputs: Inputs
    outputs: list[Ref]
    scratch: Scratch

    def load(self) -> None:
        tiling, scratch = self.schedule.tiling, self.scratch
        self._set_registers(computing=False)

        def load_tile(source: Lanes, row: Array, lane: Array, group: Array, tile: Array, slot: Array) -> Array:
            api.wait(scratch.released.at[slot])
            rows = _rows(group + tile * (tiling.other // ROW_GROUP), tiling.other)
            _start_loads(source, row, lane, rows, scratch.ring, scratch.loaded, slot)
            return self._next(slot)

        def load_job(turn: Array, slot: Array) -> Array:
            job = self._job(turn)
            band = functools.partial(load_tile, self.inputs.other, job.row, job.other_lane, job.other_group)
            slot = _loop(self.schedule.tiles(job, tiling.own).stop, band, slot)
            if self.inputs.global_keys is None:
                return slot
            gathered = functools.partial(load_tile, self.inputs.global_keys, job.row, job.head, jnp.int32(0))
            return _loop(self._global_tiles, gathered, slot)

        _loop(self._turns, load_job, jnp.int32(0))
        _loop(tiling.stages, lambda slot, _: api.wait(scratch.released.at[slot]), None)

    def compute(self, thread: Array) -> None:
        self._set_registers(computing=True)
        _loop(self.schedule.tiling.stages, lambda slot, _: api.arrive(self.scratch.released.at[slot]), None)
        self._load_own(self._job(jnp.int32(0)), thread)

        def do_job(turn: Array, slot: Array) -> Array:
            job = self._job(turn)
            totals, slot = self._walk(job, thread, slot)
            pl.when(turn + 1 < self._turns)(lambda: self._load_own(self._job(turn + 1), thread))
            self._store(self.program.finish(totals), job, thread)
            return slot

        _loop(self._turns, do_job, jnp.int32(0))
        api.wait_for_stores(buffers_only=False)

    def _walk(self, job: Job, thread: Array, slot: Array) -> tuple[list[Array], Array]:
        """Takes each of the job's tiles from the ring, whether it meets this thread's band or not."""
        schedule, scratch = self.schedule, self.scratch
        band_tiles = schedule.tiles(job, schedule.tiling.own).stop
        job = share_of(job, thread)
        mine = schedule.tiles(job, ROWS)
        api.wait(scratch.own_loaded.at[thread])
        own_vectors = _slot(scratch.own, self.vector_names[0], thread)[1]
        own_vectors = {name: api.read_vector(vector, 0) for name, vector in own_vectors.items()}

        def compute_tile(tile: Array, slot: Array, totals: list[Array]) -> list[Array]:
            # The quotient is 0. If the slot looks constant, its addresses are all kept in registers, which spills.
            own = _slot(scratch.own, [], thread + divide(slot, schedule.tiling.stages))[0]
            other, other_vectors = _slot(scratch.ring, self.vector_names[1], slot)
            step = job.origin + tile * schedule.tiling.other
            crosses = ((tile < mine.inner_first) | (tile >= mine.inner_stop)) & (tile < band_tiles)
            edge = Edge(crosses, -schedule.sides[0] - step, schedule.sides[1] - step, job.other_left - step)
            pairs = Pairs(self.settings, self.program.owns_queries, own, other, own_vectors, other_vectors, edge)
            totals = self.program.visit(pairs, totals)
            self._finish_reading([*own, *other], has_vectors=bool(own_vectors or other_vectors))
            return totals

        def take(tile: Array, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            totals, slot = carry
            api.wait(scratch.loaded.at[slot])
            wanted = ((tile >= mine.first) & (tile < mine.stop)) | (tile >= band_tiles)
            totals = lax.cond(wanted, functools.partial(compute_tile, tile, slot), lambda totals: totals, totals)
            api.arrive(scratch.released.at[slot])
            return totals, self._next(slot)

        return _loop(band_tiles + self._global_tiles, take, (self.program.start(), slot))

    def _finish_reading(self, matrices: list[Ref], *, has_vectors: bool) -> None:
        """A copy may overtake a plain read of shared memory, though not a wgmma that was awaited."""
        if self.settings.interpret:
            for matrix in matrices:
                matrix[...]  # the race detector does not see what wgmma reads
        if has_vectors or self.settings.interpret:
            api.fence()

    def _load_own(self, job: Job, thread: Array) -> None:
        scratch = self.scratch
        if self.inputs.own.vectors is not None:
            api.fence()
        rows = self._own_rows(job, thread)
        _start_loads(self.inputs.own, job.row, job.own_lane, rows, scratch.own, scratch.own_loaded, thread)

    def _store(self, results: list[Array], job: Job, thread: Array) -> None:
        api.wait_for_stores(buffers_only=True)
        buffers = [buffer.at[thread] for buffer in self.scratch.results]
        for buffer, result in zip(buffers, results, strict=True):
            buffer[...] = result.astype(buffer.dtype)
        api.fence()
        rows = self._own_rows(job, thread)
        for buffer, output in zip(buffers, self.outputs, strict=True):
            place = (job.result_lane, rows) if len(buffer.shape) == 1 else (rows, job.result_lane)
            api.start_store(buffer, output.at[job.row, *place])

    def _own_rows(self, job: Job, thread: Array) -> Any:
        return _rows(job.own_tile * (self.schedule.tiling.own // ROW_GROUP) + thread * (ROWS // ROW_GROUP), ROWS)

    def _set_registers(self, *, computing: bool) -> None:
        if shares := REGISTERS.get(self.schedule.tiling.own // ROWS):
            api.set_registers(shares[0 if computing else 1], more=computing)

    def _job(self, turn: Array) -> Job:
        return self.schedule.job(self.number + turn * self.blocks)

    def _next(self, slot: Array) -> Array:
        return lax.select(slot == self.schedule.tiling.stages - 1, jnp.int32(0), slot + 1)

    @property
    def _turns(self) -> Array:
        return divide(self.schedule.jobs + self.blocks - 1 - self.number, self.blocks)

    @property
    def _global_tiles(self) -> int:
        gathered = self.inputs.global_keys
        return 0 if gathered is None else gathered.matrices[0].shape[1] // self.schedule.tiling.other


def _buffers(side: Side, slots: int, rows: int) -> Lanes:
    matrices = [api.matrix_buffer((slots, rows, matrix.shape[3]), matrix.dtype) for matrix in side.matrices]
    return Lanes(matrices, api.plain_buffer((slots, len(side.vectors), rows), jnp.int32) if side.vectors else None)


def _slot(buffers: Lanes, names: list[str], slot: Array) -> tuple[list[Ref], dict[str, Any]]:
    vectors = {name: buffers.vectors.at[slot, number] for number, name in enumerate(names)}
    return [matrix.at[slot] for matrix in buffers.matrices], vectors


def _start_loads(source: Lanes, row: Array, lane: Array, rows: Any, buffers: Lanes, barriers: Ref, slot: Array) -> None:
    for matrix, buffer in zip(source.matrices, buffers.matrices, strict=True):
        api.start_load(matrix.at[row, rows, lane], buffer.at[slot], barriers.at[slot])
    if source.vectors is not None:
        api.start_load(source.vectors.at[row, lane, :, rows], buffers.vectors.at[slot], barriers.at[slot])


def _rows(first_group: Array, count: int) -> Any:
    return pl.ds(first_group * ROW_GROUP, count)


def _loop(count: Array | int, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)
