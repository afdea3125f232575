"""Sinusoids of positions: Transformer-XL's table of distances, and rotary embeddings."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer


def sinusoids(distances: Integer[Array, " slots"], size: int) -> Float[Array, "slots size"]:
    """All the sines, then all the cosines."""
    angles = _angles(distances, size)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def rotate(
    x: Float[Array, "batch length heads head_dim"], positions: Integer[Array, "... length"]
) -> Float[Array, "batch length heads head_dim"]:
    """Turns feature m together with feature m + head_dim / 2."""
    angles = _angles(positions, x.shape[-1])[..., None, :]
    sine, cosine = jnp.sin(angles), jnp.cos(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cosine - second * sine, second * cosine + first * sine], axis=-1).astype(x.dtype)


def _angles(positions: Array, size: int) -> Array:
    """position * 10000 ** (-2m / size), modulo a turn.

    In float32 that product is off by half a radian at position 5,000,000, which streaming reaches. Counted in
    2**-32 turns it wraps exactly, so two positions' angles differ by the same amount anywhere in a text.
    """
    unit = 2 * np.pi / 2**32
    frequencies = np.round(10000.0 ** (-np.arange(0, size, 2) / size) / unit).astype(np.uint32)
    phases = positions.astype(jnp.uint32)[..., None] * frequencies
    return phases.astype(jnp.int32).astype(jnp.float32) * unit
