"""Matmuls with a float32 result."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from longformer_jax.attention.device import target_device


def einsum_to_float32(subscripts: str, left: Array, right: Array, precision: str | None = None) -> Array:
    """Multiplies in the dtype of `right`, and accumulates in float32."""
    left = left.astype(right.dtype)
    if target_device().is_cpu:
        # XLA's CPU back end lacks some of the mixed-precision products, and fails only when they run.
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    # Gradients would underflow in float16.
    return (_bfloat16_einsum if right.dtype == jnp.bfloat16 else _einsum)(subscripts, precision, left, right)


def _einsum(subscripts: str, precision: str | None, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


_bfloat16_einsum = jax.custom_jvp(_einsum, nondiff_argnums=(0, 1))


@_bfloat16_einsum.defjvp
def _(
    subscripts: str, precision: str | None, factors: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The result's gradient is float32, and left so it would make the backward matmuls float32 too."""
    einsum = functools.partial(jnp.einsum, subscripts, precision=precision)
    tangent = einsum(tangents[0], factors[1]) + einsum(factors[0], tangents[1])
    return _bfloat16_einsum(subscripts, precision, *factors), tangent.astype(jnp.float32)
