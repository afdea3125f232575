"""Fused Pallas kernels for Hopper cards, through Mosaic GPU."""

from longformer_jax.attention.backends.mosaic.backward import attend_rows as attend_rows, backward
from longformer_jax.attention.backends.mosaic.forward import forward
from longformer_jax.attention.backends.mosaic.tiling import choose_tilings as choose_tilings
from longformer_jax.attention.backends.recompute import Passes
from longformer_jax.attention.call import LOG2_E

PASSES = Passes(forward, backward, nats=1 / LOG2_E)
