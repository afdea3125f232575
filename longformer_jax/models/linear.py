"""The models' dense layers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from longformer_jax.attention.matmul import einsum_to_float32
from longformer_jax.attention.sharding import gathered, sequence_parts


class Linear(nnx.Module):
    """Float32 weights, a matmul in `dtype`."""

    def __init__(self, inputs: int, outputs: int, *, use_bias: bool, spread: float, dtype: Any, rngs: nnx.Rngs) -> None:
        self.dtype = dtype
        self.kernel = nnx.Param(spread * jax.random.normal(rngs.params(), (inputs, outputs), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if use_bias else None

    def __call__(self, x: Array) -> Array:
        out = (_token_rows(x).astype(self.dtype) @ gathered(self.kernel[...].astype(self.dtype))).reshape(
            *x.shape[:-1], -1
        )
        return out if self.bias is None else out + self.bias[...].astype(self.dtype)


class HeadLinear(Linear):
    """With a float32 result, since bfloat16 logits would tie."""

    def __call__(self, x: Array) -> Array:
        out = einsum_to_float32("...i,io->...o", x, gathered(self.kernel[...].astype(self.dtype)))
        return out if self.bias is None else out + self.bias[...]


def vocabulary_logits(
    hidden: Float[Array, "batch length hidden"], table: Float[Array, "vocabulary hidden"], bias: Array, dtype: Any
) -> Float[Array, "batch length vocabulary"]:
    """A matmul in `dtype` with a float32 result."""
    logits = einsum_to_float32("...h,vh->...v", _token_rows(hidden), gathered(table.astype(dtype)))
    return logits.reshape(*hidden.shape[:2], -1) + bias


def _token_rows(x: Array) -> Array:
    """With the tokens on one axis, XLA's CPU back end computes a kernel's gradient up to 3 times faster.

    Rows that are split over devices cannot be laid end to end without gathering them.
    """
    return x if x.ndim == 3 and sequence_parts(x) > 1 else x.reshape(-1, x.shape[-1])
