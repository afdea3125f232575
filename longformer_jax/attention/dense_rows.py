"""The global queries' rows in XLA, where no kernel computes them. Each device takes its own keys."""

import functools

import jax
from jaxtyping import Array, Float

from longformer_jax.attention.call import Operands, Settings, Tokens
from longformer_jax.attention.matmul import einsum_to_float32
from longformer_jax.attention.reference import softmax, with_dropout
from longformer_jax.attention.stretch import Stretch


def global_rows(
    stretch: Stretch, settings: Settings, operands: Operands, tokens: Tokens
) -> Float[Array, "batch globals heads head_dim"]:
    assert tokens.global_indices is not None
    queries = tokens.global_indices - settings.query_start
    einsum = functools.partial(einsum_to_float32, precision=settings.precision)

    @jax.checkpoint
    def attend(query: Array, key: Array, value: Array, tokens: Tokens) -> Array:
        _, kept = global_weights(stretch, settings, tokens, einsum("bghd,bkhd->bhgk", query, key))
        return stretch.sum(einsum("bhgk,bkhd->bghd", kept, value)).astype(query.dtype)

    return attend(stretch.read_rows(operands.query, queries), operands.key, operands.value, tokens)


def global_weights(
    stretch: Stretch, settings: Settings, tokens: Tokens, products: Float[Array, "batch heads globals keys"]
) -> tuple[Float[Array, "batch heads globals keys"], Float[Array, "batch heads globals keys"]]:
    """On the stretch's keys, before and after dropout."""
    assert tokens.global_indices is not None
    assert tokens.segments is not None
    i, j = tokens.global_indices[:, None, :, None], stretch.positions().reshape(1, 1, 1, -1)
    own = stretch.read_rows(tokens.segments, tokens.global_indices)[:, None, :, None]
    pattern = (i >= 0) & (own == tokens.segments[:, None, None, :])
    weights = softmax(settings.scale * products, pattern & (j <= i) if settings.band.causal else pattern, stretch)
    return weights, with_dropout(weights, settings, tokens, i, j)
