"""Compiles each of a run's steps once: the first at the start, and later buckets and stages while it trains."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from longformer_jax.attention.backends import UnsupportedCallError
from longformer_jax.devices import processes
from longformer_jax.errors import UsageError
from longformer_jax.files import write_json
from longformer_jax.selfcheck.kernel_check import KernelCheck
from longformer_jax.training.config import last_step
from longformer_jax.training.micro_batch import FittedStep, device_memory, fit_step
from longformer_jax.training.step import Batch, StageProgram

_FALLBACKS = {"mosaic": "triton", "triton": "chunked"}


class StepCompiler:
    def __init__(self, programs: list[StageProgram], stop: int, record: Path, say: Callable[[str], None]) -> None:
        self.programs, self.stop, self.record, self.say = programs, stop, record, say
        self._check, self._fallback, self._is_first = KernelCheck(), "", True
        self._in_use: dict[Any, FittedStep] = {}
        self._ahead: dict[Any, Future[FittedStep | None]] = {}
        self._background = ThreadPoolExecutor(1, "compile")
        self._one_at_a_time = threading.Lock()

    @property
    def checks_kernels(self) -> bool:
        return self._check.environment is not None

    def as_checked(self, program: StageProgram) -> StageProgram:
        """On the back end that the run has fallen back to, if it has."""
        if self._fallback in ("", program.implementation):
            return program
        return StageProgram(program.task, program.stage, program.mesh, self._fallback)

    def in_use(self, program: StageProgram, batch: Batch) -> FittedStep | None:
        """The step for this batch, if `wait_for` has given it before."""
        return self._in_use.get(_key(program, batch))

    def wait_for(self, program: StageProgram, batch: Batch, number: int) -> FittedStep:
        """`number` is the step that the batch is for."""
        key, shape = _key(program, batch), " x ".join(f"{n:,}" for n in next(iter(batch.values())).shape[:2])
        stage, ahead = f"{self.programs.index(program) + 1} of {len(self.programs)}", self._ahead.pop(key, None)
        if ahead is None or not ahead.done():
            self.say(f"Waiting for the step to compile: stage {stage}, batches of {shape}.")
        # What failed in the background is tried again here, where the device is idle and an error is seen.
        step = None if ahead is None or ahead.cancel() or ahead.exception() else ahead.result()
        step = step or self._compile(program, batch, self.say)
        self._in_use = {other: x for other, x in self._in_use.items() if other[0] == key[0]} | {key: step}
        self.say(
            f"Stage {stage}: batches of {shape}, {step.rows_per_device} at a time on each device, "
            f"in {step.memory / 1e9:.2f} GB{', with remat' * step.program.remat}."
        )
        self._record(step)
        if self._is_first and processes.count() == 1:  # several must compile and agree in one order
            self._compile_ahead(number)
        self._is_first = False
        return step

    def close(self) -> None:
        self._background.shutdown(wait=False, cancel_futures=True)
        if any(future.running() for future in self._ahead.values()):
            self.say("Waiting for a compilation to end.")
        self._background.shutdown()
        self._check.close()

    def _compile_ahead(self, number: int) -> None:
        settings = dict(jax.config.values)

        def compile_step(program: StageProgram, batch: Batch) -> FittedStep | None:
            # A context such as `default_matmul_precision` holds in the caller's thread alone.
            return self._compile(program, batch, lambda _: None) if dict(jax.config.values) == settings else None

        for program in self.programs:
            first, stop = max(number, program.stage.first_step), min(self.stop, last_step(program.stage))
            for step in program.task.steps_to_compile(program.stage, first) if first < stop else ():
                if step < stop and step != number:
                    batch = program.batch(step)
                    if (key := _key(program, batch)) not in self._in_use | self._ahead:
                        self._ahead[key] = self._background.submit(compile_step, program, batch)

    def _compile(self, program: StageProgram, batch: Batch, say_waiting: Callable[[str], None]) -> FittedStep:
        """On kernels that have passed their check in every process."""
        memory = device_memory(program.mesh.local_devices[0])
        with self._one_at_a_time:
            while True:
                program = self.as_checked(program)
                try:
                    step = fit_step(program, batch, memory, self._check.begin)
                except UnsupportedCallError:
                    if self._fallback != "triton":
                        raise
                    self._fallback = "chunked"
                except Exception as error:  # a kernel that does not compile fails its check too
                    if isinstance(error, UsageError) or not self._fell_back(program, say_waiting):
                        raise
                else:
                    if not self._fell_back(program, say_waiting):
                        return step

    def _fell_back(self, program: StageProgram, say_waiting: Callable[[str], None]) -> bool:
        own = {name: f"{x.status}: {x.detail}" for name, x in self._check.failures(say_waiting).items()}
        if not (failures := [failure for found in processes.all_gather(own) for failure in found.items()]):
            return False
        name, why = max(failures)
        failure = f"The {name} attention back end failed its check ({why})."
        if program.task.config.implementation:
            raise UsageError(f"{failure} Leave implementation unset to use one that passes.")
        if self._fallback not in ("", name):
            raise UsageError(f"{failure} Pass build_model's implementation on to every attention call of the model.")
        self._fallback = _FALLBACKS[name]
        self.say(f"{failure} Attention uses the slower {self._fallback} back end.")
        return True

    def _record(self, step: FittedStep) -> None:
        if self.checks_kernels and processes.is_first():
            trials = {name: trial._asdict() for name, trial in dict(self._check.trials).items()}
            choice = {"implementation": step.program.implementation, "environment": self._check.environment}
            write_json(self.record, choice | {"trials": trials})


def _key(program: StageProgram, batch: Batch) -> tuple[int, tuple[Any, ...]]:
    return program.stage.first_step, tuple((name, array.shape, array.dtype) for name, array in batch.items())
