"""The training loop."""

import contextlib
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from longformer_jax.models.registry import describe
from longformer_jax.models.state import with_arrays
from longformer_jax.tasks.task import Task
from longformer_jax.training import checkpoints
from longformer_jax.training.best import BestCheckpoint
from longformer_jax.training.config import resolve, task_class
from longformer_jax.training.kernel_check import KernelCheck, check_kernels
from longformer_jax.training.metrics import MetricsLog
from longformer_jax.training.micro_batch import FittedStep, device_memory, fit_step
from longformer_jax.training.progress import Progress, printable, say
from longformer_jax.training.stages import Stage, last_step, split_stages, stage_values
from longformer_jax.training.step import Batch, StageProgram, TrainState, local_mesh
from longformer_jax.training.workdir import Workdir, model_folder, with_copies


def train(config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str]) -> Any:
    """Trains as `config` says, or resumes the run in `workdir`, and returns the model.

    A task that has a validation metric gives the model that scored best on it, and any other the last.

    Args:
        config: A run config, as from `load_config`. It is not changed.
        workdir: The folder for config.json, metrics.jsonl, TensorBoard events, checkpoints and the final model.

    Raises:
        ValueError: If the config or the data is bad, or does not match the run in `workdir`.
        FloatingPointError: If the loss, the gradients or the weights stop being finite.
    """
    config = resolve(config)
    stage_values(config, task_class(config.task).inferred_stage_keys)  # a mistake there should not wait for the data
    folder = Workdir(Path(workdir).expanduser())
    check = check_kernels(config.implementation, folder.kernel_check)  # first, as a task may take GPU memory
    task = task_class(config.task)(config)
    with contextlib.ExitStack() as cleanup:
        return Run(task, folder, check, cleanup).finish()


class PendingStep(NamedTuple):
    """A step that the device may still be working on."""

    number: int
    tokens: int
    metrics: dict[str, jax.Array]


class Run:
    def __init__(
        self,
        task: Task,
        workdir: Workdir,
        check: KernelCheck | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.task, self.config, self.workdir, self.check = task, task.config, workdir, check
        self.step = self.saved_step = workdir.resume_step(task)
        self.state = self._resume() if self.step else self._start()
        stages, metric = [program.stage for program in self.programs], task.deciding_metric()
        self.total = last_step(stages[-1])
        self.stop = min(self.total, self.config.max_steps or self.total)

        workdir.record_config(task)
        if check is not None:
            check.record(workdir.kernel_check, self.program.implementation)
        if not self.step:
            workdir.record_assets(task)
            shutil.rmtree(workdir.best, ignore_errors=True)  # of a start that died before its first checkpoint
        self.best = None if metric is None else BestCheckpoint(workdir.best, *metric)
        self.log = MetricsLog(workdir.metrics_file, workdir.tensorboard, self.step)
        cleanup.callback(self.log.close)
        self.writer = checkpoints.CheckpointWriter(workdir.checkpoints, self.config.keep_checkpoints)
        cleanup.callback(self.writer.close)
        parameters = sum(array.size for array in self.state.params.values())
        say(
            f"{f'Resuming at step {self.step}' if self.step else 'Starting'} in {workdir.path}: {parameters:,} "
            f"parameters, {self.program.dtype} on {self.program.mesh.size} x {self.program.device.kind}."
        )
        self.progress = Progress(stages, self.step, self.stop)
        cleanup.callback(self.progress.close)

    def finish(self) -> Any:
        # A run may have died between a checkpoint and that step's evaluation.
        if self.step and self._is_due(self.step, self.config.eval_every):
            self._evaluate()
        for number, program in enumerate(self.programs, 1):
            if self.step < min(self.stop, last_step(program.stage)):
                self.program = program
                self._train_stage(number)
        self.progress.close()

        params, best = self.state.params, self.best
        if best is not None and best.step:
            say(f"The best {best.metric} was {best.value:.4f}, at step {best.step}. Those weights are the run's model.")
            params = params if best.step == self.step else best.load(self.program.abstract_state().params)
        model = self._model(params)
        self.task.save_model(model, self.workdir.model)
        self.workdir.copy_model_files(self.workdir.model)
        ending = "Finished" if self.step == self.total else f"Stopped at step {self.step}; raise max_steps to go on"
        say(f"{ending}. The model is in {self.workdir.model}.")
        if sample := self.task.sample(model):
            say(f"A sample:\n{printable(sample)}")
        return model

    def _start(self) -> TrainState:
        init_from = self.config.init_from
        with contextlib.nullcontext() if init_from is None else model_folder(init_from) as source:
            self.task.start(source)
            self._build_programs()
            model = self.program.new_model()
            if source is not None:
                model = self.task.load_weights(model, source)
        return jax.device_put(self.program.new_state(model), self.program.replicated)

    def _resume(self) -> TrainState:
        self.task.resume(self.workdir.assets)
        self.workdir.check_data(self.task)
        self._build_programs()
        return checkpoints.load_state(self.workdir.checkpoints, self.step, self.program.abstract_state())

    def _build_programs(self) -> None:
        """For every stage now, so that a mistake in the last one does not wait days to show."""
        mesh, stages = local_mesh(), split_stages(self.config, self.task)

        def trace(name: str) -> None:
            StageProgram(self.task, stages[0], mesh, name).trace_loss(self._batch(stages[0], 0))

        implementation = None if self.check is None else self.check.choose(trace)
        self.programs = [StageProgram(self.task, stage, mesh, implementation) for stage in stages]
        self.program = next(program for program in self.programs if self.step <= last_step(program.stage))

    def _train_stage(self, number: int) -> None:
        program, config = self.program, self.config
        compiled: dict[tuple[Any, ...], FittedStep] = {}
        self.progress.start_stage()
        pending = None
        while self.step < min(self.stop, last_step(program.stage)):
            batch = self._batch(program.stage, self.step)
            shapes = tuple((array.shape, array.dtype) for array in batch.values())
            if shapes not in compiled:
                self._record(pending)  # or its time would be left out with the compiler's
                pending = None
                compiled[shapes] = self._compile(number, batch)
            step = compiled[shapes]
            arguments = jax.device_put(program.split_batch(batch, step.rows_per_device), program.by_row)
            self.state, metrics = step.run(self.state, *arguments)
            self.step += 1

            # Reading metrics one step late keeps the device busy.
            self._record(pending)
            pending = PendingStep(self.step, math.prod(next(iter(batch.values())).shape[:2]), metrics)
            save, evaluate = (
                self._is_due(self.step, config.checkpoint_every),
                self._is_due(self.step, config.eval_every),
            )
            if save or evaluate:
                self._record(pending)
                pending = None
                if save:
                    self._save()
                if evaluate:
                    self._evaluate()
                self.progress.restart_clock()

    def _batch(self, stage: Stage, step: int) -> Batch:
        return {name: np.asarray(array) for name, array in self.task.batch(stage, step).items()}

    def _compile(self, number: int, batch: Batch) -> FittedStep:
        rows, *rest = next(iter(batch.values())).shape
        step = fit_step(self.program, batch, device_memory(self.program.mesh.devices.flat[0]))
        say(
            f"Stage {number} of {len(self.programs)}: batches of {' x '.join(f'{n:,}' for n in (rows, *rest[:1]))}, "
            f"{step.rows_per_device} at a time on each device, in {step.memory / 1e9:.2f} GB."
        )
        self.progress.restart_clock()
        return step

    def _is_due(self, step: int, interval: int | None) -> bool:
        stage = self.program.stage
        if step in (self.stop, last_step(stage)):
            return True
        return (
            step % interval == 0 if interval else (step - stage.first_step) % stage.get("epoch_steps", stage.steps) == 0
        )

    def _record(self, pending: PendingStep | None) -> None:
        if pending is None:
            return
        metrics = {name: float(value) for name, value in jax.device_get(pending.metrics).items()}
        for name in ("loss", "gradient_norm", "parameter_norm"):
            if not math.isfinite(metrics[name]):
                raise FloatingPointError(
                    f"The {name.replace('_', ' ')} is {metrics[name]} at step {pending.number}. {self._way_back()}"
                )
        rate = self.progress.advance(pending.number, self.program.stage, pending.tokens, metrics["loss"])
        if self._is_due(pending.number, self.config.log_every):
            self.log.write(pending.number, metrics | {"tokens_per_second": round(rate, 1)})

    def _way_back(self) -> str:
        if not self.saved_step:
            return "No checkpoint was saved. Try a lower learning rate."
        weights = f"the best weights, of step {self.best.step}," if self.best and self.best.step else "its weights"
        return (
            f"The checkpoint of step {self.saved_step} is kept. To go on from {weights} with a lower learning rate, "
            f"pass --config.init_from={self.workdir.path} and a new --workdir."
        )

    def _save(self) -> None:
        self.log.sync()
        self.writer.save(self.step, self.state, self._metadata())
        self.saved_step = self.step

    def _metadata(self) -> dict[str, Any]:
        return {"model_config": describe(self.program.model), "copied_parameters": dict(self.task.copied_parameters())}

    def _evaluate(self) -> None:
        if not self.log.evaluation(self.step):
            results = self.task.evaluate(self._model(self.state.params), final=self.step == self.total)
            if not results:
                return
            self.log.write(self.step, {f"eval/{name}": np.asarray(value).item() for name, value in results.items()})
        figures = (
            f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value}"
            for name, value in self.log.evaluation(self.step).items()
        )
        say(f"Step {self.step}: {', '.join(figures)}")
        if self.best is not None:
            self.best.offer(self.step, self.log.evaluation(self.step), self.state.params, self._metadata())

    def _model(self, params: dict[str, Any]) -> Any:
        """With these weights, on one device."""
        params = {name: array.addressable_data(0) for name, array in params.items()}
        return with_arrays(self.program.model, with_copies(params, self.task.copied_parameters()))
