"""Relative positions as a band bias, for the back ends that do not compute them themselves."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.call import Operands, Relative, Settings, Tokens
from longformer_jax.attention.heads import by_dilation, take_heads
from longformer_jax.attention.matmul import einsum_to_float32
from longformer_jax.attention.recompute import KEEP_ATTENTION_RESULTS

# A sequence's bias above this size is built a head at a time. In the paper's last stage it is 6 GB in float32.
_WHOLE_BIAS_BYTES = 2**28
_ALIGNMENT = 8  # XLA pads a 16-bit matmul's sizes to multiples of this, and then copies the wanted part


def through_bias(
    attend: Callable[[Settings, Operands, Tokens], Array],
    settings: Settings,
    operands: Operands,
    tokens: Tokens,
    compact: bool = False,
) -> Array:
    """Calls `attend` with the bias, which the backward pass builds again instead of keeping it.

    A `compact` bias has the query's dtype and spare columns, so that it passes straight from a matmul to a kernel.
    """
    if operands.relative is None:
        return attend(settings, operands, tokens)

    @functools.partial(jax.checkpoint, static_argnums=0, policy=KEEP_ATTENTION_RESULTS)
    def with_bias(settings: Settings, operands: Operands, seeds: Array | None) -> Array:
        assert operands.relative is not None
        bias = _bias(operands.query, operands.relative, settings.scale, compact)
        return attend(settings, operands._replace(bias=bias, relative=None), tokens._replace(dropout_seeds=seeds))

    _, queries, heads, _ = operands.query.shape
    itemsize = operands.query.dtype.itemsize if compact else 4
    if itemsize * heads * queries * settings.band.slots <= _WHOLE_BIAS_BYTES:
        return with_bias(settings, operands, tokens.dropout_seeds)

    def head_by_head(dilation: int, group: tuple[int, ...]) -> Array:
        def unstack(arrays: object, axis: int) -> object:
            return jax.tree.map(
                lambda x: jnp.expand_dims(jnp.moveaxis(take_heads(x, group, axis), axis, 0), axis + 1), arrays
            )

        one_head = dataclasses.replace(settings, band=dataclasses.replace(settings.band, dilation=(dilation,)))
        matrices, relative = unstack(operands._replace(relative=None), 2), unstack(operands.relative, 0)
        per_head = (matrices, relative, unstack(tokens.dropout_seeds, 1))
        return lax.map(lambda x: with_bias(one_head, x[0]._replace(relative=x[1]), x[2])[:, :, 0], per_head)

    return jnp.moveaxis(by_dilation(settings.band, head_by_head, axis=0), 0, 2)


def _bias(query: Array, relative: Relative, scale: float, compact: bool) -> Array:
    shifted = (scale * (query + relative.shift)).astype(query.dtype)
    if not compact:
        return einsum_to_float32("bqhd,hsd->bhqs", shifted, relative.distances)
    distances = jnp.pad(relative.distances, ((0, 0), (0, -relative.distances.shape[1] % _ALIGNMENT), (0, 0)))
    # With the rows as a batch axis too, the result comes out in the kernels' order.
    return jnp.einsum("bqhd,bhsd->bhqs", shifted, jnp.broadcast_to(distances, (len(query), *distances.shape)))
