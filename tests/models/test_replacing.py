"""A subclass or a replaced submodule is what runs."""

import jax
import numpy as np
import pytest
from flax import nnx

import longformer_jax as lf
from longformer_jax.models.pretrained import named_arrays, with_arrays
from tests.encoder.samples import SIZES, call, randomized, small_config
from tests.led.samples import led_config
from tests.needs import needs, slow

pytestmark = pytest.mark.usefixtures("full_precision")

IDS = np.random.default_rng(0).integers(3, 50, (2, 12))
KEY = jax.random.key(0)


def build(name, remat=False):
    """A model, its first layer, that layer's name, and a function that gives its output with dropout on."""
    if name == "encoder":
        model = randomized(lf.LongformerForMaskedLM, small_config(num_hidden_layers=1, attention_window=4), remat=remat)
        layers, path, inputs = model.longformer.layers, "longformer.layers.0", {"global_indices": IDS[:, :1] * 0}
    elif name == "LED":
        model = randomized(lf.LEDForConditionalGeneration, led_config(), remat=remat)
        layers, path, inputs = model.encoder.layers, "encoder.layers.0", {"labels": IDS[:, :3]}
    else:
        model = randomized(lf.CharLM, lf.CharLMConfig(**SIZES | {"num_hidden_layers": 1}), remat=remat)
        layers, path, inputs = model.layers, "layers.0", {}
    return model, layers[0], path, lambda model: call(model, input_ids=IDS, dropout_key=KEY, **inputs).logits


def doubled(model, *names):
    return with_arrays(model, {name: x * (1 + (name in names)) for name, x in named_arrays(model).items()})


def double_its_output(module):
    class Doubling(type(module)):
        def __call__(self, *arguments, **named):
            return jax.tree.map(lambda x: 2 * x, super().__call__(*arguments, **named))

    object.__setattr__(module, "__class__", Doubling)


@pytest.mark.parametrize("remat", [slow(False), True])
@pytest.mark.parametrize("name", ["encoder", slow("LED"), slow("character LM")])
def test_an_attentions_own_call_runs(name, remat):
    model, layer, path, run = build(name, remat)
    expected = run(doubled(model, f"{path}.attention_output.kernel"))
    double_its_output(layer.attention)
    np.testing.assert_allclose(run(model), expected, atol=1e-4)


def test_a_layers_own_call_runs_under_remat():
    model, layer, path, run = build("encoder", remat=True)
    expected = run(doubled(model, f"{path}.output_norm.scale", f"{path}.output_norm.bias"))
    double_its_output(layer)
    np.testing.assert_allclose(run(model), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "part"), [slow("encoder", "value_global"), ("character LM", "position")])
def test_a_wrapped_projection_is_called_and_not_read(name, part):
    model, layer, path, run = build(name)
    expected = run(doubled(model, *(f"{path}.attention.{part}.{x}" for x in ("kernel", "bias"))))
    setattr(layer.attention, part, nnx.Sequential(getattr(layer.attention, part), lambda x: 2 * x))
    np.testing.assert_allclose(run(model), expected, atol=1e-4)


@needs("slow")
def test_the_rotary_base_is_a_setting_that_is_saved(tmp_path):
    config = small_config(position_embedding_type="rotary", rope_theta=100.0)
    layer = randomized(lf.LongformerSelfAttention, config)
    hidden = jax.random.normal(jax.random.key(0), (1, 2, 24))
    query, key = (np.asarray(x(hidden), float).reshape(2, 3, 2, 4) for x in (layer.query, layer.key))
    turned = [
        (x[..., 0, :] + 1j * x[..., 1, :]) * np.exp(1j * np.arange(2)[:, None, None] * 100 ** (-np.arange(4) / 4))
        for x in (query, key)
    ]
    scores = np.einsum("hd,khd->hk", turned[0][0], turned[1].conj()).real / 8**0.5
    weights = layer.attention_weights(hidden).to_dense()[0, :, 0]
    np.testing.assert_allclose(weights, np.exp(scores) / np.exp(scores).sum(1, keepdims=True), atol=1e-5)
    randomized(lf.LongformerForTokenClassification, config).save_pretrained(tmp_path)
    opened = lf.load_model(tmp_path)
    assert (type(opened), opened.config) == (lf.LongformerForTokenClassification, config)
