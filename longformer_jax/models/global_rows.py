"""The global tokens' own attention, through the global projections."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from longformer_jax.attention.call import Settings, Tokens
from longformer_jax.attention.matmul import einsum_to_float32
from longformer_jax.attention.reference import softmax, visible, with_dropout
from longformer_jax.attention.rows import read_rows
from longformer_jax.models.linear import Linear
from longformer_jax.models.positions import rotate


def attend_from_globals(
    settings: Settings,
    projections: tuple[Linear, Linear, Linear],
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
    query = by_head(to_query(read_rows(hidden, indices)))
    # For few queries it is cheaper to move the key and value matrices to their side than to project every token.
    # The key bias then adds a constant to each query's scores, which the softmax cancels.
    folded = rotary_positions is None and indices.shape[1] * heads < size
    if folded:
        scores = einsum("bhgf,bkf->bhgk", einsum("bghd,fhd->bhgf", query, by_head(to_key.kernel[...])), hidden)
    else:
        key = by_head(to_key(hidden))
        if rotary_positions is not None:
            positions = jnp.broadcast_to(rotary_positions, (batch, length))
            query, key = rotate(query, read_rows(positions, indices)), rotate(key, positions)
        scores = einsum("bghd,bkhd->bhgk", query, key)

    i, j = indices[:, None, :, None], jnp.arange(length).reshape(1, 1, 1, -1)
    weights = softmax(settings.scale * scores, (i >= 0) & visible(settings, tokens, i, j))
    kept = with_dropout(weights, settings, tokens, i, j)
    if folded:
        out = einsum("bhgf,fhd->bghd", einsum("bhgk,bkf->bhgf", kept, hidden), by_head(to_value.kernel[...]))
        out += kept.sum(-1).swapaxes(1, 2)[..., None] * by_head(to_value.bias[...])  # dropout moves that sum off 1
    else:
        out = einsum("bhgk,bkhd->bghd", kept, by_head(to_value(hidden)))
    return out.astype(dtype), weights
