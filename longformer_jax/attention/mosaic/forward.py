"""The forward kernel: an online softmax in base 2 over a query tile's keys."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from longformer_jax.attention.call import LOWEST_SCORE, Operands, Settings, Tokens
from longformer_jax.attention.dropout import drop
from longformer_jax.attention.mosaic import api
from longformer_jax.attention.mosaic.api import ROWS
from longformer_jax.attention.mosaic.band import along_band
from longformer_jax.attention.mosaic.layout import global_key_side, key_side, query_side
from longformer_jax.attention.mosaic.pairs import Pairs
from longformer_jax.attention.mosaic.pipeline import Program
from longformer_jax.attention.mosaic.tiling import choose_tilings
from longformer_jax.attention.recompute import Normalizer


def forward(settings: Settings, operands: Operands, tokens: Tokens) -> tuple[Array, Normalizer]:
    query, key, value, _ = operands
    tiling = choose_tilings(settings, operands).forward
    shape = (ROWS, query.shape[3])

    def start() -> list[Array]:
        return [api.full(shape, 0), api.full((ROWS,), LOWEST_SCORE), api.full((ROWS,), 0)]

    def finish(totals: list[Array]) -> list[Array]:
        out, highest, total = totals
        no_key = total == 0
        factor = jnp.where(no_key, jnp.float32(0), 1 / (total * (1 - settings.dropout_rate)))
        return [out * api.spread(factor, shape, 0), jnp.where(no_key, jnp.float32(jnp.inf), highest + jnp.log2(total))]

    results = (jax.ShapeDtypeStruct(shape, query.dtype), jax.ShapeDtypeStruct((ROWS,), jnp.float32))
    out, shift = along_band(
        Program("forward", True, results, start, _visit, finish),
        tiling,
        settings,
        query_side(settings, tokens, [query]),
        key_side(settings, tokens, [key, value]),
        global_key_side(settings, tokens, [key, value], tiling.other),
    )
    return out, Normalizer(shift.transpose(0, 2, 1), None)


def _visit(pairs: Pairs, totals: list[Array]) -> list[Array]:
    out, previous_highest, total = totals
    (query,), (key, value) = pairs.own, pairs.other
    scores, to_base_2 = pairs.masked(*api.dots((query, key)))
    highest = jnp.maximum(previous_highest, scores.max(axis=1) * to_base_2)
    rescale = jnp.exp2(previous_highest - highest)
    weights = jnp.exp2(scores * to_base_2 - api.spread(highest, pairs.shape, 0))
    total = total * rescale + weights.sum(axis=1)
    (out,) = api.add_products((out * api.spread(rescale, out.shape, 0), drop(weights, pairs.kept()), value))
    return [out, highest, total]
