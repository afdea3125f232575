"""What transformers cannot check: dilation, rotary positions, segments and dropout, against a float64 formula."""

import jax
import numpy as np
import pytest
from scipy import special

import longformer_jax as lf
from tests.encoder.samples import call, randomized, small_config, weights
from tests.needs import slow

pytestmark = pytest.mark.usefixtures("full_precision")

LENGTH, HEADS, SIZE = 21, 3, 24
HIDDEN = np.random.default_rng(0).normal(size=(2, LENGTH, SIZE)).astype(np.float32)
REAL = np.arange(LENGTH) < np.array([[LENGTH], [17]])
SEGMENTS = np.tile(np.arange(LENGTH) // 12, (2, 1))
FEW = np.array([[13, 0, 13], [-1, 19, 4]])  # with a repeat, an unused slot and padding
MANY = np.array([range(0, 18, 2), range(-1, 8)])  # too many to fold the projections into the queries


def formula(arrays, hidden, row, window, dilation, places, positions=None, score_mod=None):
    """One row's weights [heads, i, j] and values [heads, i, j, head_dim]."""
    i, j = np.ogrid[:LENGTH, :LENGTH]
    is_global = np.isin(np.arange(LENGTH), places[row])

    def project(name):
        x = (hidden[row].astype(float) @ arrays[f"{name}.kernel"] + arrays[f"{name}.bias"]).reshape(LENGTH, HEADS, 8)
        if positions is not None and not name.startswith("value"):
            turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * positions[row, :, None, None] / 10.0 ** np.arange(4))
            x = np.concatenate([turned.real, turned.imag], axis=-1)
        return x.swapaxes(0, 1)

    local, own = (project(f"query{kind}") @ project(f"key{kind}").swapaxes(1, 2) for kind in ("", "_global"))
    stride = np.reshape(dilation, (-1, 1, 1))
    seen = ((j - i) % stride == 0) & (abs(j - i) <= stride * window // 2) | is_global[i] | is_global[j]
    seen &= REAL[row][j] & (SEGMENTS[row][i] == SEGMENTS[row][j])
    scores = np.where(is_global[i], own, local) / 8**0.5
    if score_mod:  # a cap of 1.5 comes before it, and a sink after
        scores = score_mod(1.5 * np.tanh(scores / 1.5), row, np.arange(HEADS)[:, None, None], i, j)
    sinks = np.broadcast_to(arrays.get("sinks", np.full(HEADS, -np.inf))[:, None, None], (HEADS, LENGTH, 1))
    probabilities = special.softmax(np.dstack([np.where(seen, scores, -1e30), sinks]), axis=-1)[..., :-1]
    values = np.where(is_global[:, None, None], project("value_global")[:, None], project("value")[:, None])
    return probabilities * REAL[row][i], values


def mix(probabilities, values):
    return np.einsum("hij,hijd->ihd", probabilities, values).reshape(LENGTH, SIZE)


@pytest.mark.parametrize(
    ("places", "positions", "implementation"),
    [(FEW, None, None), (MANY, None, "reference"), (FEW, np.arange(42).reshape(2, 21) ** 2 % 97, None)],
    ids=["folded", "projected", "rotary"],
)
def test_outputs_and_weights_follow_the_formula(places, positions, implementation):
    kind = "absolute" if positions is None else "rotary"
    config = small_config(attention_window=(2, 6), attention_dilation=(1, (2, 1, 3)), position_embedding_type=kind)
    layer = randomized(lf.LongformerSelfAttention, config, 1, implementation=implementation)
    inputs = {"attention_mask": REAL, "segment_ids": SEGMENTS, "global_indices": places, "position_ids": positions}
    out = call(layer, hidden_states=HIDDEN, **inputs)
    banded = jax.jit(lambda layer: layer.attention_weights(HIDDEN, **inputs))(layer)
    assert banded.band.shape == (2, HEADS, LENGTH, 7)
    dense = jax.jit(lambda weights: weights.to_dense())(banded)
    for row in range(2):
        probabilities, values = formula(weights(layer), HIDDEN, row, 6, (2, 1, 3), places, positions)
        np.testing.assert_allclose(out[row], mix(probabilities, values), atol=3e-5)
        np.testing.assert_allclose(dense[row], probabilities, atol=1e-5)


def test_global_rows_drop_the_same_pairs_whether_folded_or_not():
    """Folded, the value bias must be scaled by the weights that survive."""
    layer = randomized(lf.LongformerSelfAttention, small_config(attention_probs_dropout_prob=0.5))
    inputs = {"hidden_states": HIDDEN, "dropout_key": jax.random.key(0)}
    folded = call(layer, **inputs, global_indices=FEW)
    projected = call(layer, **inputs, global_indices=np.pad(FEW, ((0, 0), (0, 9)), constant_values=-1))
    np.testing.assert_allclose(folded, projected, atol=3e-5)
    assert np.abs(folded - call(layer, hidden_states=HIDDEN, global_indices=FEW))[0, 0].max() > 0.1


def test_too_many_globals_is_an_error_and_under_jit_a_row_of_nan():
    layer = randomized(lf.LongformerSelfAttention, small_config())
    mask = np.zeros((2, LENGTH), int)
    mask[0, [1, 5, 9]] = mask[1, [3, 4, 20]] = 1  # the last is padding, so it does not count
    inputs = {"hidden_states": HIDDEN, "attention_mask": REAL, "global_attention_mask": mask}
    with pytest.raises(ValueError, match="Row 0 has 3 global tokens, and max_global_tokens is 2"):
        layer(**inputs, max_global_tokens=2)
    with pytest.raises(ValueError, match="Pass max_global_tokens"):
        call(layer, **inputs)
    out = call(layer, **inputs, max_global_tokens=2)
    assert np.isnan(out[0]).all()
    np.testing.assert_allclose(out[1], layer(**inputs)[1], atol=1e-5)


def test_the_plot_shows_the_pattern():
    import matplotlib

    matplotlib.use("agg")
    ax = lf.plot_attention_pattern(9, window=2, dilation=2, global_indices=[7])
    i, j = np.ogrid[:9, :9]
    np.testing.assert_array_equal(ax.images[0].get_array(), np.isin(i - j, (-2, 0, 2)) | (i == 7) | (j == 7))


@pytest.mark.parametrize("places", [FEW, slow(MANY)], ids=["folded", "projected"])
def test_a_cap_sinks_and_a_score_function_reach_global_rows_and_weights(places):
    def score_mod(score, batch, head, query, key):
        return score * (1 + batch) + (query + 2 * key + head) % 3

    fields = {"attn_logit_softcapping": 1.5, "attention_sinks": True, "attention_dilation": (1, (2, 1, 3))}
    layer = randomized(lf.LongformerSelfAttention, small_config(attention_window=(2, 6), **fields), 1)
    layer.score_mod = score_mod
    inputs = {"attention_mask": REAL, "segment_ids": SEGMENTS, "global_indices": places}
    out, dense = jax.jit(lambda x: (x(HIDDEN, **inputs), x.attention_weights(HIDDEN, **inputs).to_dense()))(layer)
    for row in range(2):
        probabilities, values = formula(weights(layer), HIDDEN, row, 6, (2, 1, 3), places, None, score_mod)
        np.testing.assert_allclose(dense[row], probabilities, atol=1e-5)
        np.testing.assert_allclose(out[row], mix(probabilities, values), atol=1e-4)
