"""Dense layers, activations, layer norms and embedding tables."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from longformer_jax.devices.cards import einsum_to_float32, target_device
from longformer_jax.devices.sharding import gathered, require_automatic_axes, sequence_parts
from longformer_jax.errors import one_of
from longformer_jax.layers.config import BandedConfig

DType = str | type | np.dtype | None


class Linear(nnx.Module):
    """A matmul in `dtype`. The weights are float32, unless they were loaded for inference alone."""

    def __init__(
        self, inputs: int, outputs: int, *, use_bias: bool, spread: float, dtype: DType, rngs: nnx.Rngs
    ) -> None:
        self.dtype = jnp.dtype(dtype or "float32")
        self.kernel = nnx.Param(spread * jax.random.normal(rngs.params(), (inputs, outputs), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if use_bias else None

    def __call__(self, x: Array) -> Array:
        rows, kernel = _token_rows(x).astype(self.dtype), gathered(self.kernel[...].astype(self.dtype))
        if self.dtype == jnp.bfloat16 and target_device().is_cpu:  # its fast product has a float32 result
            out = einsum_to_float32("...i,io->...o", rows, kernel, is_plain=True)
        else:
            out = rows @ kernel
        out = out.reshape(*x.shape[:-1], -1)
        return (out if self.bias is None else out + self.bias[...].astype(out.dtype)).astype(self.dtype)


class HeadLinear(Linear):
    """With a float32 result, since bfloat16 logits would tie."""

    def __call__(self, x: Array) -> Array:
        out = einsum_to_float32("...i,io->...o", x, gathered(self.kernel[...].astype(self.dtype)))
        return out if self.bias is None else out + self.bias[...]


class LoRALinear(Linear):
    """A layer with a change of low rank to its kernel, while that is trained."""

    lora_a: nnx.Param
    lora_b: nnx.Param

    @classmethod
    def adapt(cls, layer: Any, a: Float[Array, "inputs rank"], b: Float[Array, "rank outputs"]) -> None:
        """In place, so that every module that holds the layer gets the change."""
        layer.__class__, layer.lora_a, layer.lora_b = cls, nnx.Param(a), nnx.Param(b)

    def __call__(self, x: Array) -> Array:
        a, b = (gathered(factor[...].astype(self.dtype)) for factor in (self.lora_a, self.lora_b))
        return super().__call__(x) + (_token_rows(x).astype(self.dtype) @ a @ b).reshape(*x.shape[:-1], -1)


def vocabulary_logits(
    hidden: Float[Array, "batch length hidden"], table: Float[Array, "vocabulary hidden"], bias: Array, dtype: DType
) -> Float[Array, "batch length vocabulary"]:
    """A matmul in `dtype` with a float32 result."""
    logits = einsum_to_float32("...h,vh->...v", _token_rows(hidden), gathered(table.astype(dtype)))
    return logits.reshape(*hidden.shape[:2], -1) + bias


def _token_rows(x: Array) -> Array:
    """With the tokens on one axis, XLA's CPU back end computes a kernel's gradient up to 3 times faster.

    Rows that are split over devices cannot be laid end to end without gathering them.
    """
    return x if x.ndim == 3 and sequence_parts(x) > 1 else x.reshape(-1, x.shape[-1])


def _gelu(x: Array) -> Array:
    """On a CPU, `jax.nn.gelu`'s erfc is several times slower, and XLA fills an array like `x` for each constant."""
    scaled = x * 0.5**0.5
    return (scaled + scaled * jax.lax.erf(scaled)) * 0.5**0.5


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


@functools.partial(jax.checkpoint, static_argnums=0)
def activate(name: str, x: Array) -> Array:
    """In float32, keeping only `x` for the backward pass."""
    return ACTIVATIONS[name](x.astype(jnp.float32)).astype(x.dtype)


def look_up(table: Array, ids: Array) -> Array:
    """An id out of range, which only a traced one can be, gives NaN."""
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


def look_up_tokens(table: Array, ids: Array, pad_token_id: int) -> Array:
    """Padding's row gets no gradient, as in transformers."""
    require_automatic_axes(ids)
    rows = look_up(gathered(table), ids).astype(jnp.float32)  # a frozen table may be bfloat16
    return jnp.where((ids == pad_token_id)[..., None], lax.stop_gradient(rows), rows)


def new_table(config: BandedConfig, rows: int, rngs: nnx.Rngs, size: int | None = None) -> nnx.Param:
    shape = (rows, size or config.hidden_size)
    return nnx.Param(config.initializer_range * jax.random.normal(rngs.params(), shape, jnp.float32))


def layer_norm(
    config: BandedConfig, rngs: nnx.Rngs, residual_dtype: DType = None, size: int | None = None, use_bias: bool = True
) -> nnx.LayerNorm:
    """It computes in float32. Rounding to bfloat16 loses more than a variance in one pass does."""
    dtype = named_dtype("residual_dtype", residual_dtype, ("float32", "bfloat16"))
    options = {"use_bias": use_bias, "use_fast_variance": dtype != "float32"}
    return nnx.LayerNorm(size or config.hidden_size, epsilon=config.layer_norm_eps, dtype=dtype, rngs=rngs, **options)  # type: ignore[arg-type]


def named_dtype(option: str, dtype: DType, choices: tuple[str, ...]) -> np.dtype:
    try:
        name = jnp.dtype(jnp.float32 if dtype is None else dtype).name
    except TypeError:
        name = str(dtype)
    one_of(option, name, choices)
    return jnp.dtype(name)
