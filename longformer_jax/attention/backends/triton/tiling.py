"""Tile sizes for each kind of card.

Each is the largest of `python -m benchmarks memory.kernels --candidates` that spills no register and leaves room for
two blocks on a multiprocessor, with every other feature turned on. Only the H100's were timed.
"""

import dataclasses
import re

from jax.experimental import pallas as pl

from longformer_jax.attention.call import Operands, Settings
from longformer_jax.attention.tiles import Tiling, Tilings
from longformer_jax.devices.cards import Device, target_device

SMALLEST_TILE = 16  # of a tensor-core matmul, along every axis

_DEEP = Tiling(64, 64, stages=3)
_64X64, _64X32, _64X16, _32X32, _32X16, _16X16 = (
    Tiling(own, other, stages=2) for own, other in ((64, 64), (64, 32), (64, 16), (32, 32), (32, 16), (16, 16))
)

# By (bytes in a number, head size): the forward, query and key kernels' tiles, without a bias or a score function
# and then with one.
_TILINGS = {
    "l4": {
        (2, 64): ((_DEEP, _DEEP, _64X64), (_64X64, _64X32, _64X16)),
        (2, 128): ((_64X32, _64X16, _64X16), (_64X32, _32X32, _32X32)),
        (4, 64): ((_64X64, _64X32, _64X16), (_64X32, _64X16, _32X32)),
        (4, 128): ((_32X16, _32X16, _32X16), (_32X16, _16X16, _32X16)),
    },
    "a100": {
        (2, 64): ((_DEEP, _DEEP, _DEEP), (_64X64, _64X32, _64X16)),
        (2, 128): ((_64X64, _64X32, _64X32), (_64X32, _32X32, _32X32)),
        (4, 64): ((_64X64, _64X32, _32X32), (_64X64, _64X16, _32X32)),
        (4, 128): ((_64X32, _32X32, _32X16), (_64X16, _32X16, _32X16)),
    },
    "h100": {
        (2, 64): ((_DEEP, _DEEP, _DEEP), (_64X64, _64X64, _64X32)),
        (2, 128): ((_64X64, _64X64, _64X32), (_64X32, _64X32, _64X32)),
        (4, 64): ((_64X64, _64X32, _64X32), (_64X64, _64X16, _64X32)),
        (4, 128): ((_64X32, _32X32, _32X32), (_64X16, _16X16, _32X16)),
    },
    "b200": {
        (2, 64): ((_DEEP, _DEEP, _DEEP), (_64X64, _64X64, _64X64)),
        (2, 128): ((_64X64, _64X64, _64X32), (_64X32, _64X32, _64X32)),
        (4, 64): ((_64X64, _64X64, _64X32), (_64X64, _64X32, _64X32)),
        (4, 128): ((_64X32, _32X32, _32X32), (_64X32, _32X32, _32X16)),
    },
}


def padded_size(size: int) -> int:
    return max(SMALLEST_TILE, pl.next_power_of_2(size))


def choose_tilings(settings: Settings, operands: Operands) -> Tilings:
    if settings.tilings is not None:
        return settings.tilings
    _, queries, _, head_dim = operands.query.shape
    sizes = (operands.query.dtype.itemsize, 64 if head_dim <= 64 else 128)
    tilings = _TILINGS[_most_like(target_device())][sizes][operands.bias is not None or settings.score_mod is not None]
    widest = 32 if settings.band.slots <= 33 else 64
    forward, *backward = (dataclasses.replace(tiling, other=min(tiling.other, widest)) for tiling in tilings)
    return Tilings(dataclasses.replace(forward, own=min(forward.own, padded_size(queries))), *backward)


def _most_like(device: Device) -> str:
    """Any other card gets the L4's sizes, since no card has less shared memory."""
    if device.is_hopper:
        return "h100"
    if device.capability is not None:
        return "b200" if device.capability[0] == 10 else "a100" if device.capability == (8, 0) else "l4"
    if re.search(r"\bG?B[123]00\b", device.kind):
        return "b200"
    return "a100" if re.search(r"\bA(100|800|30)\b", device.kind) else "l4"
