"""The frame of every kernel: who loads, who computes, and the barriers between them.

One block stays on each multiprocessor and takes jobs in turn. Its last thread only loads the other side's tiles into
a ring of buffers, and runs ahead into the next job. Each of the others owns 64 rows, computes on the tiles that meet
their band and lets the rest pass. They drift apart, so one's softmax overlaps another's matmul.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from longformer_jax.attention.backends.mosaic import api
from longformer_jax.attention.backends.mosaic.api import ROWS, Ref
from longformer_jax.attention.backends.mosaic.layout import Lanes
from longformer_jax.attention.backends.mosaic.pairs import Pairs
from longformer_jax.attention.backends.mosaic.relative import MARGIN, PITCH, Sums, Table, Window
from longformer_jax.attention.backends.mosaic.schedule import Edge, Job, Schedule
from longformer_jax.attention.score_mod import program as scoring
from longformer_jax.attention.tiles import divide

# Registers for a computing and for the loading thread, by the number of computing ones. Together they use up what
# the block is launched with, and asking for more would wait for ever.
REGISTERS = {2: (240, 24), 3: (160, 32), 4: (112, 32)}

_SHARED_BYTES = 227 * 1024 - 512  # the rest is for the barriers
_BUFFER_ALIGNMENT = 1024


class Program(NamedTuple):
    """A kernel's arithmetic, for one thread's rows."""

    name: str
    run: Callable[["Program", "Walk"], tuple[list[Array], list[Array]]]  # gives tiles and vectors
    owns_queries: bool
    scale: float
    dropout_rate: float
    dtype: DTypeLike  # of its tiles
    tiles: int = 1
    vectors: int = 0
    sums: bool = False  # whether it also gives the gradient of a table of distances
    score_mod: scoring.Program | None = None


class Inputs(NamedTuple):
    bounds: Ref  # [batch, 6]
    own: Lanes
    other: Lanes
    gathered: Lanes | None = None  # the other side's global tokens, which come before the band in every job
    table: Table | None = None  # [lanes, tiles, ...]


class Outputs(NamedTuple):
    matrices: list[Ref]  # each [batch, steps, lanes, head_dim]
    vectors: Ref  # [batch, lanes, count, steps], or None
    sums: Table | None  # [blocks, threads, tiles, ...], where block b has lane `b % lanes`


class Scratch(NamedTuple):
    own: Lanes  # a buffer for each computing thread
    results: Outputs
    shifts: Ref
    ring: Lanes  # a buffer for each stage
    table: Table | None
    own_loaded: Ref
    loaded: Ref
    released: Ref


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def launch(program: Program, schedule: Schedule, multiprocessors: int, interpret: bool, inputs: Inputs) -> Outputs:
    """Under `jit`, so that layers which make the same call trace and compile it once."""
    batch, steps, _, head_dim = inputs.own.matrices[0].shape
    lanes = schedule.stride * schedule.result_heads if schedule.result_heads else schedule.lanes
    blocks = min(schedule.jobs, multiprocessors)
    sums = vectors = None
    if program.sums and inputs.table is not None:
        blocks = max(1, blocks // schedule.lanes) * schedule.lanes  # so that each stays with one lane
        sums = Table._make(
            jax.ShapeDtypeStruct((blocks, schedule.threads, *x.shape[1:]), "float32") for x in inputs.table
        )
    if program.vectors:
        vectors = jax.ShapeDtypeStruct((batch, lanes, program.vectors, schedule.own_tiles * ROWS), jnp.float32)
    matrices = [jax.ShapeDtypeStruct((batch, steps, lanes, head_dim), program.dtype)] * program.tiles

    # A ring needs two stages. If even those do not fit, the compiler says so.
    scratch = next(
        scratch
        for stages in range(schedule.stages, 1, -1)
        if _bytes(scratch := _scratch(program, schedule.threads, stages, inputs)) <= _SHARED_BYTES or stages == 2
    )
    table_tiles = 0
    if inputs.table is not None:
        table_tiles = inputs.table.offsets.shape[1]
        inputs = inputs._replace(table=Table._make(x.reshape(-1, *x.shape[2:]) for x in inputs.table))

    def body(block: Array, thread: Array, inputs: Inputs, outputs: Outputs, scratch: Scratch) -> None:
        kernel = _Block(program, schedule, interpret, table_tiles, block, blocks, inputs, outputs, scratch)
        lax.cond(thread < schedule.threads, functools.partial(kernel.compute, thread), kernel.load)

    return api.run_kernel(
        body,
        inputs,
        Outputs(matrices, vectors, sums),
        scratch,
        name=f"banded_attention_{program.name}",
        blocks=blocks,
        threads=schedule.threads + 1,
        interpret=interpret,
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    program: Program
    schedule: Schedule
    interpret: bool
    table_tiles: int  # for each lane
    number: Array
    blocks: int
    inputs: Inputs
    outputs: Outputs
    scratch: Scratch

    def load(self) -> None:
        inputs, scratch = self.inputs, self.scratch
        self._set_registers(computing=False)

        def load_tile(job: Job, is_gathered: bool, tile: Array, stage: Array) -> Array:
            api.wait(scratch.released.at[stage])
            # A copy may overtake a plain read of shared memory, though not a wgmma that was awaited.
            if scratch.ring.vectors or scratch.table is not None or self.interpret:
                api.fence()
            source, place = (inputs.other, (job.other_residue, self.schedule.stride))
            if is_gathered and inputs.gathered is not None:
                source, place = inputs.gathered, (jnp.int32(0), 1)
            _start_loads(
                source,
                self._heads(job, not self.program.owns_queries),
                *place,
                tile,
                _buffers_at(scratch.ring, stage),
                scratch.loaded.at[stage],
            )
            if inputs.table is not None and scratch.table is not None:
                lane = (job.own_residue if self.program.owns_queries else job.other_residue) * len(self.schedule.heads)
                tiles = pl.ds((lane + job.member) * self.table_tiles + self.first_of_table(job, tile), MARGIN + 2)
                for array, buffer in zip(inputs.table, scratch.table, strict=True):
                    api.start_load(array.at[tiles], buffer.at[stage], scratch.loaded.at[stage])
            return self.following(stage)

        def load_job(turn: Array, stage: Array) -> Array:
            job = self._job(turn)
            if self.gathered_rows:
                stage = _loop(0, -(-self.gathered_rows // ROWS), functools.partial(load_tile, job, True), stage)
            return _loop(*job.tiles(0, self.schedule.threads), functools.partial(load_tile, job, False), stage)

        _loop(0, self._turns, load_job, jnp.int32(0))
        _loop(0, self.stages, lambda stage, _: api.wait(scratch.released.at[stage]), None)

    def compute(self, thread: Array) -> None:
        self._set_registers(computing=True)
        _loop(0, self.stages, lambda stage, _: api.arrive(self.scratch.released.at[stage]), None)
        self._load_own(job := self._job(jnp.int32(0)), thread)
        sums = None if self.outputs.sums is None else Sums(self.outputs.sums.at(self.number, thread))
        if sums is not None:
            _loop(0, job.bounds.tiles + 1 + 2 * MARGIN, lambda tile, _: sums.clear(tile), None)

        def do_job(turn: Array, stage: Array) -> Array:
            walk = Walk(self, self._job(turn), thread, stage, sums)
            api.wait(self.scratch.own_loaded.at[thread])
            results = self.program.run(self.program, walk)
            self.note_reads(walk.own)
            api.fence()
            pl.when(turn + 1 < self._turns)(lambda: self._load_own(self._job(turn + 1), thread))
            walk.job = self._job(api.settled(turn))  # worked out again, so that it takes no registers meanwhile
            stage = walk.let_the_rest_pass()
            self._store(*results, walk.job, thread)
            return stage

        _loop(0, self._turns, do_job, jnp.int32(0))
        api.wait_for_stores(buffers_only=False)

    def first_of_table(self, job: Job, tile: Array) -> Array:
        """The first of the table's tiles that any thread needs with this one. Keys walk the table backwards."""
        steps = tile - job.own_tile - job.bounds.first
        return steps if self.program.owns_queries else job.bounds.tiles - 1 + MARGIN - steps

    def following(self, stage: Array) -> Array:
        return lax.select(stage == self.stages - 1, jnp.int32(0), stage + 1)

    def note_reads(self, tile: Lanes) -> None:
        if self.interpret:
            for matrix in tile.matrices:
                matrix[...]  # the race detector does not see what wgmma reads

    @property
    def stages(self) -> int:
        return self.scratch.ring.matrices[0].shape[0]

    @property
    def gathered_rows(self) -> int:
        return 0 if self.inputs.gathered is None else self.inputs.gathered.matrices[0].shape[1]

    def _load_own(self, job: Job, thread: Array) -> None:
        tile = jnp.minimum(job.own_tile + thread, self.schedule.own_tiles - 1)
        into = _buffers_at(self.scratch.own, thread), self.scratch.own_loaded.at[thread]
        _start_loads(
            self.inputs.own,
            self._heads(job, self.program.owns_queries),
            job.own_residue,
            self.schedule.stride,
            tile,
            *into,
        )

    def _heads(self, job: Job, of_queries: bool) -> tuple[Job, Array]:
        """With the job's head in that side's matrices. The vectors have one for each of the query's heads."""
        return job, job.head if of_queries or self.schedule.group == 1 else divide(job.head, self.schedule.group)

    def _store(self, tiles: list[Array], vectors: list[Array], job: Job, thread: Array) -> None:
        staged, lane = self.scratch.results, self.schedule.result_lane(job)
        api.wait_for_stores(buffers_only=True)
        for buffer, tile in zip(staged.matrices, tiles, strict=True):
            buffer[thread] = tile.astype(buffer.dtype)
        for number, vector in enumerate(vectors):
            staged.vectors[thread, number] = vector
        api.fence()

        @pl.when(job.own_tile + thread < self.schedule.own_tiles)
        def _() -> None:
            rows = pl.ds((job.own_tile + thread) * ROWS, ROWS)
            for buffer, output in zip(staged.matrices, self.outputs.matrices, strict=True):
                api.start_store(buffer.at[thread], output.at[job.row, rows, lane])
            if vectors:
                api.start_store(staged.vectors.at[thread], self.outputs.vectors.at[job.row, lane, :, rows])

    def _set_registers(self, *, computing: bool) -> None:
        if shares := REGISTERS.get(self.schedule.threads):
            api.set_registers(shares[0 if computing else 1], more=computing)

    def _job(self, turn: Array) -> Job:
        return self.schedule.job(self.number + turn * self.blocks, self.inputs.bounds)

    @property
    def _turns(self) -> Array:
        return divide(self.schedule.jobs + self.blocks - 1 - self.number, self.blocks)


@dataclasses.dataclass
class Walk:
    """One computing thread's way through a job. It takes each tile from the ring, whether it needs it or not."""

    block: _Block
    job: Job
    thread: Array
    stage: Array
    sums: Sums | None

    @property
    def own(self) -> Lanes:
        return _buffers_at(self.block.scratch.own, self.thread)

    def visit_all(self, visit: Callable[[Pairs, PyTree], PyTree], totals: PyTree) -> PyTree:
        """Calls `totals = visit(pairs, totals)` for each tile. The band's edges are peeled off the loop."""
        schedule, job, rows = self.block.schedule, self.job, self.block.gathered_rows
        take = functools.partial(self._take, visit)
        carry = (totals, self.stage)
        if rows > ROWS:
            carry = _loop(0, -(-rows // ROWS), functools.partial(take, is_global=True), carry)
        elif rows:
            carry = take(None, carry, is_global=True, is_opening=True, columns=rows)
        first, _, start, stop = self._tiles()
        carry = (carry[0], _loop(first, start, self._let_pass, carry[1]))

        def take_edge(tile: Array, edge: Edge, carry: PyTree, is_opening: bool = False) -> PyTree:
            own = functools.partial(take, tile, edge=edge, carry=job.carry, is_opening=is_opening)
            return lax.cond((start <= tile) & (tile < stop), own, lambda carry: carry, carry)

        origin = job.own_tile + self.thread + job.bounds.first
        last_edges = origin + job.bounds.tiles - len(schedule.trailing)
        for n, edge in enumerate(schedule.leading):
            carry = take_edge(origin + n, edge, carry, is_opening=n == 0 and not rows)
        inner = jnp.maximum(start, origin + len(schedule.leading)), jnp.minimum(stop, last_edges)
        carry = _loop(*inner, functools.partial(take, is_global=schedule.parts is not None), carry)
        for n, edge in enumerate(schedule.trailing):
            carry = take_edge(last_edges + n, edge, carry)
        totals, self.stage = carry
        return totals

    def let_the_rest_pass(self) -> Array:
        _, last, _, stop = self._tiles()
        return _loop(stop, last, self._let_pass, self.stage)

    def _tiles(self) -> tuple[Array, Array, Array, Array]:
        """The start and stop of the tiles that are loaded, and then of this thread's among them."""
        first, last = self.job.tiles(0, self.block.schedule.threads)
        start, stop = (jnp.minimum(jnp.maximum(end, first), last) for end in self.job.tiles(self.thread, 1))
        return first, last, start, stop

    def _take(self, visit: Callable[..., PyTree], tile: Array | None, state: PyTree, /, **kind: PyTree) -> PyTree:
        block, (totals, stage) = self.block, state
        api.wait(block.scratch.loaded.at[stage])
        # This adds 0. If the own buffer looks constant, its addresses are all kept in registers, and two kernels spill.
        is_crowded = self.sums is not None or not block.program.owns_queries
        thread = self.thread + (stage >> 8) if is_crowded else self.thread
        pairs = Pairs(
            block.program.owns_queries,
            _buffers_at(block.scratch.own, thread),
            _buffers_at(block.scratch.ring, stage),
            scale=block.program.scale,
            score_mod=block.program.score_mod,
            **kind,
        )
        if block.scratch.table is not None and tile is not None:
            ahead = MARGIN - self.thread if pairs.owns_queries else self.thread
            tiles = (block.scratch.table.at(stage, ahead), block.scratch.table.at(stage, ahead + 1))
            number, buffer = block.first_of_table(self.job, tile) + ahead, block.scratch.shifts.at[thread]
            totals = visit(pairs._replace(window=Window(tiles, number, buffer, pairs.owns_queries)), totals)
        elif "segments" in pairs.own.vectors and not pairs.is_global:
            totals = lax.cond(pairs.are_all_hidden(), lambda totals: totals, functools.partial(visit, pairs), totals)
        else:
            totals = visit(pairs, totals)
        block.note_reads(pairs.other)
        api.arrive(block.scratch.released.at[stage])
        return totals, block.following(stage)

    def _let_pass(self, _: Array, stage: Array) -> Array:
        api.wait(self.block.scratch.loaded.at[stage])
        api.arrive(self.block.scratch.released.at[stage])
        return self.block.following(stage)


def _scratch(program: Program, threads: int, stages: int, inputs: Inputs) -> Scratch:
    head_dim = inputs.own.matrices[0].shape[3]

    def buffers(side: Lanes, count: int) -> Lanes:
        return Lanes(
            [api.matrix_buffer((count, ROWS, head_dim), matrix.dtype) for matrix in side.matrices],
            {name: api.plain_buffer((count, x.shape[2], ROWS), x.dtype) for name, x in side.vectors.items()},
        )

    table = inputs.table and Table(
        api.matrix_buffer((stages, MARGIN + 2, ROWS, head_dim), inputs.table.distances.dtype),
        api.plain_buffer((stages, MARGIN + 2, ROWS), jnp.float32),
    )
    return Scratch(
        own=buffers(inputs.own, threads),
        results=Outputs(
            [api.matrix_buffer((threads, ROWS, head_dim), program.dtype) for _ in range(program.tiles)],
            api.plain_buffer((threads, program.vectors, ROWS), jnp.float32) if program.vectors else None,
            None,
        ),
        shifts=table and api.plain_buffer((threads, ROWS, PITCH), jnp.float32),
        ring=buffers(inputs.other, stages),
        table=table,
        own_loaded=api.barriers(threads, arrivals=len(jax.tree.leaves(inputs.own))),
        loaded=api.barriers(stages, arrivals=len(jax.tree.leaves((inputs.other, inputs.table)))),
        released=api.barriers(stages, arrivals=threads),
    )


def _bytes(scratch: Scratch) -> int:
    sizes = (math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in jax.tree.leaves(scratch[:5]))
    return sum(-(-size // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT for size in sizes)


def _buffers_at(buffers: Lanes, stage: Array) -> Lanes:
    return Lanes([x.at[stage] for x in buffers.matrices], {name: x.at[stage] for name, x in buffers.vectors.items()})


def _start_loads(
    source: Lanes, place: tuple[Job, Array], residue: Array, stride: int, tile: Array, into: Lanes, barrier: Ref
) -> None:
    rows, (job, matrix_head) = pl.ds(tile * ROWS, ROWS), place

    def lane(lanes: int, head: Array) -> Array:
        return residue if lanes == stride else residue * (lanes // stride) + head

    for matrix, buffer in zip(source.matrices, into.matrices, strict=True):
        api.start_load(matrix.at[job.row, rows, lane(matrix.shape[2], matrix_head)], buffer, barrier)
    for name, vector in source.vectors.items():
        row = job.row if vector.shape[0] > 1 else jnp.int32(0)
        api.start_load(vector.at[row, lane(vector.shape[1], job.head), :, rows], into.vectors[name], barrier)


def _loop(start: Array | int, stop: Array | int, body: Callable[[Array, PyTree], PyTree], carry: PyTree) -> PyTree:
    return lax.fori_loop(jnp.int32(start), jnp.maximum(jnp.int32(start), jnp.int32(stop)), body, carry)
