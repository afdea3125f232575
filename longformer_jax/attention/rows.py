"""Reads and writes the global tokens' rows of a [batch, length, ...] array."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def read_rows(array: Array, indices: Int[Array, "batch globals"]) -> Array:
    """An index outside the array gives zeros."""
    return array.at[_places(array, indices)].get(mode="fill", fill_value=0, unique_indices=True)


def write_rows(array: Array, indices: Int[Array, "batch globals"], values: Array) -> Array:
    return array.at[_places(array, indices)].set(values, mode="drop", unique_indices=True)


def nan_where_out_of_range(out: Array, indices: Int[Array, "batch globals"], length: int) -> Array:
    """A traced index cannot raise, and a global token must never be dropped silently."""
    out_of_range = ((indices < -1) | (indices >= length)).any(axis=1)
    return out * jnp.where(out_of_range, jnp.nan, 1).astype(out.dtype)[:, None, None, None]


def _places(array: Array, indices: Array) -> tuple[Array, Array]:
    # Each unused slot gets its own index past the end: distinct indices keep the scatters free of atomics.
    length = array.shape[1]
    unused = length + jnp.arange(indices.shape[1])
    return jnp.arange(len(array))[:, None], jnp.where((indices >= 0) & (indices < length), indices, unused)
