"""A model's input plan: which tokens are global, what their positions are, and which texts get full attention.

Each rule is written once, in arithmetic that holds for Python's numbers and for traced arrays. Packing applies it to
one text at a time, and a call of the model to a batch.
"""

import dataclasses
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from longformer_jax.attention.band import Band

# What a head or a task makes global, besides the special tokens that a model may record.
Globals = Literal["none", "first token", "first text", "second text"]

# With a pair's special tokens, 60 fill one tile of the kernels.
_MOST_OF_SHORTER_TEXT = 60
# A call of the model must bound the named text too. The tasks cut theirs to no more than this by default.
_MOST_OF_NAMED_TEXT = {"first text": 60, "second text": 256}
_STRETCHES_IN_A_RUN = 6  # a longer one more often holds a sentence's end, but makes the runs shorter

Count = int | Array  # of one text, or of each in a batch


class Texts(NamedTuple):
    """Where a sequence and its two texts lie. With only one text, the second is empty and at the first one's end."""

    start: Count
    first: Count
    first_end: Count
    second: Count
    second_end: Count
    end: Count


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Lengths:
    """What is known at compile time about the lengths of a batch's documents."""

    shortest: int = 0
    longest: int | None = None


class Documents(NamedTuple):
    """Those that lie end to end in each row. An unused entry is empty, at the row's end."""

    starts: Int[Array, "batch documents"]
    ends: Int[Array, "batch documents"]
    lengths: Lengths = Lengths()

    def owners(self, length: int) -> Int[Array, "batch length"]:
        """Each token's document. Padding has a number past the last one in use."""
        return (jnp.arange(length)[:, None] >= self.ends[:, None]).sum(axis=2, dtype=jnp.int32)

    def per_token(self, values: Array, length: int) -> Array:
        return jnp.take_along_axis(values, self.owners(length), axis=1, mode="clip")

    def offsets(self, length: int) -> Int[Array, "batch length"]:
        """From each token's own document's start."""
        return jnp.maximum(0, jnp.arange(length) - self.per_token(self.starts, length))

    def members(self, length: int) -> Bool[Array, "batch documents length"]:
        return (jnp.arange(length) >= self.starts[..., None]) & (jnp.arange(length) < self.ends[..., None])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Reach:
    """How a batch changes the layers' bands."""

    longest: int | None = None  # no document has more tokens
    dense: int = 0  # the longest that gets full attention, if any may

    def banded(self, band: Band, length: int) -> Band:
        return band.trimmed(length if self.longest is None else min(length, self.longest + 1))

    def widened(self, band: Band) -> Band:
        return dataclasses.replace(band, left=max(band.left, self.dense), right=max(band.right, self.dense))


@dataclasses.dataclass(frozen=True)
class Restarts:
    """A long text's positions run up to `end`, and start again at `first`, at a break in the text.

    Fixed stretches of the text each hold one restart: after the last token there of the first kind in `after` that
    occurs. So a token's position follows from the ids before the stretch's end, with no loop.

    Attributes:
        after: Token ids, such as those that end a sentence, then those that end a clause.
        abbreviations: A token of the first kind does not count after one of these, as in "Dr. Lee".
    """

    FEWEST: ClassVar[int] = 8

    first: int
    end: int
    after: tuple[tuple[int, ...], ...] = ()
    abbreviations: tuple[int, ...] = ()

    @property
    def stretch(self) -> int:
        return (self.end - self.first) // _STRETCHES_IN_A_RUN

    def positions(self, ids: Array, offsets: Array, real: Array) -> Array:
        """All are [batch, length]. `offsets` count from each text's start."""
        stretch = self.stretch
        period, past = self.end - self.first - stretch + 1, offsets - (self.end - stretch + 1)
        may_start, merit = real & (past >= 0) & (past % period < stretch), jnp.zeros_like(offsets)
        last, before = (jnp.roll(ids, shift, axis=1) for shift in (1, 2))
        for rank, kind in enumerate(reversed(self.after), 1):
            is_inside = jnp.isin(before, jnp.array(self.abbreviations, int)) & (rank == len(self.after))
            merit = jnp.where(jnp.isin(last, jnp.array(kind, int)) & ~is_inside, rank, merit)
        score = jnp.where(may_start, merit * stretch + past % period, -1)
        best = lax.reduce_window(score, -1, lax.max, (1, 2 * stretch - 1), (1, 1), "SAME")
        starts = (may_start & (score == best)) | (offsets == 0)
        start = jnp.take_along_axis(offsets, lax.cummax(starts * jnp.arange(ids.shape[1]), axis=1), axis=1)
        return jnp.where(real, offsets - start + self.first * (start > 0), 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputPlan:
    """A config gives its own as `input_plan`.

    Attributes:
        has_global_tokens: False if some layers have full attention, which makes them needless.
        special_are_global: Whether a sequence's ends, and what separates a pair, are global.
        first_is_global: Whether its first token is, for a head that names none.
        dense_length: A text of up to so many tokens gets full attention, as the model's source gave it.
        first_position: The position id of a text's first token.
        moved_from: The source's position rows from this offset on were moved to `moved_to`, `moved` of them.
        restarts: For a text without full attention. With None, positions run on through the table.
    """

    has_global_tokens: bool = True
    special_are_global: bool = False
    first_is_global: bool = False
    pad_token_id: int | None = None
    sep_token_id: int | None = None
    dense_length: int = 0
    first_position: int = 0
    moved_from: int = 0
    moved_to: int = 0
    moved: int = 0
    restarts: Restarts | None = None

    def is_dense(self, length: Count | np.ndarray) -> bool | Array | np.ndarray:
        return length <= self.dense_length

    def position_ids(self, ids: Array | None, offsets: Array, real: Array | None, is_dense: Array | bool) -> Array:
        """From the tokens' offsets in their texts. Full attention goes with the source's own position rows."""
        is_moved = is_dense & (offsets >= self.moved_from) & (offsets < self.moved_from + self.moved)
        positions = offsets + is_moved * (self.moved_to - self.moved_from)
        if self.restarts is not None and is_dense is not True:
            known = jnp.broadcast_arrays(-1 if ids is None else ids, offsets, True if real is None else real)
            positions = jnp.where(is_dense, positions, self.restarts.positions(*known))
        return self.first_position + positions

    def global_positions(self, texts: tuple[int, ...], named: Globals) -> list[int]:
        """Of one sequence whose layout is known."""
        runs = self._global_runs(Texts(*texts), named, may_be_pair=True)
        return sorted({position for begin, stop, _ in runs for position in range(begin, stop)})

    def global_indices(self, ids: Array | None, real: Array, named: Globals, may_be_pair: bool) -> Array:
        """Of each row of a batch, by its separators, with -1 in unused entries."""
        runs = self._global_runs(self._find_texts(ids, real), named, may_be_pair)
        parts = [
            jnp.where((at := begin + jnp.arange(min(most, real.shape[1]))) < stop, at, -1) for begin, stop, most in runs
        ]
        indices = jnp.concatenate([jnp.zeros((len(real), 0), int), *parts], axis=1)
        return jnp.where(indices < real.shape[1], indices, -1).astype(jnp.int32)

    def _global_runs(self, texts: Texts, named: Globals, may_be_pair: bool) -> list[tuple[Count, Count, int]]:
        """Each run's start and end, and how long it is at most in a call of the model."""
        if not self.has_global_tokens:
            return []
        start, first, first_end, second, second_end, end = texts
        special, runs = self.special_are_global, []
        named = "first token" if named == "none" and self.first_is_global else named
        if special or named in ("first token", "first text"):
            runs.append((start, first + (named == "first token") * (first == start), 1))
        if special:
            runs.append((first_end, second, 2))
        if special or named == "second text":
            runs.append((second_end, end, 1))
        if named in _MOST_OF_NAMED_TEXT:
            bounds = (first, first_end) if named == "first text" else (second, second_end)
            runs.append((*bounds, _MOST_OF_NAMED_TEXT[named]))
        elif special and may_be_pair:
            is_second = second_end - second < first_end - first
            begin, stop = first + is_second * (second - first), first_end + is_second * (second_end - first_end)
            excess = stop - begin - _MOST_OF_SHORTER_TEXT
            runs.append((begin, stop - excess * (excess > 0), _MOST_OF_SHORTER_TEXT))
        return runs

    def _find_texts(self, ids: Array | None, real: Array) -> Texts:
        places = jnp.arange(real.shape[1])

        def first_of(marks: Array) -> Array:
            return jnp.where(marks, places, len(places)).min(axis=1, keepdims=True)

        start, last = first_of(real), jnp.where(real, places, -1).max(axis=1, keepdims=True)
        if ids is None or self.sep_token_id is None:
            return Texts(start, start + 1, last, last, last, last + 1)
        separates = real & (ids == self.sep_token_id)
        first_end = jnp.minimum(first_of(separates), last)
        doubled = (separates & (places == first_end + 1)).any(axis=1, keepdims=True)  # as in RoBERTa
        return Texts(start, start + 1, first_end, jnp.minimum(first_end + 1 + doubled, last), last, last + 1)
