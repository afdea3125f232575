"""The backward kernels.

One program writes each element of a gradient, so there are no atomics and results repeat bit for bit. The price
is that the query kernel and the key kernel each recompute the weights.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from longformer_jax.attention.backends.recompute import Learned, Upstream
from longformer_jax.attention.backends.triton.memory import (
    Ref,
    View,
    input_views,
    launch,
    load,
    load_rows,
    store,
    store_rows,
    view,
)
from longformer_jax.attention.backends.triton.pairs import Pairs, matmul, walk_keys
from longformer_jax.attention.backends.triton.tiling import choose_tilings, padded_size
from longformer_jax.attention.backends.triton.walk import OwnTile, band_tiles, count_tiles, iota, own_tile, walk_band
from longformer_jax.attention.call import Operands, Settings, Tokens
from longformer_jax.attention.dropout import drop
from longformer_jax.attention.tiles import QUERIES_PER_GLOBAL_PROGRAM, Tiling, ceil_div
from longformer_jax.devices.sharding import write_rows


def backward(
    settings: Settings, operands: Operands, tokens: Tokens, upstream: Upstream, learned: Learned
) -> tuple[Operands, None]:
    query, key, bias = operands.query, operands.key, operands.bias
    batch, queries, heads, _ = query.shape
    tilings = choose_tilings(settings, operands)
    inputs = input_views(operands, tokens) | {
        "d_out": view(upstream.d_out, head_axis=2),
        "shift": view(upstream.normalizer.shift, head_axis=1),
        "log_total": view(upstream.normalizer.log_total, head_axis=1),
        "delta": view(upstream.delta(), head_axis=1),
    }
    d_bias: Ref = None
    if learned.bias and bias is not None:
        whole = (batch, heads, queries, bias.shape[3])
        d_bias = jax.ShapeDtypeStruct(whole, bias.dtype if bias.shape == whole else jnp.float32)  # else it is summed
    by_query = launch(
        functools.partial(_query_kernel, settings, tilings.queries),
        inputs,
        {
            "d_query": view(jax.ShapeDtypeStruct(query.shape, query.dtype), head_axis=2),
            "d_bias": view(d_bias, head_axis=1),
        },
        name="banded_attention_backward_queries",
        tiles=count_tiles(settings.band, queries, tilings.queries.own),
        tiling=tilings.queries,
        settings=settings,
    )
    by_key = launch(
        functools.partial(_key_kernel, settings, tilings.keys),
        inputs,
        dict.fromkeys(
            ("d_key", "d_value"), view(jax.ShapeDtypeStruct((*key.shape[:2], *query.shape[2:]), key.dtype), head_axis=2)
        ),
        name="banded_attention_backward_keys",
        tiles=count_tiles(settings.band, key.shape[1], tilings.keys.own),
        tiling=tilings.keys,
        settings=settings,
    )
    if tokens.global_indices is not None:
        by_key = _with_global_keys(by_key, settings, tilings.keys, inputs, query.shape, tokens.global_indices)
    if learned.bias and bias is not None:
        shared = [axis for axis in range(3) if bias.shape[axis] < d_bias.shape[axis]]
        d_bias = by_query["d_bias"].sum(shared, keepdims=True) if shared else by_query["d_bias"]
    return Operands(by_query["d_query"], by_key["d_key"], by_key["d_value"], d_bias), None


def _with_global_keys(
    by_key: dict[str, Array],
    settings: Settings,
    tiling: Tiling,
    inputs: dict[str, View | None],
    query_shape: tuple[int, ...],
    global_indices: Array,
) -> dict[str, Array]:
    batch, queries, heads, head_dim = query_shape
    global_count = global_indices.shape[1]
    tiling = dataclasses.replace(tiling, own=min(tiling.own, padded_size(global_count)))
    global_tiles, parts = pl.cdiv(global_count, tiling.own), pl.cdiv(queries, QUERIES_PER_GLOBAL_PROGRAM)
    partial_sums = jax.ShapeDtypeStruct((batch, parts * global_tiles * tiling.own, heads, head_dim), jnp.float32)
    results = launch(
        functools.partial(_global_key_kernel, settings, tiling),
        inputs,
        dict.fromkeys(by_key, view(partial_sums, head_axis=2)),
        name="banded_attention_backward_global_keys",
        tiles=parts * global_tiles,
        tiling=tiling,
        settings=settings,
    )

    def insert(gradient: Array, result: Array) -> Array:
        # A global key is hidden from the band, so this is its whole gradient.
        total = result.reshape(batch, parts, -1, heads, head_dim).sum(1)[:, :global_count].astype(gradient.dtype)
        return write_rows(gradient, global_indices, total)

    return {name: insert(gradient, results[name]) for name, gradient in by_key.items()}


def _query_kernel(settings: Settings, tiling: Tiling, refs: dict[str, Ref]) -> None:
    own = own_tile(settings.band, tiling.own)
    query_side = _load_query_side(refs, own.rows)

    def visit(pairs: Pairs, d_query: Array) -> Array:
        key, value = load_rows(refs["key"], pairs.j), load_rows(refs["value"], pairs.j)
        _, d_scores = _recompute(pairs, query_side, key, value)
        if "d_bias" in refs and pairs.stride is not None:
            _store_d_bias(pairs, d_scores)
        return d_query + matmul(settings, d_scores, key)

    d_query = walk_keys(visit, jnp.zeros(query_side.query.shape, jnp.float32), settings, refs, own, tiling)
    store_rows(refs["d_query"], d_query * settings.scale, own.rows)
    if "d_bias" in refs:
        _zero_unvisited_slots(settings, tiling, refs, own)


def _store_d_bias(pairs: Pairs, values: Array) -> None:
    d_bias, columns = pairs.refs["d_bias"], pairs.bias_columns()
    if pairs.settings.interpret:  # which wraps a negative index onto an element that this same store may write
        columns = jnp.where(columns < 0, d_bias.shape[1], columns)
    store(d_bias, values, pairs.i[:, None], columns)


def _zero_unvisited_slots(settings: Settings, tiling: Tiling, refs: dict[str, Ref], own: OwnTile) -> None:
    """Those past the sequence's ends, and a bias's spare columns. Filling the whole array first would cost a pass."""
    band, size, (queries, width) = settings.band, tiling.other, refs["d_bias"].shape
    lengths = (queries, refs["key"].shape[0])
    start, _, visited = band_tiles(own, tiling, (band.left, band.right), lengths, settings.query_start)
    before = ceil_div(start + band.left, size)
    after = ceil_div(tiling.own - 1 + width - band.left - start, size) - visited.stop

    def zero(count: Array, _: None) -> None:
        # Steps are counted from the own tile's first row, as in the walk, so each slot is written once.
        tile = jnp.where(count < before, count - before, count - before + visited.stop)
        columns = (start + band.left + tile * size + iota(size))[None, :] - iota(tiling.own)[:, None]
        columns = jnp.where(columns < 0, width, columns)
        store(refs["d_bias"], jnp.zeros(columns.shape, jnp.float32), own.rows[:, None], columns)

    lax.fori_loop(jnp.int32(0), before + jnp.maximum(after, 0), zero, None)


def _key_kernel(settings: Settings, tiling: Tiling, refs: dict[str, Ref]) -> None:
    own = own_tile(settings.band, tiling.own)
    keys = _KeyTile(settings, refs, own.rows, own.stride)
    gradients = walk_band(
        keys.visit,
        keys.zeros(),
        own,
        tiling,
        sides=(settings.band.right, settings.band.left),
        lengths=(refs["key"].shape[0], refs["query"].shape[0]),
        shift=-settings.query_start,
    )
    keys.store(gradients, own.rows)


def _global_key_kernel(settings: Settings, tiling: Tiling, refs: dict[str, Ref]) -> None:
    program = pl.program_id(0)
    global_tiles = pl.cdiv(refs["global_indices"].shape[0], tiling.own)
    j = load(refs["global_indices"], program % global_tiles * tiling.own + iota(tiling.own), outside=-1)
    keys = _KeyTile(settings, refs, j, None)
    first = program // global_tiles * QUERIES_PER_GLOBAL_PROGRAM
    tiles = ceil_div(jnp.minimum(refs["query"].shape[0] - first, QUERIES_PER_GLOBAL_PROGRAM), tiling.other)

    def visit(tile: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        return keys.visit(first + tile * tiling.other + iota(tiling.other), None, gradients)

    keys.store(lax.fori_loop(jnp.int32(0), tiles, visit, keys.zeros()), program * tiling.own + iota(tiling.own))


class _KeyTile:
    """Accumulates the key and value gradients of one tile. Its scores are transposed, as its matmuls want them."""

    def __init__(self, settings: Settings, refs: dict[str, Ref], j: Array, stride: Array | int | None) -> None:
        self.settings, self.refs, self.j, self.stride = settings, refs, j, stride
        self.key, self.value = load_rows(refs["key"], j), load_rows(refs["value"], j)

    def zeros(self) -> tuple[Array, Array]:
        return jnp.zeros(self.key.shape, jnp.float32), jnp.zeros(self.key.shape, jnp.float32)

    def visit(self, i: Array, in_band: Array | None, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        pairs = Pairs(self.settings, self.refs, i, self.j, self.stride, in_band, transposed=True)
        side = _load_query_side(self.refs, i)
        weights, d_scores = _recompute(pairs, side, self.key, self.value)
        d_key, d_value = gradients
        return d_key + matmul(self.settings, d_scores, side.query), d_value + matmul(self.settings, weights, side.d_out)

    def store(self, gradients: tuple[Array, Array], rows: Array) -> None:
        store_rows(self.refs["d_key"], gradients[0] * self.settings.scale, rows)
        store_rows(self.refs["d_value"], gradients[1] / (1 - self.settings.dropout_rate), rows)


class _QuerySide(NamedTuple):
    query: Array
    d_out: Array
    shift: Array
    log_total: Array | None
    delta: Array


def _load_query_side(refs: dict[str, Ref], i: Array) -> _QuerySide:
    return _QuerySide(
        load_rows(refs["query"], i),
        load_rows(refs["d_out"], i),
        load(refs["shift"], i, outside=jnp.inf),  # gives rows past the end no weight
        load(refs["log_total"], i) if "log_total" in refs else None,
        load(refs["delta"], i),
    )


def _recompute(pairs: Pairs, side: _QuerySide, key: Array, value: Array) -> tuple[Array, Array]:
    """The weights that dropout kept, and the scores' gradient."""
    kept = pairs.kept()
    scores, slopes = pairs.scores(side.query, key, with_slopes=True)
    exponents = pairs.in_base_2(scores - pairs.per_query(side.shift))
    weights = jnp.exp2(exponents if side.log_total is None else exponents - pairs.per_query(side.log_total))
    d_weights = drop(pairs.dot(side.d_out, value), kept) * (1 / (1 - pairs.settings.dropout_rate))
    return drop(weights, kept), (weights if slopes is None else weights * slopes) * (
        d_weights - pairs.per_query(side.delta)
    )
