"""How the kernels see their arrays.

Reshaped to [batch, length / d, d * heads, head_dim], a head of dilation d is d contiguous heads, here called lanes.
That moves no data, unless the length must first be padded to a multiple of 8 * d.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.call import HIDDEN, Settings, Tokens
from longformer_jax.attention.dropout import hash_keys, hash_queries
from longformer_jax.attention.mosaic.api import ROW_GROUP


class Side(NamedTuple):
    """The queries' or the keys' data."""

    matrices: Sequence[Array]  # each [batch, length, heads, head_dim]
    vectors: Mapping[str, Array]  # 32 bits for each token, each [batch or 1, heads or 1, length]

    @property
    def length(self) -> int:
        return self.matrices[0].shape[1]


class Lanes(NamedTuple):
    """A side as a kernel takes it, in global or in shared memory."""

    matrices: list[Any]  # each [batch, steps, lanes, head_dim]
    vectors: Any  # [batch, lanes, vectors, steps] as int32 and in the order of their names, or None


def query_side(settings: Settings, tokens: Tokens, matrices: Sequence[Array], **vectors: Array) -> Side:
    start, queries = settings.query_start, matrices[0].shape[1]
    i = start + jnp.arange(queries, dtype=jnp.int32)[None, None]
    if tokens.segments is not None:
        vectors["segment"] = tokens.segments[:, None, start : start + queries]
    if tokens.dropout_seeds is not None:
        vectors["hash"] = hash_queries(tokens.dropout_seeds[..., :1], tokens.position_offset + i)
    if _needs_positions(settings, tokens):
        vectors["position"] = i
    return Side(matrices, vectors)


def key_side(settings: Settings, tokens: Tokens, matrices: Sequence[Array]) -> Side:
    j = jnp.arange(matrices[0].shape[1], dtype=jnp.int32)[None]
    return Side(matrices, _key_vectors(settings, tokens, j, tokens.band_segments))


def global_key_side(settings: Settings, tokens: Tokens, matrices: Sequence[Array], tile: int) -> Side | None:
    """The global keys gathered into whole tiles, in which the unused slots are hidden."""
    if tokens.global_indices is None or tokens.segments is None:
        return None
    j = jnp.pad(tokens.global_indices, ((0, 0), (0, -tokens.global_indices.shape[1] % tile)), constant_values=-1)
    places = (jnp.arange(len(j))[:, None], jnp.maximum(j, 0))
    segments = jnp.where(j < 0, HIDDEN, tokens.segments[places])
    j = j if tokens.key_places is None else tokens.key_places[places]
    return Side([matrix[places] for matrix in matrices], _key_vectors(settings, tokens, j, segments))


def count_steps(length: int, stride: int) -> int:
    return -(-length // (stride * ROW_GROUP)) * ROW_GROUP


def to_lanes(side: Side, stride: int) -> Lanes:
    """Lane `residue * heads + head` holds the tokens `residue + stride * step` of that head."""
    batch, length, heads, head_dim = side.matrices[0].shape
    steps = count_steps(length, stride)

    def padded(array: Array, axis: int) -> Array:
        widths = [(0, steps * stride - length if n == axis else 0) for n in range(array.ndim)]
        return jnp.pad(array, widths) if steps * stride > length else array

    matrices = [padded(matrix, 1).reshape(batch, steps, stride * heads, head_dim) for matrix in side.matrices]
    if not side.vectors:
        return Lanes(matrices, None)
    words = [lax.bitcast_convert_type(side.vectors[name], jnp.int32) for name in sorted(side.vectors)]
    stacked = padded(jnp.stack([jnp.broadcast_to(word, (batch, heads, length)) for word in words], axis=2), 3)
    by_residue = jnp.moveaxis(stacked.reshape(batch, heads, len(words), steps, stride), 4, 1)
    return Lanes(matrices, by_residue.reshape(batch, stride * heads, len(words), steps))


def from_lanes(result: Array, stride: int, length: int) -> Array:
    """Takes a matrix to [batch, length, heads, head_dim], and a vector to [batch, length, heads]."""
    if result.ndim == 3:
        result = result.transpose(0, 2, 1)
    batch, steps, lanes, *rest = result.shape
    return result.reshape(batch, steps * stride, lanes // stride, *rest)[:, :length]


def join_heads(parts: Mapping[tuple[int, ...], Array]) -> Array:
    """Puts the results for each group of heads back in order."""
    runs = [
        (heads[run[0]], part[:, :, run[0] : run[-1] + 1])
        for heads, part in parts.items()
        for run in np.split(np.arange(len(heads)), 1 + np.flatnonzero(np.diff(heads) > 1))
    ]
    return jnp.concatenate([part for _, part in sorted(runs, key=lambda run: run[0])], axis=2)


def _key_vectors(settings: Settings, tokens: Tokens, j: Array, segments: Array | None) -> dict[str, Array]:
    vectors = {}
    if segments is not None:
        vectors["segment"] = segments[:, None]
    if tokens.dropout_seeds is not None:
        vectors["hash"] = hash_keys(tokens.dropout_seeds[..., 1:], tokens.position_offset + j[:, None])
    if _needs_positions(settings, tokens):
        vectors["position"] = j[:, None]
    return vectors


def _needs_positions(settings: Settings, tokens: Tokens) -> bool:
    """The band is causal by its shape. Only a global key can lie in a query's future."""
    return settings.band.causal and tokens.global_indices is not None
