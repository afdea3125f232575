"""The training loop."""

import contextlib
import math
import os
from collections.abc import Iterable
from pathlib import Path

from flax import nnx
from ml_collections import ConfigDict

from longformer_jax.devices import processes
from longformer_jax.devices.mesh import run_mesh
from longformer_jax.errors import UsageError
from longformer_jax.files import Json, check_output
from longformer_jax.training.compilation import StepCompiler
from longformer_jax.training.config import resolve, stage_values, task_class
from longformer_jax.training.evaluator import Evaluator
from longformer_jax.training.run import checkpoints, faults
from longformer_jax.training.run.journal import Callback, Journal, PendingStep
from longformer_jax.training.run.start import start_run
from longformer_jax.training.run.store import Store
from longformer_jax.training.run.workdir import Workdir
from longformer_jax.training.step import StageProgram, TrainState
from longformer_jax.training.timetable import Timetable


def train(config: ConfigDict | Json, workdir: str | os.PathLike[str], callbacks: Iterable[Callback] = ()) -> nnx.Module:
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
    with faults.explained(config, folder), folder.claimed():
        mesh = run_mesh(config.mesh.to_dict())
        with processes.together():
            folder.keep_own_values(config, task_class(config.task))
            task = task_class(config.task)(config)
        programs, step, state, base = start_run(task, folder, mesh)
        timetable = Timetable(programs, config.max_steps)
        with Journal(config, folder, timetable, step, callbacks) as journal:
            store, request = Store(folder, timetable, step, base, journal), faults.StopRequest()
            compiler = StepCompiler(programs, timetable.stop, journal.say)
            evaluator = Evaluator(timetable, store, journal, request)
            journal.say(_opening(timetable.program(step), step, folder))
            with store.in_use(), contextlib.closing(compiler), request.listening():
                step, state, gave_up = _loop(config, step, state, compiler, evaluator)
            journal.progress.close()
            params = state.params
            del state  # a device may need the optimizer's room for the whole model
            model = store.export(step, params, is_finished=gave_up or step == timetable.total)
            if processes.is_first() and (sample := task.sample(model)):
                journal.say(f"A sample:\n{sample}")
            return model


def _loop(
    config: ConfigDict, step: int, state: TrainState, compiler: StepCompiler, evaluator: Evaluator
) -> tuple[int, TrainState, bool]:
    """Gives the last step, its state, and whether the run's patience ran out."""
    timetable, store, journal, request = evaluator
    gave_up = evaluator.catch_up(step, state)
    while step < timetable.stop and not gave_up:
        program = timetable.program(step + 1)
        batch = program.batch(step)
        if (compiled := compiler.in_use(program, batch)) is None:
            journal.record()  # or its time would be left out with the compiler's
            compiled = compiler.wait_for(program, batch, step)
            journal.progress.restart_clock()
        read_signal = processes.start_maximum(program.mesh, request.signal)
        step += 1
        with journal.profiled(step, state):
            state, metrics = compiled.run(state, *program.step_arguments(batch, compiled.rows_per_device))
            journal.record(PendingStep(step, math.prod(next(iter(batch.values())).shape[:2]), metrics))
        store.writer.raise_if_failed()

        saves, evaluates = (timetable.is_due(step, every) for every in (config.checkpoint_every, config.eval_every))
        if (signal := read_signal()) or saves or evaluates:
            journal.record()
            store.stop_if_asked(signal, step, state)
            if saves:
                store.save(step, state)
            gave_up = evaluates and evaluator.evaluate(step, state)
            journal.progress.restart_clock()
    store.writer.wait()
    store.stop_if_asked(max(processes.all_gather(request.signal)), step, state)
    return step, state, gave_up


def _opening(program: StageProgram, step: int, workdir: Workdir) -> str:
    counts = (sum(x.size for x in own.values()) for own in (program.adaptation.shapes, program.trainable))
    parameters = f"{next(counts):,} parameters" + f" ({next(counts):,} trained)" * bool(program.adaptation.frozen)
    axes = ", ".join(f"{name} {size}" for name, size in program.mesh.shape.items() if size > 1)
    return (
        f"{f'Resuming at step {step}' if step else 'Starting'} in {workdir.path}: {parameters}, "
        f"{program.dtype} on {program.mesh.size} x {program.device.kind}{axes and f' ({axes})'}."
    )
