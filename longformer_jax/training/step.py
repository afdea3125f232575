"""One optimizer step: gradient accumulation over micro-batches on a mesh, and the update."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import PyTree

from longformer_jax.devices.cards import COMPILER_OPTIONS, target_device
from longformer_jax.devices.mesh import place, weight_sharding
from longformer_jax.devices.sharding import FSDP, ROW_AXES, Shaped
from longformer_jax.errors import UsageError
from longformer_jax.files import JsonDict
from longformer_jax.models.families import describe
from longformer_jax.models.pretrained import Params, draw_only, named_arrays, with_arrays
from longformer_jax.tasks.task import Batch, DeviceBatch, Losses, Stage, Task
from longformer_jax.training.lora import Adaptation
from longformer_jax.training.optimizer import Optimizer, State, learning_rate_schedule

_OWN_FIGURES = ("step", "loss", "learning_rate", "gradient_norm", "parameter_norm", "tokens_per_second")
_INITIAL_WEIGHTS, _DROPOUT = range(2)  # the random streams drawn from the seed

Sums = dict[str, tuple[jax.Array, jax.Array]]  # each figure's, with its count


class TrainState(NamedTuple):
    params: Params
    optimizer: State  # for the trainable parameters only


class StageProgram:
    """A stage's model and step function on a mesh, whose devices need not be present."""

    def __init__(
        self, task: Task, stage: Stage, mesh: Mesh, implementation: str | None = None, remat: bool = False
    ) -> None:
        """The last two take the place of the config's, as when memory is short."""
        self.task, self.stage, self.mesh = task, stage, mesh
        self.remat = remat or (task.config.remat != "auto" and bool(task.config.remat))
        self.implementation = implementation or task.config.implementation
        self.row_parts = math.prod(mesh.shape[name] for name in ROW_AXES)
        # Token ids are small, so every shard's device gets the whole row, and the model splits it.
        self._by_row = NamedSharding(mesh, PartitionSpec(None, ROW_AXES))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self.device = target_device()
        self.dtype = jnp.dtype(self.device.usual_dtype if task.config.dtype == "auto" else task.config.dtype)
        self.model = nnx.eval_shape(self.new_model)
        self.adaptation = Adaptation(task, self.model)
        self.trainable = {name: self.adaptation.shapes[name] for name in self.adaptation.trainable}
        self.optimizer = Optimizer(task.config.optimizer, self.trainable)
        self.response = self.optimizer.response  # worked out here, as it cannot be while a step is traced

    @functools.cached_property
    def described(self) -> JsonDict | None:
        """Its model's config, for a checkpoint."""
        return describe(self.model)

    def new_model(self) -> nnx.Module:
        config = self.task.config
        rngs = nnx.Rngs(jax.random.fold_in(jax.random.key(config.seed), _INITIAL_WEIGHTS))
        return self.task.build_model(
            self.stage, rngs=rngs, dtype=self.dtype, implementation=self.implementation, remat=self.remat
        )

    def draw_model(self) -> nnx.Module:
        """With its initial weights. Where they are sharded, no device ever holds them all."""
        if self.mesh.shape[FSDP] == 1:
            return self.new_model()  # compiling a whole model's draws takes longer than making them
        draw = jax.jit(lambda: named_arrays(self.new_model()), out_shardings=self._shardings(named_arrays(self.model)))
        return with_arrays(self.model, draw())

    def starting_weights(self, source: str | None) -> Params:
        """What `init_from` supplies is never drawn."""
        if source is None:
            return named_arrays(self.draw_model())
        loaded = named_arrays(self.task.load_weights(nnx.clone(self.model), source))
        return loaded | draw_only({x for x in loaded if isinstance(loaded[x], jax.ShapeDtypeStruct)}, self.new_model)

    def first_state(self, weights: Params) -> TrainState:
        optimizer = jax.jit(self.optimizer.init, out_shardings=self._shardings(self.abstract_state().optimizer))()
        return TrainState(self.placed(weights | self.adaptation.first_factors(self.task.config.seed)), optimizer)

    def placed(self, weights: Params) -> Params:
        """Some or all of the run's parameters, as the step takes them."""
        shapes = self.abstract_state().params
        return {
            name: place(weights[name].astype(x.dtype, copy=False), x.sharding)
            for name, x in shapes.items()
            if name in weights
        }

    def abstract_state(self) -> TrainState:
        params = dict(self.adaptation.shapes)
        if not self.device.is_cpu and self.task.config.dtype != "float32":
            matrices = (x for x in self.adaptation.frozen if params[x].ndim > 1 and params[x].dtype == jnp.float32)
            params |= {name: jax.ShapeDtypeStruct(params[name].shape, jnp.bfloat16) for name in matrices}
        state = TrainState(params, jax.eval_shape(self.optimizer.init))
        return jax.tree.map(lambda x: _abstract(x, weight_sharding(x, self.mesh)), state)

    def stored(self, state: TrainState) -> dict[str, PyTree]:
        """What a checkpoint holds of it."""
        return state._replace(params=self.adaptation.stored(state.params))._asdict()

    def batch(self, step: int) -> Batch:
        return {name: np.asarray(array) for name, array in self.task.batch(self.stage, step).items()}

    def step_arguments(self, batch: Batch, rows_per_device: int) -> tuple[DeviceBatch, jax.Array]:
        """Each process sends its devices their own rows, and no others."""
        return jax.tree.map(lambda array: place(array, self._by_row), self._split_batch(batch, rows_per_device))

    def trace(self, batch: Batch, rows_per_device: int) -> jax.stages.Traced:
        """The step as a function of (state, *step_arguments(...)), giving the next state and the step's metrics."""
        state, replicated = self.abstract_state(), NamedSharding(self.mesh, PartitionSpec())
        own = functools.partial(self._step, row_count=len(next(iter(batch.values()))))
        step = jax.jit(own, donate_argnums=0, out_shardings=(self._shardings(state), replicated))
        rows = jax.tree.map(lambda x: _abstract(x, self._by_row), self._split_batch(batch, rows_per_device))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return step.trace(state, *rows)

    def compile(self, traced: jax.stages.Traced) -> jax.stages.Compiled:
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            lowered = traced.lower()
        # Older JAX's default order on a CPU recomputes many layers at once, which undoes most of what remat saves.
        reorder = self.device.is_cpu and self.remat and jax.__version_info__ < (0, 12)
        order = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if reorder else {}
        return lowered.compile(COMPILER_OPTIONS | order)

    def _shardings(self, arrays: PyTree) -> PyTree:
        return jax.tree.map(lambda array: weight_sharding(array, self.mesh), arrays)

    def _split_batch(self, batch: Batch, rows_per_device: int) -> tuple[Batch, np.ndarray]:
        """Reshapes to [micro-batches, rows, ...]. Rows repeat to fill the last one, and weigh 0."""
        rows, size = len(next(iter(batch.values()))), rows_per_device * self.row_parts
        order = np.arange(-(-rows // size) * size).reshape(-1, size)
        return {name: array[order % rows] for name, array in batch.items()}, (order < rows).astype(np.float32)

    def _step(
        self, state: TrainState, batch: DeviceBatch, weights: jax.Array, row_count: int
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        trainable = {name: state.params[name] for name in self.trainable}
        with jax.named_scope("loss"):
            figures, gradients = self._means_and_gradients(trainable, state, batch, weights, row_count)
        masks = {name: mask for name in trainable if (mask := self.task.trainable_mask(name)) is not None}
        gradients |= {name: gradients[name] * mask for name, mask in masks.items()}
        gradient_norm = optax.tree.norm(gradients)

        learning_rate = learning_rate_schedule(self.stage, self.task.config.optimizer.decay_power)(
            state.optimizer["count"]
        )
        with jax.named_scope("optimizer"):
            trained, optimizer = self.optimizer.update(gradients, state.optimizer, trainable, learning_rate)
        trained |= {name: jnp.where(mask, trained[name], trainable[name]) for name, mask in masks.items()}

        metrics = figures | {"learning_rate": learning_rate, "gradient_norm": gradient_norm}
        return TrainState(state.params | trained, optimizer), metrics | {"parameter_norm": optax.tree.norm(trained)}

    def _means_and_gradients(
        self, trainable: Params, state: TrainState, batch: DeviceBatch, weights: jax.Array, row_count: int
    ) -> tuple[dict[str, jax.Array], Params]:
        """The loss and the task's other figures, over the whole batch."""
        run_key = jax.random.fold_in(jax.random.key(self.task.config.seed), _DROPOUT)
        step_key = jax.random.fold_in(run_key, state.optimizer["count"])
        row_numbers = jnp.arange(weights.size).reshape(weights.shape)

        def call(method: Callable[..., PyTree], trainable: Params, rows: DeviceBatch, numbers: jax.Array) -> PyTree:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, numbers)
            return method(self.adaptation.training_model(state.params | trainable), rows, keys)

        def summed(
            trainable: Params, rows: DeviceBatch, numbers: jax.Array, weights: jax.Array
        ) -> tuple[jax.Array, Sums]:
            figures = per_row(call(self.task.loss, trainable, rows, numbers), len(weights))
            sums = jax.tree.map(lambda array: (array * weights).sum(), figures)
            return sums["loss"][0], sums

        if encodes(self.task):
            encode = functools.partial(call, self.task.encode)
            gradients, sums = self._with_cached_gradients(encode, summed, trainable, batch, row_numbers, row_count)
        else:
            gradients, sums = self._accumulated(
                summed, optax.tree.zeros_like(trainable), trainable, batch, row_numbers, weights
            )
        counts = {name: jnp.where(own.sum() == 0, 1, own.sum()) for name, (_, own) in sums.items()}
        means = {name: own.sum() / counts[name] for name, (own, _) in sums.items()}
        return means, jax.tree.map(lambda gradient: gradient / counts["loss"], gradients)

    def _accumulated(
        self, function: Callable[..., PyTree], start: Params, trainable: Params, *micro_batches: PyTree
    ) -> PyTree:
        """The sum of the gradients of the function's first result, and its second for each micro-batch."""

        def add(total: Params, micro_batch: PyTree) -> tuple[Params, PyTree]:
            gradients, others = jax.grad(function, has_aux=True)(trainable, *micro_batch)
            return optax.tree.add(total, lax.with_sharding_constraint(gradients, self._shardings(gradients))), others

        return lax.scan(add, start, micro_batches)

    def _with_cached_gradients(
        self,
        encode: Callable[..., DeviceBatch],
        summed: Callable[..., tuple[jax.Array, Sums]],
        trainable: Params,
        batch: DeviceBatch,
        numbers: jax.Array,
        row_count: int,
    ) -> tuple[Params, Sums]:
        """Gao et al. (2021): encode every micro-batch, differentiate the whole batch's loss, and encode each again."""

        def whole_loss(trainable: Params, encodings: DeviceBatch) -> tuple[jax.Array, Sums]:
            everywhere = lax.with_sharding_constraint(encodings, NamedSharding(self.mesh, PartitionSpec()))
            rows, own = jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:row_count], ({**batch, **everywhere}, numbers))
            return summed(trainable, rows, own, jnp.ones(row_count))

        def encode_all(trainable: Params) -> DeviceBatch:
            return lax.map(lambda micro_batch: encode(trainable, *micro_batch), (batch, numbers))

        def product(
            trainable: Params, rows: DeviceBatch, numbers: jax.Array, cached: DeviceBatch
        ) -> tuple[ArrayLike, None]:
            encodings = encode(trainable, rows, numbers)
            return sum((encodings[name] * cached[name]).sum() for name in encodings), None

        if len(numbers) == 1:  # its activations fit, so nothing is computed twice
            return jax.grad(lambda trainable: whole_loss(trainable, encode_all(trainable)), has_aux=True)(trainable)
        (direct, cached), sums = jax.grad(whole_loss, (0, 1), has_aux=True)(trainable, encode_all(trainable))
        return self._accumulated(product, direct, trainable, batch, numbers, cached)[0], sums


def encodes(task: Task) -> bool:
    return type(task).encode is not Task.encode


def per_row(results: Losses, rows: int) -> Sums:
    """What `Task.loss` gave, as a sum and a count for each figure."""
    losses, counts, *rest = results
    figures = {name: x if isinstance(x, tuple) else (x, counts) for name, x in (rest[0] if rest else {}).items()}
    for name in figures:
        if name in _OWN_FIGURES or name.startswith("eval/"):
            raise UsageError(f"Task.loss gives a figure {name!r}, and the loop logs that itself. Rename it.")
    figures["loss"] = (losses, counts)
    for name, pair in figures.items():
        if (shapes := [jnp.shape(array) for array in pair]) != [(rows,)] * 2:
            raise UsageError(
                f"Task.loss must give a sum and a count for each row, "
                f"not shapes {shapes[0]} and {shapes[1]} for {name}."
            )
    return figures


def _abstract(array: Shaped, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
