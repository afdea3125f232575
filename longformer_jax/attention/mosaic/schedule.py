"""Cuts a kernel's work into jobs: one own tile of one lane, against a run of the other side's tiles."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.mosaic.api import ROW_GROUP, ROWS
from longformer_jax.attention.tiles import (
    QUERIES_PER_GLOBAL_PROGRAM,
    TileRange,
    Tiling,
    ceil_div,
    divide,
    tiles_in_band,
)


class Job(NamedTuple):
    row: Array
    head: Array
    own_lane: Array
    other_lane: Array
    result_lane: Array
    own_tile: Array
    other_group: Array  # the group of 8 rows where the other side's first tile starts
    # Steps from the own tile's first row to the other side's first tile, and to the end of each side.
    origin: Array
    own_left: Array
    other_left: Array


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The jobs along the band, for the heads that share one dilation."""

    tiling: Tiling
    batch: int
    all_heads: int
    heads: tuple[int, ...]
    stride: int
    lengths: tuple[int, int]  # the own side's and the other's
    sides: tuple[int, int]  # the band's steps before and after an own row
    shift: int  # own token t is token `t + shift` on the other side

    @property
    def own_tiles(self) -> int:
        return -(-self.lengths[0] // (self.stride * self.tiling.own))

    @property
    def result_lanes(self) -> int:
        return self.stride * len(self.heads)

    @property
    def jobs(self) -> int:
        return self.batch * self.result_lanes * self.own_tiles

    def job(self, number: Array) -> Job:
        row, result_lane, own_tile = self._unravel(number)
        residue, member = _divide_with_remainder(result_lane, len(self.heads))
        head = member + self.heads[0]
        for n in range(1, len(self.heads)):
            if gap := self.heads[n] - self.heads[n - 1] - 1:
                head += lax.select(member >= n, jnp.int32(gap), jnp.int32(0))

        own_step = own_tile * self.tiling.own
        whole_steps, leftover = divmod(self.shift, self.stride)
        carried, other_residue = _divide_with_remainder(residue + leftover, self.stride)
        other_step = own_step + whole_steps + carried
        other_group = divide(jnp.maximum(other_step - self.sides[0], 0), ROW_GROUP)
        return Job(
            row,
            head,
            own_lane=residue * self.all_heads + head,
            other_lane=other_residue * self.all_heads + head,
            result_lane=result_lane,
            own_tile=own_tile,
            other_group=other_group,
            origin=other_group * ROW_GROUP - other_step,
            own_left=ceil_div(self.lengths[0] - residue, self.stride) - own_step,
            other_left=ceil_div(self.lengths[1] - other_residue, self.stride) - other_step,
        )

    def tiles(self, job: Job, own: int) -> TileRange:
        """For the first `own` rows of the job."""
        ends = {"own_left": job.own_left, "other_left": job.other_left}
        return tiles_in_band(job.origin, own, self.tiling.other, sides=self.sides, **ends)

    def _unravel(self, number: Array) -> tuple[Array, Array, Array]:
        # Neighbouring tiles run at the same time, so the rows that they share come from the L2 cache.
        lane, own_tile = _divide_with_remainder(number, self.own_tiles)
        return (*_divide_with_remainder(lane, self.result_lanes), own_tile)


class GlobalKeySchedule(Schedule):
    """The gathered global keys against all queries. Lane `part * heads + head` of the result has one part's sum."""

    @classmethod
    def of(cls, tiling: Tiling, batch: int, heads: int, lengths: tuple[int, int]) -> "GlobalKeySchedule":
        everything = (tiling.own, QUERIES_PER_GLOBAL_PROGRAM)
        return cls(tiling, batch, heads, tuple(range(heads)), 1, lengths, everything, 0)

    @property
    def result_lanes(self) -> int:
        return -(-self.lengths[1] // QUERIES_PER_GLOBAL_PROGRAM) * self.all_heads

    def job(self, number: Array) -> Job:
        row, result_lane, own_tile = self._unravel(number)
        part, head = _divide_with_remainder(result_lane, self.all_heads)
        return Job(
            row,
            head,
            own_lane=head,
            other_lane=head,
            result_lane=result_lane,
            own_tile=own_tile,
            other_group=part * (QUERIES_PER_GLOBAL_PROGRAM // ROW_GROUP),
            origin=jnp.int32(0),
            own_left=self.lengths[0] - own_tile * self.tiling.own,
            other_left=jnp.minimum(self.lengths[1] - part * QUERIES_PER_GLOBAL_PROGRAM, QUERIES_PER_GLOBAL_PROGRAM),
        )


def share_of(job: Job, thread: Array) -> Job:
    """The job as one thread sees it, with the steps counted from that thread's first row."""
    skipped = thread * ROWS
    return job._replace(
        origin=job.origin - skipped, own_left=job.own_left - skipped, other_left=job.other_left - skipped
    )


def _divide_with_remainder(number: Array, divisor: int) -> tuple[Array, Array]:
    quotient = divide(number, divisor)
    return quotient, number - quotient * divisor
