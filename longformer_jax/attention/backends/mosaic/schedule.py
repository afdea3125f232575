"""Cuts a kernel's work into jobs: a few own tiles of one lane, against a run of the other side's tiles.

Both sides are cut into tiles of 64 steps along a lane, from its start. How far the band reaches and where the padding
begins are read at run time, so that layers with different windows share one compiled kernel.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.backends.mosaic.api import ROWS, Ref
from longformer_jax.attention.tiles import QUERIES_PER_GLOBAL_PROGRAM, divide

TILES_IN_A_PART = QUERIES_PER_GLOBAL_PROGRAM // ROWS


class Edge(NamedTuple):
    """A tile that the band crosses: row r sees the columns from `r + low` to `r + high`. None is no limit."""

    low: int | None
    high: int | None


class Reach(NamedTuple):
    """Own tile t meets that many `tiles` of the other side, from `t + first` on."""

    first: int
    tiles: int
    leading: tuple[Edge, ...]  # the first of them
    trailing: tuple[Edge, ...]  # and the last

    @classmethod
    def of(cls, sides: tuple[int, int], shift: int, stride: int) -> "Reach":
        """The band spans `sides` steps before and after own token t, which is token `t + shift` on the other side."""
        whole_steps, leftover = divmod(shift, stride)
        low, high, carry = whole_steps - sides[0], whole_steps + sides[1], int(leftover > 0)
        first, last = low // ROWS, (high + carry + ROWS - 1) // ROWS
        edges = [
            Edge(low - at if low + carry - at > 1 - ROWS else None, high - at if high - at < ROWS - 1 else None)
            for at in range(first * ROWS, (last + 1) * ROWS, ROWS)
        ]
        leading = tuple(edge for edge in edges if edge.low is not None)
        return cls(first, len(edges), leading, tuple(e for e in edges[len(leading) :] if e.high is not None))


class Bounds(NamedTuple):
    """What is read at run time, for each row of the batch. Outside the two ranges of tiles there is only padding."""

    first: Array
    tiles: Array
    own_start: Array
    own_stop: Array
    other_start: Array
    other_stop: Array


class Job(NamedTuple):
    row: Array
    head: Array
    member: Array  # the head's number among the launch's
    residue: Array  # or the part, for the global tokens
    own_residue: Array
    other_residue: Array
    carry: Array | None  # 1 where this lane's band lies one step later than the edges say
    own_tile: Array  # the first thread's
    bounds: Bounds

    def tiles(self, thread: Array | int, threads: int) -> tuple[Array, Array]:
        """The start and stop of the other side's tiles that these threads need."""
        first, count, own_start, own_stop, other_start, other_stop = self.bounds
        own = jnp.maximum(self.own_tile + thread, own_start), jnp.minimum(self.own_tile + thread + threads, own_stop)
        start, stop = jnp.maximum(own[0] + first, other_start), jnp.minimum(own[1] - 1 + first + count, other_stop)
        return start, lax.select(own[0] < own[1], jnp.maximum(start, stop), start)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The jobs of the heads that share one dilation."""

    threads: int  # that compute
    stages: int
    batch: int
    heads: tuple[int, ...]
    own_tiles: int
    stride: int = 1
    leftover: int = 0  # of the shift between the two sides, after whole steps
    leading: tuple[Edge, ...] = ()
    trailing: tuple[Edge, ...] = ()
    # For gathered global tokens, which meet all of the other side: a job takes one of this many parts of it.
    parts: int | None = None
    result_heads: int | None = None  # all the op's heads, to leave room in the results for other launches' heads
    group: int = 1  # how many of the query's heads share one of the key's

    @property
    def lanes(self) -> int:
        return (self.parts or self.stride) * len(self.heads)

    @property
    def spans(self) -> int:
        return -(-self.own_tiles // self.threads)

    @property
    def jobs(self) -> int:
        return self.batch * self.spans * self.lanes

    def job(self, number: Array, bounds_by_row: Ref) -> Job:
        # Heads vary fastest, so that neighbouring blocks read the same rows of memory.
        rest, lane = _divide_with_remainder(number, self.lanes)
        row, span = _divide_with_remainder(rest, self.spans)
        residue, member = _divide_with_remainder(lane, len(self.heads))
        head = member + self.heads[0]
        for n in range(1, len(self.heads)):
            if gap := self.heads[n] - self.heads[n - 1] - 1:
                head += lax.select(member >= n, jnp.int32(gap), jnp.int32(0))
        bounds = Bounds._make(bounds_by_row[row, jnp.int32(n)] for n in range(len(Bounds._fields)))
        own_tile, zero = span * self.threads, jnp.int32(0)
        if self.parts:
            bounds = bounds._replace(first=residue * TILES_IN_A_PART - own_tile)
            return Job(row, head, member, residue, zero, zero, None, own_tile, bounds)
        residue = residue if self.stride > 1 else zero
        carry, other = (
            _divide_with_remainder(residue + self.leftover, self.stride) if self.leftover else (None, residue)
        )
        return Job(row, head, member, residue, residue, other, carry, own_tile, bounds)

    def result_lane(self, job: Job) -> Array:
        if self.result_heads:
            return job.residue * self.result_heads + job.head
        return job.residue * len(self.heads) + job.member


def _divide_with_remainder(number: Array, divisor: int) -> tuple[Array, Array]:
    quotient = divide(number, divisor)
    return quotient, number - quotient * divisor
