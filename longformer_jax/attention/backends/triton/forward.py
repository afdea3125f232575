"""The forward kernel: an online softmax over a query tile's keys."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from longformer_jax.attention.backends.recompute import Normalizer
from longformer_jax.attention.backends.triton.memory import Ref, input_views, launch, load_rows, store, store_rows, view
from longformer_jax.attention.backends.triton.pairs import Pairs, matmul, walk_keys
from longformer_jax.attention.backends.triton.tiling import choose_tilings
from longformer_jax.attention.backends.triton.walk import count_tiles, own_tile
from longformer_jax.attention.call import LOWEST_SCORE, Operands, Settings, Tokens
from longformer_jax.attention.dropout import drop
from longformer_jax.attention.tiles import Tiling


def forward(settings: Settings, operands: Operands, tokens: Tokens) -> tuple[Array, Normalizer]:
    query = operands.query
    batch, queries, heads, _ = query.shape
    tiling = choose_tilings(settings, operands).forward
    per_query = view(jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32), head_axis=1)
    validity = None if tokens.validity is None else tokens.validity[:, None]
    results = launch(
        functools.partial(_kernel, settings, tiling),
        input_views(operands, tokens) | {"validity": view(validity, head_axis=None)},
        {
            "out": view(jax.ShapeDtypeStruct(query.shape, query.dtype), head_axis=2),
            "shift": per_query,
            "log_total": None if operands.bias is None and settings.score_mod is None else per_query,
        },
        name="banded_attention_forward",
        tiles=count_tiles(settings.band, queries, tiling.own),
        tiling=tiling,
        settings=settings,
    )
    return results["out"], Normalizer(results["shift"], results.get("log_total"))


def _kernel(settings: Settings, tiling: Tiling, refs: dict[str, Ref]) -> None:
    own = own_tile(settings.band, tiling.own)
    query = load_rows(refs["query"], own.rows)

    def visit(pairs: Pairs, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, previous_highest, total = carry
        scores, _ = pairs.scores(query, load_rows(refs["key"], pairs.j))
        highest = jnp.maximum(previous_highest, scores.max(axis=1))
        rescale = jnp.exp2(pairs.in_base_2(previous_highest - highest))
        weights = jnp.exp2(pairs.in_base_2(scores - highest[:, None]))
        update = matmul(settings, drop(weights, pairs.kept()), load_rows(refs["value"], pairs.j))
        return out * rescale[:, None] + update, highest, total * rescale + weights.sum(axis=1)

    empty = (
        jnp.zeros(query.shape, jnp.float32),
        jnp.full(tiling.own, LOWEST_SCORE, jnp.float32),
        jnp.zeros(tiling.own, jnp.float32),
    )
    out, highest, total = walk_keys(visit, empty, settings, refs, own, tiling)
    no_key = total == 0
    factor = jnp.where(no_key, 0, 1 / (total * (1 - settings.dropout_rate)))
    if "validity" in refs:
        factor *= refs["validity"][0]
    store_rows(refs["out"], out * factor[:, None], own.rows)
    if "log_total" in refs:
        store(refs["log_total"], jnp.where(no_key, 0, jnp.log2(total)), own.rows)
    else:
        highest += jnp.log2(total)
    store(refs["shift"], jnp.where(no_key, jnp.inf, highest), own.rows)
