"""Dropout as a hash of (seed, i, j).

Any tile of the mask can be computed alone, so every back end draws the same mask and none stores it. A row's mask
depends on that row's key only, so it does not change with the micro-batch or the mesh.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Key, UInt32

from longformer_jax.errors import UsageError


def row_keys(key: Any, batch: int, name: str = "dropout_key") -> Key[Array, " batch"]:
    """One key per row. A part of a larger batch passes its slice of that batch's keys."""
    if getattr(key, "dtype", None) == jnp.uint32 and key.shape[-1:] == (2,):
        key = jax.random.wrap_key_data(key)
    is_key = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.shape not in ((), (batch,)):
        raise UsageError(f"{name} must be one key, such as jax.random.key(0), or one key per row ({batch}).")
    return key if key.shape else jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(batch))


def draw_seeds(keys: Key[Array, " batch"], count: int) -> UInt32[Array, "batch count 2"]:
    """Seeds for `count` independent masks in each row."""
    return jax.vmap(lambda key: jax.random.bits(key, (count, 2), jnp.uint32))(keys)


def keep_mask(seed_i: Array, seed_j: Array, i: Array, j: Array, rate: float) -> Array:
    """True where the pair (i, j) survives. The arguments broadcast."""
    # i and j are hashed apart: a flat index would overflow, and this leaves little work for each pair.
    return keep_pairs(hash_queries(seed_i, i), hash_keys(seed_j, j), rate)


def hash_queries(seed: Array, i: Array) -> Array:
    return _mix(_mix(i.astype(jnp.uint32)) ^ seed)


def hash_keys(seed: Array, j: Array) -> Array:
    return _mix(_mix(j.astype(jnp.uint32)) + seed)


def keep_pairs(query_hashes: Array, key_hashes: Array, rate: float) -> Array:
    bits = _fold((query_hashes ^ key_hashes) * np.uint32(0x9E3779B1), 15) * np.uint32(0x85EBCA6B)
    return bits >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def pair_mask(seeds: UInt32[Array, "batch heads 2"], offset: Array, i: Array, j: Array, rate: float) -> Array:
    """`keep_mask` for key indices i and j whose leading axes broadcast with [batch, heads]."""
    seeds = seeds.reshape(*seeds.shape[:2], *(1,) * (i.ndim - 2), 2)
    return keep_mask(seeds[..., 0], seeds[..., 1], offset + i, offset + j, rate)


def drop(values: Array, kept: Array | None) -> Array:
    return values if kept is None else jnp.where(kept, values, 0)


def _mix(bits: Array) -> Array:
    """A bijection of 32-bit words, with MurmurHash3's finishing constants."""
    bits = _fold(bits, 16) * np.uint32(0x85EBCA6B)
    bits = _fold(bits, 13) * np.uint32(0xC2B2AE35)
    return _fold(bits, 16)


def _fold(bits: Array, shift: int) -> Array:
    return bits ^ lax.shift_right_logical(bits, np.uint32(shift))
