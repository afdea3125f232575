"""Runs a model over a stream of examples, in packed rows. The host works on the next and the last ones meanwhile."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from longformer_jax.data.examples import Example
from longformer_jax.data.packing import Limits, Packer, Rows, Shape, TokenCost
from longformer_jax.data.sequences import Piece, Place
from longformer_jax.devices import cards
from longformer_jax.devices.sharding import DATA
from longformer_jax.layers.self_attention import SelfAttention
from longformer_jax.tasks.predictor import Prediction, Predictor

_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 16_384  # on one device in one call
_CALLS_PACKED_TOGETHER = 128
_CHARACTERS_TOKENISED_TOGETHER = 2**19
_CALLS_UNDER_WAY = 2  # one runs while the other is sent or fetched


class _Group(NamedTuple):
    """Examples that are packed together."""

    predictor: Predictor
    examples: list[Example]
    pieces: list[list[Piece]]  # of each
    is_last: bool


class _Call(NamedTuple):
    rows: Rows  # by the pieces' numbers in their group
    results: Future[PyTree]


class Runner:
    """It keeps its compiled programs, so `use` can give it other weights at no cost.

    Args:
        batch_size: The most rows in one call. None follows their length and the devices.
        mesh: Shares out the rows of every call that has several.
    """

    def __init__(self, predictor: Predictor, batch_size: int | None = None, mesh: Mesh | None = None) -> None:
        self.predictor, self.batch_size, self.mesh = predictor, batch_size, mesh
        self.shapes: set[Shape] = set()
        self._programs_of = functools.cache(lambda structure: dict[Hashable, jax.stages.Compiled]())
        self._sending = threading.Lock()  # all devices must get the calls in one order

    def use(self, model: nnx.Module) -> "Runner":
        # Taking a module apart costs more than a small model's forward pass, so it is done once.
        self._weights, self._structure = jax.tree.flatten(model)
        self._programs, self._limits = self._programs_of(self._structure), self._limits_for(model)
        self._copies: list[jax.Array] | None = None
        return self

    def release(self) -> None:
        """Lets go of the weights."""
        self._weights, self._copies = [], None

    def predict(
        self, examples: Iterable[Example], advance: Callable[[], object] = lambda: None, copy: Predictor | None = None
    ) -> Iterator[tuple[Example, Prediction]]:
        """In their order, holding only a few at a time. `advance` is called as each one is worked out.

        A `copy` of the predictor takes its place on the host.
        """
        packer, device = Packer(self._limits, self.shapes), ThreadPoolExecutor(_CALLS_UNDER_WAY, "device")
        earlier: Iterable[tuple[Example, Prediction]] = ()
        try:
            for group in self._groups(examples, copy or self.predictor):
                calls = self._start(group, packer, device)
                yield from earlier
                earlier = self._finish(group, calls, advance)
            yield from earlier
        finally:
            device.shutdown(cancel_futures=True)

    def _groups(self, examples: Iterable[Example], predictor: Predictor) -> Iterator[_Group]:
        limits = self._limits
        enough = _CALLS_PACKED_TOGETHER * max(limits.call_tokens * limits.devices, limits.longest // 2)
        group, size = _Group(predictor, [], [], is_last=False), 0
        for chunk in _chunks(examples):
            predictor.tokenize_ahead(chunk)
            for example in chunk:
                if size >= enough and len(group.examples) >= (self.batch_size or 1):
                    yield group
                    group, size = _Group(predictor, [], [], is_last=False), 0
                group.examples.append(example)
                group.pieces.append(pieces := predictor.pieces(example, limits.longest))
                size += sum(map(predictor.layout.length, pieces))
                size += (len(example.document) + len(example.pair or "")) // 64  # a cut one takes room too
        predictor.tokenize_ahead([])
        yield group._replace(is_last=True)

    def _start(self, group: _Group, packer: Packer, device: Executor) -> list[_Call]:
        layout, pieces, calls = group.predictor.layout, [piece for own in group.pieces for piece in own], []
        sizes, global_counts = [layout.length(x) for x in pieces], [len(layout.global_positions(x)) for x in pieces]
        for shape, rows in packer.calls(np.array(sizes), np.array(global_counts), group.is_last) if pieces else ():
            filled = [[pieces[number] for number in rows[row % len(rows)]] for row in range(shape.rows)]
            inputs = group.predictor.call_inputs(filled, shape)
            calls.append(_Call(rows, device.submit(self._run, *self._program(shape, inputs), inputs)))
        return calls

    def _finish(
        self, group: _Group, calls: list[_Call], advance: Callable[[], object]
    ) -> Iterator[tuple[Example, Prediction]]:
        predictor, examples, pieces, _ = group
        owners = [(number, part) for number, own in enumerate(pieces) for part in range(len(own))]
        outputs: list[dict[int, PyTree]] = [{} for _ in examples]
        decided = {
            number: predictor.prediction(examples[number], [], []) for number, own in enumerate(pieces) if not own
        }
        given = 0
        while given < len(examples):
            if given in decided:
                yield examples[given], decided.pop(given)
                given += 1
                continue
            rows, results = calls.pop(0)
            is_finite = _is_finite(computed := results.result())
            for row, members in enumerate(rows):
                end = 0
                for slot, (number, part) in enumerate(map(owners.__getitem__, members)):
                    place = Place(row, slot, end, end := end + predictor.layout.length(pieces[number][part]))
                    output = outputs[number][part] = predictor.part(computed, place)
                    if not is_finite and not _is_finite(output):
                        outputs[number][part] = self._alone(examples[number], pieces[number][part], len(members) > 1)
                    if len(outputs[number]) == len(pieces[number]):
                        own = [outputs[number].pop(n) for n in range(len(pieces[number]))]
                        decided[number] = predictor.prediction(examples[number], pieces[number], own)
                        advance()

    def _alone(self, example: Example, piece: Piece, had_neighbours: bool) -> PyTree:
        """A NaN spreads along its row, so it may be a neighbour's."""
        if had_neighbours:
            size, count = self.predictor.layout.length(piece), len(self.predictor.layout.global_positions(piece))
            ((shape, _),) = Packer(self._limits, set()).calls(np.array([size]), np.array([count]), is_last=True)
            inputs = self.predictor.call_inputs([[piece]] * shape.rows, shape)
            output = self.predictor.part(self._run(*self._program(shape, inputs), inputs), Place(0, 0, 0, size))
            if _is_finite(output):
                return output
        raise FloatingPointError(f"{example.place} makes the model give NaN or infinity.")

    def _program(self, shape: Shape, inputs: PyTree) -> tuple[jax.stages.Compiled, list[jax.Array]]:
        """With its weights. It is compiled here, since JAX's settings hold only in the caller's thread."""
        weights, scope, by_row = self._weights, contextlib.ExitStack(), None
        with scope:
            if self.mesh is not None and shape.rows > 1:
                self._copies = self._copies or jax.device_put(weights, NamedSharding(self.mesh, PartitionSpec()))
                weights, by_row = self._copies, NamedSharding(self.mesh, PartitionSpec(DATA))
                scope.enter_context(jax.set_mesh(self.mesh))
            arrays, structure = jax.tree.flatten(inputs)
            settings = jax.config.jax_default_matmul_precision, jax.config.jax_default_device  # type: ignore[attr-defined]
            key = (structure, *(x.shape for x in arrays), *settings, jax.sharding.get_abstract_mesh())
            if key not in self._programs:
                shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row), inputs)
                program = jax.jit(lambda own, x: self.predictor.results(jax.tree.unflatten(self._structure, own), x))
                self._programs[key] = program.lower(weights, shapes).compile(cards.COMPILER_OPTIONS)
        return self._programs[key], weights

    def _run(self, program: jax.stages.Compiled, weights: list[jax.Array], inputs: PyTree) -> PyTree:
        with self._sending:
            results = program(weights, inputs)
        return jax.device_get(results)

    def _limits_for(self, model: nnx.Module) -> Limits:
        predictor, devices = self.predictor, self.mesh.size if self.mesh else 1
        layers = attention_layers(model)
        reaches, dense_length = [layer.band.left for layer in layers], predictor.config.input_plan.dense_length
        # Where every token sees every other anyway, only their own projections set global tokens apart.
        is_plain = all(not layer.has_global_projections and layer.band.reach == layer.band.left for layer in layers)
        return Limits(
            longest=predictor.settings.length,
            packs=predictor.packs,
            dense_length=dense_length,
            covered_length=max(dense_length, min(reaches) + 1) if layers and is_plain and predictor.packs else 0,
            token_cost=token_cost(layers, dense_length),
            call_tokens=_CPU_TOKENS if cards.target_device().is_cpu else _ACCELERATOR_TOKENS,
            devices=devices,
            most_rows=self.batch_size or predictor.MOST_ROWS * devices,
            is_fixed=self.batch_size is not None,
        )


def token_cost(layers: list[SelfAttention], dense_length: int = 0) -> TokenCost:
    if not layers:
        return TokenCost()
    config, reaches = layers[0].config, tuple(layer.band.left for layer in layers)
    heads = config.num_attention_heads * any(layer.has_global_projections for layer in layers)
    return TokenCost(reaches, config.hidden_size, heads, dense_length)


def attention_layers(model: nnx.Module) -> list[SelfAttention]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, SelfAttention)]


def _chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    chunk, size = [], 0
    for example in examples:
        chunk.append(example)
        if (size := size + 64 + len(example.document) + len(example.pair or "")) >= _CHARACTERS_TOKENISED_TOGETHER:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _is_finite(results: PyTree) -> bool:
    return all(np.isfinite(array).all() for array in jax.tree.leaves(results))
