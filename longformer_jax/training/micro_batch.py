"""Chooses how many rows a device takes at once, and whether to recompute, so that a step fits and compiles once."""

import math
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil

from longformer_jax.devices import cards, processes
from longformer_jax.devices.sharding import SEQUENCE
from longformer_jax.errors import UsageError
from longformer_jax.models.pretrained import Params
from longformer_jax.tasks.task import keeps_our
from longformer_jax.training.memory import estimate_memory, state_bytes
from longformer_jax.training.run.faults import memory_cures
from longformer_jax.training.step import Batch, StageProgram, encodes, per_row

_ROWS_TRIED = 4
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


def micro_batch_sizes(program: StageProgram, batch: Batch) -> list[int]:
    """The rows on a device to try, most first."""
    given, first = program.task.config.micro_batch_size, next(iter(batch.values()))
    rows, length = math.ceil(len(first) / program.row_parts), math.prod(first.shape[1:2])
    if program.task.needs_whole_batch:
        if len(first) % program.row_parts or (given or rows) < rows:
            raise UsageError(
                f"The task needs its whole batch of {len(first)} rows at once, on {program.row_parts} devices. "
                "Make the batch a multiple of those, and leave micro_batch_size unset."
            )
        return [rows]
    if given is not None:
        return [min(given, rows)]
    enough = _SMALL_TOKENS if program.device.is_cpu else _ENOUGH_TOKENS * program.mesh.shape[SEQUENCE]
    return [size for size in range(rows, 0, -1) if rows % size == 0 and (size == 1 or size * length <= enough)]


def check_rows_are_independent(program: StageProgram, params: Params) -> None:
    """A user's loss that couples rows without saying so would silently be another loss on micro-batches."""
    task = program.task
    if task.needs_whole_batch or encodes(task) or keeps_our(task, "build_model", "loss", "row_losses"):
        return
    if _couples_rows(StageProgram(task, program.stage, program.mesh, "chunked"), params):
        raise UsageError(
            "The task's loss for a row depends on the other rows, as with in-batch negatives, and micro-batches would "
            "change it. Set needs_whole_batch = True in the task."
        )


def _couples_rows(program: StageProgram, params: Params) -> bool:
    batch = {name: x[:_ROWS_TRIED] for name, x in program.batch(program.stage.first_step).items()}
    if (count := len(next(iter(batch.values())))) == 1:
        return False

    @cards.jit
    def losses(params: Params, batch: Batch, rows: np.ndarray) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(jax.random.key(0), count)[rows]
        model = program.adaptation.training_model(params)
        results = program.task.loss(model, {name: x[rows] for name, x in batch.items()}, keys)
        return per_row(results, len(rows))["loss"]

    def run(*rows: int) -> np.ndarray:
        return np.array(jax.device_get(losses(params, batch, np.array(rows))), np.float64)

    with jax.set_mesh(program.mesh):
        together, repeated = run(*range(count)), run(*[0] * count)
        try:
            alone = np.concatenate([run(row) for row in range(count)], axis=1)
        except (TypeError, ValueError, IndexError, ZeroDivisionError):  # it cannot even take one row
            return True
    # Another shape rounds differently. With the same shape, a row's loss stays exactly unless the others reach it.
    tolerance = 0.03 if np.allclose(together[:, 0], repeated[:, 0], rtol=1e-6, atol=0) else 1e-4
    return bool(np.isfinite(together).all()) and not np.allclose(together.sum(1), alone.sum(1), rtol=tolerance)


def fit_step(program: StageProgram, batch: Batch, device_bytes: int) -> FittedStep:
    """An estimate picks the size. Only if the compiled step then proves too large is another compiled."""

    def compiled(traced: jax.stages.Traced, rows: int) -> FittedStep:
        step = program.compile(traced)
        usage = step.memory_analysis()
        assert usage is not None
        outputs = usage.output_size_in_bytes - usage.alias_size_in_bytes
        memory = usage.argument_size_in_bytes + outputs + usage.temp_size_in_bytes
        return FittedStep(program, step, rows, max(processes.all_gather(memory)))  # all must choose the same size

    config, first = program.task.config, next(iter(batch.values()))
    sizes, length = micro_batch_sizes(program, batch), math.prod(first.shape[1:2])
    may_recompute = config.remat == "auto" and not program.remat
    budget, fixed = _USABLE_SHARE * min(processes.all_gather(device_bytes)), state_bytes(program)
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
        return fit_step(recomputing, batch, device_bytes)
    if program.task.needs_whole_batch:
        raise UsageError(
            f"The task needs its whole batch at once, which takes {needed / 1e9:.1f} GB, and the device has "
            f"{budget / 1e9:.1f} GB to spare. Try a smaller --config.stages.batch_size, "
            f"{memory_cures(config, 1, program.remat)}."
        )
    raise UsageError(
        f"One sequence of {length:,} tokens needs {needed / 1e9:.1f} GB, and the device has "
        f"{budget / 1e9:.1f} GB to spare. Try {memory_cures(config, rows_per_device=1, remat=program.remat)}."
    )
