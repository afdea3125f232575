"""Reads and writes the global tokens' rows of a [batch, length, ...] array.

The barriers keep what computes the rows, or their gradient, out of the scatter. Fused into it, one row's softmax took
longer on an H200 than the whole band.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int


def read_rows(array: Array, indices: Int[Array, "batch globals"], axis: int = 1) -> Array:
    """As [batch, globals, ...], whichever `axis` has the tokens. An index outside the array gives zeros."""
    rows = array.at[_places(array, indices, axis)].get(mode="fill", fill_value=0, unique_indices=True)
    return lax.optimization_barrier(rows)


def write_rows(array: Array, indices: Int[Array, "batch globals"], values: Array, axis: int = 1) -> Array:
    """In place, if nothing else reads `array`."""
    values = lax.optimization_barrier(values.astype(array.dtype))
    return array.at[_places(array, indices, axis)].set(values, mode="drop", unique_indices=True)


def nan_if_out_of_range(indices: Int[Array, "batch globals"], length: int) -> Float[Array, " batch"]:
    return jnp.where(((indices < -1) | (indices >= length)).any(axis=1), jnp.float32(jnp.nan), jnp.float32(1))


def times_validity(array: Array, validity: Float[Array, " batch"] | None) -> Array:
    return array if validity is None else array * validity.astype(array.dtype)[:, None, None, None]


def has_stray_values(mask: Array) -> Bool[Array, " batch"]:
    return ((mask != 0) & (mask != 1)).any(axis=1)


@jax.custom_jvp
def nan_in_rows(array: Array, chosen: Bool[Array, " batch"]) -> Array:
    """Written in place, so the usual case of no such row moves no memory."""
    rows = jnp.arange(len(array))
    return array.at[jnp.where(chosen, rows, len(array) + rows)].set(jnp.nan, mode="drop", unique_indices=True)


nan_in_rows.defjvp(lambda arguments, tangents: (nan_in_rows(*arguments), tangents[0]))


def _places(array: Array, indices: Array, axis: int) -> tuple[Array | slice, ...]:
    # Each unused slot gets its own index past the end: distinct indices keep the scatters free of atomics.
    length = array.shape[axis]
    tokens = jnp.where((indices >= 0) & (indices < length), indices, length + jnp.arange(indices.shape[1]))
    return jnp.arange(len(array))[:, None], *[slice(None)] * (axis - 1), tokens
