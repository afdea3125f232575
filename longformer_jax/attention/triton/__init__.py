"""Fused Pallas kernels for NVIDIA cards from Ampere on, through the Triton back end."""

from longformer_jax.attention.recompute import Passes
from longformer_jax.attention.triton.backward import backward
from longformer_jax.attention.triton.forward import forward
from longformer_jax.attention.triton.tiling import MAX_HEAD_DIM

PASSES = Passes(forward, backward)


def obstacle(head_dim: int, precision: str | None) -> str | None:
    """Why the kernels cannot take a call, if they cannot."""
    if head_dim > MAX_HEAD_DIM:
        return f"the Triton kernels take head sizes up to {MAX_HEAD_DIM}, not {head_dim}"
    if precision is not None and precision.isupper():
        return f"the Triton kernels take the precisions default, high and highest, not the algorithm {precision}"
    return None
