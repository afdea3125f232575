"""The global tokens' own attention, through the global projections."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from longformer_jax.attention.call import Settings, TokenArrays, Tokens, describe_tokens
from longformer_jax.attention.dense_rows import global_weights
from longformer_jax.attention.matmul import einsum_to_float32
from longformer_jax.attention.rows import nan_where_out_of_range
from longformer_jax.attention.sharding import BY_TOKEN, SHARED, over_mesh
from longformer_jax.attention.stretch import Stretch
from longformer_jax.models.linear import Linear
from longformer_jax.models.positions import rotate

Projections = tuple[Linear, Linear, Linear]


@functools.partial(jax.jit, static_argnums=0)
def with_projected_rows(
    settings: Settings,
    projections: Projections,
    out: Float[Array, "batch length heads head_dim"],
    hidden: Float[Array, "batch length hidden"],
    arrays: TokenArrays,
    rotary_positions: Array | None,
) -> Float[Array, "batch length heads head_dim"]:
    """Replaces those rows of the op's output."""

    def on_one_device(
        stretch: Stretch, out: Array, hidden: Array, positions: Array | None, arrays: TokenArrays, own: Projections
    ) -> Array:
        tokens = describe_tokens(stretch, len(hidden), arrays)
        assert tokens.global_indices is not None
        assert arrays.global_indices is not None
        recomputed = jax.checkpoint(functools.partial(attend_from_globals, stretch, settings))
        out = stretch.write_rows(out, tokens.global_indices, recomputed(own, hidden, tokens, positions)[0])
        return nan_where_out_of_range(out, arrays.global_indices, stretch.length)

    positions = None if rotary_positions is None else jnp.atleast_2d(rotary_positions)
    layouts = (BY_TOKEN, BY_TOKEN, BY_TOKEN, TokenArrays.layouts(), SHARED)
    return over_mesh(on_one_device, (out, hidden, positions, arrays, projections), layouts, BY_TOKEN)


def attend_from_globals(
    stretch: Stretch,
    settings: Settings,
    projections: Projections,
    hidden: Float[Array, "batch length hidden"],
    tokens: Tokens,
    rotary_positions: Array | None,
) -> tuple[Float[Array, "batch globals heads head_dim"], Float[Array, "batch heads globals length"]]:
    """The global queries' outputs, and their weights before dropout."""
    to_query, to_key, to_value = projections
    indices, dtype = tokens.global_indices, to_query.dtype
    assert indices is not None
    assert to_value.bias is not None
    batch, length, size = hidden.shape
    heads = len(settings.band.dilation)
    einsum = functools.partial(einsum_to_float32, precision=settings.precision)

    def by_head(x: Array) -> Array:
        return x.reshape(*x.shape[:-1], heads, -1).astype(dtype)

    hidden = hidden.astype(dtype)
    query = by_head(to_query(stretch.read_rows(hidden, indices)))
    # For few queries it is cheaper to move the key and value matrices to their side than to project every token.
    # The key bias then adds a constant to each query's scores, which the softmax cancels.
    folded = rotary_positions is None and indices.shape[1] * heads < size
    if folded:
        scores = einsum("bhgf,bkf->bhgk", einsum("bghd,fhd->bhgf", query, by_head(to_key.kernel[...])), hidden)
    else:
        key = by_head(to_key(hidden))
        if rotary_positions is not None:
            positions = jnp.broadcast_to(rotary_positions, (batch, length))
            query, key = rotate(query, stretch.read_rows(positions, indices)), rotate(key, positions)
        scores = einsum("bghd,bkhd->bhgk", query, key)

    weights, kept = global_weights(stretch, settings, tokens, scores)
    if folded:
        out = einsum("bhgf,fhd->bghd", einsum("bhgk,bkf->bhgf", kept, hidden), by_head(to_value.kernel[...]))
        out += kept.sum(-1).swapaxes(1, 2)[..., None] * by_head(to_value.bias[...])  # dropout moves that sum off 1
    else:
        out = einsum("bhgk,bkhd->bghd", kept, by_head(to_value(hidden)))
    return stretch.sum(out).astype(dtype), weights
