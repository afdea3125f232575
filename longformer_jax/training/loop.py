"""The training loop."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from ml_collections import ConfigDict

from longformer_jax.devices import processes
from longformer_jax.devices.mesh import evaluation_mesh, local_copy, run_mesh
from longformer_jax.errors import UsageError, first_line
from longformer_jax.files import JsonDict, check_output
from longformer_jax.models.families import describe
from longformer_jax.models.pretrained import Params, read_weights, with_arrays, with_copies
from longformer_jax.tasks.task import Task
from longformer_jax.training.compilation import StepCompiler
from longformer_jax.training.config import last_step, resolve, stage_values, task_class
from longformer_jax.training.lora import merged
from longformer_jax.training.run import checkpoints, faults
from longformer_jax.training.run.base import on_host, read_frozen, write_adapter
from longformer_jax.training.run.faults import StopRequest, end_as_asked
from longformer_jax.training.run.logs import MetricsFiles, MetricsLog, Progress
from longformer_jax.training.run.model import BestCheckpoint
from longformer_jax.training.run.start import Start, start_run
from longformer_jax.training.run.workdir import Workdir
from longformer_jax.weights.folder import Source

Callback = Callable[[JsonDict], object]

_TO_LEARN = "Try more steps, another learning rate or, for rare labels, data.class_weights."


def train(
    config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str], callbacks: Iterable[Callback] = ()
) -> nnx.Module:
    """Trains as `config` says, or resumes the run in `workdir`, and returns the model.

    A task that has a validation metric gives the model that scored best on it, and any other the last. After
    `jax.distributed.initialize`, every process must make this call.

    Args:
        config: A run config, as from `load_config`. It is not changed.
        workdir: The folder for config.json, metrics.jsonl, TensorBoard events, checkpoints and the final model.
        callbacks: Functions that are called with each line of metrics.jsonl, as a dict, in the first process.

    Raises:
        ValueError: If the config or the data is bad, or does not match the run in `workdir`.
        FloatingPointError: If the loss, the gradients or the weights stop being finite.
        OSError: If the disk is full, or another process has died.
        KeyboardInterrupt: On Ctrl-C, once a checkpoint is saved. SIGTERM gives `SystemExit` likewise.
    """
    config = resolve(config)
    if not isinstance(callbacks, Iterable) or not all(map(callable, callbacks := list(callbacks))):
        raise UsageError("callbacks must be a list of functions, each of which takes a dict.")
    stage_values(config, task_class(config.task).inferred_stage_keys)  # a mistake there should not wait for the data
    folder = Workdir(Path(workdir).expanduser())
    if not checkpoints.numbers(folder.checkpoints):
        check_output(folder.path, [config.data.path, config.data.eval_path], [config.init_from])
    with faults.explained(config, folder), folder.claimed(), contextlib.ExitStack() as cleanup:
        mesh = run_mesh(config.mesh.to_dict())
        with processes.together():
            folder.keep_own_values(config, task_class(config.task))
            task = task_class(config.task)(config)
        return Run(task, folder, start_run(task, folder, mesh), cleanup, callbacks).finish()


class PendingStep(NamedTuple):
    """A step that the device may still be working on."""

    number: int
    tokens: int
    metrics: dict[str, jax.Array]


class Run:
    def __init__(
        self, task: Task, workdir: Workdir, start: Start, cleanup: contextlib.ExitStack, callbacks: Iterable[Callback]
    ) -> None:
        self.task, self.config, self.workdir = task, task.config, workdir
        self.programs, self.step, self.state, self.base = start
        self.callbacks, self._is_line_new = callbacks if processes.is_first() else (), False
        self._profiling, self._is_profiling = cleanup.enter_context(contextlib.ExitStack()), False
        self.saved_step, self.request = self.step, StopRequest()
        program = self.program = next(program for program in self.programs if self.step <= last_step(program.stage))
        self.total = last_step(self.programs[-1].stage)
        self.stop = min(self.total, self.config.max_steps or self.total)

        metric, is_first = task.deciding_metric(), processes.is_first()
        self.adaptation = program.adaptation
        shapes = self.adaptation.stored(program.abstract_state().params)
        self.best = None if metric is None else BestCheckpoint(workdir, shapes, *metric)
        with processes.together():
            self.log = MetricsFiles(workdir.metrics_file, workdir.tensorboard, self.step) if is_first else MetricsLog()
        cleanup.callback(self.log.close)
        self.log.last = processes.all_gather(self.log.last)[0]
        self.writer = checkpoints.CheckpointWriter(workdir.checkpoints, self.config.keep_checkpoints)
        cleanup.callback(self.writer.close)
        self.progress = Progress([program.stage for program in self.programs], self.step, self.stop, quiet=not is_first)
        cleanup.callback(self.progress.close)
        self.compiler = StepCompiler(self.programs, self.stop, self.progress.say)
        cleanup.callback(self.compiler.close)

        parameters = sum(array.size for array in self.state.params.values())
        trained = f" ({sum(x.size for x in program.trainable.values()):,} trained)" if self.base else ""
        axes = ", ".join(f"{name} {size}" for name, size in program.mesh.shape.items() if size > 1)
        self.progress.say(
            f"{f'Resuming at step {self.step}' if self.step else 'Starting'} in {workdir.path}: {parameters:,} "
            f"parameters{trained}, {program.dtype} on {program.mesh.size} x {program.device.kind}"
            f"{axes and f' ({axes})'}."
        )

    def finish(self) -> nnx.Module:
        with self.request.listening():
            if self.best is not None and processes.all_gather(self.best.is_in_model_folder)[0]:
                self._recover_best(self.best)
            # A run may have died between a checkpoint and that step's evaluation.
            if self.step and self._is_due(self.step, self.config.eval_every):
                self._evaluate()
            for program in self.programs:
                if self.step < min(self.stop, last_step(program.stage)):
                    self.program = program
                    self._train_stage()
            self.writer.wait()
            self._stop_if_asked(max(processes.all_gather(self.request.signal)))
        self.progress.close()
        return self._export()

    def _recover_best(self, best: BestCheckpoint) -> None:
        """The model folder is then the only copy, and later weights must beat it to replace it."""
        self.progress.say(f"{best.folder} has lost the best weights, so they are taken from {self.workdir.model}.")
        try:
            with processes.together():
                weights = read_weights(self.program.model, Source(self.workdir.model))
                if self.base is not None:
                    frozen = read_frozen(self.workdir.base, self.program.model, self.base)
                    weights = frozen | self.adaptation.unmerged(weights, frozen)
                params = self.program.placed({name: weights[name] for name in self.state.params})
        except (UsageError, KeyError) as error:
            raise UsageError(
                f"{self.workdir.model} cannot be read either ({first_line(error)}). Move it away to go on without it."
            ) from None
        scores, signals = zip(*processes.all_gather((self._scores(params), self.request.signal)), strict=True)
        self._stop_if_asked(max(signals))
        best.offer(0, scores[0], self.adaptation.stored(params), self._metadata)

    def _train_stage(self) -> None:
        program, config = self.program, self.config
        self.progress.start_stage()
        pending = None
        while self.step < min(self.stop, last_step(program.stage)):
            batch = program.batch(self.step)
            if (step := self.compiler.in_use(program, batch)) is None:
                self._record(pending)  # or its time would be left out with the compiler's
                pending = None
                step = self.compiler.wait_for(program, batch, self.step)
                self.progress.restart_clock()
            read_signal = processes.start_maximum(program.mesh, self.request.signal)
            with self._profiled(self.step + 1):
                self.state, metrics = step.run(self.state, *program.step_arguments(batch, step.rows_per_device))
            self.step += 1

            # Reading metrics one step late keeps the device busy.
            self._record(pending)
            pending = PendingStep(self.step, math.prod(next(iter(batch.values())).shape[:2]), metrics)
            self.writer.raise_if_failed()
            save, evaluate = (self._is_due(self.step, every) for every in (config.checkpoint_every, config.eval_every))
            if (signal := read_signal()) or save or evaluate:
                self._record(pending)
                pending = None
                self._stop_if_asked(signal)
                if save:
                    self._save()
                if evaluate:
                    self._evaluate()
                self.progress.restart_clock()

    @contextlib.contextmanager
    def _profiled(self, number: int) -> Iterator[None]:
        steps = self.config.profile_steps or 0
        first, last = steps if isinstance(steps, tuple) else (steps, steps)
        if not first <= number <= last:
            yield
            return
        if not self._is_profiling:
            jax.block_until_ready(self.state)
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # a compilation in the background would fill the profile
            self._profiling.enter_context(jax.profiler.trace(self.workdir.tensorboard, profiler_options=options))
            self._is_profiling = True
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            yield
        if number == min(last, self.stop):
            jax.block_until_ready(self.state)
            self._profiling.close()
            self.progress.say(f"The profile is in {self.workdir.tensorboard / 'plugins' / 'profile'}.")

    def _stop_if_asked(self, signal: int) -> None:
        """`signal` must be the same in every process."""
        if not signal:
            return
        self._call_back()
        if self.saved_step != self.step:
            self.progress.say(f"Saving step {self.step} before stopping.")
            self._save()
        self.writer.wait()
        self.progress.say(f"Stopped at step {self.step}, which is saved. The same command resumes from it.")
        end_as_asked(signal)

    def _export(self) -> nnx.Module:
        params, best, say = self.adaptation.stored(self.state.params), self.best, self.progress.say
        del self.state  # a device may need the optimizer's room for the whole model
        if best is not None and best.exists:
            when = f"at step {best.step}" if best.step else "in the earlier model"
            say(f"The best {best.metric} was {best.value:.4f}, {when}. Those weights are the run's model.")
            if (baseline := self.task.baseline()) is not None and not best.beats(baseline[1]):
                say(f"The model has learnt nothing: {baseline[0]} scores {baseline[1]:.4f}. {_TO_LEARN}")
            params = params if best.step == self.step else best.load()
        if self.base is not None:  # in float32, whatever the devices held
            params = on_host(params)
            with processes.together():
                params |= read_frozen(self.workdir.base, self.program.model, self.base)
        model = self._model(params if self.base is None else jax.device_put(params, jax.local_devices()[0]), None)
        with processes.together():
            if best is None and (later := self.workdir.exported()[0]) > self.step:
                say(f"{self.workdir.model} has the later weights of step {later}, and is kept.")
            elif processes.is_first():
                self.task.save_model(model, self.workdir.model)
                self.workdir.copy_model_files(self.workdir.model)
                if self.adaptation.rank:
                    write_adapter(self.workdir, self.adaptation, params)
                self.workdir.record_export(self.step, is_best=best is not None)
        ending = "Finished" if self.step == self.total else f"Stopped at step {self.step}; raise max_steps to go on"
        adapter = f", and its adapter in {self.workdir.adapter}" if self.adaptation.rank else ""
        say(f"{ending}. The model is in {self.workdir.model}{adapter}.")
        if processes.is_first() and (sample := self.task.sample(model)):
            say(f"A sample:\n{sample}")
        return model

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
            self._is_line_new = True
            if not self._is_due(pending.number, self.config.eval_every):  # or the evaluation is still to join it
                self._call_back()

    def _call_back(self) -> None:
        is_new, self._is_line_new = self._is_line_new, False
        for callback in self.callbacks if is_new else ():
            callback(dict(self.log.last))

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
        self.writer.save(self.step, self.program.stored(self.state), self._metadata)
        self.saved_step = self.step

    @functools.cached_property
    def _metadata(self) -> JsonDict:
        own = {"model_config": describe(self.program.model), "copied_parameters": dict(self.task.copied_parameters())}
        return own if self.base is None else own | {"base": self.base}

    def _evaluate(self) -> None:
        if not self.log.evaluation(self.step):
            results, signals = zip(
                *processes.all_gather((self._scores(self.state.params), self.request.signal)), strict=True
            )
            if results[0]:
                self.log.write(self.step, results[0])
                self._is_line_new = True
            self._call_back()
            self._stop_if_asked(max(signals))
            if not results[0]:
                return
        figures = (
            f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value}"
            for name, value in self.log.evaluation(self.step).items()
        )
        self.progress.say(f"Step {self.step}: {', '.join(figures)}")
        if self.best is not None:
            self.writer.wait()  # two of Orbax's writers would meet at each other's barriers
            params = self.adaptation.stored(self.state.params)
            self.best.offer(self.step, self.log.evaluation(self.step), params, self._metadata)
            waited = processes.all_gather(self.best.evaluations_since_improving(self.log.evaluations.values()))[0]
            if self.step < self.stop and waited >= (self.config.patience or math.inf):
                self.progress.say(f"The {self.best.metric} has not improved for {waited} evaluations.")
                self.stop = self.total = self.step
                if self.saved_step != self.step:
                    self._save()

    def _scores(self, params: Params) -> dict[str, float]:
        """Every process evaluates, so that none waits for long in a collective. Empty if the run is asked to stop."""
        mesh = evaluation_mesh(self.program.mesh)
        model = self._model(params, mesh if mesh.size > 1 else None)
        on_mesh = jax.set_mesh(mesh) if mesh.size > 1 else contextlib.nullcontext()
        with self.request.abandoning(), faults.evaluating(self.program.mesh, mesh), on_mesh:
            results = {} if self.request.signal else self.task.evaluate(model, final=self.step == self.total)
            return {f"eval/{name}": np.asarray(value).item() for name, value in results.items()}
        return {}

    def _model(self, params: Params, mesh: Mesh | None) -> nnx.Module:
        params = {name: local_copy(array, mesh) for name, array in params.items()}
        params = params if self.base is None else merged(params, self.adaptation.scale)
        return with_arrays(self.program.model, with_copies(params, self.task.copied_parameters()))
