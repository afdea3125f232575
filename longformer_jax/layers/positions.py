"""Rotary embeddings, MPNet's bias for distances, and Transformer-XL's relative positions.

In the last, score(i, j) = (q_i + u) . k_j + (q_i + v) . W_R R(i - j). The op computes the second term from the band's
projected distances.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from longformer_jax.attention.band import Band, by_dilation, take_heads
from longformer_jax.layers.dense import Linear

_FURTHEST = 128  # MPNet's last bucket holds every distance from here on


def sinusoids(distances: Integer[Array, " slots"], size: int) -> Float[Array, "slots size"]:
    """All the sines, then all the cosines."""
    angles = _angles(distances, size)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def rotate(
    x: Float[Array, "batch length heads head_dim"], positions: Integer[Array, "... length"], base: float
) -> Float[Array, "batch length heads head_dim"]:
    """Turns feature m together with feature m + head_dim / 2."""
    angles = _angles(positions, x.shape[-1], base)[..., None, :]
    sine, cosine = jnp.sin(angles), jnp.cos(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cosine - second * sine, second * cosine + first * sine], axis=-1).astype(x.dtype)


def _angles(positions: Array, size: int, base: float = 10_000.0) -> Array:
    """position * base ** (-2m / size), modulo a turn.

    In float32 that product is off by half a radian at position 5,000,000, which streaming reaches. Counted in
    2**-32 turns it wraps exactly, so two positions' angles differ by the same amount anywhere in a text.
    """
    unit = 2 * np.pi / 2**32
    frequencies = np.round(base ** (-np.arange(0, size, 2) / size) / unit).astype(np.uint32)
    phases = positions.astype(jnp.uint32)[..., None] * frequencies
    return phases.astype(jnp.int32).astype(jnp.float32) * unit


def project_distances(
    projection: Callable[[Array], Array], size: int, band: Band
) -> Float[Array, "heads slots head_dim"]:
    """W_R R(distance) for each head's slots, at the true distances under its dilation."""
    steps_back = jnp.arange(band.left, -band.right - 1, -1)

    def project(dilation: int, heads: tuple[int, ...]) -> Array:
        table = sinusoids(dilation * steps_back, size)
        if type(projection) is not Linear:  # a user's own module, which has to project for every head
            return take_heads(projection(table).reshape(len(table), len(band.dilation), -1).swapaxes(0, 1), heads, 0)
        per_head = projection.kernel[...].astype(projection.dtype).reshape(size, len(band.dilation), -1)
        return jnp.einsum("sf,fhd->hsd", table.astype(per_head.dtype), take_heads(per_head, heads, axis=1))

    return by_dilation(band, project, axis=0)


def distance_bias(table: Float[Array, "buckets heads"], offsets: Array) -> Float[Array, "..."]:
    """MPNet's bias for keys that lie `offsets` after their queries, with a last axis of heads.

    Each direction has a bucket for each distance below 8, and 8 more that widen geometrically.
    """
    signed = np.arange(-_FURTHEST, _FURTHEST + 1)
    size = np.abs(signed)
    buckets = np.where(size < 8, size, np.minimum(15, np.log2(np.maximum(size, 8) ** 2 / 64).astype(int) + 8))
    return table[buckets + 16 * (signed > 0)][jnp.clip(offsets, -_FURTHEST, _FURTHEST) + _FURTHEST]


def band_bias(table: Float[Array, "buckets heads"], band: Band) -> Float[Array, "1 heads 1 slots"]:
    offsets = np.outer(band.dilation, np.arange(-band.left, band.right + 1))
    return jnp.diagonal(distance_bias(table, jnp.asarray(offsets)), axis1=0, axis2=2).T[None, :, None]


def with_bias_to_globals(
    table: Float[Array, "buckets heads"], query: Array, key: Array, indices: Array, scale: float
) -> tuple[Array, Array]:
    """The op's bias does not reach global keys, so each gets one more feature: 1 in that key, the bias in a query."""
    places = jnp.arange(query.shape[1])[:, None]
    is_repeat = jnp.tril(indices[:, :, None] == indices[:, None, :], -1).any(axis=2)
    marks = ((indices[:, None] == places) & ~is_repeat[:, None])[:, :, None]
    biases = distance_bias(table, indices[:, None] - places).swapaxes(2, 3) / scale
    return (
        jnp.concatenate([query, biases.astype(query.dtype)], axis=3),
        jnp.concatenate([key, jnp.broadcast_to(marks, biases.shape).astype(key.dtype)], axis=3),
    )
