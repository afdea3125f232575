"""Cuts the work into loop steps.

A dilated head attends within each of its interleaved subsequences, so a block is a run of queries from one
subsequence, and sizes here count tokens of that subsequence.
"""

import dataclasses
import math

from longformer_jax.attention.call import Operands, Settings
from longformer_jax.attention.device import target_device

# A CPU wants a step's scores in its cache. An accelerator wants enough work to hide the launches.
_SCORES_PER_STEP_ON_CPU = 700_000
_SCORES_PER_STEP_ON_ACCELERATOR = 2**25


@dataclasses.dataclass(frozen=True)
class Plan:
    """The loop over the heads that share one dilation."""

    heads: tuple[int, ...]
    dilation: int
    block: int  # queries in a block
    lead: int  # keys in a block's window before its first query
    window: int  # keys in a block's window
    step_shape: tuple[int, int, int]  # rows, heads and consecutive blocks in a step
    grid: tuple[int, int, int, int]  # steps along rows, heads, subsequences and blocks

    @property
    def steps(self) -> int:
        return math.prod(self.grid)


def make_plans(settings: Settings, operands: Operands, global_slots: int) -> list[Plan]:
    batch, queries = operands.query.shape[:2]
    keys = operands.key.shape[1]
    band = settings.band
    budget = _SCORES_PER_STEP_ON_CPU if target_device().is_cpu else _SCORES_PER_STEP_ON_ACCELERATOR
    plans = []
    for dilation, heads in band.heads_by_dilation().items():
        length = math.ceil(queries / dilation)
        block = _block_size(length, math.ceil(keys / dilation), band.slots)
        if settings.tilings is not None:
            block = settings.tilings.forward.own
        blocks = math.ceil(length / block)
        # No block needs a window that reaches past the ends of the keys.
        lead = min(band.left, (blocks - 1) * block + math.ceil(settings.query_start / dilation))
        trail = min(band.right, max(0, math.ceil((keys - settings.query_start) / dilation) - block))
        window = lead + block + trail

        room = max(1, budget // (block * (window + global_slots)))
        runs = math.ceil(blocks / room)
        step_blocks = math.ceil(blocks / runs)
        step_heads = _largest_divisor(len(heads), room // step_blocks)
        step_rows = _largest_divisor(batch, room // (step_blocks * step_heads))
        grid = (batch // step_rows, len(heads) // step_heads, min(dilation, queries), runs)
        plans.append(Plan(heads, dilation, block, lead, window, (step_rows, step_heads, step_blocks), grid))
    return plans


def _block_size(queries: int, keys: int, slots: int) -> int:
    """A block computes `block + slots - 1` keys for `slots` useful ones, but small matmuls are slow."""
    block = 32 if slots <= 65 else 64 if slots <= 257 else 128
    dense_is_cheaper = keys <= min(block + slots, 1024)
    return queries if queries <= block or dense_is_cheaper else block


def _largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, max(1, min(number, limit)) + 1) if number % size == 0)
