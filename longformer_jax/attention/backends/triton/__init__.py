"""Fused Pallas kernels for NVIDIA cards from Ampere on, through the Triton back end."""

from longformer_jax.attention.backends.recompute import Passes
from longformer_jax.attention.backends.triton.backward import backward
from longformer_jax.attention.backends.triton.forward import forward
from longformer_jax.attention.backends.triton.tiling import choose_tilings as choose_tilings
from longformer_jax.attention.call import LOG2_E

PASSES = Passes(forward, backward, nats=1 / LOG2_E)
