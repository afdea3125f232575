"""Tile sizes. They spill no register and nearly fill the 227 KB of shared memory. None has been timed."""

from longformer_jax.attention.call import Operands, Settings
from longformer_jax.attention.tiles import Tiling, Tilings

# By head size. A computing thread takes 64 own rows.
TILINGS = {
    64: Tilings(forward=Tiling(192, 64, 8), queries=Tiling(192, 64, 8), keys=Tiling(128, 64, 8)),
    128: Tilings(forward=Tiling(128, 64, 4), queries=Tiling(128, 64, 3), keys=Tiling(128, 64, 2)),
}
GLOBAL_KEY_TILING = Tiling(64, 64, 3)


def choose_tilings(settings: Settings, operands: Operands) -> Tilings:
    return settings.tilings or TILINGS[operands.query.shape[3]]
