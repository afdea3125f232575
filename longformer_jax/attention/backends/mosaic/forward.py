"""The forward kernels: an online softmax in base 2 over a query tile's keys."""

import functools

import jax.numpy as jnp
from jaxtyping import Array

from longformer_jax.attention.backends.mosaic import api, layout
from longformer_jax.attention.backends.mosaic.api import ROWS
from longformer_jax.attention.backends.mosaic.band import against_all, along_band
from longformer_jax.attention.backends.mosaic.layout import Side
from longformer_jax.attention.backends.mosaic.pairs import Pairs
from longformer_jax.attention.backends.mosaic.pipeline import Program, Walk
from longformer_jax.attention.backends.mosaic.tiling import choose_tilings
from longformer_jax.attention.backends.recompute import Normalizer
from longformer_jax.attention.call import LOWEST_SCORE, Operands, Settings, Tokens, times_validity
from longformer_jax.attention.dropout import drop
from longformer_jax.devices.sharding import write_rows


def forward(settings: Settings, operands: Operands, tokens: Tokens) -> tuple[Array, Normalizer]:
    query, key, value = operands[:3]
    gathered = None
    if tokens.global_indices is not None:
        gathered = layout.global_keys(settings, tokens, [key, value])
        # No query skips these keys, and a weight of 0 does not stop a NaN.
        gathered = gathered._replace(
            matrices=[gathered.matrices[0], times_validity(gathered.matrices[1], tokens.validity)]
        )
    (out,), statistics, _ = along_band(
        Program("forward", _attend, True, settings.scale, settings.dropout_rate, query.dtype, vectors=1),
        choose_tilings(settings, operands).forward,
        settings,
        layout.query_side(settings, tokens, [query], tokens.segments),
        layout.key_side(settings, tokens, [key, value], tokens.band_segments),
        gathered,
        operands.relative,
    )
    assert statistics is not None
    shift = statistics[:, :, 0]
    if settings.global_rows and tokens.global_queries is not None:
        rows, row_shifts = global_rows(settings, tokens, layout.global_queries(settings, tokens, [query]), key, value)
        global_count = tokens.global_queries.shape[1]
        out = write_rows(out, tokens.global_queries, times_validity(rows[:, :global_count], tokens.validity))
        shift = write_rows(shift, tokens.global_queries, row_shifts[:, :global_count], axis=2)
    return out, Normalizer(shift, None)


def global_rows(settings: Settings, tokens: Tokens, queries: Side, key: Array, value: Array) -> tuple[Array, Array]:
    """Their outputs and shifts. The kernel gives a softmax over each part of the keys, and this weighs the parts."""
    program = Program("forward_global_rows", _attend, True, settings.scale, settings.dropout_rate, "float32", vectors=1)
    keys = layout.key_side(settings, tokens, [key, value], tokens.segments)
    (parts,), statistics, _ = against_all(program, settings, queries, keys)
    assert statistics is not None
    shifts = jnp.moveaxis(statistics[:, :, :, 0], 3, 1)
    shifts = jnp.where(shifts == jnp.inf, -jnp.inf, shifts)
    highest = shifts.max(axis=2, initial=LOWEST_SCORE)
    weights = jnp.exp2(shifts - highest[:, :, None])
    total = weights.sum(axis=2)
    rows = (parts * weights[..., None]).sum(axis=2) / jnp.where(total == 0, 1, total)[..., None]
    return rows, jnp.where(total == 0, jnp.inf, highest + jnp.log2(total))


def _attend(program: Program, walk: Walk) -> tuple[list[Array], list[Array]]:
    shape = walk.own.matrices[0].shape
    # Each CUDA thread keeps the sums of its own columns until the end, which saves their exchange in every tile.
    empty = (api.full(shape, 0), api.full((ROWS,), LOWEST_SCORE), api.full((ROWS, 8), 0))
    out, highest, sums = walk.visit_all(functools.partial(_visit, program), empty)
    total = sums.sum(axis=1)
    no_key = total == 0
    factor = jnp.where(no_key, jnp.float32(0), 1 / (total * (1 - program.dropout_rate)))
    return [out * api.spread(factor, shape, 0)], [jnp.where(no_key, jnp.float32(jnp.inf), highest + jnp.log2(total))]


def _visit(program: Program, pairs: Pairs, totals: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    out, previous_highest, sums = totals
    to_base_2 = pairs.to_base_2
    (scores,) = api.multiply(pairs.products(), on_first=lambda products: pairs.scores(products)[0])
    highest = jnp.maximum(previous_highest, scores.max(axis=1) * to_base_2)
    weights = jnp.exp2(scores * to_base_2 - api.spread(highest, pairs.shape, 0))
    if not pairs.is_opening:
        rescale = jnp.exp2(previous_highest - highest)
        out, sums = (x * api.spread(rescale, x.shape, 0) for x in (out, sums))
    sums = functools.reduce(jnp.add, (weights[:, n : n + 8] for n in range(0, pairs.columns, 8)), sums)
    kept, sums = api.settled((pairs.rounded(drop(weights, pairs.kept(program.dropout_rate))), sums))
    (out,) = api.multiply(api.Sum(out, [(kept, pairs.other.matrices[1])]))
    return out, highest, sums
