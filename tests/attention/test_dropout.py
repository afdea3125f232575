"""The dropout hash behaves like independent draws. The contract suite checks that back ends apply it alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.attention.dropout import draw_seeds, pair_mask, row_keys


def masks(rate, key=0, offset=0):
    positions = jnp.arange(256).reshape(1, 1, -1)
    seeds = draw_seeds(row_keys(jax.random.key(key), 4), 4)
    return np.asarray(pair_mask(seeds, jnp.int32(offset), positions[..., None], positions[..., None, :], rate))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("offset", [0, 2**30])
def test_drops_at_the_rate_with_binomial_spread(rate, offset):
    dropped = ~masks(rate, offset=offset)
    assert dropped.mean() == pytest.approx(rate, abs=4 * np.sqrt(rate * (1 - rate) / dropped.size))
    for axis in (2, 3):
        assert dropped.sum(axis).var() == pytest.approx(256 * rate * (1 - rate), rel=0.12)


def test_neighbours_along_every_axis_are_uncorrelated():
    signs = 2.0 * masks(0.5) - 1
    products = [signs * np.roll(signs, 1, axis) for axis in range(4)]
    products += [signs * (2.0 * masks(0.5, key=1) - 1), signs * np.roll(signs, (1, 1), (2, 3))]
    products.append(np.triu(signs * signs.swapaxes(2, 3), 1))
    # A hash that merely combined a bit of i with a bit of j would fix the parity of every rectangle.
    products.append(products[2] * np.roll(products[2], 1, 3))
    for product in products:
        assert abs(product.mean()) < 4 / np.sqrt(signs.size)


def test_old_style_keys_and_keys_per_row_give_the_same_mask():
    x = jax.random.normal(jax.random.key(0), (3, 20, 2, 16))

    def attend(x, key):
        return lf.banded_attention(x, x, x, window=8, dropout_rate=0.5, dropout_key=key)

    whole = attend(x, jax.random.key(5))
    np.testing.assert_array_equal(attend(x, jax.random.PRNGKey(5)), whole)
    np.testing.assert_allclose(attend(x[2:], jax.random.fold_in(jax.random.key(5), 2)[None]), whole[2:], atol=1e-5)
    assert not np.allclose(attend(x, jax.random.key(6)), whole, atol=0.1)
