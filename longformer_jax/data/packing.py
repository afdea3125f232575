"""Lays sequences end to end in rows, and chooses the few shapes of call that a stream of them needs."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longformer_jax.data.batching import padded_length

MOST_SHAPES = 3

_FEWEST_TOKENS = 32
_MOST_SAMPLED = 1000  # sequences on which the row lengths are tried
_KEY_COST = 0.45  # of one more key for each query, as a share of a token's dense layers, times the hidden size
_QUERY_BLOCK = 64  # so many queries share a window, which is that much wider than the band
_SHAPE_COST = 2  # in full calls: what a further shape must save
_WORTH_COMPILING = 1.3  # times the cost in a shape that is compiled already

Rows = list[list[int]]  # the sequences in each, by their numbers


class Shape(NamedTuple):
    """One compiled program."""

    rows: int
    length: int
    documents: int  # the most in a row
    global_count: int  # in a row
    shortest: int  # that a sequence may be
    longest: int


class TokenCost(NamedTuple):
    """A token's time, where its dense layers take 1."""

    reaches: tuple[int, ...] = (0,)  # how far each layer looks to one side
    hidden_size: int = 1
    global_heads: int = 0  # none, unless global tokens have projections of their own
    dense_length: int = 0

    def __call__(self, length: int, longest: int, global_count: float) -> float:
        """In a row of `length`, whose sequences have up to `longest` tokens."""
        reaches = [longest if longest <= self.dense_length else min(longest, reach) for reach in self.reaches]
        keys = sum(min(length, 2 * reach + _QUERY_BLOCK) for reach in reaches) / len(reaches)
        projections = min(global_count * self.global_heads, self.hidden_size) / 6
        return 1 + (_KEY_COST * (keys + 2 * global_count) + projections) / self.hidden_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """What packing must know of the model and the devices.

    Attributes:
        longest: Of any sequence.
        packs: Whether a row may hold several.
        dense_length: Sequences of up to this length get full attention, and share no row with longer ones.
        covered_length: Up to this length, global tokens change nothing.
        call_tokens: On one device, enough to keep it busy.
        most_rows: In one call, on all devices.
        is_fixed: Whether a long stream takes `most_rows`, whatever their length.
    """

    longest: int
    packs: bool
    dense_length: int = 0
    covered_length: int = 0
    token_cost: TokenCost
    call_tokens: int
    devices: int = 1
    most_rows: int
    is_fixed: bool = False

    def row_counts(self, length: int) -> list[int]:
        """Those that a call may have, the most last. Several must divide among the devices."""
        most = self.most_rows if self.is_fixed else min(self.most_rows, self.call_tokens // length * self.devices)
        each = max(1, math.ceil(most / self.devices))
        return sorted({1, *(self.devices * min(each, 2**n) for n in range(each.bit_length() + 1))})


def fill_rows(sizes: Sequence[int], global_counts: Sequence[int], length: int, documents: int, most: int) -> Rows:
    """First-fit decreasing, with up to `documents` sequences and `most` global tokens in a row."""
    left = sorted(range(len(sizes)), key=sizes.__getitem__)
    left_sizes, rows = [sizes[number] for number in left], []
    while left:
        row, room, spare = list[int](), length, most
        while len(row) < documents and (at := bisect.bisect_right(left_sizes, room) - 1) >= 0:
            if (spare := spare - global_counts[left[at]]) < 0:
                break
            room -= left_sizes.pop(at)
            row.append(left.pop(at))
        assert row, "a sequence does not fit into an empty row"
        rows.append(row)
    return rows


class Packer:
    """For one stream. Its first sequences divide all lengths into ranges, and each range keeps one shape.

    Args:
        compiled: The shapes of earlier streams, which it adds to.
    """

    def __init__(self, limits: Limits, compiled: set[Shape]) -> None:
        self.limits, self._compiled = limits, compiled
        self._bounds: list[int] = []
        self._shapes: dict[int, Shape] = {}

    def calls(self, sizes: np.ndarray, global_counts: np.ndarray, is_last: bool) -> list[tuple[Shape, Rows]]:
        """For the stream's next sequences. A call may have fewer rows than its shape."""
        self._bounds = self._bounds or self._choose_bounds(sizes, global_counts, is_last)
        ranges, calls = np.searchsorted(self._bounds, sizes), []
        for number in np.unique(ranges):
            members, longest = np.flatnonzero(ranges == number), self._bounds[number]
            own = sizes[members].tolist(), (global_counts[members] * (longest > self.limits.covered_length)).tolist()
            shape = self._shapes.get(longest)
            if shape is None or max(own[1]) > shape.global_count:
                shape = self._shapes[longest] = self._choose_shape(*own, longest, is_last)
                self._compiled.add(shape)
            numbers = members.tolist()
            rows = [[numbers[at] for at in row] for row in fill_rows(*own, *shape[1:4])]
            calls += [(shape, rows[first : first + shape.rows]) for first in range(0, len(rows), shape.rows)]
        return calls

    def _choose_bounds(self, sizes: np.ndarray, global_counts: np.ndarray, is_last: bool) -> list[int]:
        """The longest sequence of each range."""
        limits = self.limits
        steps = {x for x in _ladder(limits.longest, 2) if limits.packs or x == padded_length(x, x + 1, finely=True)}
        ladder = np.array(sorted({*steps, limits.longest, min(limits.dense_length, limits.longest)} - {0}))
        if not limits.packs:
            return ladder.tolist()
        ceilings = ladder[np.searchsorted(ladder, sizes)]
        tokens, marks = (np.bincount(ceilings, weights).cumsum() for weights in (sizes, global_counts))
        top = int(ceilings.max()) if is_last else limits.longest
        needed = {top} | ({limits.dense_length} if 0 < limits.dense_length < top else set())

        def cost(bounds: list[int]) -> float:
            total, ends = 0.0, np.minimum([0, *bounds], len(tokens) - 1)
            for longest, own, count in zip(bounds, np.diff(tokens[ends]), np.diff(marks[ends]), strict=True):
                in_a_row = (longest > limits.covered_length) * longest * count / max(1, own)
                total += own * limits.token_cost(longest, longest, in_a_row) + _SHAPE_COST * limits.call_tokens
            return total

        others = sorted(set(ceilings.tolist()) - needed)
        added = (x for n in range(MOST_SHAPES - len(needed) + 1) for x in itertools.combinations(others, n))
        return min((sorted({*needed, *own}) for own in added), key=cost)

    def _choose_shape(self, sizes: list[int], global_counts: list[int], longest: int, is_last: bool) -> Shape:
        limits, stride = self.limits, math.ceil(len(sizes) / _MOST_SAMPLED)
        sample = sizes[::stride], global_counts[::stride]
        shortest = limits.dense_length + 1 if 0 < limits.dense_length < longest else 0

        def cost(shape: Shape, rows: int) -> float:
            """The time of one device, in tokens. Each call also reads all the weights."""
            calls = math.ceil(rows * stride / shape.rows) if is_last else rows / shape.rows
            tokens = math.ceil(shape.rows / limits.devices) * shape.length
            return calls * (
                tokens * limits.token_cost(shape.length, shape.longest, shape.global_count) + limits.call_tokens / 32
            )

        costs: dict[Shape, float] = {}
        for length in self._row_lengths(longest) if len(sizes) > 1 or not is_last else [longest]:
            documents = min(length // 4, 32 * length // longest) if limits.packs else 1
            most = _global_slots(
                max(global_counts), (documents > 1) * length * sum(global_counts) / sum(sizes), is_last
            )
            rows = len(fill_rows(*sample, length, documents, most))
            for count in limits.row_counts(length)[0 if is_last else -1 :]:
                shape = Shape(count, length, documents, most, shortest, longest)
                costs[shape] = cost(shape, rows)
        best = min(costs, key=costs.__getitem__)
        known = {
            shape: cost(shape, len(fill_rows(*sample, *shape[1:4])))
            for shape in sorted(self._compiled.copy() if is_last and len(sizes) > 1 else ())
            if shape.shortest == shortest and shape.longest >= longest
            # Where there are slots for global tokens they are filled, also if they would change nothing.
            if shape.global_count >= max(global_counts) and bool(shape.global_count) == any(global_counts)
        }
        nearest = min(known, key=known.__getitem__, default=None)
        return nearest if nearest and known[nearest] <= _WORTH_COMPILING * costs[best] else best

    def _row_lengths(self, longest: int) -> list[int]:
        """A row may be longer than the model's limit, since each sequence has its own positions."""
        most = min(4 * longest, 4 * self.limits.call_tokens) if self.limits.packs else 0
        return [longest, *(length for length in _ladder(most + 1, 4) if length > longest and length % 64 == 0)]


def _ladder(limit: int, steps: int) -> Iterator[int]:
    """The lengths below `limit`, with `steps` from each power of two to the next."""
    yield from [_FEWEST_TOKENS] * (limit > _FEWEST_TOKENS)
    for power in range(_FEWEST_TOKENS.bit_length(), limit.bit_length()):
        yield from (length for step in range(steps) if (length := 2**power * (steps + step) // steps) < limit)


def _global_slots(most_of_one: int, mean_in_a_row: float, is_last: bool) -> int:
    if most_of_one <= 4 and not mean_in_a_row:
        return most_of_one
    least = 4 if most_of_one <= 4 else 32 if is_last else 64  # a later pair may have a longer question
    return 1 << (math.ceil(max(least, most_of_one, 1.25 * mean_in_a_row)) - 1).bit_length()
