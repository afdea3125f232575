"""What a run keeps: its checkpoints, its best weights and its model folder."""

import contextlib
from collections.abc import Iterator

import jax
from flax import nnx
from jax.sharding import Mesh

from longformer_jax.devices import processes
from longformer_jax.devices.mesh import local_copy
from longformer_jax.errors import UsageError, first_line
from longformer_jax.files import JsonDict
from longformer_jax.models.pretrained import Params, read_weights, with_arrays, with_copies
from longformer_jax.training.lora import merged
from longformer_jax.training.run import checkpoints
from longformer_jax.training.run.base import on_host, read_frozen, write_adapter
from longformer_jax.training.run.faults import end_as_asked
from longformer_jax.training.run.journal import DivergedError, Journal
from longformer_jax.training.run.model import BestCheckpoint
from longformer_jax.training.run.workdir import Workdir
from longformer_jax.training.step import TrainState
from longformer_jax.training.timetable import Timetable
from longformer_jax.weights.folder import Source

_TO_LEARN = "Try more steps, another learning rate or, for rare labels, data.class_weights."


class Store:
    """`base` is what the checkpoints say of the frozen weights, if the run has any."""

    def __init__(
        self, workdir: Workdir, timetable: Timetable, step: int, base: JsonDict | None, journal: Journal
    ) -> None:
        self._workdir, self._timetable, self._journal = workdir, timetable, journal
        self._saved_step, self._base = step, base
        self._task, self._adaptation = (first := timetable.programs[0]).task, first.adaptation
        metric, shapes = self._task.deciding_metric(), self._adaptation.stored(first.abstract_state().params)
        self.best = None if metric is None else BestCheckpoint(workdir, shapes, *metric)
        self.writer = checkpoints.CheckpointWriter(workdir.checkpoints, self._task.config.keep_checkpoints)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        except DivergedError as error:
            raise FloatingPointError(f"{error} {self._way_back()}") from None
        finally:
            self.writer.close()

    def save(self, step: int, state: TrainState) -> None:
        if step != self._saved_step:
            self._journal.log.sync()
            self.writer.save(step, self._timetable.program(step).stored(state), self._metadata(step))
            self._saved_step = step

    def stop_if_asked(self, signal: int, step: int, state: TrainState) -> None:
        """`signal` must be the same in every process."""
        if not signal:
            return
        self._journal.call_back()
        if step != self._saved_step:
            self._journal.say(f"Saving step {step} before stopping.")
        self.save(step, state)
        self.writer.wait()
        self._journal.say(f"Stopped at step {step}, which is saved. The same command resumes from it.")
        end_as_asked(signal)

    def offer_as_best(self, step: int, scores: JsonDict, params: Params) -> None:
        if self.best is not None:
            self.writer.wait()  # two of Orbax's writers would meet at each other's barriers
            self.best.offer(step, scores, self._adaptation.stored(params), self._metadata(step or self._saved_step))

    def lost_best(self) -> Params | None:
        """If the model folder is their only copy. Later weights must then beat them to replace it."""
        if self.best is None or not processes.all_gather(self.best.is_in_model_folder)[0]:
            return None
        program, folder = self._timetable.program(self._saved_step), self._workdir.model
        self._journal.say(f"{self.best.folder} has lost the best weights, so they are taken from {folder}.")
        try:
            with processes.together():
                weights = read_weights(program.model, Source(folder))
                if self._base is not None:
                    frozen = read_frozen(self._workdir.base, program.model, self._base)
                    weights = frozen | self._adaptation.unmerged(weights, frozen)
                return program.placed({name: weights[name] for name in self._adaptation.shapes})
        except (UsageError, KeyError) as error:
            raise UsageError(
                f"{folder} cannot be read either ({first_line(error)}). Move it away to go on without it."
            ) from None

    def model(self, step: int, params: Params, mesh: Mesh | None) -> nnx.Module:
        """On this process's devices."""
        params = {name: local_copy(array, mesh) for name, array in params.items()}
        params = params if self._base is None else merged(params, self._adaptation.scale)
        return with_arrays(self._timetable.program(step).model, with_copies(params, self._task.copied_parameters()))

    def export(self, step: int, params: Params, is_finished: bool) -> nnx.Module:
        """Writes the best weights, or else these."""
        task, workdir, best, say = self._task, self._workdir, self.best, self._journal.say
        params = self._adaptation.stored(params)
        if best is not None and best.exists:
            when = f"at step {best.step}" if best.step else "in the earlier model"
            say(f"The best {best.metric} was {best.value:.4f}, {when}. Those weights are the run's model.")
            if (baseline := task.baseline()) is not None and not best.beats(baseline[1]):
                say(f"The model has learnt nothing: {baseline[0]} scores {baseline[1]:.4f}. {_TO_LEARN}")
            params = params if best.step == step else best.load()
        if self._base is not None:  # in float32, whatever the devices held
            params = on_host(params)
            with processes.together():
                params |= read_frozen(workdir.base, self._timetable.program(step).model, self._base)
        model = self.model(step, params if self._base is None else jax.device_put(params, jax.local_devices()[0]), None)
        with processes.together():
            if best is None and (later := workdir.exported()[0]) > step:
                say(f"{workdir.model} has the later weights of step {later}, and is kept.")
            elif processes.is_first():
                task.save_model(model, workdir.model)
                workdir.copy_model_files(workdir.model)
                if self._adaptation.rank:
                    write_adapter(workdir, self._adaptation, params)
                workdir.record_export(step, is_best=best is not None)
        ending = "Finished" if is_finished else f"Stopped at step {step}; raise max_steps to go on"
        adapter = f", and its adapter in {workdir.adapter}" if self._adaptation.rank else ""
        say(f"{ending}. The model is in {workdir.model}{adapter}.")
        return model

    def _metadata(self, step: int) -> JsonDict:
        own = {
            "model_config": self._timetable.program(step).described,
            "copied_parameters": dict(self._task.copied_parameters()),
        }
        return own if self._base is None else own | {"base": self._base}

    def _way_back(self) -> str:
        if not self._saved_step:
            return "No checkpoint was saved. Try a lower learning rate."
        weights = f"the best weights, of step {self.best.step}," if self.best and self.best.step else "its weights"
        return (
            f"The checkpoint of step {self._saved_step} is kept. To go on from {weights} with a lower learning rate, "
            f"pass --config.init_from={self._workdir.path} and a new --workdir."
        )
