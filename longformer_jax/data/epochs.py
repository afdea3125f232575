"""Which stretches of one long text a training step reads."""

import functools

import numpy as np


def sequence_starts(size: int, length: int, seed: tuple[int, ...], step: int, rows: int) -> list[int]:
    """Within an epoch the sequences do not overlap, and are shuffled. `step` counts from 0."""
    places = (divmod(draw, size // length) for draw in range(step * rows, (step + 1) * rows))
    return [int(_epoch_starts(size, length, (*seed, epoch))[index]) for epoch, index in places]


@functools.lru_cache(maxsize=2)
def _epoch_starts(size: int, length: int, seed: tuple[int, ...]) -> np.ndarray:
    """What is left over shifts the sequences, so that epochs cut at different places."""
    random = np.random.default_rng(seed)
    return random.integers(size % length + 1) + length * random.permutation(size // length)
