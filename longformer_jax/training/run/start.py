"""Brings a task and its work directory to the state that a run goes on from, new or resumed."""

import contextlib
import shutil
from typing import NamedTuple

from jax.sharding import Mesh

from longformer_jax.devices import processes
from longformer_jax.errors import UsageError
from longformer_jax.models.pretrained import Params
from longformer_jax.tasks.task import Task
from longformer_jax.training.config import split_stages
from longformer_jax.training.micro_batch import check_rows_are_independent
from longformer_jax.training.run import checkpoints
from longformer_jax.training.run.model import model_folder
from longformer_jax.training.run.workdir import Workdir, what_processes_share
from longformer_jax.training.step import StageProgram, TrainState


class Start(NamedTuple):
    programs: list[StageProgram]  # one for each stage
    step: int
    state: TrainState


def start_run(task: Task, workdir: Workdir, mesh: Mesh) -> Start:
    """It writes nothing until all is known to be in order."""
    with processes.together():
        resumes = workdir.can_resume(task)
    start = (_resume if processes.all_gather(resumes)[0] else _begin)(task, workdir, mesh)
    if task.deciding_metric() is None and task.config.patience is not None:  # it raises on a mistake in eval.metric
        raise UsageError("patience needs a score that decides, and this task has none. Give it a deciding_metric.")
    check_rows_are_independent(start.programs, start.state.params)
    workdir.set_aside(workdir.checkpoints, after=start.step)
    with processes.together():
        if processes.is_first():
            workdir.remove_drafts()
            workdir.record_config(task, start.programs[0].response)
            if not resumes:
                workdir.record_assets(task)
                shutil.rmtree(workdir.best, ignore_errors=True)  # of a start that died before its first checkpoint
    return start


def _begin(task: Task, workdir: Workdir, mesh: Mesh) -> Start:
    with contextlib.ExitStack() as sources:
        with processes.together():
            source = task.config.init_from and sources.enter_context(model_folder(task.config.init_from))
            task.start(source)
        programs = _build_programs(task, mesh)
        weights = programs[0].starting_weights(source)
        if source is not None:
            _check_same_weights(weights)
    return Start(programs, 0, programs[0].first_state(weights))


def _resume(task: Task, workdir: Workdir, mesh: Mesh) -> Start:
    with processes.together():
        task.resume(workdir.assets)
        workdir.check_data(task)
    programs = _build_programs(task, mesh)
    with processes.together():
        workdir.check_optimizer(programs[0].response)
    found = checkpoints.load_newest(workdir.checkpoints, lambda _: programs[0].abstract_state()._asdict())
    if found is None:
        raise UsageError(
            f"No checkpoint in {workdir.checkpoints} can be read. Restore one from a copy, or choose another --workdir."
        )
    return Start(programs, found.number, TrainState(**found.items))


def _check_same_weights(weights: Params) -> None:
    """Each process has read its own copy of `init_from`."""
    if processes.count() > 1:
        own = (array for array in weights.values() if getattr(array, "is_fully_addressable", True))
        if len(set(processes.all_gather(sum(map(checkpoints.checksum, own))))) > 1:
            raise UsageError("The processes read different weights from init_from. Give all one finished model.")


def _build_programs(task: Task, mesh: Mesh) -> list[StageProgram]:
    """For every stage now, so that a mistake in the last one does not wait days to show."""
    first, *others = processes.all_gather(what_processes_share(task))
    if differences := sorted({key for other in others for key in first | other if first.get(key) != other.get(key)}):
        raise UsageError(f"The processes differ in {', '.join(differences)}. Give all the same command and data.")
    return [StageProgram(task, stage, mesh) for stage in split_stages(task.config, task)]
