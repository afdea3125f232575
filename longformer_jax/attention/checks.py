"""Checks the op's array arguments. JAX would broadcast, clamp or truncate most of these mistakes silently."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from longformer_jax.attention.call import HIDDEN
from longformer_jax.errors import UsageError

PerToken = ArrayLike | Sequence[Any]  # [batch, length], also as the nested lists that a tokenizer gives

DTYPES = ("float32", "bfloat16", "float16")


def projections(query: ArrayLike, key: ArrayLike, value: ArrayLike) -> tuple[Array, Array, Array]:
    query, key, value = jnp.asarray(query), jnp.asarray(key), jnp.asarray(value)
    if query.ndim != 4 or query.shape[2] * query.shape[3] == 0:
        raise UsageError(f"query must have shape [batch, length, heads, head_dim], not {query.shape}.")
    if query.dtype.name not in DTYPES:
        raise UsageError(f"query has dtype {query.dtype}. Cast it to one of {', '.join(DTYPES)}.")
    for name, array in (("key", key), ("value", value)):
        batch, length, heads, head_dim = query.shape
        fits = array.ndim == 4 and array.shape[::3] == (batch, head_dim) and array.shape[2] > 0
        if not fits or array.shape[1] < length or heads % array.shape[2]:
            raise UsageError(
                f"{name} must have query's shape {query.shape}, or more tokens, or a number of heads that divides "
                f"{heads}, not {array.shape}."
            )
        if array.shape != key.shape:
            raise UsageError(f"value must have key's shape {key.shape}, not {array.shape}.")
        if array.dtype != query.dtype:
            raise UsageError(f"{name} is {array.dtype} and query is {query.dtype}. Cast them to one dtype.")
    return query, key, value


def bias(array: ArrayLike | None, full_shape: tuple[int, int, int, int]) -> Array | None:
    if array is None:
        return None
    array = jnp.asarray(array)
    batch, heads, length, slots = full_shape
    fits = array.ndim == 4 and all(size in (1, full) for size, full in zip(array.shape, full_shape, strict=True))
    if not fits or array.shape[3] != slots:
        raise UsageError(
            f"bias must have shape [{batch} or 1, {heads} or 1, {length} or 1, {slots}] "
            f"(batch, heads, length, left + right + 1), not {array.shape}."
        )
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise UsageError(f"bias is added to the scores, so it must be floating point, not {array.dtype}.")
    # Not every card can load 8-bit floats.
    return array.astype(jnp.float32) if array.dtype.itemsize == 1 else array


def sinks(array: ArrayLike | Sequence[float] | None, heads: int) -> Array | None:
    if array is None:
        return None
    if (array := jnp.asarray(array)).shape != (heads,):
        raise UsageError(f"sinks must have a logit for each of the query's heads, [{heads}], not {array.shape}.")
    return array.astype(jnp.float32)


def attention_mask(array: PerToken | None, shape: tuple[int, int]) -> Array | None:
    cure = "Use 1 for a real token and 0 for padding; global tokens go in global_indices or global_attention_mask."
    return None if array is None else _zeros_and_ones("attention_mask", array, shape, cure)


def global_attention_mask(array: PerToken, shape: tuple[int, int]) -> Array:
    cure = "Use 1 for a global token and 0 for any other; positions go in global_indices."
    return _zeros_and_ones("global_attention_mask", array, shape, cure)


def segment_ids(array: PerToken | None, shape: tuple[int, int]) -> Array | None:
    if array is None:
        return None
    ids = _per_token("segment_ids", array, shape)
    if jnp.issubdtype(ids.dtype, jnp.floating):
        raise UsageError(f"segment_ids must be integers, not {ids.dtype}.")
    values = concrete(array)
    if values is not None and values.size and not HIDDEN < int(values.min()) <= int(values.max()) < 2**31:
        raise UsageError("segment_ids must fit in 32 bits. Number the documents of each row from 0.")
    return ids


def global_indices(array: PerToken | None, shape: tuple[int, int]) -> Array | None:
    if array is None:
        return None
    batch, length = shape
    indices = jnp.asarray(array)
    if indices.ndim != 2 or len(indices) != batch:
        raise UsageError(f"global_indices must have shape [{batch}, globals], not {indices.shape}.")
    if indices.size == 0:
        return None
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise UsageError(f"global_indices must be integer positions, not {indices.dtype}.")
    values = concrete(array)
    if values is not None and (stray := values[(values < -1) | (values >= length)]).size:
        raise UsageError(f"global_indices holds {stray[0]}. Use positions below {length}, and -1 for an unused entry.")
    return indices.astype(jnp.int32)


def concrete(array: PerToken) -> np.ndarray | None:
    """The values, unless they are being traced."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(array))
    return None if traced else np.asarray(array)


def _zeros_and_ones(name: str, array: PerToken, shape: tuple[int, int], cure: str) -> Array:
    mask = _per_token(name, array, shape)
    values = concrete(array)
    if values is not None and (stray := values[(values != 0) & (values != 1)]).size:
        raise UsageError(f"{name} holds {stray[0]}. {cure}")
    return mask if values is None else mask.astype(bool)  # a traced one is checked when it runs


def _per_token(name: str, array: PerToken, shape: tuple[int, int]) -> Array:
    array = jnp.asarray(array)
    if array.shape != shape:
        raise UsageError(f"{name} must have shape [batch, length] = {shape}, not {array.shape}.")
    return array
