"""Chooses how many rows a device takes at once, from the compiled step's memory."""

import math
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from longformer_jax.errors import UsageError
from longformer_jax.training import processes
from longformer_jax.training.faults import memory_cures
from longformer_jax.training.step import Batch, StageProgram

# On a CPU, larger micro-batches than this only fall out of the cache.
_SMALL_TOKENS = 2048
# The rest is for fragmentation, evaluation and, on a CPU, the compiler.
_USABLE_SHARE = 0.9


class FittedStep(NamedTuple):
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


def fit_step(program: StageProgram, batch: Batch, device_bytes: int) -> FittedStep:
    def compiled(rows: int) -> FittedStep:
        step = program.compile(batch, rows)
        usage = step.memory_analysis()
        assert usage is not None
        outputs = usage.output_size_in_bytes - usage.alias_size_in_bytes
        memory = usage.argument_size_in_bytes + outputs + usage.temp_size_in_bytes
        return FittedStep(step, rows, max(processes.everyones(memory)))  # all must choose the same size

    config, first = program.task.config, next(iter(batch.values()))
    rows, length = math.ceil(len(first) / program.row_parts), math.prod(first.shape[1:2])
    if config.micro_batch_size is not None:
        return compiled(min(config.micro_batch_size, rows))

    budget = _USABLE_SHARE * min(processes.everyones(device_bytes))
    sizes = [size for size in range(rows, 0, -1) if rows % size == 0]
    # The first try is small: compiling for a real GPU times matmuls on buffers of their full size.
    small = next(size for size in sizes if size == 1 or size * length <= _SMALL_TOKENS)
    step = compiled(small)
    if program.device.is_cpu:
        sizes = sizes[sizes.index(small) :]

    # Compiling takes a while, so only sizes that the first try's memory per row predicts to fit are tried.
    state = program.abstract_state()
    arrays = jax.tree.leaves((state, state.params))  # with the gradients
    fixed = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
    per_row = max(0, step.memory - fixed) / small
    for size in sizes:
        if size == 1 or fixed + size * per_row <= budget:
            candidate = step if size == small else compiled(size)
            if candidate.memory <= budget:
                return candidate
    raise UsageError(
        f"One sequence of {length:,} tokens needs {candidate.memory / 1e9:.1f} GB, and the device has "
        f"{budget / 1e9:.1f} GB to spare. Try {memory_cures(config, rows_per_device=1)}."
    )
