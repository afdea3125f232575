"""The models' dense layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array


class Linear(nnx.Module):
    """Float32 weights, a matmul in `dtype`."""

    def __init__(self, inputs: int, outputs: int, *, use_bias: bool, spread: float, dtype: Any, rngs: nnx.Rngs) -> None:
        self.dtype = dtype
        self.kernel = nnx.Param(spread * jax.random.normal(rngs.params(), (inputs, outputs), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if use_bias else None

    def __call__(self, x: Array) -> Array:
        # With the tokens on one axis, XLA's CPU back end computes the kernel's gradient up to 3 times faster.
        out = x.reshape(-1, x.shape[-1]).astype(self.dtype) @ self.kernel[...].astype(self.dtype)
        out = out.reshape(*x.shape[:-1], -1)
        return out if self.bias is None else out + self.bias[...].astype(self.dtype)
