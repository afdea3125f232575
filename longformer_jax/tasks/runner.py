"""Runs a model over a stream of examples, in batches of like length."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longformer_jax.data.batching import padded_length
from longformer_jax.data.examples import Example
from longformer_jax.data.sequences import Piece
from longformer_jax.devices import cards
from longformer_jax.devices.sharding import DATA
from longformer_jax.tasks.predictor import Prediction, Predictor
from longformer_jax.tasks.task import Batch

_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192  # on one device in one call
_CALLS_SORTED_TOGETHER = 128
_FEWEST_GLOBALS = 32  # of a pair


class Shape(NamedTuple):
    length: int
    global_count: int
    is_dense: bool  # whether it gets full attention
    is_pair: bool


class Runner:
    """It keeps its compiled programs, so `use` can give it other weights at no cost.

    Args:
        batch_size: The most sequences in one call. None follows their length and the devices.
        mesh: Shares out the rows of every call that has several.
    """

    def __init__(self, predictor: Predictor, batch_size: int | None = None, mesh: Mesh | None = None) -> None:
        self.predictor, self.batch_size, self.mesh = predictor, batch_size, mesh
        self._is_cpu = cards.target_device().is_cpu
        self._tokens = (_CPU_TOKENS if self._is_cpu else _ACCELERATOR_TOKENS) * (mesh.size if mesh else 1)
        self._program = functools.cache(self._trace)

    def use(self, model: nnx.Module, dense: nnx.Module | None = None) -> "Runner":
        """`dense` has the model's structure with full attention, for input within its config's `dense_length`."""
        # Taking a module apart costs more than a small model's forward pass, so it is done once.
        self._weights, structure = jax.tree.flatten(model)
        self._programs = {False: self._program(structure)}
        self._programs |= {} if dense is None else {True: self._program(jax.tree.structure(dense))}
        self._copies: list[jax.Array] | None = None
        return self

    def release(self) -> None:
        """Lets go of the weights."""
        self._weights, self._copies = [], None

    def predict(
        self, examples: Iterable[Example], advance: Callable[[], Any] = lambda: None
    ) -> Iterator[tuple[Example, Prediction]]:
        """In their order, holding only a few at a time. `advance` is called as each one is worked out."""
        held: list[tuple[Example, list[Piece]]] = []
        size, predictor, rows_by_shape = 0, self.predictor, dict[Shape, int]()
        for example in examples:
            held.append((example, pieces := predictor.pieces(example, predictor.settings["length"])))
            size += sum(map(predictor.layout.length, pieces))
            size += (len(example.document) + len(example.pair or "")) // 64  # a cut one takes room too
            if size >= _CALLS_SORTED_TOGETHER * self._tokens and len(held) >= (self.batch_size or 0):
                yield from self._predict_together(held, rows_by_shape, advance)
                held, size = [], 0
        yield from self._predict_together(held, rows_by_shape, advance)

    def _predict_together(
        self, held: Sequence[tuple[Example, list[Piece]]], rows_by_shape: dict[Shape, int], advance: Callable[[], Any]
    ) -> Iterator[tuple[Example, Prediction]]:
        by_shape = collections.defaultdict(list)
        for number, (_, pieces) in enumerate(held):
            for part, piece in enumerate(pieces):
                by_shape[self._shape(piece)].append((number, part, piece))
        outputs: list[dict[int, np.ndarray]] = [{} for _ in held]
        for shape, members in by_shape.items():
            # A stream's later buffers take the same number of rows, since filling them costs less than compiling.
            rows = rows_by_shape[shape] = max(rows_by_shape.get(shape, 1), self._rows(shape, len(members)))
            for first in range(0, len(members), rows):
                group = members[first : first + rows]
                count = rows if rows == 1 or self.mesh is None else -(-rows // self.mesh.size) * self.mesh.size
                pieces = [group[row % len(group)][2] for row in range(count)]  # repeats keep the shape
                computed = self._run(shape, self.predictor.inputs(pieces, shape.length, shape.global_count))
                for row, (number, part, _) in enumerate(group):
                    output = jax.tree.map(operator.itemgetter(row), computed)
                    if not all(np.isfinite(array).all() for array in jax.tree.leaves(output)):
                        raise FloatingPointError(f"{held[number][0].place} makes the model give NaN or infinity.")
                    outputs[number][part] = output
                    if len(outputs[number]) == len(held[number][1]):
                        advance()
        for (example, pieces), parts in zip(held, outputs, strict=True):
            yield example, self.predictor.decide(example, pieces, [parts[part] for part in range(len(pieces))])

    def _shape(self, piece: Piece) -> Shape:
        layout, limit = self.predictor.layout, self.predictor.settings["length"]
        if is_dense := True in self._programs and layout.length(piece) <= self.predictor.config.dense_length:
            limit = min(limit, self.predictor.config.dense_length)
        length, count = padded_length(layout.length(piece), limit, self._is_cpu), len(layout.global_positions(piece))
        if piece.second is not None and count > 1:
            count = min(length, max(_FEWEST_GLOBALS, 1 << (count - 1).bit_length()))
        return Shape(length, count, is_dense, piece.second is not None)

    def _rows(self, shape: Shape, count: int) -> int:
        devices = self.mesh.size if self.mesh else 1
        most = self.batch_size or max(devices, min(self._tokens // shape.length, self.predictor.MOST_ROWS * devices))
        return min(most, 1 << (count - 1).bit_length())

    def _run(self, shape: Shape, inputs: Batch) -> Any:
        weights, scope = self._weights, contextlib.ExitStack()
        if shape.is_dense:
            inputs = inputs | self.predictor.config.dense_inputs(inputs["input_ids"].shape)
        with scope:
            if self.mesh is not None and len(inputs["input_ids"]) > 1:
                self._copies = self._copies or jax.device_put(weights, NamedSharding(self.mesh, PartitionSpec()))
                weights, inputs = self._copies, jax.device_put(inputs, NamedSharding(self.mesh, PartitionSpec(DATA)))
                scope.enter_context(jax.set_mesh(self.mesh))
            return jax.device_get(self._programs[shape.is_dense](weights, inputs))

    def _trace(self, structure: Any) -> Callable[..., Any]:
        return cards.jit(lambda weights, inputs: self.predictor.outputs(structure.unflatten(weights), inputs))
