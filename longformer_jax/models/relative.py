"""Transformer-XL's relative positions, as a band bias.

score(i, j) = (q_i + u) . k_j + (q_i + v) . W_R R(i - j). The second term is one matmul of the queries with the
band's projected distances.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands
from longformer_jax.attention.matmul import einsum_to_float32
from longformer_jax.attention.recompute import KEEP_ATTENTION_RESULTS
from longformer_jax.models.positions import sinusoids

# A sequence's bias above this size is built a head at a time. In the paper's last stage it is 6 GB.
_WHOLE_BIAS_BYTES = 2**28


def project_distances(kernel: Float[Array, "hidden hidden"], band: Band) -> Float[Array, "heads slots head_dim"]:
    """W_R R(distance) for each head's slots, at the true distances under its dilation."""
    per_head = kernel.reshape(len(kernel), len(band.dilation), -1)
    steps_back = jnp.arange(band.left, -band.right - 1, -1)

    def project(dilation: int, heads: np.ndarray) -> Array:
        table = sinusoids(dilation * steps_back, len(kernel)).astype(kernel.dtype)
        return jnp.einsum("sf,fhd->hsd", table, per_head[:, heads])

    return _by_dilation(band, project)


def attend_with_distances(
    attend: Callable[..., Array],
    operands: Operands,
    band: Band,
    position_query: Float[Array, "batch queries heads head_dim"],
    distances: Float[Array, "heads slots head_dim"],
    dropout_seeds: Array | None,
) -> Float[Array, "batch queries heads head_dim"]:
    """Calls `attend` with the bias, which the backward pass builds again instead of keeping it.

    `position_query` is q + v, already scaled.
    """

    @functools.partial(jax.checkpoint, static_argnums=0, policy=KEEP_ATTENTION_RESULTS)
    def with_bias(
        band: Band, operands: Operands, position_query: Array, distances: Array, seeds: Array | None
    ) -> Array:
        bias = einsum_to_float32("bqhd,hsd->bhqs", position_query, distances)
        return attend(operands._replace(bias=bias), band, dropout_seeds=seeds)

    _, queries, heads, _ = position_query.shape
    if 4 * heads * queries * band.slots <= _WHOLE_BIAS_BYTES:
        return with_bias(band, operands, position_query, distances, dropout_seeds)

    def head_by_head(dilation: int, group: np.ndarray) -> Array:
        def unstack(array: Array, head_axis: int) -> Array:
            return jnp.expand_dims(jnp.moveaxis(array, head_axis, 0)[group], head_axis + 1)

        per_head = (
            *jax.tree.map(lambda x: unstack(x, 2), (operands, position_query)),
            unstack(distances, 0),
            None if dropout_seeds is None else unstack(dropout_seeds, 1),
        )
        one_head = dataclasses.replace(band, dilation=(dilation,))
        return lax.map(lambda arrays: with_bias(one_head, *arrays)[:, :, 0], per_head)

    return jnp.moveaxis(_by_dilation(band, head_by_head), 0, 2)


def _by_dilation(band: Band, function: Callable[[int, np.ndarray], Array]) -> Array:
    """Calls `function` on each group of heads, and puts the results' first axes back in the heads' order."""
    groups = band.heads_by_dilation()
    results = jnp.concatenate([function(dilation, np.array(heads)) for dilation, heads in groups.items()])
    order = np.argsort(np.concatenate(list(groups.values())))
    return results if list(order) == sorted(order) else results.at[order].get(unique_indices=True)
