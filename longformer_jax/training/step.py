"""One optimizer step: gradient accumulation over micro-batches on a mesh, and AdamW."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longformer_jax.attention.compiler import COMPILER_OPTIONS
from longformer_jax.attention.device import target_device
from longformer_jax.attention.sharding import FSDP, ROW_AXES
from longformer_jax.errors import UsageError
from longformer_jax.models.state import named_arrays, with_arrays
from longformer_jax.tasks.task import Task
from longformer_jax.training.mesh import place, weight_sharding
from longformer_jax.training.stages import Stage, learning_rate_schedule

Batch = Mapping[str, np.ndarray]

_INITIAL_WEIGHTS, _DROPOUT = range(2)  # the random streams drawn from the seed


class TrainState(NamedTuple):
    params: dict[str, Any]
    optimizer: optax.ScaleByAdamState  # for the trainable parameters only

    def items(self) -> dict[str, Any]:
        """As a checkpoint holds it."""
        return {"params": self.params, "optimizer": self.optimizer._asdict()}

    @classmethod
    def from_items(cls, items: Mapping[str, Any]) -> "TrainState":
        return cls(items["params"], optax.ScaleByAdamState(**items["optimizer"]))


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
        # Token ids are small, so every stretch's device gets the whole row, and the model splits it.
        self._by_row = NamedSharding(mesh, PartitionSpec(None, ROW_AXES))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self.device = target_device()
        automatic = "bfloat16" if self.device.has_bfloat16 else "float32"
        self.dtype = jnp.dtype(automatic if task.config.dtype == "auto" else task.config.dtype)
        self.model = nnx.eval_shape(self.new_model)

    def new_model(self) -> Any:
        config = self.task.config
        rngs = nnx.Rngs(jax.random.fold_in(jax.random.key(config.seed), _INITIAL_WEIGHTS))
        return self.task.build_model(
            self.stage, rngs=rngs, dtype=self.dtype, implementation=self.implementation, remat=self.remat
        )

    def draw_model(self) -> Any:
        """With its initial weights. Where they are sharded, no device ever holds them all."""
        if self.mesh.shape[FSDP] == 1:
            return self.new_model()  # compiling a whole model's draws takes longer than making them
        draw = jax.jit(lambda: named_arrays(self.new_model()), out_shardings=self._shardings(named_arrays(self.model)))
        return with_arrays(self.model, draw())

    def first_state(self, weights: Mapping[str, Any]) -> TrainState:
        shardings = self._shardings(self.abstract_state())
        optimizer = jax.jit(self._new_optimizer, out_shardings=shardings.optimizer)()
        typed = {name: weights[name].astype(x.dtype, copy=False) for name, x in named_arrays(self.model).items()}
        return TrainState(jax.tree.map(place, typed, shardings.params), optimizer)

    def abstract_state(self) -> TrainState:
        state = TrainState(named_arrays(self.model), jax.eval_shape(self._new_optimizer))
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

    def _new_optimizer(self) -> Any:
        shapes = {name: x for name, x in named_arrays(self.model).items() if self.task.is_trainable(name)}
        return optax.scale_by_adam().init({name: jnp.zeros(x.shape, x.dtype) for name, x in shapes.items()})

    def _shardings(self, arrays: Any) -> Any:
        return jax.tree.map(lambda array: weight_sharding(array, self.mesh), arrays)

    def _split_batch(self, batch: Batch, rows_per_device: int) -> tuple[Batch, np.ndarray]:
        """Reshapes to [micro-batches, rows, ...]. Rows repeat to fill the last one, and weigh 0."""
        rows, size = len(next(iter(batch.values()))), rows_per_device * self.row_parts
        order = np.arange(-(-rows // size) * size).reshape(-1, size)
        return {name: array[order % rows] for name, array in batch.items()}, (order < rows).astype(np.float32)

    def _step(
        self, state: TrainState, batch: Mapping[str, Any], weights: jax.Array
    ) -> tuple[TrainState, dict[str, Any]]:
        settings = self.task.config.optimizer
        trainable = {name: state.params[name] for name in state.optimizer.mu}  # type: ignore[union-attr]
        loss, gradients = self._mean_loss_and_gradients(trainable, state, batch, weights)
        masks = {name: mask for name in trainable if (mask := self.task.trainable_mask(name)) is not None}
        gradients |= {name: gradients[name] * mask for name, mask in masks.items()}
        gradient_norm = optax.tree.norm(gradients)

        if settings.clip_norm is not None:
            gradients, _ = optax.clip_by_global_norm(settings.clip_norm).update(gradients, optax.EmptyState())
        # AdamW, with its parts apart so that the stored state is Adam's alone and no stage's schedule is in it.
        updates, optimizer = optax.scale_by_adam(settings.b1, settings.b2, settings.eps).update(
            gradients, state.optimizer
        )
        decay = optax.add_decayed_weights(
            settings.weight_decay, mask={name: x.ndim == 2 for name, x in trainable.items()}
        )
        updates, _ = decay.update(updates, decay.init(trainable), trainable)
        learning_rate = learning_rate_schedule(self.stage, settings.decay_power)(state.optimizer.count)
        trained: Any = optax.apply_updates(trainable, optax.tree.scale(-learning_rate, updates))
        trained |= {name: jnp.where(mask, trained[name], trainable[name]) for name, mask in masks.items()}

        metrics = {"loss": loss, "learning_rate": learning_rate, "gradient_norm": gradient_norm}
        return TrainState(state.params | trained, optimizer), metrics | {"parameter_norm": optax.tree.norm(trained)}

    def _mean_loss_and_gradients(
        self, trainable: dict[str, Any], state: TrainState, batch: Mapping[str, Any], weights: jax.Array
    ) -> tuple[jax.Array, Any]:
        step_key = jax.random.fold_in(
            jax.random.fold_in(jax.random.key(self.task.config.seed), _DROPOUT), state.optimizer.count
        )
        row_numbers = jnp.arange(weights.size).reshape(weights.shape)

        def summed_loss(
            trainable: dict[str, Any], rows: Any, weights: jax.Array, numbers: jax.Array
        ) -> tuple[Any, Any]:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, numbers)
            losses, counts = self.task.loss(with_arrays(self.model, state.params | trainable), rows, keys)
            if jnp.shape(losses) != weights.shape or jnp.shape(counts) != weights.shape:
                raise UsageError(
                    "Task.loss must give a sum and a count for each row, "
                    f"not shapes {jnp.shape(losses)} and {jnp.shape(counts)}."
                )
            return (losses * weights).sum(), (counts * weights).sum()

        def accumulate(totals: Any, micro_batch: Any) -> tuple[Any, None]:
            sums, gradients = jax.value_and_grad(summed_loss, has_aux=True)(trainable, *micro_batch)
            gradients = lax.with_sharding_constraint(gradients, self._shardings(gradients))
            return optax.tree.add(totals, (sums, gradients)), None

        zeros = ((jnp.float32(0), jnp.float32(0)), optax.tree.zeros_like(trainable))
        ((loss, count), gradients), _ = lax.scan(accumulate, zeros, (batch, weights, row_numbers))
        count = jnp.where(count == 0, 1, count)
        return loss / count, jax.tree.map(lambda gradient: gradient / count, gradients)


def _abstract(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
