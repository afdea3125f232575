"""Tile sizes. A computing thread takes 64 own rows, and the ring gets as many of its stages as shared memory holds."""

import dataclasses

from longformer_jax.attention.call import Operands, Settings
from longformer_jax.attention.tiles import Tiling, Tilings

# By head size. Those for 64 were the fastest on an H100.
TILINGS = {
    64: Tilings(forward=Tiling(256, 64, 10), queries=Tiling(192, 64, 7), keys=Tiling(192, 64, 7)),
    128: Tilings(forward=Tiling(128, 64, 4), queries=Tiling(128, 64, 3), keys=Tiling(128, 64, 3)),
}
RELATIVE_TILING = Tiling(128, 64, 3)  # all that fits beside the buffers for the shift
GLOBAL_TILING = Tiling(64, 64, 4)


def choose_tilings(settings: Settings, operands: Operands) -> Tilings:
    if operands.relative is not None:
        return Tilings(RELATIVE_TILING, RELATIVE_TILING, RELATIVE_TILING)
    usual = TILINGS[operands.query.shape[3]]
    if settings.score_mod is not None and settings.dropout_rate:  # with fewer threads, each has more registers
        usual = usual._replace(keys=dataclasses.replace(usual.keys, own=128))
    return settings.tilings or usual
