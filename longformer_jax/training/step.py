"""One optimizer step: gradient accumulation over micro-batches on a mesh, and the update."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longformer_jax.devices.cards import COMPILER_OPTIONS, target_device
from longformer_jax.devices.mesh import place, weight_sharding
from longformer_jax.devices.sharding import FSDP, ROW_AXES
from longformer_jax.errors import UsageError
from longformer_jax.models.pretrained import Params, draw_only, named_arrays, with_arrays
from longformer_jax.tasks.task import Batch, DeviceBatch, Stage, Task
from longformer_jax.training.optimizer import Optimizer, State, learning_rate_schedule

_OWN_FIGURES = ("step", "loss", "learning_rate", "gradient_norm", "parameter_norm", "tokens_per_second")
_INITIAL_WEIGHTS, _DROPOUT = range(2)  # the random streams drawn from the seed


class TrainState(NamedTuple):
    params: Params
    optimizer: State  # for the trainable parameters only


class StageProgram:
    """A stage's model and step function on a mesh, whose devices need not be present."""

    def __init__(
        self, task: Task, stage: Stage, mesh: Mesh, implementation: str | None = None, remat: bool = False
    ) -> None:
        """The last two take the place of the config's, when a kernel has failed or memory is short."""
        self.task, self.stage, self.mesh = task, stage, mesh
        self.remat = remat or (task.config.remat != "auto" and bool(task.config.remat))
        self.implementation = implementation or task.config.implementation
        self.row_parts = math.prod(mesh.shape[name] for name in ROW_AXES)
        # Token ids are small, so every shard's device gets the whole row, and the model splits it.
        self._by_row = NamedSharding(mesh, PartitionSpec(None, ROW_AXES))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self.device = target_device()
        automatic = "bfloat16" if self.device.has_bfloat16 else "float32"
        self.dtype = jnp.dtype(automatic if task.config.dtype == "auto" else task.config.dtype)
        self.model = nnx.eval_shape(self.new_model)
        self.trainable = {name: x for name, x in named_arrays(self.model).items() if task.is_trainable(name)}
        self.optimizer = Optimizer(task.config.optimizer, self.trainable)
        self.response = self.optimizer.response  # worked out here, as it cannot be while a step is traced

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
        """What `init_from` supplies is not drawn first, unless the task's own `load_weights` may want it."""
        task = self.task
        if source is None:
            return named_arrays(self.draw_model())
        if type(task).load_weights is not Task.load_weights:
            return named_arrays(task.load_weights(self.draw_model(), source))
        stored = task._stored_weights(self.model, source)
        return task._with_new_head(stored | draw_only(named_arrays(self.model).keys() - stored.keys(), self.new_model))

    def first_state(self, weights: Params) -> TrainState:
        shardings = self._shardings(self.abstract_state())
        optimizer = jax.jit(self.optimizer.init, out_shardings=shardings.optimizer)()
        typed = {name: weights[name].astype(x.dtype, copy=False) for name, x in named_arrays(self.model).items()}
        return TrainState(jax.tree.map(place, typed, shardings.params), optimizer)

    def abstract_state(self) -> TrainState:
        state = TrainState(named_arrays(self.model), jax.eval_shape(self.optimizer.init))
        return jax.tree.map(lambda x: _abstract(x, weight_sharding(x, self.mesh)), state)

    def batch(self, step: int) -> Batch:
        return {name: np.asarray(array) for name, array in self.task.batch(self.stage, step).items()}

    def step_arguments(self, batch: Batch, rows_per_device: int) -> tuple[Any, ...]:
        """Each process sends its devices their own rows, and no others."""
        return jax.tree.map(lambda array: place(array, self._by_row), self._split_batch(batch, rows_per_device))

    def trace(self, batch: Batch, rows_per_device: int) -> jax.stages.Traced:
        """The step as a function of (state, *step_arguments(...)), giving the next state and the step's metrics."""
        state, replicated = self.abstract_state(), NamedSharding(self.mesh, PartitionSpec())
        step = jax.jit(self._step, donate_argnums=0, out_shardings=(self._shardings(state), replicated))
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

    def _shardings(self, arrays: Any) -> Any:
        return jax.tree.map(lambda array: weight_sharding(array, self.mesh), arrays)

    def _split_batch(self, batch: Batch, rows_per_device: int) -> tuple[Batch, np.ndarray]:
        """Reshapes to [micro-batches, rows, ...]. Rows repeat to fill the last one, and weigh 0."""
        rows, size = len(next(iter(batch.values()))), rows_per_device * self.row_parts
        order = np.arange(-(-rows // size) * size).reshape(-1, size)
        return {name: array[order % rows] for name, array in batch.items()}, (order < rows).astype(np.float32)

    def _step(self, state: TrainState, batch: DeviceBatch, weights: jax.Array) -> tuple[TrainState, dict[str, Any]]:
        trainable = {name: state.params[name] for name in self.trainable}
        with jax.named_scope("loss"):
            figures, gradients = self._means_and_gradients(trainable, state, batch, weights)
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
        self, trainable: Params, state: TrainState, batch: DeviceBatch, weights: jax.Array
    ) -> tuple[dict[str, jax.Array], Params]:
        """The loss and the task's other figures, over the whole batch."""
        run_key = jax.random.fold_in(jax.random.key(self.task.config.seed), _DROPOUT)
        step_key = jax.random.fold_in(run_key, state.optimizer["count"])
        row_numbers = jnp.arange(weights.size).reshape(weights.shape)

        def summed(trainable: Params, rows: Any, weights: jax.Array, numbers: jax.Array) -> tuple[jax.Array, Any]:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, numbers)
            figures = per_row(
                self.task.loss(with_arrays(self.model, state.params | trainable), rows, keys), len(weights)
            )
            sums = jax.tree.map(lambda array: (array * weights).sum(), figures)
            return sums["loss"][0], sums

        def accumulate(total: Params, micro_batch: Any) -> tuple[Any, Any]:
            gradients, sums = jax.grad(summed, has_aux=True)(trainable, *micro_batch)
            return optax.tree.add(total, lax.with_sharding_constraint(gradients, self._shardings(gradients))), sums

        gradients, sums = lax.scan(accumulate, optax.tree.zeros_like(trainable), (batch, weights, row_numbers))
        counts = {name: jnp.where(own.sum() == 0, 1, own.sum()) for name, (_, own) in sums.items()}
        means = {name: own.sum() / counts[name] for name, (own, _) in sums.items()}
        return means, jax.tree.map(lambda gradient: gradient / counts["loss"], gradients)


def per_row(results: Any, rows: int) -> dict[str, tuple[jax.Array, jax.Array]]:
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


def _abstract(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
