"""Compiles each of a run's steps once: the first at the start, and later buckets and stages while it trains."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from longformer_jax.attention.selfcheck import gate
from longformer_jax.devices import processes
from longformer_jax.training.config import last_step
from longformer_jax.training.micro_batch import FittedStep, device_memory, fit_step, micro_batch_sizes
from longformer_jax.training.step import Batch, StageProgram

Key = tuple[int, Hashable]  # a stage's first step, and a batch's shapes


class StepCompiler:
    def __init__(self, programs: list[StageProgram], stop: int, say: Callable[[str], None]) -> None:
        self.programs, self.stop, self.say, self._is_first = programs, stop, say, True
        self._in_use: dict[Key, FittedStep] = {}
        self._ahead: dict[Key, Future[FittedStep | None]] = {}
        self._background = ThreadPoolExecutor(1, "compile")
        self._one_at_a_time = threading.Lock()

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
        step = step or self._compile(program, batch)
        self._in_use = {other: x for other, x in self._in_use.items() if other[0] == key[0]} | {key: step}
        self.say(
            f"Stage {stage}: batches of {shape}, {step.rows_per_device} at a time on each device, "
            f"in {step.memory / 1e9:.2f} GB{', with remat' * step.program.remat}."
        )
        if "document_starts" in batch and len(batch["document_starts"]) < program.row_parts:
            self.say("These packed rows are fewer than the devices. A new run with data.pack=False may be faster.")
        if self._is_first and processes.count() == 1:  # several must compile and agree in one order
            self._compile_ahead(number)
        self._is_first = False
        return step

    def close(self) -> None:
        self._background.shutdown(wait=False, cancel_futures=True)
        if any(future.running() for future in self._ahead.values()):
            self.say("Waiting for a compilation to end.")
        self._background.shutdown()

    def _compile_ahead(self, number: int) -> None:
        settings = dict(jax.config.values)

        def compile_step(program: StageProgram, batch: Batch) -> FittedStep | None:
            # A context such as `default_matmul_precision` holds in the caller's thread alone.
            return self._compile(program, batch) if dict(jax.config.values) == settings else None

        for program in self.programs:
            first, stop = max(number, program.stage.first_step), min(self.stop, last_step(program.stage))
            for step in program.task.steps_to_compile(program.stage, first) if first < stop else ():
                if step < stop and step != number:
                    batch = program.batch(step)
                    if (key := _key(program, batch)) not in self._in_use | self._ahead:
                        self._ahead[key] = self._background.submit(compile_step, program, batch)

    def _compile(self, program: StageProgram, batch: Batch) -> FittedStep:
        with self._one_at_a_time:
            if processes.count() > 1:  # all must run the same kernels, and tracing is what tries them
                while True:
                    with processes.together():
                        program.trace(batch, micro_batch_sizes(program, batch)[0])
                    if not gate.share_failures():
                        break
            return fit_step(program, batch, device_memory(program.mesh.local_devices[0]))


def _key(program: StageProgram, batch: Batch) -> Key:
    return program.stage.first_step, tuple((name, array.shape, array.dtype) for name, array in batch.items())
