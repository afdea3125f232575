"""Which sequences a training step reads: buckets by length, so that few shapes are compiled, and epochs."""

import functools
from typing import Protocol

import numpy as np

_SHORTEST = 64
_STEP = 128  # a multiple of the kernels' tiles


def padded_length(length: int, limit: int, finely: bool = False) -> int:
    """For a stream, whose lengths are not known beforehand: the next power of two, or `finely` three quarters of it."""
    power = max(_SHORTEST // 2, 1 << (length - 1).bit_length())
    return min(limit, power * 3 // 4 if finely and 1024 < length <= power * 3 // 4 else power)


def rounded_lengths(lengths: np.ndarray, limit: int) -> np.ndarray:
    return np.minimum(limit, np.where(lengths <= _SHORTEST, _SHORTEST, -(-lengths // _STEP) * _STEP))


def choose_buckets(lengths: np.ndarray, limit: int, count: int) -> np.ndarray:
    """Each sequence's padded length, out of at most `count` that are chosen to waste little."""
    sizes, members = np.unique(rounded_lengths(lengths, limit), return_counts=True)
    while len(sizes) > count:
        cheapest = np.argmin(members[:-1] * np.diff(sizes))  # to merge into the next longer one
        members[cheapest + 1] += members[cheapest]
        sizes, members = np.delete(sizes, cheapest), np.delete(members, cheapest)
    return sizes[np.searchsorted(sizes, lengths)]


def epoch_batches(buckets: np.ndarray, batch_size: int, seed: tuple[int, ...]) -> list[np.ndarray]:
    """Every sequence's number once, in shuffled batches. The next bucket's sequences fill up a bucket's last batch."""
    random = np.random.default_rng(seed)
    shuffled = random.permutation(len(buckets))
    longest_first = shuffled[np.argsort(-buckets[shuffled], kind="stable")]
    batches = np.split(longest_first, range(batch_size, len(buckets), batch_size))
    return [batches[number] for number in random.permutation(len(batches))]


class Steps(Protocol):
    """A stage of a run."""

    first_step: int
    steps: int
    epoch_steps: int
    batch_size: int


class Epochs:
    """Which rows a stage's step reads. `buckets` has each row's padded length."""

    def __init__(self, buckets: np.ndarray, seed: int) -> None:
        self.buckets = buckets
        self._batches = functools.lru_cache(maxsize=1)(lambda size, *rest: epoch_batches(buckets, size, (seed, *rest)))

    def members(self, stage: Steps, step: int) -> np.ndarray:
        epoch, number = divmod(step - stage.first_step, stage.epoch_steps)
        return self._batches(stage.batch_size, stage.first_step, epoch)[number]

    def length(self, members: np.ndarray) -> int:
        return int(self.buckets[members].max())

    def steps_with_new_lengths(self, stage: Steps, step: int) -> list[int]:
        """Every epoch has batches of the same lengths, so the rest of this one and the next show them all."""
        first_steps: dict[int, int] = {}
        for later in range(step, min(step + 2 * stage.epoch_steps, stage.first_step + stage.steps)):
            first_steps.setdefault(self.length(self.members(stage, later)), later)
        return list(first_steps.values())


def sequence_starts(size: int, length: int, seed: tuple[int, ...], step: int, rows: int) -> list[int]:
    """Within an epoch the sequences do not overlap, and are shuffled. `step` counts from 0."""
    places = (divmod(draw, size // length) for draw in range(step * rows, (step + 1) * rows))
    return [int(_epoch_starts(size, length, (*seed, epoch))[index]) for epoch, index in places]


@functools.lru_cache(maxsize=2)
def _epoch_starts(size: int, length: int, seed: tuple[int, ...]) -> np.ndarray:
    """What is left over shifts the sequences, so that epochs cut at different places."""
    random = np.random.default_rng(seed)
    return random.integers(size % length + 1) + length * random.permutation(size // length)
