"""Fused Pallas kernels for NVIDIA cards from Ampere on, through the Triton back end."""

from longformer_jax.attention.recompute import Passes
from longformer_jax.attention.triton.backward import backward
from longformer_jax.attention.triton.forward import forward
from longformer_jax.attention.triton.tiling import choose_tilings as choose_tilings

PASSES = Passes(forward, backward)
