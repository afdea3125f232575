"""Score functions, sinks and the log-sum-exp, on every back end."""

import dataclasses
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import longformer_jax as lf
from longformer_jax.attention import backends
from longformer_jax.attention.score_mod.program import ELEMENTWISE
from longformer_jax.attention.score_mod.tracing import prepare
from tests.attention.cases import INTERPRET, Case, attention, slow_mosaic
from tests.attention.scored import Scored, every_operation
from tests.needs import needs, slow

pytestmark = pytest.mark.usefixtures("full_precision")

RANDOM = np.random.default_rng(0)
FEATURES = {"real": ((0, 100), (11, 77)), "segments": 2, "globals": ((0, 75, 99), (-1, 20, 90)), "dropout": 0.25}
BUSY = Case(100, (40, 9), dilation=(1, 3), bias="hl", **FEATURES)
CACHED = Case(100, 30, heads=4, group=2, dilation=(1, 1, 2, 1), causal=True, cached=37, globals=((0, 75), (50, -1)))
ARRAYS = {
    "slopes": RANDOM.uniform(0, 0.2, (2, 4)).astype("f"),
    "heat": RANDOM.uniform(0.5, 2, (2, 100)).astype("f"),
    "favour": RANDOM.normal(size=(100, 4)).astype("f"),
}
TABLE = {"table": RANDOM.normal(size=(4, 21)).astype("f")}
X = RANDOM.normal(size=(3, 1, 40, 2, 16)).astype("f")

MOSAIC = pytest.param("mosaic", marks=slow_mosaic)


def by_token(arrays, score, b, h, i, j):
    """It reads every index, masks some pairs and all of some queries, and caps the rest."""
    score = score * arrays["heat"][b, i] + arrays["favour"][j, h] - arrays["slopes"][b, h] * jnp.abs(i - j)
    score += jax.nn.softplus(score)  # a call with its own rule for gradients
    return jnp.where(((i + 2 * j) % 7 == 3) | (i == 41), -jnp.inf, 3 * jnp.tanh(score / 3))


def by_distance(arrays, score, b, h, i, j):
    return score + arrays["table"][h, jnp.clip(j - i, -10, 10) + 10]


def prepared(score_mod):
    return prepare(score_mod, 2, 2, *[jnp.arange(9)[None]] * 2)


@pytest.mark.parametrize("implementation", [slow("reference"), "chunked", "triton", MOSAIC])
@pytest.mark.parametrize("case", [BUSY, slow(CACHED)], ids=["busy", "cached"])
def test_a_function_of_every_index_with_sinks_and_the_lse(case, implementation):
    Scored(case, by_token, ARRAYS, sinks=True, lse=True).check(implementation)


@needs("slow")
@pytest.mark.parametrize("implementation", ["reference", "chunked", "triton", MOSAIC])
@pytest.mark.parametrize(
    "scored",
    [
        Scored(dataclasses.replace(BUSY, bias=None), lse=True),
        Scored(Case(256, 128, batch=1, heads=1, dtype="bfloat16"), lambda _, *pair: lf.scores.soft_cap(1)(*pair)),
        Scored(Case(70, 40, causal=True), lambda _, score, b, h, i, j: score * jnp.sqrt(i - j) - jnp.log(i - j + 1)),
    ],
    ids=["lse alone", "cap at the band's edges", "NaN at masked pairs"],
)
def test_edges(scored, implementation):
    scored.check(implementation)


def random_function(seed):
    random = np.random.default_rng(seed)
    leaves = [
        lambda a, s, b, h, i, j: s,
        lambda a, s, b, h, i, j: (i - j) / 16,
        lambda a, s, b, h, i, j: a["slopes"][b, h] * 5,
        lambda a, s, b, h, i, j: a["heat"][b, i],
        lambda a, s, b, h, i, j: a["favour"][j, h],
        lambda a, s, b, h, i, j: jnp.where((i * (h + 1) + j + b) % 3 == 0, 0.3, -0.4),
    ]
    ways = [
        jnp.add,
        jnp.subtract,
        lambda x, y: x * jnp.tanh(y),
        lambda x, y: x / (1 + y**2),
        lambda x, y: x + jnp.sin(y),
    ]

    def tree(depth):
        if not depth:
            return leaves[random.integers(len(leaves))]
        way, first, second = ways[random.integers(len(ways))], tree(depth - 1), tree(random.integers(depth))
        return lambda *pair: way(first(*pair), second(*pair))

    first, second = tree(2), tree(2)
    return lambda *pair: pair[1] * jax.nn.sigmoid(first(*pair)) + second(*pair)


@pytest.mark.parametrize(
    ("implementation", "seed"),
    [
        *(slow(name, seed) for name in ("chunked", "triton") for seed in range(3)),
        pytest.param("mosaic", 3, marks=slow_mosaic),
    ],
)
def test_random_functions(implementation, seed):
    case = dataclasses.replace((BUSY, CACHED)[seed % 2], bias=None)
    Scored(case, random_function(seed), ARRAYS, learned=implementation == "chunked", lse=seed > 1).check(implementation)


@pytest.mark.parametrize("implementation", [slow("triton"), MOSAIC])
def test_every_operation_that_the_kernels_take(implementation):
    Scored(Case(70, 40, batch=1, heads=1), lambda _, *pair: every_operation(*pair)).check(implementation)


def test_that_function_has_them_all_and_numpy_agrees():
    function, terms, _ = prepared(every_operation)
    unused = ELEMENTWISE.keys() - {own.name for own in function.program.operations}
    assert unused <= {"one_minus_square"}  # which older JAX lacks
    scores = RANDOM.normal(size=(2, 2, 9, 9)).astype("f")
    wanted = jax.jit(lambda x: jax.jvp(lambda x: every_operation(x, *np.ogrid[:2, :2, :9, :9]), (x,), (x**0,)))(scores)
    got = function.program.in_numpy(scores, jax.device_get(jax.tree.leaves(terms.for_all_pairs())))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("score_mod", "arrays", "implementation", "reason"),
    [
        (by_token, ARRAYS, None, "the kernels give no gradient for an array"),
        slow(by_distance, TABLE, None, "looks up an array by both the query and the key"),
        slow(by_distance, TABLE, "reference", None),
    ],
)
def test_arrays_that_it_closes_over_get_their_gradients(score_mod, arrays, implementation, reason, caplog):
    backends._log_once.cache_clear()
    Scored(dataclasses.replace(CACHED, dilation=1), score_mod, arrays, learned=True).check(implementation)
    warnings = [own.message for own in caplog.records if own.levelno >= logging.WARNING]
    assert [reason in own for own in warnings] == [True] * bool(reason)


@pytest.mark.parametrize(
    ("score_mod", "arrays", "message"),
    [
        (by_token, ARRAYS, "no gradient for an array"),
        (by_distance, TABLE, "looks up an array by both"),
        (lambda _, score, *others: jnp.arctan(score), {}, "have no atan, which score_mod"),
        (lambda _, score, *others: score.astype(jnp.bfloat16) * 3, {}, "computes in bfloat16"),
    ],
)
def test_a_named_kernel_refuses_what_it_cannot_do(score_mod, arrays, message):
    scored = Scored(Case(100, 8), score_mod, arrays, learned=True)
    with pytest.raises(ValueError, match=f"'triton' cannot run: .*{message}"):
        scored.function("triton").trace(*scored.inputs(), {})


@pytest.mark.parametrize("implementation", ["chunked", slow("triton")])
def test_a_users_own_rule_for_gradients_is_kept(implementation):
    reversed_gradient = jax.custom_vjp(lambda x: x)
    reversed_gradient.defvjp(lambda x: (x, None), lambda _, d: (-d,))

    def d_query(score_mod):
        return jax.grad(lambda q: attention(implementation)(q, *X[1:], window=8, score_mod=score_mod).sum())(X[0])

    np.testing.assert_allclose(d_query(lambda score, *_: reversed_gradient(score)), -d_query(None), atol=1e-5)


def test_a_function_is_known_by_what_it_computes():
    def nested(values):
        return lambda *pair: jax.jit(lambda score, j: score * jnp.array(values)[j % 2] + 1e-9)(
            pair[0], pair[4] - pair[3]
        )

    assert prepared(lf.scores.soft_cap(30)).function == prepared(lf.scores.soft_cap(30.0)).function
    assert prepared(lf.scores.soft_cap(30)).function != prepared(lf.scores.soft_cap(30.00001)).function
    outs = [lf.banded_attention(*X, window=8, score_mod=nested([1.0, x])) for x in (1.0, 2.0)]
    assert np.abs(outs[0] - outs[1]).max() > 0.01
    spellings = [lf.scores.soft_cap(5), lambda s, *_: jnp.tanh(0.2 * s) * 5, lambda s, *_: jnp.tanh(s) * 5]
    straight_through = jax.custom_jvp(lambda s: jnp.tanh(s / 5) * 5)
    straight_through.defjvp(lambda s, d: (straight_through(*s), *d))
    spellings += [lambda s, *_: straight_through(s), lf.scores.alibi(2)]
    assert [prepared(x).function.program.soft_cap for x in spellings] == [5, 5, None, None, None]


def test_no_array_has_the_bands_size():
    x = jax.ShapeDtypeStruct((1, 2**16, 2, 16), np.float32)
    score_mod = lf.scores.chain(lf.scores.soft_cap(5), lf.scores.alibi(2))

    def loss(x, sinks):
        return lf.banded_attention(x, x, x, window=512, score_mod=score_mod, sinks=sinks, global_indices=[[0]]).sum()

    shapes = re.findall(r"\[([\d,]+)\]", str(jax.make_jaxpr(jax.grad(loss))(x, np.zeros(2, "f"))))
    assert max(np.prod(list(map(int, shape.split(",")))) for shape in shapes) == x.size


def test_a_pair_that_a_bias_masks_stays_masked_under_a_cap():
    bias, options = np.zeros((1, 1, 1, 9), "f"), {"score_mod": lf.scores.soft_cap(1)}
    bias[..., 5:] = -np.inf
    for implementation in ("chunked", "triton"):
        got = attention(implementation)(*X, window=8, bias=bias, **options)
        np.testing.assert_allclose(got, lf.banded_attention(*X, window=4, causal=True, **options), atol=1e-5)


def test_two_halves_merge_by_their_lse():
    sides = [(3, 0), (0, 3)]
    later_only = {(0, 3): lambda score, b, h, i, j: jnp.where(j > i, score, -jnp.inf)}
    parts = [lf.banded_attention(*X, window=x, score_mod=later_only.get(x), return_lse=True) for x in sides]
    shares = jax.nn.softmax(jnp.stack([lse for _, lse in parts]), axis=0)[..., None]
    whole = jax.nn.dot_product_attention(*X, local_window_size=3)
    np.testing.assert_allclose((shares * jnp.stack([out for out, _ in parts])).sum(axis=0), whole, atol=1e-5)


@pytest.mark.parametrize(("heads", "slopes"), [(4, [2, 4, 6, 8]), (12, [*range(1, 9), 0.5, 1.5, 2.5, 3.5])])
def test_alibis_slopes_are_the_papers(heads, slopes):
    got = lf.scores.alibi(heads)(0.0, 0, jnp.arange(heads + 1), jnp.int32(10**8), jnp.int32(10**8 + 3))
    np.testing.assert_allclose(got, [*(-3 * 0.5 ** np.array(slopes)), np.nan], rtol=1e-6)


@needs("slow")
def test_a_flax_module_that_decodes_sees_true_positions():
    attend = lf.attention_fn(window=3, causal=True, score_mod=lambda score, b, h, i, j: score * (1 + i % 3) + (j == 2))
    layer = nnx.MultiHeadAttention(2, 16, attention_fn=attend, decode=False, rngs=nnx.Rngs(0))
    whole = layer(x := X[0, :, :7, 0])
    layer.init_cache(x.shape)
    np.testing.assert_allclose(np.hstack([layer(x[:, [n]], decode=True) for n in range(7)]), whole, atol=1e-5)


@pytest.mark.parametrize("implementation", ["chunked", slow("triton"), pytest.param("splash", marks=needs("slow"))])
def test_rows_and_tokens_that_a_mesh_splits_keep_their_indices(implementation):
    case = dataclasses.replace(BUSY, length=99, bias=None, causal=True, globals=((0, 75), (-1, 20)))
    scored = Scored(case, by_token, ARRAYS, implementation == "chunked", sinks=True, lse=True)
    if implementation == "splash":
        scored = Scored(case, lambda _, *pair: lf.scores.soft_cap(2)(*pair), sinks=True, lse=True)
    mesh = jax.make_mesh((2, 2), ("data", "sequence"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        scored.check(implementation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda score, b, h, i, j: score if i > j else 0.0}, "use jnp.where for an if"),
        ({"score_mod": lambda score, b, h, i, j: score * np.ones(2)[h]}, "use jnp in place of NumPy"),
        ({"score_mod": lambda score, b, h, i, j: score * [1, 2][h]}, "index only jnp arrays"),
        ({"score_mod": lambda score, b, h, i, j: score * jnp.ones(2)}, r"one score, not an array of shape \(2,\)"),
        ({"score_mod": lambda score, b, h, i, j: None}, "one score, not None"),
        ({"score_mod": lambda score, b, h, i, j: i >= j}, "To mask, return jnp.where"),
        ({"score_mod": lambda score: score}, r"score_mod\(score, batch, head, query_index, key_index\) failed"),
        ({"sinks": np.zeros(3)}, r"each of the query's heads, \[2\]"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        lf.banded_attention(*X, window=8, **options)


@needs("compare")
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_transformers_own_attention(family):
    import importlib
    import types

    import torch

    query, key, value = (RANDOM.normal(size=(2, 50, heads, 16)).astype("f") for heads in (4, 2, 2))
    sinks, back = RANDOM.normal(size=4).astype("f"), np.subtract.outer(np.arange(50), np.arange(50))
    tensors = [torch.tensor(x, requires_grad=True) for x in (query, key, value, sinks)]
    module = types.SimpleNamespace(num_key_value_groups=2, training=False, sinks=tensors[3])
    mask = torch.tensor(np.where((back >= 0) & (back < 8), 0, -np.inf).astype("f"))[None, None]
    eager = importlib.import_module(f"transformers.models.{family}.modeling_{family}").eager_attention_forward
    theirs = eager(module, *(x.transpose(1, 2) for x in tensors[:3]), mask, scaling=0.7, softcap=2.0)[0]
    theirs.square().sum().backward()

    def ours(query, key, value, sinks):
        own = {"score_mod": lf.scores.soft_cap(2.0)} if family == "gemma2" else {"sinks": sinks}
        return lf.banded_attention(query, key, value, window=7, causal=True, scale=0.7, interpret=INTERPRET, **own)

    out, pull_back = jax.vjp(ours, query, key, value, sinks)
    np.testing.assert_allclose(out, theirs.detach(), atol=1e-5)
    for got, tensor in zip(pull_back(2 * out), tensors, strict=True):
        np.testing.assert_allclose(got, 0 if tensor.grad is None else tensor.grad, atol=2e-4, rtol=1e-4)
