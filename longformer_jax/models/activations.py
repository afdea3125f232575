"""The feed-forward activations, by transformers' names."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


def _gelu(x: Array) -> Array:
    """`jax.nn.gelu` goes through erfc, which is several times slower on a CPU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


@functools.partial(jax.checkpoint, static_argnums=0)
def activate(name: str, x: Array) -> Array:
    """In float32, keeping only `x` for the backward pass."""
    return ACTIVATIONS[name](x.astype(jnp.float32)).astype(x.dtype)
