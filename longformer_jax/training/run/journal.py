"""What a run tells as it goes: its lines of metrics, the callbacks, the progress bar and a profile."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from longformer_jax.devices import processes
from longformer_jax.files import JsonDict
from longformer_jax.training.run.logs import MetricsFiles, MetricsLog, Progress
from longformer_jax.training.run.workdir import Workdir
from longformer_jax.training.step import TrainState
from longformer_jax.training.timetable import Timetable

Callback = Callable[[JsonDict], object]


class PendingStep(NamedTuple):
    """A step that the device may still be working on."""

    number: int
    tokens: int
    metrics: dict[str, jax.Array]


class Journal(contextlib.ExitStack):
    def __init__(
        self, config: ConfigDict, workdir: Workdir, timetable: Timetable, step: int, callbacks: Iterable[Callback]
    ) -> None:
        super().__init__()
        self._config, self._workdir, self._timetable, is_first = config, workdir, timetable, processes.is_first()
        self._listeners, self._is_line_new = callbacks if is_first else (), False
        self._pending: PendingStep | None = None
        self._profiling, self._is_profiling = self.enter_context(contextlib.ExitStack()), False
        with processes.together():
            self.log = MetricsFiles(workdir.metrics_file, workdir.tensorboard, step) if is_first else MetricsLog()
        self.callback(self.log.close)
        self.log.last = processes.all_gather(self.log.last)[0]
        self.progress = Progress([program.stage for program in timetable.programs], step, timetable.stop, not is_first)
        self.callback(self.progress.close)
        self.say = self.progress.say

    def record(self, step: PendingStep | None = None) -> None:
        """Reads the metrics of the step before. Doing so one step late keeps the device busy."""
        pending, self._pending = self._pending, step
        if pending is None:
            return
        number, metrics = pending.number, {name: float(x) for name, x in jax.device_get(pending.metrics).items()}
        for name in ("loss", "gradient_norm", "parameter_norm"):
            if not math.isfinite(metrics[name]):
                raise DivergedError(f"The {name.replace('_', ' ')} is {metrics[name]} at step {number}.")
        rate = self.progress.advance(number, self._timetable.program(number).stage, pending.tokens, metrics["loss"])
        if self._timetable.is_due(number, self._config.log_every):
            self.write(number, metrics | {"tokens_per_second": round(rate, 1)})
            if not self._timetable.is_due(number, self._config.eval_every):  # or the evaluation is still to join it
                self.call_back()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self.log.write(step, values)
        self._is_line_new = True

    def call_back(self) -> None:
        is_new, self._is_line_new = self._is_line_new, False
        for listener in self._listeners if is_new else ():
            listener(dict(self.log.last))

    @contextlib.contextmanager
    def profiled(self, number: int, state: TrainState) -> Iterator[None]:
        """Around each step, which starts from `state`."""
        steps = self._config.profile_steps or 0
        first, last = steps if isinstance(steps, tuple) else (steps, steps)
        if first <= number <= last and not self._is_profiling:
            jax.block_until_ready(state)
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # a compilation in the background would fill the profile
            self._profiling.enter_context(jax.profiler.trace(self._workdir.tensorboard, profiler_options=options))
            self._is_profiling = True
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            yield
        if self._is_profiling and number == min(last, self._timetable.stop):
            self.record()  # which waits for the device
            self._profiling.close()
            self.say(f"The profile is in {self._workdir.tensorboard / 'plugins' / 'profile'}.")


class DivergedError(FloatingPointError):
    pass
