"""Training batches whose sequences share rows. Each has `batch_size` of them, and about as many tokens as any other."""

import functools
import math
from typing import NamedTuple

import numpy as np

from longformer_jax.data.batching import Epochs, Steps, rounded_lengths
from longformer_jax.data.packing import MOST_SHAPES, Rows, Shape, TokenCost

_JITTER = 0.1  # of the lengths by which sequences are dealt, so that epochs differ
_BATCHES_TRIED, _MOST_EPOCHS_TRIED = 512, 8
_LEAST_SAVING = 0.03  # of packing, and of each further shape
_ODD_ROWS_COST = 1.03  # a number of rows that is no power of two divides badly among devices


class _Epoch(NamedTuple):
    members: np.ndarray  # [batches, batch_size], with -1 where a batch is short
    rows: np.ndarray  # of each of those
    shapes: list[Shape]  # of each batch


class PackedEpochs:
    """`sizes` and `global_counts` have an entry for each sequence. No row is longer than `limit`."""

    def __init__(
        self, sizes: np.ndarray, global_counts: np.ndarray, limit: int, padded: Epochs, cost: TokenCost, seed: int
    ) -> None:
        self.sizes, self.global_counts, self.limit = sizes, global_counts, limit
        self._padded, self._cost, self._seed = padded, cost, seed
        self._shapes, self._epoch = functools.cache(self._choose_shapes), functools.lru_cache(maxsize=1)(self._lay_out)

    def saves_work(self, stage: Steps) -> bool:
        """Against a padded row for each sequence."""
        return bool(self._shapes(stage.batch_size, stage.first_step))

    def draw(self, stage: Steps, step: int) -> tuple[Shape, Rows]:
        epoch, number = divmod(step - stage.first_step, stage.epoch_steps)
        batches, in_rows, shapes = self._epoch(stage.batch_size, stage.first_step, epoch)
        members, rows, shape = batches[number], in_rows[number], shapes[number]
        return shape, [members[(rows == row) & (members >= 0)].tolist() for row in range(shape.rows)]

    def steps_with_new_shapes(self, stage: Steps, step: int) -> list[int]:
        """In the rest of this epoch and the next."""
        first_steps: dict[Shape, int] = {}
        for later in range(step, min(step + 2 * stage.epoch_steps, stage.first_step + stage.steps)):
            epoch, number = divmod(later - stage.first_step, stage.epoch_steps)
            first_steps.setdefault(self._epoch(stage.batch_size, stage.first_step, epoch).shapes[number], later)
        return list(first_steps.values())

    def _lay_out(self, batch_size: int, first_step: int, epoch: int) -> _Epoch:
        """Each batch takes the cheapest shape that it fits. The last two are for the rare one that fits none."""
        shapes, members = self._shapes(batch_size, first_step), self._deal(batch_size, first_step, epoch)
        most_rows, most_globals = max(x.rows for x in shapes), max(x.global_count for x in shapes)
        shapes = [*shapes, self._shape(batch_size, 2 * most_rows, self.limit, 2 * most_globals)]
        shapes.append(self._shape(batch_size, batch_size, self.limit, self.global_counts.max()))
        owners, lengths, marks = map(np.array, zip(*(self._spread(members, x.rows) for x in shapes), strict=True))
        fits = (lengths <= [[x.length] for x in shapes]) & (marks <= [[x.global_count] for x in shapes])
        chosen = fits.argmax(axis=0)
        return _Epoch(members, owners[chosen, np.arange(len(members))], [shapes[number] for number in chosen])

    def _deal(self, batch_size: int, first_step: int, epoch: int) -> np.ndarray:
        """[batches, batch_size], with -1 where one is short. In each round, the emptiest gets the longest sequence."""
        random, count = np.random.default_rng([self._seed, first_step, epoch, 4]), len(self.sizes)
        order = np.argsort(-self.sizes * random.uniform(1 - _JITTER, 1 + _JITTER, count))
        batches = np.full((math.ceil(count / batch_size), batch_size), -1)
        loads, in_last = np.zeros(len(batches)), count - (len(batches) - 1) * batch_size
        for turn in range(batch_size):
            takers = np.argsort(loads[: len(batches) - (turn >= in_last)], kind="stable")
            dealt, order = np.split(order, [len(takers)])
            batches[takers, turn] = dealt = dealt[np.argsort(-self.sizes[dealt], kind="stable")]
            loads[takers] += self.sizes[dealt]
        return random.permutation(batches)

    def _spread(self, members: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Longest first, each sequence takes its batch's emptiest row. With the most tokens and globals in a row."""
        sizes, marks = (np.where(members >= 0, x[members], 0) for x in (self.sizes, self.global_counts))
        owners, loads, batches = np.zeros_like(members), np.zeros((2, len(members), rows), int), np.arange(len(members))
        for own in np.argsort(-sizes, axis=1, kind="stable").T:
            owners[batches, own] = emptiest = loads[0].argmin(axis=1)
            loads[:, batches, emptiest] += sizes[batches, own], marks[batches, own]
        return owners, loads[0].max(axis=1), loads[1].max(axis=1)

    def _choose_shapes(self, batch_size: int, first_step: int) -> list[Shape]:
        """The cheapest first, and none if packing does not pay."""
        epochs = range(min(_MOST_EPOCHS_TRIED, math.ceil(_BATCHES_TRIED * batch_size / len(self.sizes))))
        members = np.concatenate([self._deal(batch_size, first_step, epoch) for epoch in epochs])[:_BATCHES_TRIED]
        costs: dict[Shape, np.ndarray] = {}  # for each batch
        counts = {odd << n for odd in (1, 3, 5, 7) for n in range(batch_size.bit_length())}
        for rows in sorted((x for x in counts if x < min(batch_size, len(self.sizes))), reverse=True):
            _, lengths, marks = self._spread(members, rows)
            for length in np.unique(rounded_lengths(lengths[lengths <= self.limit], self.limit)):
                shape = self._shape(batch_size, rows, length, marks[lengths <= length].max())
                costs[shape] = np.where(lengths <= length, self._work(shape), np.inf)
        buckets, numbers = np.unique(self._padded.buckets, return_inverse=True)
        each = np.array([x * self._cost(x, x, self.global_counts.max()) for x in buckets])[numbers]
        chosen, best = list[Shape](), np.full(len(members), np.inf)
        while costs and len(chosen) < MOST_SHAPES:
            shape = min(costs, key=lambda own: np.minimum(best, costs[own]).sum())
            if not (better := np.minimum(best, costs[shape])).sum() < (1 - _LEAST_SAVING) * best.sum():
                break
            chosen, best = [*chosen, shape], better
        is_worth_it = best.sum() < (1 - _LEAST_SAVING) * each[members[members >= 0]].sum()
        return sorted(chosen, key=self._work) if is_worth_it else []

    def _shape(self, batch_size: int, rows: int, length: int, global_count: int) -> Shape:
        documents = min(batch_size, length // self.sizes.min())
        global_count += -global_count % (4 if global_count <= 16 else 16)
        return Shape(*map(int, (rows, length, documents, global_count, 0, length)))

    def _work(self, shape: Shape) -> float:
        tokens = shape.rows * shape.length * (_ODD_ROWS_COST if shape.rows.bit_count() > 1 else 1)
        return tokens * self._cost(shape.length, shape.length, shape.global_count)
