"""Matmuls with a float32 result."""

import jax.numpy as jnp
from jaxtyping import Array

from longformer_jax.attention.device import target_device


def einsum_to_float32(subscripts: str, left: Array, right: Array, precision: str | None = None) -> Array:
    """Multiplies in the dtype of `right`, and accumulates in float32."""
    left = left.astype(right.dtype)
    if target_device().is_cpu:
        # XLA's CPU back end lacks some of the mixed-precision products, and fails only when they run.
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)
