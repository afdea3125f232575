"""Scores a run's weights, and decides when it has stopped improving."""

import contextlib
import math
from typing import NamedTuple

import jax
import numpy as np

from longformer_jax.devices import processes
from longformer_jax.devices.mesh import evaluation_mesh
from longformer_jax.models.pretrained import Params
from longformer_jax.training.run import faults
from longformer_jax.training.run.journal import Journal
from longformer_jax.training.run.store import Store
from longformer_jax.training.step import TrainState
from longformer_jax.training.timetable import Timetable


class Evaluator(NamedTuple):
    timetable: Timetable
    store: Store
    journal: Journal
    request: faults.StopRequest

    def catch_up(self, step: int, state: TrainState) -> bool:
        """A run may have lost its best weights, or died between a checkpoint and that step's evaluation."""
        if (params := self.store.lost_best()) is not None:
            scores, signal = self._scores(step, params)
            self.store.stop_if_asked(signal, step, state)
            self.store.offer_as_best(0, scores, params)
        every = self.timetable.program(step).task.config.eval_every
        return step > 0 and self.timetable.is_due(step, every) and self.evaluate(step, state)

    def evaluate(self, step: int, state: TrainState) -> bool:
        """Whether the run's patience has run out."""
        log, best = self.journal.log, self.store.best
        if not log.evaluation(step):
            scores, signal = self._scores(step, state.params)
            if scores:
                self.journal.write(step, scores)
            self.journal.call_back()
            self.store.stop_if_asked(signal, step, state)
            if not scores:
                return False
        figures = (f"{x} {y:.4f}" if isinstance(y, float) else f"{x} {y}" for x, y in log.evaluation(step).items())
        self.journal.say(f"Step {step}: {', '.join(figures)}")
        if best is None:
            return False
        self.store.offer_as_best(step, log.evaluation(step), state.params)
        waited = processes.all_gather(best.evaluations_since_improving(log.evaluations.values()))[0]
        if step >= self.timetable.stop or waited < (self.timetable.program(step).task.config.patience or math.inf):
            return False
        self.journal.say(f"The {best.metric} has not improved for {waited} evaluations.")
        self.store.save(step, state)
        return True

    def _scores(self, step: int, params: Params) -> tuple[dict[str, float], int]:
        """The first process's, which are empty if it was asked to stop; and any process's signal to do so.

        Every process evaluates, so that none waits for long in a collective.
        """
        program, scores = self.timetable.program(step), {}
        mesh = evaluation_mesh(program.mesh)
        model = self.store.model(step, params, mesh if mesh.size > 1 else None)
        on_mesh = jax.set_mesh(mesh) if mesh.size > 1 else contextlib.nullcontext()
        with self.request.abandoning(), faults.evaluating(program.mesh, mesh), on_mesh:
            results = {} if self.request.signal else program.task.evaluate(model, final=step == self.timetable.total)
            scores = {f"eval/{name}": np.asarray(value).item() for name, value in results.items()}
        everyones, signals = zip(*processes.all_gather((scores, self.request.signal)), strict=True)
        return everyones[0], max(signals)
