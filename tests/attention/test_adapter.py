"""`attention_fn` in Flax's modules, against their own dense attention under a band mask."""

import functools

import flax.linen
import jax
import numpy as np
import pytest
from flax import nnx

import longformer_jax as lf

pytestmark = pytest.mark.usefixtures("full_precision")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 21, 16)).astype(np.float32)
AHEAD = np.arange(21) - np.arange(21)[:, None]
BAND = (abs(AHEAD) <= 6) & (AHEAD % 2 == 0)
MASKS = {
    "none": None,
    "causal": nnx.make_causal_mask(X[..., 0]),
    "keys": (np.arange(21) < np.array([[21], [17]]))[:, None, None],
    "any, for each head": (RANDOM.random((2, 4, 21, 21)) < 0.5) | (AHEAD == 0),
}


def layer(attention_fn=nnx.dot_product_attention, **options):
    return nnx.MultiHeadAttention(4, 16, attention_fn=attention_fn, rngs=nnx.Rngs(0), **{"decode": False} | options)


def run(module, x, **arguments):
    return nnx.jit(lambda module, x, mask: module(x, mask=mask, **arguments))(module, x, arguments.pop("mask", None))


@pytest.mark.parametrize("library", ["nnx", "linen"])
@pytest.mark.parametrize("name", MASKS)
def test_every_mask_is_honoured(library, name):
    mask, ours = MASKS[name], lf.attention_fn(window=6, dilation=2)
    both = BAND[None, None] if mask is None else BAND & (mask != 0)
    if library == "nnx":
        got, expected = run(layer(ours, num_kv_heads=2), X, mask=mask), run(layer(num_kv_heads=2), X, mask=both)
    else:
        dense, banded = (flax.linen.MultiHeadDotProductAttention(4, **x) for x in ({}, {"attention_fn": ours}))
        params = jax.jit(dense.init)(jax.random.key(0), X)
        got, expected = jax.jit(banded.apply)(params, X, mask=mask), jax.jit(dense.apply)(params, X, mask=both)
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_decoding_from_a_cache_equals_one_causal_pass():
    whole = run(layer(lf.attention_fn(window=(3, 3), dilation=2)), X, is_causal=True)
    np.testing.assert_allclose(whole, run(layer(), X, mask=(BAND & (AHEAD <= 0))[None, None]), atol=1e-5)
    stepping, step = layer(lf.attention_fn(window=6, dilation=2), decode=True), nnx.jit(lambda module, x: module(x))
    stepping.init_cache((2, 30, 16))
    np.testing.assert_allclose(np.hstack([step(stepping, X[:, [at]]) for at in range(21)]), whole, atol=1e-5)


def test_dropout_is_the_modules():
    module = layer(lf.attention_fn(window=6), dropout_rate=0.5)
    np.testing.assert_array_equal(run(module, X, deterministic=True), run(layer(lf.attention_fn(window=6)), X))
    assert not np.allclose(run(module, X, deterministic=False), run(module, X, deterministic=True), atol=0.01)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(ValueError, match="cannot be combined with global_indices"):
        layer(lf.attention_fn(window=6, global_indices=[[0], [0]]))(X, mask=MASKS["causal"])
    with pytest.raises(ValueError, match="cannot honour sow_weights"):
        layer(lf.attention_fn(window=6))(X, sow_weights=True)
    with pytest.raises(ValueError, match="Did you mean causal"):
        lf.attention_fn(window=6, casual=True)
    bare = flax.linen.MultiHeadDotProductAttention(4, attention_fn=functools.partial(lf.banded_attention, window=6))
    with pytest.raises(ValueError, match=r"takes no dense mask.*attention_fn"):
        bare.init(jax.random.key(0), X, mask=MASKS["causal"])
