"""Tile sizes."""

from jax.experimental import pallas as pl

from longformer_jax.attention.call import Operands, Settings
from longformer_jax.attention.tiles import Tiling, Tilings

SMALLEST_TILE = 16  # of a tensor-core matmul, along every axis


def padded_size(size: int) -> int:
    return max(SMALLEST_TILE, pl.next_power_of_2(size))


def choose_tilings(settings: Settings, operands: Operands) -> Tilings:
    if settings.tilings:
        return settings.tilings
    band = settings.band
    _, queries, _, head_dim = operands.query.shape
    row_bytes = padded_size(head_dim) * operands.query.dtype.itemsize

    def one(backward):
        own = 32 if backward and row_bytes > 256 else 64
        other = 32 if row_bytes > 256 or (backward and row_bytes > 128) or band.slots <= 33 else 64
        if not backward:
            own = min(own, padded_size(queries))
        return Tiling(own, other, stages=3 if row_bytes <= 128 and operands.bias is None else 2)

    return Tilings(one(False), one(True), one(True))
