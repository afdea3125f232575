import jax
import numpy as np
import pytest

from longformer_jax.models.char_lm import inference
from longformer_jax.models.pretrained import named_arrays, with_arrays
from tests.models import formula
from tests.models.samples import TEXT, small_model
from tests.needs import slow

pytestmark = pytest.mark.usefixtures("full_precision")


def expected_bits(model, context, text):
    return formula.bits(model.config, named_arrays(model), context, text)


@pytest.mark.parametrize(("positions", "chunk"), [slow("relative", 1), ("relative", 64), slow("rotary", 7)])
def test_streaming_equals_one_full_pass(positions, chunk, monkeypatch):
    monkeypatch.setattr(inference, "_STREAM_CHUNK", chunk)
    model = small_model(positions)
    np.testing.assert_allclose(inference.streaming_bits(model, TEXT), expected_bits(model, b" ", TEXT), atol=5e-4)


def test_the_papers_protocol_scores_each_byte_once_with_its_own_sequence():
    model, length, stride = small_model(), 40, 16
    expected = [expected_bits(model, b" ", TEXT[:length])]
    for start in range(length, len(TEXT), stride):
        stop = min(start + stride, len(TEXT))
        expected.append(expected_bits(model, TEXT[stop - length - 1 : start], TEXT[start:stop]))
    got = inference.overlapping_bits(model, TEXT, length, stride)
    np.testing.assert_allclose(got, np.concatenate(expected), atol=5e-4)
    assert np.abs(got - expected_bits(model, b" ", TEXT)).max() > 0.01


def test_the_papers_protocol_equals_a_full_pass_when_it_covers_the_receptive_field():
    model = small_model()
    np.testing.assert_allclose(
        inference.overlapping_bits(model, TEXT, 32_256, 16), expected_bits(model, b" ", TEXT), atol=5e-4
    )


def draw(model, prompt, length, temperature, top_k=None, seed=0):
    return b"".join(inference.sample(model, prompt, length, temperature=temperature, top_k=top_k, seed=seed))


@pytest.mark.parametrize("prompt", [b"", b"The window"])
def test_greedy_sampling_takes_the_full_passes_likeliest_bytes(prompt):
    model = small_model()
    drawn = draw(model, prompt, 100, temperature=0)
    scores = formula.logits(model.config, named_arrays(model), list(b" " + prompt + drawn[:-1]))
    assert list(drawn) == list(scores[len(prompt) :].argmax(1))


def test_samples_follow_the_temperature_top_k_and_seed():
    model = small_model()
    arrays = jax.tree.map(np.zeros_like, named_arrays(model))
    arrays["logit_bias"][list(b"abc")] = 30 + np.log([4, 2, 1])
    model = with_arrays(model, jax.device_put(arrays))
    drawn = draw(model, b"", 2000, temperature=0.5, top_k=2)
    assert set(drawn) == set(b"ab")
    assert drawn.count(b"a") / 2000 == pytest.approx(16 / 20, abs=0.03)
    assert draw(model, b"", 99, 0.5, 2) == drawn[:99] != draw(model, b"", 99, 0.5, 2, seed=1)
    assert drawn[:32] != drawn[32:64]


def test_the_cache_never_grows():
    model = small_model()
    before = jax.eval_shape(model.init_cache)
    after = jax.eval_shape(lambda cache: model(np.zeros((1, 1000), int), cache=cache).cache, before)
    assert after == before
