"""Transformer-XL's relative positions.

score(i, j) = (q_i + u) . k_j + (q_i + v) . W_R R(i - j). The op computes the second term from the band's projected
distances.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from longformer_jax.attention.band import Band
from longformer_jax.attention.heads import by_dilation, take_heads
from longformer_jax.models.positions import sinusoids


def project_distances(kernel: Float[Array, "hidden hidden"], band: Band) -> Float[Array, "heads slots head_dim"]:
    """W_R R(distance) for each head's slots, at the true distances under its dilation."""
    per_head = kernel.reshape(len(kernel), len(band.dilation), -1)
    steps_back = jnp.arange(band.left, -band.right - 1, -1)

    def project(dilation: int, heads: tuple[int, ...]) -> Array:
        table = sinusoids(dilation * steps_back, len(kernel)).astype(kernel.dtype)
        return jnp.einsum("sf,fhd->hsd", table, take_heads(per_head, heads, axis=1))

    return by_dilation(band, project, axis=0)
