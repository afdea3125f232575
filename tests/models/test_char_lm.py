import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import longformer_jax as lf
from longformer_jax.attention import op
from longformer_jax.attention.backends import recompute as relative
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.layers.positions import rotate
from longformer_jax.models.pretrained import named_arrays
from tests.models import formula
from tests.models.samples import TEXT, small_model
from tests.needs import needs, slow

pytestmark = pytest.mark.usefixtures("full_precision")

CAP_AND_SINKS = {"attn_logit_softcapping": 1.5, "attention_sinks": True}


@jax.jit
def logits(model, ids, **arguments):
    return model(ids, **arguments).logits


def build_the_bias_head_by_head(monkeypatch):
    monkeypatch.setattr(relative, "_WHOLE_BIAS_BYTES", 0)
    op._run.clear_cache()


@pytest.mark.parametrize(
    ("positions", "remat", "head_by_head", "fields"),
    [
        slow("relative", False, False, {}),
        ("relative", True, True, {}),
        slow("rotary", True, False, {}),
        slow("relative", True, True, CAP_AND_SINKS),
        pytest.param("alibi", True, False, CAP_AND_SINKS, marks=needs("gate")),
    ],
)
def test_logits_and_gradients_match_the_dense_formula(positions, remat, head_by_head, fields, monkeypatch):
    if head_by_head:
        build_the_bias_head_by_head(monkeypatch)
    model = small_model(positions, remat=remat, **fields)
    arrays, random = named_arrays(model), np.random.default_rng(1)
    cotangent = random.normal(size=(len(TEXT), 256))

    def objective(model):
        out = model(TEXT[None]).logits[0]
        return (out * cotangent).sum(), out

    gradients, out = jax.jit(jax.grad(objective, has_aux=True))(model)
    np.testing.assert_allclose(out, formula.logits(model.config, arrays, TEXT), atol=2e-4)
    for name, gradient in named_arrays(gradients).items():
        step = 1e-6 * np.sign(np.asarray(gradient, np.float64) + random.normal(size=gradient.shape))
        moved = (arrays | {name: np.asarray(arrays[name], np.float64) + sign * step} for sign in (1, -1))
        up, down = ((formula.logits(model.config, x, TEXT) * cotangent).sum() for x in moved)
        assert (np.asarray(gradient) * step).sum() == pytest.approx((up - down) / 2, rel=1e-3), name


def test_a_score_function_sees_true_positions_under_a_cache(tmp_path):
    def score_mod(score, batch, head, query, key):
        return score + (query % 5 == head) * (key % 3)

    small_model("alibi", **CAP_AND_SINKS).save_pretrained(tmp_path)
    model = lf.load_model(tmp_path)
    model.set_attributes(score_mod=score_mod)
    advance = jax.jit(lambda ids, cache: model(ids, cache=cache))
    first = advance(TEXT[None, :73], model.init_cache())
    got = np.concatenate([first.logits[0], advance(TEXT[None, 73:146], first.cache).logits[0]])
    np.testing.assert_allclose(got, formula.logits(model.config, named_arrays(model), TEXT[:146], score_mod), atol=2e-4)


@needs("slow")
def test_runs_eagerly_on_input_shorter_than_the_window():
    model = small_model()
    expected = formula.logits(model.config, named_arrays(model), TEXT[:5])
    np.testing.assert_allclose(model(TEXT[None, :5]).logits[0], expected, atol=2e-4)


@needs("slow")
def test_bfloat16_is_close_to_float32():
    low, full = (logits(small_model(dtype=dtype), TEXT[None]) for dtype in ("bfloat16", None))
    assert low.dtype == jnp.float32
    assert 0 < np.abs(low - full).mean() < 0.05 * np.abs(full).mean()


@pytest.mark.parametrize(
    ("layers", "symbols", "published"), [(12, 27, 40_964_635), (12, 204, 41_055_436), (30, 204, 102_480_076)]
)
def test_parameter_counts_are_transformer_xls_plus_a_final_norm(layers, symbols, published):
    config = lf.CharLMConfig(num_hidden_layers=layers, vocab_size=symbols)
    model = nnx.eval_shape(lambda: lf.CharLM(config, rngs=nnx.Rngs(0)))
    assert sum(x.size for x in named_arrays(model).values()) == published + 2 * 512


def test_packed_and_padded_texts_score_as_they_do_alone():
    model = small_model()
    positions = np.arange(len(TEXT))[None]
    packed = logits(model, TEXT[None], attention_mask=positions >= 10, segment_ids=(positions >= 70) * 1)[0]
    for part in (slice(10, 70), slice(70, None)):
        np.testing.assert_allclose(
            packed[part], formula.logits(model.config, named_arrays(model), TEXT[part]), atol=2e-4
        )


@needs("slow")
def test_dropout_follows_the_rows_key_and_the_position_alone(monkeypatch):
    model = small_model(attention_probs_dropout_prob=0.3)
    ids, keys = np.stack([TEXT, TEXT]), jax.random.split(jax.random.key(0))
    both = logits(model, ids, dropout_key=keys)
    assert np.abs(both[0] - both[1]).mean() > 0.1

    build_the_bias_head_by_head(monkeypatch)
    advance = jax.jit(lambda ids, cache: model(ids, dropout_key=keys[1:], cache=cache))
    first = advance(ids[1:, :75], model.init_cache())
    second = advance(ids[1:, 75:], first.cache)
    np.testing.assert_allclose(np.concatenate([first.logits, second.logits], 1), both[1:], atol=2e-4)


def test_hidden_dropout_keeps_the_mean_and_differs_by_site():
    noise = DropoutKeys(jax.random.split(jax.random.key(0)), jnp.arange(500))
    first, second = (np.asarray(noise.at(site).drop(jnp.ones((2, 500, 64)), 0.2)) for site in (0, 1))
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.2**2, abs=0.005)


def test_rotary_scores_stay_exact_far_into_a_text():
    pair = jax.random.normal(jax.random.key(0), (1, 2, 1, 64))
    near, far = (rotate(pair, jnp.array([start, start + 7]), 10_000.0)[0, :, 0] for start in (0, 2_000_000_000))
    assert float(far[0] @ far[1]) == pytest.approx(float(near[0] @ near[1]), abs=1e-4)


def test_a_traced_id_out_of_range_gives_nan():
    assert np.isnan(logits(small_model(), np.array([[1, 256], [1, -1]]))[:, 1]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(np.array([[1, 300]])), "holds 300, but ids run from 0 to 255"),
        (lambda model: model(TEXT), r"shape \[batch, length\]"),
        (lambda model: model(TEXT[None], cache=model.init_cache(2)), r"init_cache\(1\)"),
        (lambda model: model(TEXT[None], cache=model.init_cache(), segment_ids=TEXT[None]), "Leave out"),
        (lambda _: lf.CharLMConfig(attention_window=(8, 16)), "2 entries for 12 layers"),
        (lambda _: lf.CharLMConfig(attention_dilation=0), "1 is contiguous"),
        (lambda _: lf.CharLMConfig(hidden_size=100), "multiple of twice num_attention_heads"),
        (lambda _: lf.CharLMConfig(position_embedding_type="learned"), "'relative', 'rotary'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(small_model())


def test_equal_configs_compare_equal_and_can_be_resized():
    spelled_out = lf.CharLMConfig(num_hidden_layers=2, attention_window=[8, 8], attention_dilation=[2, [2] * 8])
    assert dataclasses.replace(spelled_out, num_hidden_layers=12) == lf.CharLMConfig(
        attention_window=8, attention_dilation=2
    )
