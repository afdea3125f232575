"""Where a run stops, and at which steps it logs, saves and evaluates."""

from typing import NamedTuple

from longformer_jax.training.config import last_step
from longformer_jax.training.step import StageProgram


class Timetable(NamedTuple):
    """Steps count from 1."""

    programs: list[StageProgram]  # one for each stage
    max_steps: int | None

    @property
    def total(self) -> int:
        return last_step(self.programs[-1].stage)

    @property
    def stop(self) -> int:
        return min(self.total, self.max_steps or self.total)

    def program(self, step: int) -> StageProgram:
        return next(program for program in self.programs if step <= last_step(program.stage))

    def is_due(self, step: int, interval: int | None) -> bool:
        """With no interval, once an epoch."""
        stage = self.program(step).stage
        if step in (self.stop, last_step(stage)):
            return True
        return not (step % interval if interval else (step - stage.first_step) % stage.get("epoch_steps", stage.steps))
