"""Brings a task and its work directory to the state that a run goes on from, new or resumed."""

import contextlib
import logging
import shutil
from typing import NamedTuple

from jax.sharding import Mesh

from longformer_jax.devices import processes
from longformer_jax.errors import UsageError
from longformer_jax.files import JsonDict
from longformer_jax.models.pretrained import Params, with_copies
from longformer_jax.tasks.task import Task
from longformer_jax.training.config import split_stages
from longformer_jax.training.micro_batch import check_rows_are_independent
from longformer_jax.training.run import checkpoints
from longformer_jax.training.run.base import base_record, on_host, read_frozen, write_base
from longformer_jax.training.run.model import model_folder
from longformer_jax.training.run.workdir import Workdir, what_processes_share
from longformer_jax.training.step import StageProgram, TrainState
from longformer_jax.weights.folder import Arrays

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    programs: list[StageProgram]  # one for each stage
    step: int
    state: TrainState
    base: JsonDict | None  # what its checkpoints say of the frozen weights, if it has any


def start_run(task: Task, workdir: Workdir, mesh: Mesh) -> Start:
    """It writes nothing until all is known to be in order."""
    with processes.together():
        resumes = workdir.can_resume(task)
    start, base = (_resume if processes.all_gather(resumes)[0] else _begin)(task, workdir, mesh)
    if task.deciding_metric() is None and task.config.patience is not None:  # it raises on a mistake in eval.metric
        raise UsageError("patience needs a score that decides, and this task has none. Give it a deciding_metric.")
    check_rows_are_independent(start.programs[0], start.state.params)
    workdir.set_aside(workdir.checkpoints, after=start.step)
    with processes.together():
        if processes.is_first():
            workdir.remove_drafts()
            workdir.record_config(task, start.programs[0].response)
            if not resumes:
                workdir.record_assets(task)
                if base:
                    write_base(workdir, start.programs[0].model, base)
                shutil.rmtree(workdir.best, ignore_errors=True)  # of a start that died before its first checkpoint
    return start


def _begin(task: Task, workdir: Workdir, mesh: Mesh) -> tuple[Start, Arrays]:
    """With the weights of the base model, if the run needs one."""
    with contextlib.ExitStack() as sources:
        with processes.together():
            source = task.config.init_from and sources.enter_context(model_folder(task.config.init_from))
            task.start(source)
        programs = _build_programs(task, mesh)
        weights = programs[0].starting_weights(source)
        if source is not None:
            _check_same_weights(weights)
    if not (adaptation := programs[0].adaptation).frozen:
        return Start(programs, 0, programs[0].first_state(weights), None), {}
    with processes.together():
        workdir.check_has_room_for_base()
    if source is None:
        logger.warning("There is no init_from, so the frozen weights stay as build_model makes them.")
    weights = {name: x.astype(adaptation.shapes[name].dtype, copy=False) for name, x in on_host(weights).items()}
    weights = with_copies(weights, adaptation.copies)  # as an adapter gives each copy its original's factors
    return Start(programs, 0, programs[0].first_state(weights), base_record(adaptation, weights)), weights


def _resume(task: Task, workdir: Workdir, mesh: Mesh) -> tuple[Start, Arrays]:
    with processes.together():
        task.resume(workdir.assets)
        workdir.check_data(task)
    programs = _build_programs(task, mesh)
    with processes.together():
        workdir.check_optimizer(programs[0].response)
    program = programs[0]
    found = checkpoints.load_newest(workdir.checkpoints, lambda _: program.stored(program.abstract_state()))
    if found is None:
        raise UsageError(
            f"No checkpoint in {workdir.checkpoints} can be read. Restore one from a copy, or choose another --workdir."
        )
    state, base = TrainState(**found.items), found.metadata.get("base")
    if base is not None:
        with processes.together():
            frozen = read_frozen(workdir.base, program.model, base)
        state = state._replace(params=state.params | program.placed(frozen))
    return Start(programs, found.number, state, base), {}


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
