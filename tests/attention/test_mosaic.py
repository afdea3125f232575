"""The Mosaic kernels' pipeline. The interpreter always runs with its race detector on, and a race is an error."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands, Settings, Tokens
from longformer_jax.attention.op import attend
from longformer_jax.attention.tiles import Tiling, Tilings
from tests.attention.cases import INTERPRET, Case, assert_matches, needs_mosaic, slow_mosaic
from tests.needs import needs

pytestmark = needs_mosaic

SMALL = Case(200, 130, batch=1, heads=1, head_dim=64, dtype="float16")


def run(case, tiling, queries=slice(0, None)):
    arrays, d_out = case.arrays()

    def op(query, key, value):
        return attend(
            Operands(query, key, value, None),
            Band(*case.sides, case.strides, case.causal),
            **jax.tree.map(jnp.asarray, case.token_arrays()),
            scale=case.head_dim**-0.5,
            dropout_rate=case.dropout,
            dropout_seeds=case.seeds(),
            query_start=queries.start,
            implementation="mosaic",
            interpret=INTERPRET,
            tilings=tiling and Tilings(tiling, tiling, tiling),
        )

    out, pullback = jax.vjp(op, *map(jnp.asarray, (arrays["query"][:, queries], arrays["key"], arrays["value"])))
    return dict(zip(("out", "query", "key", "value"), (out, *pullback(d_out[:, queries])), strict=True))


@pytest.mark.skipif(not INTERPRET, reason="is about the interpreter")
def test_interpreting_on_every_device_is_refused_before_it_hangs():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="Leave one device out"):
        SMALL.run("mosaic")


@needs("slow")
@pytest.mark.parametrize(
    "tiling",
    [Tiling(192, 64, 2), pytest.param(Tiling(64, 64, 3), marks=slow_mosaic)],
    ids=str,
)
def test_a_short_ring_wraps_around_many_times(tiling):
    """Each block takes several jobs of up to 8 tiles. In the last job, two of the three threads own no rows."""
    case = dataclasses.replace(SMALL, length=600, window=(190, 100), segments=2, dropout=0.2)
    assert_matches(run(case, tiling), case.expected(), case.dtype)


@needs("slow")
def test_jobs_with_no_tiles():
    """No query sees most of these keys, so their jobs load nothing, and their gradients are exactly zero."""
    case, queries = dataclasses.replace(SMALL, length=700, window=(20, 3)), slice(330, 340)
    d_out = np.zeros_like(case.arrays()[1])
    d_out[:, queries] = case.arrays()[1][:, queries]
    expected = case.expected(d_out)
    got = run(case, None, queries)
    assert_matches(got, expected | {name: expected[name][:, queries] for name in ("out", "query")}, case.dtype)
    assert not np.delete(np.asarray(got["value"]), np.s_[310:343], axis=1).any()


@needs("slow")
@pytest.mark.skipif(not INTERPRET, reason="would corrupt memory or hang on a card")
@pytest.mark.parametrize("omitted", ["wait", "fence", "wait_for_stores"])
def test_the_interpreter_notices_a_missing_synchronisation(omitted, monkeypatch):
    from longformer_jax.attention.backends.mosaic import api

    original = getattr(api, omitted)

    def only_some(*barrier, **options):
        # The waits for the own tiles and the last wait for the stores stay, or no race would be needed to notice.
        if options.get("buffers_only") is False or (barrier and barrier[0].ref.shape == (1,)):
            original(*barrier, **options)

    monkeypatch.setattr(api, omitted, only_some)
    case = dataclasses.replace(SMALL, window=(128, len(omitted)))  # a call that no cache holds
    # Without its waits, a thread may get a whole phase of a barrier ahead before the race is reported.
    with pytest.raises(Exception, match="RACE DETECTED" + "|no threads observed phase 0" * (omitted == "wait")):
        jax.block_until_ready(run(case, Tiling(64, 64, 2)))


def count_tiles(tiling, segments, length=4096):
    """Runs the real pipeline on one head, with arithmetic that counts each row's tiles, edges and segment masks."""
    from longformer_jax.attention.backends.mosaic import api, band, layout, pipeline

    def visit(pairs, totals):
        is_masked = pairs.masked(api.full(pairs.shape, 0)).min(axis=1) < 0
        return totals[0] + 1, totals[1] + (pairs.edge is not None), totals[2] + is_masked.astype(jnp.float32)

    def run(program, walk):
        return [], list(walk.visit_all(visit, (api.full((64,), 0),) * 3))

    program = pipeline.Program("count", run, True, 1.0, 0.0, jnp.bfloat16, tiles=0, vectors=3)
    settings, tokens = (
        Settings(Band(256, 256, (1,), False), 1.0, interpret=INTERPRET),
        Tokens(*[None] * 4, jnp.int32(0)),
    )
    side = layout.key_side(settings, tokens, [jnp.zeros((1, length, 1, 64), jnp.bfloat16)], segments)
    return np.asarray(band.along_band(program, tiling, settings, side, side).vectors)[0, 0]


def test_the_headline_shape_computes_few_extra_pairs_and_masks_only_the_edges():
    from longformer_jax.attention.backends.mosaic.tiling import TILINGS

    tiles, edges, _ = count_tiles(TILINGS[64].forward, None)
    useful = (np.abs(np.subtract.outer(np.arange(4096), np.arange(4096))) <= 256).sum()
    assert useful <= 64 * tiles.sum() <= 1.25 * useful
    assert edges.max() == 2


def test_tiles_of_padding_or_of_another_document_are_skipped():
    from longformer_jax.attention.call import PADDING

    # By tile: two documents with a tile of padding between them, a tile that the padding starts in, and only padding.
    segments = np.repeat([7, 7, 7, PADDING, 8, 8, 8, PADDING, PADDING, PADDING], 64)
    segments[6 * 64 + 10 :] = PADDING
    tiles, _, masks = count_tiles(Tiling(192, 64, 3), jnp.asarray(segments[None], jnp.int32), len(segments))[:, ::64]
    # A mixed tile is judged by its lowest and highest segment, so tiles 2 and 6 meet, and the mask hides all.
    assert tiles.tolist() == [3, 3, 4, 0, 3, 3, 4, 0, 0, 0]
    assert masks.tolist() == [0, 0, 1, 0, 1, 1, 2, 0, 0, 0]


@given(st.integers(0, 300), st.integers(0, 300), st.integers(-200, 200), st.integers(1, 4))
@settings(max_examples=200)
def test_the_edges_hide_exactly_what_lies_outside_the_band(before, after, shift, stride):
    from longformer_jax.attention.backends.mosaic.schedule import Edge, Reach

    reach, row = Reach.of((before, after), shift, stride), np.arange(64)[:, None]
    edges = [*reach.leading, *[Edge(None, None)] * (reach.tiles - len(reach.leading + reach.trailing)), *reach.trailing]
    for residue in range(stride):
        carry, lead = (residue + shift % stride) // stride, np.arange(64) - row
        visible = [
            (lead >= (-99 if low is None else low + carry)) & (lead <= (99 if high is None else high + carry))
            for low, high in edges
        ]
        slot = 64 * reach.first + np.arange(64 * reach.tiles) - row - (residue + shift) // stride
        np.testing.assert_array_equal(np.hstack(visible), (-before <= slot) & (slot <= after))
        assert np.hstack(visible).sum() == 64 * (before + after + 1)
