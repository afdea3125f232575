"""How the kernels see their arrays.

Reshaped to [batch, length / d, d * heads, head_dim], a head of dilation d is d contiguous heads, here called lanes.
That moves no data, unless the length must first be padded to a multiple of 8 * d.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.backends.mosaic.api import ROW_GROUP, ROWS
from longformer_jax.attention.band import take_heads
from longformer_jax.attention.call import HIDDEN, PADDING, Settings, Tokens
from longformer_jax.attention.dropout import hash_keys, hash_queries
from longformer_jax.devices.sharding import read_rows


class Side(NamedTuple):
    """The queries' or the keys' data."""

    matrices: Sequence[Array]  # each [batch, length, heads, head_dim]
    vectors: Mapping[str, Array]  # 32-bit numbers for each token, each [batch or 1, heads or 1, count, length]

    @property
    def length(self) -> int:
        return self.matrices[0].shape[1]

    def only(self, heads: tuple[int, ...]) -> "Side":
        vectors = {name: x if x.shape[1] == 1 else take_heads(x, heads, 1) for name, x in self.vectors.items()}
        return Side([take_heads(matrix, heads, 2) for matrix in self.matrices], vectors)

    def real_tiles(self, stride: int) -> tuple[Array | int, Array | int]:
        """For each row, the start and stop of the tiles that hold more than padding."""
        tiles, size = count_tiles(self.length, stride), ROWS * stride
        if "segments" not in self.vectors:
            return 0, tiles
        is_real, tile = self.vectors["segments"][:, 0, 0] > HIDDEN, jnp.arange(self.length, dtype=jnp.int32) // size
        return jnp.where(is_real, tile, tiles).min(axis=1), jnp.where(is_real, tile + 1, 0).max(axis=1)


class Lanes(NamedTuple):
    """A side as a kernel takes it, in global or in shared memory."""

    matrices: list[Any]  # each [batch, steps, lanes, head_dim]
    vectors: dict[str, Any]  # each [batch or 1, lanes or residues, count, steps up to a whole tile]


def query_side(settings: Settings, tokens: Tokens, matrices: Sequence[Array], segments: Array | None) -> Side:
    """`segments` has an entry for each key."""
    start, queries = settings.query_start, matrices[0].shape[1]
    i = start + jnp.arange(queries, dtype=jnp.int32)[None]
    segments = None if segments is None else segments[:, start : start + queries]
    return Side(matrices, _vectors(settings, tokens, i, segments, tokens.terms.queries, is_query=True))


def key_side(settings: Settings, tokens: Tokens, matrices: Sequence[Array], segments: Array | None) -> Side:
    j = jnp.arange(matrices[0].shape[1], dtype=jnp.int32)[None]
    return Side(matrices, _vectors(settings, tokens, j, segments, tokens.terms.keys, is_query=False))


def global_keys(settings: Settings, tokens: Tokens, matrices: Sequence[Array]) -> Side:
    assert tokens.global_indices is not None
    j = _in_row_groups(tokens.global_indices)
    places = j if tokens.key_places is None else read_rows(tokens.key_places, j)
    terms = [read_rows(term, j) for term in tokens.terms.keys]
    vectors = _vectors(settings, tokens, places, _segments_at(tokens, j), terms, is_query=False)
    return Side([read_rows(matrix, j) for matrix in matrices], vectors)


def global_queries(settings: Settings, tokens: Tokens, matrices: Sequence[Array], **vectors: Array) -> Side:
    """`vectors` are those of all the queries."""
    assert tokens.global_queries is not None
    own = _in_row_groups(tokens.global_queries)
    i = jnp.where(own < 0, -1, own + settings.query_start)
    vectors = {name: jnp.moveaxis(read_rows(vector, own, axis=3), 1, 3) for name, vector in vectors.items()}
    terms = [read_rows(term, own) for term in tokens.terms.queries]
    vectors |= _vectors(settings, tokens, i, _segments_at(tokens, i), terms, is_query=True)
    return Side([read_rows(matrix, own) for matrix in matrices], vectors)


def with_vectors(side: Side, **vectors: Array) -> Side:
    return side._replace(vectors={**side.vectors, **vectors})


def with_segments(side: Side) -> Side:
    """They are what hides the steps past the end of a tile that is not whole."""
    if "segments" in side.vectors:
        return side
    return with_vectors(side, segments=jnp.zeros((1, 1, 1, side.length), jnp.int32))


def count_steps(length: int, stride: int) -> int:
    return -(-length // (stride * ROW_GROUP)) * ROW_GROUP


def count_tiles(length: int, stride: int) -> int:
    return -(-length // (stride * ROWS))


def to_lanes(side: Side, stride: int, *, is_own: bool) -> Lanes:
    """Lane `residue * heads + head` holds the tokens `residue + stride * step` of that head."""
    batch, length, heads, head_dim = side.matrices[0].shape
    steps, tiles = count_steps(length, stride), count_tiles(length, stride)
    matrices = [_padded(x, 1, steps * stride).reshape(batch, steps, stride * heads, head_dim) for x in side.matrices]
    vectors = {}
    for name, vector in side.vectors.items():
        if name.startswith("heads") and not is_own:  # both sides have them
            continue
        vector = _padded(vector, 3, tiles * ROWS * stride, PADDING if name == "segments" else 0)
        by_residue = jnp.moveaxis(vector.reshape(*vector.shape[:3], tiles * ROWS, stride), 4, 1)
        vectors[name] = by_residue.reshape(len(vector), -1, vector.shape[2], tiles * ROWS)
    if "segments" in vectors:
        vectors["segments"] = _with_ranges(vectors["segments"], PADDING if is_own else HIDDEN)
    return Lanes(matrices, vectors)


def matrix_from_lanes(result: Array, stride: int, length: int) -> Array:
    batch, steps, lanes, head_dim = result.shape
    return result.reshape(batch, steps * stride, lanes // stride, head_dim)[:, :length]


def vectors_from_lanes(result: Array, stride: int, length: int) -> Array:
    batch, lanes, count, steps = result.shape
    by_token = jnp.moveaxis(result.reshape(batch, stride, lanes // stride, count, steps), 1, 4)
    return by_token.reshape(batch, lanes // stride, count, steps * stride)[..., :length]


def _with_ranges(segments: Array, nothing: int) -> Array:
    """Adds a second vector, in which each tile starts with its lowest and its highest segment.

    What takes no part becomes `nothing`, which differs between the two sides, so that it matches nothing.
    """
    segments = jnp.where(segments > HIDDEN, segments, nothing)
    by_tile = segments.reshape(*segments.shape[:3], -1, ROWS)
    ranges = jnp.where(jnp.arange(ROWS) == 0, by_tile.min(axis=4, keepdims=True), by_tile.max(axis=4, keepdims=True))
    return jnp.concatenate([segments, ranges.reshape(segments.shape)], axis=2)


def _vectors(
    settings: Settings,
    tokens: Tokens,
    positions: Array,
    segments: Array | None,
    terms: Sequence[Array],
    *,
    is_query: bool,
) -> dict[str, Array]:
    vectors = {}
    if segments is not None:
        vectors["segments"] = segments[:, None]
    if (seeds := tokens.dropout_seeds) is not None:
        absolute = tokens.position_offset + positions[:, None]
        vectors["hashes"] = hash_queries(seeds[..., :1], absolute) if is_query else hash_keys(seeds[..., 1:], absolute)
    # The band is causal by its shape. Only with a global token can a key lie in a query's future.
    if settings.band.causal and tokens.global_indices is not None:
        vectors["positions"] = positions[:, None]
    for kind, own in (("heads", tokens.terms.heads), ("queries" if is_query else "keys", terms)):
        for number, term in enumerate(own):
            vectors[f"{kind} {number:03}"] = jnp.broadcast_to(
                term.swapaxes(1, 2), (*term.shape[::2], positions.shape[1])
            )
    return {name: vector[:, :, None] for name, vector in vectors.items()}


def _segments_at(tokens: Tokens, indices: Array) -> Array:
    assert tokens.segments is not None
    return jnp.where(indices < 0, PADDING, read_rows(tokens.segments, indices))


def _in_row_groups(indices: Array) -> Array:
    return _padded(indices, 1, count_steps(indices.shape[1], 1), -1)


def _padded(array: Array, axis: int, size: int, filler: int = 0) -> Array:
    widths = [(0, size - array.shape[axis] if n == axis else 0, 0) for n in range(array.ndim)]
    return lax.pad(array, jnp.asarray(filler, array.dtype), widths) if size > array.shape[axis] else array
