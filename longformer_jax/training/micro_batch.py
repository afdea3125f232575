"""Chooses how many rows a device takes at once, and whether to recompute, so that a step fits and compiles once."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from longformer_jax.attention.stretch import SEQUENCE
from longformer_jax.errors import UsageError
from longformer_jax.training import processes
from longformer_jax.training.faults import memory_cures
from longformer_jax.training.memory import estimate_memory, state_bytes
from longformer_jax.training.step import Batch, StageProgram

# On a CPU, larger micro-batches than this only fall out of the cache.
_SMALL_TOKENS = 2048
# On a card, adding up the gradients of micro-batches this large takes under a hundredth of their time.
_ENOUGH_TOKENS = 65_536
# An estimate may be this many times the real figure. Within that, compiling decides whether to recompute.
_DOUBT = 1.5
# The rest is for fragmentation, evaluation and, on a CPU, the compiler.
_USABLE_SHARE = 0.9


class FittedStep(NamedTuple):
    program: StageProgram
    run: jax.stages.Compiled
    rows_per_device: int
    memory: int  # bytes on each device


def device_memory(device: jax.Device) -> int:
    """What JAX may use. It is a total, not what is free now, so that a resumed run chooses the same."""
    statistics = device.memory_stats() or {}
    if statistics.get("bytes_limit"):
        return statistics["bytes_limit"]
    total = psutil.virtual_memory().total
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdigit():
        total = min(total, int(limit))
    return total // jax.local_device_count()


def fit_step(
    program: StageProgram,
    batch: Batch,
    device_bytes: int,
    before_compiling: Callable[[jax.stages.Traced], object] = lambda _: None,
) -> FittedStep:
    """An estimate picks the size. Only if the compiled step then proves too large is another compiled."""

    def compiled(traced: jax.stages.Traced, rows: int) -> FittedStep:
        before_compiling(traced)
        step = program.compile(traced)
        usage = step.memory_analysis()
        assert usage is not None
        outputs = usage.output_size_in_bytes - usage.alias_size_in_bytes
        memory = usage.argument_size_in_bytes + outputs + usage.temp_size_in_bytes
        return FittedStep(program, step, rows, max(processes.everyones(memory)))  # all must choose the same size

    config, first = program.task.config, next(iter(batch.values()))
    rows, length = math.ceil(len(first) / program.row_parts), math.prod(first.shape[1:2])
    may_recompute = config.remat == "auto" and not program.remat
    if config.micro_batch_size is None:
        enough = _SMALL_TOKENS if program.device.is_cpu else _ENOUGH_TOKENS * program.mesh.shape[SEQUENCE]
        sizes = [size for size in range(rows, 0, -1) if rows % size == 0 and (size == 1 or size * length <= enough)]
    else:
        sizes = [min(config.micro_batch_size, rows)]

    budget, fixed = _USABLE_SHARE * min(processes.everyones(device_bytes)), state_bytes(program)
    while True:
        traced = program.trace(batch, sizes[0])
        needed, is_last = estimate_memory(program, traced), len(sizes) == 1
        if needed <= budget or (is_last and (not may_recompute or needed <= _DOUBT * budget)):
            step = compiled(traced, sizes[0])
            needed = step.memory
            if needed <= budget or (config.micro_batch_size is not None and not may_recompute):
                return step
        if is_last:
            break
        per_row = max(0, needed - fixed) / sizes[0]
        sizes = [size for size in sizes[1:] if size == 1 or fixed + size * per_row <= budget]
    if may_recompute:
        recomputing = StageProgram(program.task, program.stage, program.mesh, program.implementation, remat=True)
        return fit_step(recomputing, batch, device_bytes, before_compiling)
    raise UsageError(
        f"One sequence of {length:,} tokens needs {needed / 1e9:.1f} GB, and the device has "
        f"{budget / 1e9:.1f} GB to spare. Try {memory_cures(config, rows_per_device=1, remat=program.remat)}."
    )
