"""Fused Pallas kernels for Hopper cards, through Mosaic GPU."""

from longformer_jax.attention.mosaic.backward import backward
from longformer_jax.attention.mosaic.forward import forward
from longformer_jax.attention.mosaic.projected_rows import attend_rows as attend_rows
from longformer_jax.attention.mosaic.tiling import choose_tilings as choose_tilings
from longformer_jax.attention.recompute import Passes

PASSES = Passes(forward, backward)
