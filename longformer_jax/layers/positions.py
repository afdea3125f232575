"""Rotary embeddings, and Transformer-XL's relative positions.

In the latter, score(i, j) = (q_i + u) . k_j + (q_i + v) . W_R R(i - j). The op computes the second term from the band's
projected distances.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from longformer_jax.attention.band import Band, by_dilation, take_heads
from longformer_jax.layers.dense import Linear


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
