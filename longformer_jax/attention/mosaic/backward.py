"""The backward kernels.

One thread writes each element of a gradient, so there are no atomics and results repeat bit for bit. The price
is that the query kernel and the key kernel each recompute the weights.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.call import Operands, Settings, Tokens
from longformer_jax.attention.dropout import drop
from longformer_jax.attention.mosaic import api
from longformer_jax.attention.mosaic.api import ROWS
from longformer_jax.attention.mosaic.band import along_band
from longformer_jax.attention.mosaic.layout import global_key_side, key_side, query_side
from longformer_jax.attention.mosaic.pairs import Pairs
from longformer_jax.attention.mosaic.pipeline import Program, launch
from longformer_jax.attention.mosaic.schedule import GlobalKeySchedule
from longformer_jax.attention.mosaic.tiling import GLOBAL_KEY_TILING, choose_tilings
from longformer_jax.attention.recompute import Upstream
from longformer_jax.attention.rows import write_rows


def backward(
    settings: Settings, operands: Operands, tokens: Tokens, upstream: Upstream, learned_bias: bool
) -> Operands:
    query, key, value, _ = operands
    batch, _, heads, head_dim = query.shape
    tilings = choose_tilings(settings, operands)
    statistics = {"shift": upstream.normalizer.shift, "delta": upstream.delta}
    queries = query_side(settings, tokens, [query, upstream.d_out], **statistics)
    keys = key_side(settings, tokens, [key, value])

    global_keys = global_key_side(settings, tokens, [key, value], tilings.queries.other)
    (d_query,) = along_band(_by_query(settings, query), tilings.queries, settings, queries, keys, global_keys)
    by_key = along_band(_by_key("keys", settings, head_dim, key.dtype), tilings.keys, settings, keys, queries)

    if global_keys is not None and tokens.global_indices is not None:
        slots = tokens.global_indices.shape[1]
        schedule = GlobalKeySchedule.of(GLOBAL_KEY_TILING, batch, heads, (global_keys.length, queries.length))
        parts = launch(
            _by_key("global_keys", settings, head_dim, jnp.float32), schedule, settings, global_keys, queries
        )
        totals = [part[:, :slots].reshape(batch, slots, -1, heads, head_dim).sum(2).astype(key.dtype) for part in parts]
        # A global key is hidden from the band, so this is its whole gradient.
        by_key = [write_rows(x, tokens.global_indices, total) for x, total in zip(by_key, totals, strict=True)]
    return Operands(d_query, by_key[0], by_key[1], None)


def _by_query(settings: Settings, query: Array) -> Program:
    result = jax.ShapeDtypeStruct((ROWS, query.shape[3]), query.dtype)

    def visit(pairs: Pairs, totals: list[Array]) -> list[Array]:
        return api.add_products((totals[0], _recompute(pairs)[1], pairs.other[0]))

    return _summing("backward_queries", True, result, visit, [settings.scale])


def _by_key(name: str, settings: Settings, head_dim: int, dtype: Any) -> Program:
    def visit(pairs: Pairs, totals: list[Array]) -> list[Array]:
        (d_key, d_value), (query, d_out) = totals, pairs.other
        weights, d_scores = _recompute(pairs)
        return api.add_products((d_key, d_scores, query), (d_value, weights, d_out))

    factors = [settings.scale, 1 / (1 - settings.dropout_rate)]
    return _summing(f"backward_{name}", False, jax.ShapeDtypeStruct((ROWS, head_dim), dtype), visit, factors)


def _summing(name: str, owns_queries: bool, result: jax.ShapeDtypeStruct, visit: Any, factors: list[float]) -> Program:
    """A program whose results are sums over the tiles, each times a factor."""

    def start() -> list[Array]:
        return [api.full(result.shape, 0) for _ in factors]

    def finish(totals: list[Array]) -> list[Array]:
        return [total * factor for total, factor in zip(totals, factors, strict=True)]

    return Program(name, owns_queries, [result] * len(factors), start, visit, finish)


def _recompute(pairs: Pairs) -> tuple[Array, Array]:
    """The weights that dropout kept, and the scores' gradient. Either side may be the rows."""
    for_scores, for_d_weights = zip(pairs.own, pairs.other, strict=True)
    if pairs.owns_queries or pairs.own[0].shape[1] == 64:
        products, d_weights = api.dots(for_scores, for_d_weights)
        weights = _weights(pairs, products)
    else:
        # Two wide accumulators leave no registers for two float32 tiles, so the first is rounded before the second.
        rounded = lax.optimization_barrier(_weights(pairs, *api.dots(for_scores)).astype(pairs.own[0].dtype))
        (d_weights,) = api.dots(for_d_weights)
        weights = rounded.astype(jnp.float32)
    if (kept := pairs.kept()) is not None:
        d_weights = drop(d_weights, kept) * (1 / (1 - pairs.settings.dropout_rate))
    return drop(weights, kept), weights * (d_weights - pairs.per_query("delta", jnp.float32))


def _weights(pairs: Pairs, products: Array) -> Array:
    scores, to_base_2 = pairs.masked(products)
    return jnp.exp2(scores * to_base_2 - pairs.per_query("shift", jnp.float32))
