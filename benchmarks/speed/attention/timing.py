"""Builds contenders, checks their results, and only then times them, in turns."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.speed.attention.contenders import CannotRunError, Runner, on_gpu
from benchmarks.speed.attention.workload import Workload, WrongResultError
from longformer_jax.attention.selfcheck import gate
from longformer_jax.errors import first_line


class Entry(NamedTuple):
    name: str
    work: Workload
    build: Callable[[Workload], Runner]
    note: str = ""  # what sets it apart from the other entries of that name


@dataclasses.dataclass
class Result:
    section: str
    name: str
    note: str
    work: Workload
    skipped: str | None = None
    wrong: str | None = None
    milliseconds: float | None = None
    tflops: float | None = None  # of useful work
    matmul_tflops: float | None = None  # measured in the same turns
    total_bytes: int | None = None
    scratch_bytes: int | None = None

    @property
    def matmul_share(self) -> float | None:
        return self.tflops and self.matmul_tflops and self.tflops / self.matmul_tflops

    def __str__(self) -> str:
        passes = "both passes" if self.work.backward else "forward"
        label = f"  {self.name:16}{self.note:34}{passes:12}"
        if self.milliseconds is None:
            return label + (f"WRONG: {self.wrong}" if self.wrong else f"skipped: {self.skipped}")
        memory = "" if self.total_bytes is None else f"{self.total_bytes / 1e6:9,.0f} MB"
        return (
            f"{label}{self.milliseconds:10,.3f} ms{self.tflops:9.3g} TFLOP/s {self.matmul_share:4.0%} of matmul{memory}"
        )

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"matmul_share": self.matmul_share}


class Timer:
    def __init__(self, *, dtype: str, matmul_size: int, rounds: int, seconds_per_turn: float, deadline: float) -> None:
        self.rounds, self.seconds_per_turn, self.deadline = rounds, seconds_per_turn, deadline
        self.results: list[Result] = []
        # Random, because a card multiplies constants with less power and so at a higher clock.
        matrix, multiply = jax.random.normal(jax.random.key(0), (matmul_size,) * 2, dtype), jax.jit(jnp.matmul)
        multiply(matrix, matrix).block_until_ready()  # compiles it
        self._matmul = Runner(lambda: multiply(matrix, matrix), jax.block_until_ready, list)
        self._matmul_flops = 2 * matmul_size**3

    def compare(self, section: str, entries: list[Entry]) -> list[Result]:
        return self.time(self.build(section, entries))

    def build(self, section: str, entries: list[Entry]) -> list[tuple[Result, Runner | None]]:
        results = [Result(section, entry.name, entry.note, entry.work) for entry in entries]
        return [(result, self._checked(entry, result)) for entry, result in zip(entries, results, strict=True)]

    def time(self, built: list[tuple[Result, Runner | None]]) -> list[Result]:
        """The entries take turns, so that a slow spell of the machine falls on all alike."""
        results = [result for result, _ in built]
        running = [(result, runner) for result, runner in built if runner is not None]
        if running:
            matmul_seconds, *times = self._median_seconds([self._matmul, *(runner for _, runner in running)])
            for (result, runner), seconds in zip(running, times, strict=True):
                result.milliseconds, result.tflops = 1000 * seconds, result.work.useful_flops / seconds / 1e12
                result.matmul_tflops = self._matmul_flops / matmul_seconds / 1e12
                result.total_bytes, result.scratch_bytes = runner.total_bytes, runner.scratch_bytes
        print(*results, sep="\n", flush=True)
        self.results += results
        return results

    def _checked(self, entry: Entry, result: Result) -> Runner | None:
        try:
            if time.monotonic() > self.deadline:
                raise CannotRunError("the time limit was reached; raise --minutes")
            with gate.on_trial():  # this is a stricter check than the op's own
                runner = entry.build(entry.work)
                entry.work.check(runner.probe())
        except WrongResultError as error:
            result.wrong = str(error)
        except ModuleNotFoundError as error:
            result.skipped = f"{error.name} is not installed; the benchmark extra has it"
        except Exception as error:  # the peers refuse a call in many ways
            result.skipped = first_line(error)
        else:
            return runner
        return None

    def _median_seconds(self, runners: list[Runner]) -> list[float]:
        times: list[list[float]] = [[] for _ in runners]
        for number in range(self.rounds):
            for runner, own in zip(runners, times, strict=True):
                has_had_its_time = sum(own) > 2 * self.rounds * self.seconds_per_turn
                if number == 0 or not (has_had_its_time or time.monotonic() > self.deadline):
                    own.append(self._turn(runner))
        return [statistics.median(own) for own in times]

    def _turn(self, runner: Runner) -> float:
        if not on_gpu():
            time.sleep(min(0.05, self.seconds_per_turn))  # lets the other library's threads stop spinning
        first = _seconds_per_call(runner, 1)
        calls = math.floor(self.seconds_per_turn / first)
        if not calls:
            return first
        # On a card, calls are queued back to back so that launching one hides behind the one before.
        if on_gpu():
            return _seconds_per_call(runner, min(calls, 50))
        return statistics.median(_seconds_per_call(runner, 1) for _ in range(calls))


def _seconds_per_call(runner: Runner, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        pending = runner.start()
    runner.wait(pending)
    return (time.perf_counter() - start) / calls
