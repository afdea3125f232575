"""Transformer-XL's position term, inside the Mosaic kernels and as a bias elsewhere, against the float64 oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from longformer_jax.attention.backends import recompute as relative
from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands, Relative
from longformer_jax.attention.op import attend
from tests.attention import oracle
from tests.attention.cases import INTERPRET, Case, assert_matches, slow_mosaic
from tests.needs import needs, slow

WIDE = Case(320, 128, batch=2, heads=1, head_dim=64, causal=True, dtype="float16")
# A cache: the queries are the last tokens, and start between two of a dilated head's steps.
CACHED = Case(150, 37, batch=1, heads=3, head_dim=64, causal=True, dilation=(1, 2, 1), dtype="float16", dropout=0.2)
CACHED = dataclasses.replace(CACHED, real=((9, 150),))
TWO_SIDED = Case(200, (70, 5), batch=1, heads=2, head_dim=64, segments=3, dtype="bfloat16", scale=-0.1)


def check(case, implementation, start=0):
    arrays, d_out = case.arrays()
    d_out[:, :start] = 0
    random, scale = np.random.default_rng(2), case.scale or case.head_dim**-0.5
    distances = random.normal(size=(case.heads, sum(case.sides) + 1, case.head_dim)).astype(jnp.dtype(case.dtype))
    shift = random.normal(size=(case.heads, case.head_dim)).astype(np.float32)

    shifted, table = arrays["query"].astype(np.float64) + shift, distances.astype(np.float64)
    bias = scale * np.einsum("bqhd,hsd->bhqs", shifted, table)
    matrices = [arrays[name] for name in ("query", "key", "value")]
    expected = oracle.attention(*matrices, bias, d_out, *case.pattern(), scale, case.dropout_factors())
    d_shifted = scale * np.einsum("bhqs,hsd->bqhd", expected["bias"], table)
    expected["distances"] = scale * np.einsum("bhqs,bqhd->hsd", expected.pop("bias"), shifted)
    expected |= {"shift": d_shifted.sum((0, 1)), "query": (expected["query"] + d_shifted)[:, start:]}

    def op(query, key, value, distances, shift):
        return attend(
            Operands(query, key, value, None, Relative(distances, shift)),
            Band(*case.sides, case.strides, case.causal),
            **jax.tree.map(jnp.asarray, case.token_arrays()),
            scale=scale,
            dropout_rate=case.dropout,
            dropout_seeds=case.seeds(),
            query_start=start,
            implementation=implementation,
            interpret=INTERPRET,
        )

    @jax.jit
    def both_passes(*inputs):
        out, pullback = jax.vjp(op, *inputs)
        return [x.astype(case.dtype) for x in (out, *pullback(d_out[:, start:]))]

    got = both_passes(matrices[0][:, start:], *matrices[1:], distances, shift)
    names = ("out", "query", "key", "value", "distances", "shift")
    assert_matches(dict(zip(names, got, strict=True)), expected | {"out": expected["out"][:, start:]}, case.dtype)


@pytest.mark.parametrize(
    ("implementation", "case", "start"),
    [
        ("chunked", CACHED, 75),
        slow("triton", CACHED, 75),
        slow("triton", TWO_SIDED, 0),
        pytest.param("mosaic", WIDE, 0, marks=slow_mosaic),
        pytest.param("mosaic", CACHED, 75, marks=slow_mosaic),
        pytest.param("mosaic", TWO_SIDED, 0, marks=[*slow_mosaic, needs("exhaustive")]),
    ],
)
def test_outputs_and_all_gradients_equal_the_formula(implementation, case, start):
    check(case, implementation, start)


@needs("slow")
def test_a_head_at_a_time(monkeypatch):
    monkeypatch.setattr(relative, "_WHOLE_BIAS_BYTES", 0)
    check(dataclasses.replace(CACHED, window=36), "triton")  # a window that no cache holds
