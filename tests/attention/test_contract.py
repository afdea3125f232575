"""Every back end against the float64 oracle, outputs and gradients."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from longformer_jax.attention.backends.chunked import step as plan
from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands, Settings
from longformer_jax.attention.op import attend, banded_attention
from tests.attention import oracle
from tests.attention.cases import BACKENDS, BACKENDS_WITH_BIAS, INTERPRET, Case, assert_matches, attention, slow_mosaic
from tests.needs import as_case, needs, slow, slow_except

EVERYTHING = Case(
    150,
    (40, 9),
    batch=3,
    heads=3,
    dilation=(1, 3, 1),
    real=((0, 150), (11, 97), (0, 0)),
    segments=3,
    globals=((0, 75, 149), (-1, 20, 120), (5, -1, -1)),
    bias="bhl",
    dropout=0.25,
)

CASES = {
    **{f"length {length}": Case(length, 64, bias="bhl") for length in (1, 63, 64, 65, 192)},
    "window longer than the input": Case(37, 512, bias="hl", dilation=(1, 2)),
    "window of nothing": Case(70, 0),
    "tiles inside the band": Case(700, 400, batch=1, dilation=(1, 2), bias="bhl", dropout=0.1, globals=((3, 600),)),
    "causal": Case(333, 191, causal=True),
    "causal pair ignores its right side": Case(90, (5, 7), causal=True, bias="l"),
    "right side only": Case(200, (0, 130), dilation=2),
    "dilation beyond the length": Case(20, 4, dilation=(19, 1000), bias="b"),
    "all-padding row": Case(100, 16, real=((0, 0), (0, 61))),
    "0, 1 and 3 globals": Case(100, 16, batch=3, globals=((-1, -1, -1), (-1, 50, -1), (99, 0, 3)), bias=""),
    "repeated and padded globals": Case(70, 8, globals=((4, 4, 69), (60, 2, 60)), real=((0, 70), (0, 50))),
    "more globals than a tile": Case(160, 8, batch=1, globals=(tuple(range(0, 140, 2)),)),
    "causal with globals": Case(130, 10, causal=True, globals=((0, 64), (129, 70)), dropout=0.5, bias="h"),
    "whole tiles": Case(384, 256, batch=1, heads=1, dropout=0.2),
    "global rows over two parts": Case(600, 8, batch=1, heads=1, real=((70, 580),), globals=((90, 550),), dropout=0.2),
    "grouped heads": Case(130, 40, heads=4, group=2, dilation=(1, 1, 1, 3), globals=((0, 70), (9, -1)), dropout=0.2),
    "one head of keys, after a cache": dataclasses.replace(EVERYTHING, group=3, cached=67),
    "one query": Case(100, 30, batch=1, heads=4, group=2, causal=True, cached=99),
    "negative scale": Case(70, 20, batch=1, scale=-0.2),
    "scale of zero": Case(70, 20, batch=1, scale=0.0),
    "large scores": Case(130, 64, magnitude=30, head_dim=32, scale=0.1),
    **{f"head size {size}": Case(80, 32, batch=1, head_dim=size) for size in (24, 64, 128)},
    **{
        f"everything in {dtype}": dataclasses.replace(EVERYTHING, dtype=dtype)
        for dtype in ("float32", "bfloat16", "float16")
    },
}

QUICK_EDGES = [
    *((name, "chunked") for name in CASES if not name.startswith(("everything", "tiles", "head size"))),
    *(("everything in float32", name) for name in ("reference", "chunked", "triton")),
    *((name, "triton") for name in ("length 65", "repeated and padded globals")),
]

every_backend = pytest.mark.parametrize("implementation", slow_except(BACKENDS, "chunked"))
backends_with_bias = pytest.mark.parametrize("implementation", slow_except(BACKENDS_WITH_BIAS, "chunked"))


@pytest.mark.parametrize(
    ("name", "implementation"),
    slow_except(
        [pytest.param(name, *x.values, marks=x.marks) for name in CASES for x in map(as_case, BACKENDS)], *QUICK_EDGES
    ),
)
def test_edges(name, implementation):
    CASES[name].check(implementation)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=slow_mosaic)
        for name in (
            "length 65",
            "global rows over two parts",
            "causal with globals",
            "head size 128",
            "grouped heads",
            "one head of keys, after a cache",
            "one query",
            "everything in bfloat16",
        )
    ],
)
def test_the_main_edges_on_mosaic(name):
    CASES[name].check("mosaic")


@pytest.mark.parametrize("implementation", ["chunked", "triton"])
def test_grouped_heads_are_jaxs_own_and_no_key_is_repeated(implementation):
    query, key, value = (
        np.random.default_rng(n).normal(size=(1, 90, x, 16)).astype("f") for n, x in enumerate((6, 2, 2))
    )
    ours = jax.jit(lambda q, k, v: attention(implementation)(q, k, v, window=20, causal=True))
    with jax.default_matmul_precision("highest"):
        theirs = jax.nn.dot_product_attention(query, key, value, is_causal=True, local_window_size=(20, 0))
        np.testing.assert_allclose(ours(query, key, value), theirs, atol=2e-5)
    assert "f32[1,90,6,16]" not in str(jax.make_jaxpr(ours)(query[:, -8:], key, value))


@st.composite
def cases(draw):
    batch, heads, length = (
        draw(st.integers(1, 3)),
        draw(st.integers(1, 3)),
        draw(st.integers(1, 40).map(lambda n: 7 * n)),
    )

    def per_row(strategy):
        return st.none() | st.tuples(*[strategy] * batch)

    return Case(
        length,
        draw(st.tuples(st.integers(0, 150), st.integers(0, 150)) | st.integers(0, 100).map(lambda half: 2 * half)),
        batch=batch,
        heads=heads,
        head_dim=draw(st.sampled_from((16, 20, 32))),
        dilation=draw(st.tuples(*[st.integers(1, 5)] * heads)),
        causal=draw(st.booleans()),
        real=draw(per_row(st.tuples(st.integers(0, length // 3), st.integers(length // 2, length)))),
        segments=draw(st.integers(0, 4)),
        globals=draw(per_row(st.tuples(*[st.integers(-1, length - 1)] * 3))),
        bias=draw(st.sampled_from((None, "bhl", "hl", "bl", "h", ""))),
        dropout=draw(st.sampled_from((0.0, 0.3))),
        dtype=draw(st.sampled_from(("float32", "float32", "bfloat16", "float16"))),
    )


@every_backend
def test_random_calls(implementation):
    # Mosaic's interpreter is ten times as slow.
    @settings(max_examples=max(1, settings().max_examples // (3 if implementation == "mosaic" else 1)))
    @given(case=cases())
    def check(case):
        case.check(implementation)

    check()


def test_oracle_gradients_match_finite_differences():
    case = dataclasses.replace(EVERYTHING, bias="hl", dtype="float64")
    arrays, d_out = case.arrays()
    dropout = np.random.default_rng(0).integers(0, 2, case.pattern()[0].shape) * 2.0

    def evaluate(arrays):
        return oracle.attention(
            *(arrays[n] for n in ("query", "key", "value", "bias")), d_out, *case.pattern(), 0.3, dropout
        )

    for name, array in arrays.items():
        step = 1e-6 * np.random.default_rng(1).normal(size=array.shape)
        up, down = ((evaluate(arrays | {name: array + sign * step})["out"] * d_out).sum() for sign in (1, -1))
        assert (up - down) / 2 == pytest.approx((evaluate(arrays)[name] * step).sum(), rel=1e-5)


def test_oracle_agrees_with_jax_where_jax_has_the_feature():
    case = Case(50, (7, 3))
    arrays, _ = case.arrays()
    with jax.default_matmul_precision("highest"):
        theirs = jax.nn.dot_product_attention(**arrays, local_window_size=(7, 3))
    np.testing.assert_allclose(theirs, case.expected()["out"], atol=1e-5)


def test_chunked_gives_full_attention_no_more_keys_than_there_are():
    query, key, value, cotangent = jax.random.normal(jax.random.key(0), (4, 2, 1100, 1, 4))
    mask = np.arange(1100) < np.array([[1100], [700]])
    (loop,) = plan.make_plans(Settings(Band(1099, 1099, (1,), False), 1.0), Operands(query, key, value), 0)
    assert (loop.window, loop.steps > 2) == (1100, True)

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(implementation):
        options = {"attention_mask": mask, "global_indices": [[3], [9]], "implementation": implementation}
        options |= {"window": 4000, "dropout_rate": 0.1, "dropout_key": jax.random.key(1)}
        out, pullback = jax.vjp(functools.partial(banded_attention, **options), query, key, value)
        return out, *pullback(cotangent)

    np.testing.assert_allclose(both_passes("chunked"), both_passes("reference"), atol=1e-4)


@needs("slow")
@pytest.mark.parametrize("budget", [1, 9_000])
def test_chunked_does_not_depend_on_how_much_a_step_takes(budget, monkeypatch):
    monkeypatch.setattr(plan, "_SCORES_PER_STEP_ON_CPU", budget)
    monkeypatch.setattr(plan, "_SCORES_PER_STEP_ON_ACCELERATOR", budget)
    # A window of its own keeps this call out of other tests' compilation caches.
    dataclasses.replace(EVERYTHING, window=(39, 9 + budget % 2), bias="h").check("chunked")


@every_backend
def test_padded_queries_give_exact_zeros(implementation):
    results = EVERYTHING.suited_to(implementation).run(implementation)
    padding = ~EVERYTHING.token_arrays()["attention_mask"]
    for name in ("out", "query", "key", "value"):
        assert not np.asarray(results[name])[padding].any()


@backends_with_bias
def test_a_bias_of_minus_infinity_masks(implementation):
    case = Case(70, 8, bias="l")
    arrays, d_out = case.arrays()
    arrays["bias"][:, :, :, 2] = arrays["bias"][:, :, 30] = -np.inf
    got = case.function(implementation)(arrays, d_out, {})
    inputs = (arrays[name] for name in ("query", "key", "value", "bias"))
    assert_matches(got, oracle.attention(*inputs, d_out, *case.pattern(), 0.25))
    assert not np.asarray(got["out"][:, 30]).any()


@backends_with_bias
def test_a_huge_finite_bias_on_a_whole_row_gives_even_weights(implementation):
    """Additive masks use -1e9 or the lowest float, which absorb the scores in float32."""
    case = Case(70, 8, bias="l")
    arrays, d_out = case.arrays()
    arrays["bias"][:, :, 30], arrays["bias"][:, :, 31] = -1e9, np.finfo(np.float32).min
    got = jax.block_until_ready(case.function(implementation)(arrays, d_out, {}))  # it reads these arrays in place
    arrays["bias"][:, :, 30:32] = arrays["query"][:, 30:32] = 0
    inputs = (arrays[name] for name in ("query", "key", "value", "bias"))
    expected = oracle.attention(*inputs, d_out, *case.pattern(), 0.25)
    del got["key"], expected["key"]  # the only result that needs the queries which were zeroed
    assert_matches(got, expected)


@every_backend
@pytest.mark.parametrize("boundary", [slow("future"), "segment"])
def test_nothing_leaks(boundary, implementation):
    case = Case(150, 100, dilation=(1, 2), causal=boundary == "future", globals=((10, 100), (76, 77)))
    case = case.suited_to(implementation)
    arrays, d_out = case.arrays()
    beyond = np.arange(150) >= 77
    tokens = case.token_arrays() | ({"segment_ids": np.tile(beyond, (2, 1)) * 1} if boundary == "segment" else {})
    d_out[:, beyond] = 0
    run = case.function(implementation)
    before = run(arrays, d_out, tokens)
    after = run({name: np.where(beyond[:, None, None], 50 * x, x) for name, x in arrays.items()}, d_out, tokens)

    np.testing.assert_array_equal(before["out"][:, :77], after["out"][:, :77])
    assert not np.array_equal(before["out"][:, 77], after["out"][:, 77])
    for name in arrays:
        assert not np.asarray(before[name][:, 77:]).any()


@every_backend
@pytest.mark.usefixtures("full_precision")
def test_moving_globals_does_not_recompile(implementation):
    case = Case(70, 8, globals=((0, -1), (3, 4))).suited_to(implementation)
    arrays, _ = case.arrays()
    attention(implementation)(**arrays, **case.token_arrays(), window=8)
    moved = dataclasses.replace(case, globals=((69, 30), (-1, -1)))
    with jax.no_tracing():
        out = attention(implementation)(**arrays, **moved.token_arrays(), window=8)
    assert_matches({"out": out}, {"out": moved.expected()["out"]}, case.dtype)


@needs("slow")
@every_backend
@pytest.mark.parametrize(
    ("start", "stop", "causal", "global_rows"), [(101, 102, True, True), (83, 150, True, True), (50, 120, False, False)]
)
def test_a_part_of_the_queries_rows_and_keys_gives_that_part_of_the_whole(
    start, stop, causal, global_rows, implementation
):
    """The private call behind micro-batches, the key/value cache and the encoder's separate global rows."""
    case = dataclasses.replace(
        EVERYTHING, window=(12, 5), causal=causal, real=((0, 150), (0, 140), (0, 110)), globals=((20, 101),) * 3
    ).suited_to(implementation)
    if global_rows:
        case = dataclasses.replace(case, real=((9, 150), (9, 140), (9, 110)))  # global rows would see the dropped keys
    arrays, d_out = case.arrays()
    rows, queries, keys = slice(1, 3), slice(start, stop), slice(9, None)
    d_part = np.zeros_like(d_out)
    d_part[rows, queries] = d_out[rows, queries]
    tokens = {name: jnp.asarray(x[rows, keys]) for name, x in case.token_arrays().items()}
    tokens["global_indices"] = jnp.array(case.globals)[rows] - 9

    def part(x):
        bias = x["bias"][rows, :, queries] if "bias" in x else None
        return Operands(x["query"][rows, queries], x["key"][rows, keys], x["value"][rows, keys], bias)

    def by_name(out, gradients):
        return {"out": out} | {name: x for name, x in gradients._asdict().items() if x is not None}

    def run(operands):
        return attend(
            operands,
            Band(12, 5, case.dilation, causal),
            **tokens,
            scale=case.head_dim**-0.5,
            global_rows=global_rows,
            dropout_rate=case.dropout,
            dropout_seeds=case.seeds()[rows],
            query_start=start - 9,
            position_offset=9,
            implementation=implementation,
            interpret=INTERPRET,
        )

    with jax.default_matmul_precision("highest"):
        out, pullback = jax.vjp(run, part(jax.tree.map(jnp.asarray, arrays)))
    expected = case.expected(d_part, global_rows)
    assert_matches(
        by_name(out, pullback(d_out[rows, queries])[0]),
        by_name(expected["out"][rows, queries], part(jax.tree.map(jnp.asarray, expected))),
        case.dtype,
    )


@needs("slow")
@every_backend
def test_works_with_64_bit_types_enabled(implementation):
    with jax.enable_x64():
        dataclasses.replace(EVERYTHING, window=(130, 4)).check(implementation)


@every_backend
def test_composes_with_vmap_checkpoint_and_a_fixed_bias(implementation):
    case = Case(70, 8, bias="h").suited_to(implementation)
    arrays, d_out = case.arrays()

    @jax.checkpoint
    def loss(query, d_out, key, value):
        out = attention(implementation)(query[None], key[None], value[None], window=8, bias=arrays.get("bias"))
        return (out * d_out).sum()

    with jax.default_matmul_precision("highest"):
        got = jax.jit(jax.vmap(jax.grad(loss)))(arrays["query"], d_out, arrays["key"], arrays["value"])
    assert_matches({"query": got}, {"query": case.expected()["query"]}, case.dtype)
