"""The global tokens' own attention, through the global projections."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from longformer_jax.attention.call import Settings, TokenArrays, Tokens, describe_tokens
from longformer_jax.attention.dense_rows import global_weights
from longformer_jax.attention.matmul import einsum_to_float32
from longformer_jax.attention.op import attend_rows_in_kernel
from longformer_jax.attention.sharding import BY_ROW, BY_TOKEN, SHARED, over_mesh
from longformer_jax.attention.stretch import Stretch
from longformer_jax.models.linear import Linear
from longformer_jax.models.positions import rotate

Projections = tuple[Linear, Linear, Linear]

_FEW_SLOTS = 4


@functools.partial(jax.jit, static_argnums=(0, 1))
def projected_rows(
    settings: Settings,
    implementation: str | None,
    projections: Projections,
    hidden: Float[Array, "batch length hidden"],
    arrays: TokenArrays,
    rotary_positions: Array | None,
) -> Float[Array, "batch globals heads head_dim"]:
    """For the op to write into its output."""

    def on_one_device(
        stretch: Stretch, hidden: Array, positions: Array | None, arrays: TokenArrays, own: Projections
    ) -> Array:
        in_kernel = functools.partial(attend_rows_in_kernel, implementation=implementation)
        attend = functools.partial(
            attend_from_globals, stretch, settings, kernel=in_kernel if stretch.parts == 1 else None
        )
        assert arrays.global_indices is not None
        # A few folded rows keep next to nothing for the backward pass, and recomputing them reads all tokens twice.
        is_small = positions is None and arrays.global_indices.shape[1] <= _FEW_SLOTS
        return (attend if is_small else jax.checkpoint(attend))(
            own, hidden, describe_tokens(stretch, len(hidden), arrays), positions
        )[0]

    positions = None if rotary_positions is None else jnp.atleast_2d(rotary_positions)
    layouts = (BY_TOKEN, BY_TOKEN, TokenArrays.layouts(), SHARED)
    return over_mesh(on_one_device, (hidden, positions, arrays, projections), layouts, BY_ROW)


def attend_from_globals(
    stretch: Stretch,
    settings: Settings,
    projections: Projections,
    hidden: Float[Array, "batch length hidden"],
    tokens: Tokens,
    rotary_positions: Array | None,
    kernel: Callable[..., Array | None] | None = None,
) -> tuple[Float[Array, "batch globals heads head_dim"], Float[Array, "batch heads globals length"] | None]:
    """The global queries' outputs, and their weights before dropout unless `kernel` computed them."""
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
        key, value = by_head(to_key(hidden)), by_head(to_value(hidden))
        if rotary_positions is not None:
            positions = jnp.broadcast_to(rotary_positions, (batch, length))
            query, key = rotate(query, stretch.read_rows(positions, indices)), rotate(key, positions)
        if kernel is not None and (out := kernel(settings, query, key, value, tokens)) is not None:
            return out, None
        scores = einsum("bghd,bkhd->bhgk", query, key)

    weights, kept = global_weights(stretch, settings, tokens, scores)
    if folded:
        out = einsum("bhgf,fhd->bghd", einsum("bhgk,bkf->bhgf", kept, hidden), by_head(to_value.kernel[...]))
        out += kept.sum(-1).swapaxes(1, 2)[..., None] * by_head(to_value.bias[...])  # dropout moves that sum off 1
    else:
        out = einsum("bhgk,bkhd->bghd", kept, value)
    return stretch.sum(out).astype(dtype), weights
