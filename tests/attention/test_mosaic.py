"""The Mosaic kernels' pipeline. The interpreter always runs with its race detector on, and a race is an error."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands, Settings
from longformer_jax.attention.op import attend
from longformer_jax.attention.tiles import Tiling, Tilings
from tests.attention.cases import INTERPRET, Case, assert_matches, needs_mosaic, slow_mosaic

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


def test_the_interpreter_works_unaided():
    """As a user has it, without the suite's shortcut."""
    Case(70, 16, batch=1, heads=1, dtype="bfloat16", globals=((3,),)).check("mosaic")


@pytest.mark.skipif(not INTERPRET, reason="is about the interpreter")
def test_interpreting_on_every_device_is_refused_before_it_hangs():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="Leave one device out"):
        SMALL.run("mosaic")


@pytest.mark.parametrize(
    "tiling",
    [Tiling(192, 64, 2), *(pytest.param(t, marks=slow_mosaic) for t in (Tiling(64, 64, 3), Tiling(128, 128, 2)))],
    ids=str,
)
def test_a_short_ring_wraps_around_many_times(tiling):
    """Each block takes several jobs of up to 8 tiles. In the last job, two of the three threads own no rows."""
    case = dataclasses.replace(SMALL, length=600, window=(190, 100), segments=2, dropout=0.2)
    assert_matches(run(case, tiling), case.expected(), case.dtype)


def test_jobs_with_no_tiles():
    """No query sees most of these keys, so their jobs load nothing, and their gradients are exactly zero."""
    case, queries = dataclasses.replace(SMALL, length=700, window=(20, 3)), slice(330, 340)
    d_out = np.zeros_like(case.arrays()[1])
    d_out[:, queries] = case.arrays()[1][:, queries]
    expected = case.expected(d_out)
    got = run(case, None, queries)
    assert_matches(got, expected | {name: expected[name][:, queries] for name in ("out", "query")}, case.dtype)
    assert not np.delete(np.asarray(got["value"]), np.s_[310:343], axis=1).any()


@pytest.mark.skipif(not INTERPRET, reason="would corrupt memory or hang on a card")
@pytest.mark.parametrize("omitted", ["wait", "fence", "wait_for_stores"])
def test_the_interpreter_notices_a_missing_synchronisation(omitted, monkeypatch):
    from longformer_jax.attention.mosaic import api

    original = getattr(api, omitted)

    def only_some(*barrier, **options):
        # The waits for the own tiles and the last wait for the stores stay, or no race would be needed to notice.
        if options.get("buffers_only") is False or (barrier and barrier[0].ref.shape == (1,)):
            original(*barrier, **options)

    monkeypatch.setattr(api, omitted, only_some)
    case = dataclasses.replace(SMALL, window=(128, len(omitted)))  # a call that no cache holds
    with pytest.raises(Exception, match="RACE DETECTED"):
        jax.block_until_ready(run(case, Tiling(64, 64, 2)))


@pytest.mark.parametrize("kernel", ["forward", pytest.param("keys", marks=slow_mosaic)])
def test_the_headline_shape_computes_few_extra_pairs_and_masks_only_the_edges(kernel):
    """Runs the real pipeline on one head, with arithmetic that counts the tiles."""
    from longformer_jax.attention.mosaic import api, band, layout, pipeline, tiling

    def visit(pairs, totals):
        return [totals[0] + pairs.shape[1], totals[1] + pairs.edge.crosses.astype(jnp.float32)]

    per_row = jax.ShapeDtypeStruct((64,), jnp.float32)
    counting = pipeline.Program("count", kernel != "keys", [per_row] * 2, lambda: [api.full((64,), 0)] * 2, visit, list)
    settings = Settings(Band(256, 256, (1,), False), 1.0, interpret=INTERPRET)
    side = layout.Side([jnp.zeros((1, 4096, 1, 64), jnp.bfloat16)], {})
    tilings = tiling.TILINGS[64]
    assert tilings.queries.own == tilings.forward.own
    assert tilings.queries.other == tilings.forward.other
    pairs, edges = map(np.asarray, band.along_band(counting, getattr(tilings, kernel), settings, side, side))

    useful = (np.abs(np.subtract.outer(np.arange(4096), np.arange(4096))) <= 256).sum()
    assert useful <= pairs.sum() <= 1.25 * useful
    assert edges.max() == 2
