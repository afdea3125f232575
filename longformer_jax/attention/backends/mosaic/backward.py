"""The backward kernels.

One thread writes each element of a gradient, so there are no atomics and results repeat bit for bit. The price
is that the query kernel and the key kernel each recompute the weights. The query kernel runs first, and hands the key
kernel the two numbers for each query that its accumulators start from.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from longformer_jax.attention.backends.mosaic import api, layout
from longformer_jax.attention.backends.mosaic.api import ROWS
from longformer_jax.attention.backends.mosaic.band import against_all, along_band
from longformer_jax.attention.backends.mosaic.forward import global_rows
from longformer_jax.attention.backends.mosaic.layout import Side, with_vectors
from longformer_jax.attention.backends.mosaic.pairs import Pairs
from longformer_jax.attention.backends.mosaic.pipeline import Program, Walk
from longformer_jax.attention.backends.mosaic.tiling import choose_tilings
from longformer_jax.attention.backends.recompute import Learned, Upstream
from longformer_jax.attention.call import LOG2_E, Operands, Relative, Settings, Tokens
from longformer_jax.attention.dropout import drop
from longformer_jax.devices.sharding import write_rows


def backward(
    settings: Settings, operands: Operands, tokens: Tokens, upstream: Upstream, learned: Learned
) -> tuple[Operands, None]:
    d_query, d_relative, starts = _by_query(settings, operands, tokens, upstream)
    d_key, d_value = _by_key(settings, operands, tokens, upstream.d_out, starts)
    return Operands(d_query, d_key, d_value, None, d_relative), None


def global_rows_backward(settings: Settings, tokens: Tokens, queries: Side, key: Array, value: Array) -> list[Array]:
    """For rows with keys and values of their own. `queries` has the query, d_out and out, and the vector `shift`."""
    rates = (settings.scale, settings.dropout_rate)
    keys = layout.key_side(settings, tokens, [key, value], tokens.segments)
    by_query = Program("backward_global_rows", _queries, True, *rates, "float32", vectors=2)
    (d_query,), starts, _ = against_all(by_query, settings, queries, keys)
    assert starts is not None
    vectors = {name: vector for name, vector in queries.vectors.items() if name != "shift"} | {"starts": starts[:, 0]}
    by_key = Program("backward_keys_of_rows", _keys, False, *rates, key.dtype, tiles=2)
    d_key, d_value = against_all(by_key, settings, keys, Side(queries.matrices[:2], vectors)).matrices
    return [parts.sum(axis=2) if parts.shape[2] > 1 else parts[:, :, 0] for parts in (d_query, d_key, d_value)]


def _by_query(
    settings: Settings, operands: Operands, tokens: Tokens, upstream: Upstream
) -> tuple[Array, Relative | None, Array]:
    rates = (settings.scale, settings.dropout_rate)
    program = Program("backward_queries", _queries, True, *rates, operands.query.dtype, vectors=2, sums=True)
    own, other = [operands.query, upstream.d_out, upstream.out], [operands.key, operands.value]
    given = {"shift": upstream.normalizer.shift, "d_lse": upstream.d_lse}
    vectors = {name: x[:, :, None] for name, x in given.items() if x is not None}
    (d_query,), starts, d_relative = along_band(
        program,
        choose_tilings(settings, operands).queries,
        settings,
        with_vectors(layout.query_side(settings, tokens, own, tokens.segments), **vectors),
        layout.key_side(settings, tokens, other, tokens.band_segments),
        None if tokens.global_indices is None else layout.global_keys(settings, tokens, other),
        operands.relative,
    )
    assert starts is not None
    if settings.global_rows and tokens.global_queries is not None:
        queries = layout.global_queries(settings, tokens, own, **vectors)
        keys = layout.key_side(settings, tokens, other, tokens.segments)
        program = program._replace(name="backward_global_rows", vectors=0)
        (d_query,) = _with_global_rows([d_query], tokens.global_queries, program, settings, queries, keys)
    return d_query, d_relative and Relative._make(x * _last_factor(program) for x in d_relative), starts


def _by_key(settings: Settings, operands: Operands, tokens: Tokens, d_out: Array, starts: Array) -> list[Array]:
    program = Program("backward_keys", _keys, False, settings.scale, settings.dropout_rate, d_out.dtype, tiles=2)
    own, other = [operands.key, operands.value], [operands.query, d_out]
    has_rows = settings.global_rows and tokens.global_queries is not None

    def queries(segments: Array | None) -> Side:
        return with_vectors(layout.query_side(settings, tokens, other, segments), starts=starts)

    gradients = along_band(
        program,
        choose_tilings(settings, operands).keys,
        settings,
        layout.key_side(settings, tokens, own, tokens.band_segments),
        queries(tokens.band_segments if has_rows else tokens.segments),
        layout.global_queries(settings, tokens, other, starts=starts) if has_rows else None,
        operands.relative,
    ).matrices
    if tokens.global_indices is None:
        return gradients
    program, keys = program._replace(name="backward_global_keys"), layout.global_keys(settings, tokens, own)
    return _with_global_rows(gradients, tokens.global_indices, program, settings, keys, queries(tokens.segments))


def _with_global_rows(
    gradients: list[Array], indices: Array, program: Program, settings: Settings, gathered: Side, other: Side
) -> list[Array]:
    """A global token meets all of the other side, so its sum over the parts is its whole gradient."""
    parts = against_all(program._replace(dtype="float32"), settings, gathered, other).matrices
    return [write_rows(x, indices, y[:, : indices.shape[1]].sum(axis=2)) for x, y in zip(gradients, parts, strict=True)]


def _queries(program: Program, walk: Walk) -> tuple[list[Array], list[Array]]:
    query, d_out, out = walk.own.matrices
    d_out, out = (api.read_tile(matrix, swizzled=True).astype(jnp.float32) for matrix in (d_out, out))
    delta = (d_out * out).sum(axis=1)
    if "d_lse" in walk.own.vectors:
        delta -= api.read_vector(walk.own.vectors["d_lse"].at[0], 0)
    minus_delta = delta * (program.dropout_rate - 1)
    shift, sums = api.read_vector(walk.own.vectors["shift"].at[0], 0), walk.sums
    to_base_2 = LOG2_E * (program.scale if program.score_mod is None else 1)

    def visit(pairs: Pairs, totals: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        d_query, *carried = totals
        _, d_scores = _recompute(
            program,
            pairs,
            pairs.products(),
            lambda scores: scores * to_base_2 - api.spread(shift, pairs.shape, 0),
            lambda: api.spread(minus_delta, pairs.shape, 0),
        )
        factors = [(api.settled(pairs.rounded(d_scores)), pairs.other.matrices[0])]
        if sums is None or (window := pairs.window) is None:
            return tuple(api.multiply(api.Sum(d_query, factors)))
        factors += window.shift_back(d_scores)
        so_far = sums.read(window.number)  # it comes from global memory while the matmuls run
        (d_query,) = api.multiply(api.Sum(d_query, factors))
        # These pairs' earlier tile of distances was the previous pairs' later one.
        earlier, later = window.by_distance()
        sums.add(window.number, so_far, pairs.own.matrices[0], earlier + carried[1])
        return d_query, window.number + 1, later

    nothing = () if sums is None else (jnp.int32(0), api.full((ROWS, ROWS), 0).astype(query.dtype))
    d_query, *carried = walk.visit_all(visit, (api.full(query.shape, 0), *nothing))
    if sums is not None:
        sums.add(carried[0], sums.read(carried[0]), query, carried[1])
    return [d_query * _last_factor(program)], [shift * (-1 / to_base_2), minus_delta][: program.vectors]


def _keys(program: Program, walk: Walk) -> tuple[list[Array], list[Array]]:
    def visit(pairs: Pairs, totals: list[Array]) -> list[Array]:
        is_plain = program.score_mod is None  # or the shift must wait for the function
        tiles = _recompute(
            program,
            pairs,
            pairs.products(pairs.per_query("starts", 0) if is_plain else None),
            lambda scores: (scores if is_plain else scores + pairs.per_query("starts", 0)) * pairs.to_base_2,
            lambda: pairs.per_query("starts", 1),
        )
        (d_key, d_value), (query, d_out) = totals, pairs.other.matrices
        weights, d_scores = api.settled([pairs.rounded(tile) for tile in tiles])
        return api.multiply(api.Sum(d_key, [(d_scores, query)]), api.Sum(d_value, [(weights, d_out)]))

    d_key, d_value = walk.visit_all(visit, [api.full(walk.own.matrices[0].shape, 0)] * 2)
    return [d_key * _last_factor(program), d_value * (1 / (1 - program.dropout_rate))], []


def _recompute(
    program: Program,
    pairs: Pairs,
    products: api.Sum,
    exponents: Callable[[Array], Array],
    minus_delta: Callable[[], Array],
) -> tuple[Array, Array]:
    """For the key kernel the weights that dropout kept, and for both the products' gradient without `_last_factor`."""

    def to_weights(products: Array) -> list[Array]:
        scores, slopes = pairs.scores(products, with_slopes=True)
        weights = jnp.exp2(exponents(scores))
        return api.settled([weights] if slopes is None else [weights] * (not program.owns_queries) + [weights * slopes])

    weights, differences = api.multiply(products, api.Sum(minus_delta(), pairs.factors(1)), on_first=to_weights)
    if (kept := pairs.kept(program.dropout_rate)) is not None:
        differences = jnp.where(kept, differences, minus_delta())
    return drop(weights[0], kept), weights[-1] * differences


def _last_factor(program: Program) -> float:
    return program.scale / (1 - program.dropout_rate)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend_rows(settings: Settings, rows: Array, key: Array, value: Array, tokens: Tokens) -> Array:
    """`rows` has a query for each of `tokens.global_indices`."""
    return _forward(settings, rows, key, value, tokens)[0]


def _forward(settings: Settings, rows: Array, key: Array, value: Array, tokens: Tokens) -> tuple[Array, PyTree]:
    out, shift = global_rows(settings, tokens, _rows_side(settings, tokens, [rows]), key, value)
    out = out[:, : rows.shape[1]].astype(rows.dtype)
    return out, (rows, key, value, tokens, out, shift)


def _backward(settings: Settings, saved: PyTree, d_out: Array) -> tuple[Array, Array, Array, None]:
    rows, key, value, tokens, out, shift = saved
    queries = layout.with_vectors(
        _rows_side(settings, tokens, [rows, d_out, out]), shift=shift.swapaxes(1, 2)[:, :, None]
    )
    d_rows, d_key, d_value = global_rows_backward(settings, tokens, queries, key, value)
    return d_rows[:, : rows.shape[1]].astype(rows.dtype), d_key, d_value, None


def _rows_side(settings: Settings, tokens: Tokens, matrices: list[Array]) -> layout.Side:
    spare = layout.count_steps(matrices[0].shape[1], 1) - matrices[0].shape[1]
    side = layout.global_queries(settings, tokens._replace(global_queries=tokens.global_indices), [])
    return side._replace(matrices=[jnp.pad(x, ((0, 0), (0, spare), (0, 0), (0, 0))) for x in matrices])


attend_rows.defvjp(_forward, _backward)
