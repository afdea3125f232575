"""What the workers check and time."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from benchmarks.speed.attention import sections
from benchmarks.speed.attention.timing import Timer
from benchmarks.speed.attention.workload import Workload
from benchmarks.speed.gpu.workers import Figures, Job
from benchmarks.tools.steps import shipped_step
from longformer_jax.attention import backends
from longformer_jax.attention.selfcheck import trial
from longformer_jax.devices.cards import target_device
from longformer_jax.devices.mesh import arrange
from longformer_jax.models.pretrained import named_arrays
from longformer_jax.training.micro_batch import device_memory, fit_step

_OURS = ("mosaic", "triton")
_WINDOWED = ("FlashAttention-2", "FlexAttention", "tokamax")
_CALLS = {"mosaic": "mosaic_gpu", "triton": "gpu.triton"}  # in a compiled program
_TIMED_STEPS = 5


class Plan(NamedTuple):
    calls: dict[str, tuple[Workload, tuple[str, ...]]]  # with the contenders
    steps: dict[str, dict[str, Any]]  # the arguments of `shipped_step`
    commands: tuple[str, ...]  # the configs whose first step is timed


_PLAIN = Workload(batch=8, length=4096, heads=12, dtype="bfloat16")
FULL_SIZE = Plan(
    calls={
        "plain": (_PLAIN, (*_OURS, *_WINDOWED, "transformers")),
        "padding mask": (_PLAIN.but(masked=True), _OURS),
        "packed documents": (_PLAIN.but(document=1000), _OURS),
        "dropout": (_PLAIN.but(dropout=0.1), _OURS),
        "soft cap": (_PLAIN.but(scores="soft cap"), (*_OURS, "FlexAttention")),
        "ALiBi": (_PLAIN.but(scores="ALiBi"), (*_OURS, "FlexAttention")),
        "1 global token": (_PLAIN.but(global_tokens=1), _OURS),
        "64 global tokens": (_PLAIN.but(global_tokens=64), _OURS),
        "causal, window 4,096": (
            _PLAIN.but(batch=2, length=16384, window=4096, causal=True),
            (*_OURS, *_WINDOWED, "jax.nn cuDNN"),
        ),
    },
    steps={"MLM step": {"name": "mlm", "rows": 8}}
    | {f"enwik8 stage {stage}": {"name": "enwik8", "stage": stage} for stage in range(1, 6)},
    commands=("enwik8", "mlm", "classification"),
)


def of(plan: Plan) -> dict[str, Job]:
    jobs: dict[str, Job] = {f"check of {name}": functools.partial(_check, name) for name in _OURS}
    jobs |= {name: functools.partial(_call, name, *call) for name, call in plan.calls.items()}
    return jobs | {name: functools.partial(_step, **arguments) for name, arguments in plan.steps.items()}


def _check(name: str) -> Callable[[], Figures]:
    """On every feature, relative positions included."""
    obstacle = backends.named(name).obstacle(backends.Request(target_device(), "bfloat16", 64))
    result = {"skipped": obstacle} if obstacle else trial.try_calls(trial.every_feature(name))

    def report() -> Figures:
        if "status" in result:
            print(f"  {result['status']}: {result['detail']}", flush=True)
        return result

    return report


def _call(note: str, work: Workload, names: tuple[str, ...]) -> Callable[[], Figures]:
    timer = Timer(dtype=work.dtype, matmul_size=work.length, rounds=5, seconds_per_turn=0.02, deadline=math.inf)
    built = {
        passes: timer.build(note, [sections.entry(name, work.but(backward=backward)) for name in names])
        for passes, backward in (("forward", False), ("both passes", True))
    }

    def measure() -> Figures:
        return {passes: {result.name: result.as_json() for result in timer.time(own)} for passes, own in built.items()}

    return measure


def _step(name: str, **arguments: Any) -> Callable[[], Figures]:
    device = jax.local_devices()[0]
    program, batch = shipped_step(name, arrange([device]), **arguments)
    step = fit_step(program, batch, device_memory(device))
    state = step.program.first_state(named_arrays(step.program.draw_model()))

    def measure() -> Figures:
        own, times, rows = state, [], step.program.step_arguments(batch, step.rows_per_device)
        for _ in range(1 + _TIMED_STEPS):
            start = time.perf_counter()
            own, metrics = jax.block_until_ready(step.run(own, *rows))
            times.append(time.perf_counter() - start)
        if not math.isfinite(metrics["gradient_norm"]):
            raise FloatingPointError("its gradients are not finite")
        seconds, tokens = statistics.median(times[1:]), math.prod(next(iter(batch.values())).shape[:2])
        back_ends = [name for name, call in _CALLS.items() if call in (step.run.as_text() or "")] or ["chunked"]
        print(
            f"  {1000 * seconds:,.1f} ms, {tokens / seconds:,.0f} tokens a second, on {', '.join(back_ends)}",
            flush=True,
        )
        return {"milliseconds": 1000 * seconds, "hours": seconds * program.stage.steps / 3600, "back ends": back_ends}

    return measure
