"""A cap, sinks and a researcher's score function in whole models, and the weights that those report."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import longformer_jax as lf
from tests.encoder.samples import MODERN, call, randomized, small_config, weights
from tests.needs import needs, slow
from tests.tasks.samples import COLOURS, TEXTS, task_config, word_tokenizer, write_lines, write_model

pytestmark = pytest.mark.usefixtures("full_precision")

IDS = np.random.default_rng(0).integers(3, 20, (2, 12))
ONE_LAYER = small_config(num_hidden_layers=1, attention_window=4)


def only_itself(score, batch, head, query, key):
    return jnp.where(query == key, score, -jnp.inf)


def dense_weights(model):
    return jax.jit(lambda model: [x.to_dense() for x in model(IDS, output_attentions=True).attentions])(model)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (lf.LongformerModel, small_config()),
        slow(lf.ModernBertModel, lf.ModernBertConfig(**MODERN, num_attention_heads=3, local_attention=4)),
    ],
)
def test_one_layer_takes_a_score_function_and_the_weights_show_it(kind, config):
    model = randomized(kind, config)
    model.layers[1].attention.score_mod = only_itself
    first, second = dense_weights(model)
    assert first.diagonal(0, 2, 3).mean() < 0.6
    np.testing.assert_allclose(second, np.broadcast_to(np.eye(12), second.shape), atol=1e-6)


def overriding(call_it, **methods):
    """A model whose attention's call is `call_it(the usual call, hidden states, arguments)`."""

    def own(self, hidden_states, **arguments):
        return call_it(lambda *x, **y: lf.LongformerSelfAttention.__call__(self, *x, **y), hidden_states, arguments)

    model = randomized(lf.LongformerModel, ONE_LAYER)
    kind = type("Own", (lf.LongformerSelfAttention,), {"__call__": own, **methods})
    object.__setattr__(model.layers[0].attention, "__class__", kind)
    return model


def test_the_weights_follow_an_override_that_changes_the_arguments():
    halves = np.tile(np.arange(12) // 6, (2, 1))
    [got] = dense_weights(overriding(lambda usual, x, others: usual(0 * x, **others | {"segment_ids": halves})))
    seen = (abs(np.subtract.outer(*[np.arange(12)] * 2)) <= 2) & np.equal.outer(halves[0], halves[0])
    np.testing.assert_allclose(got, np.broadcast_to(seen / seen.sum(1, keepdims=True), got.shape), atol=1e-6)


def test_an_override_that_changes_the_result_must_give_its_own_weights():
    def halved(usual, hidden_states, arguments):
        return 0.5 * usual(hidden_states, **arguments)

    def attention_weights(self, *arguments, **named):
        usual = lf.LongformerSelfAttention.attention_weights(self, *arguments, **named)
        return jax.tree.map(lambda x: x / 2 if x.dtype == np.float32 else x, usual)

    with pytest.raises(ValueError, match=r"Layer 0's attention gives a result of its own.*attention_weights"):
        dense_weights(overriding(halved))
    [got] = dense_weights(overriding(halved, attention_weights=attention_weights))
    np.testing.assert_allclose(got.sum(-1), 0.5, atol=1e-6)


@needs("slow")
@pytest.mark.parametrize("remat", [False, True])
def test_a_module_as_the_score_function_is_trained_with_the_model(remat):
    class Slopes(nnx.Module):
        def __init__(self, slopes):
            self.slopes = nnx.Param(slopes)

        def __call__(self, score, batch, head, query, key):
            return score - self.slopes[...][head] * jnp.abs(query - key)

    @jax.jit
    @jax.value_and_grad
    def loss(model):
        return jnp.sin(model(IDS, global_indices=[[0], [3]]).last_hidden_state).sum()

    def at(slopes):
        model = randomized(lf.LongformerModel, ONE_LAYER, remat=remat)
        model.layers[0].attention.score_mod = nnx.data(Slopes(jnp.float32(slopes)))
        return loss(model)

    gradient = at([0.1] * 3)[1].layers[0].attention.score_mod.slopes[...]
    differences = [(at(0.1 + step)[0] - at(0.1 - step)[0]) / 0.02 for step in 0.01 * np.eye(3)]
    np.testing.assert_allclose(gradient, differences, atol=0.02 * np.abs(differences).max())


@pytest.mark.parametrize("tokenizer", ["folder", slow("object")])
def test_a_pipeline_runs_a_changed_model_object_and_packing_keeps_positions(tokenizer, tmp_path):
    folder = write_model(tmp_path, lf.LongformerForSequenceClassification, global_tokens="special")
    model, texts = lf.load_model(folder), [TEXTS[0], TEXTS[2], TEXTS[4]] * 3
    inputs = dict(word_tokenizer()(texts, padding=True, return_tensors="np"))
    plain = jax.nn.softmax(call(model, **inputs).logits)
    model.set_attributes(score_mod=lambda score, batch, head, query, key: score + 3 * (key == 2) - (query + key) % 2)
    wanted = jax.nn.softmax(call(model, **inputs).logits)
    assert np.abs(wanted - plain).max() > 1e-3

    rows = lf.Pipeline(model, tokenizer=folder if tokenizer == "folder" else word_tokenizer()).predict(texts)
    np.testing.assert_allclose([list(row["probabilities"].values()) for row in rows], wanted, atol=1e-5)


def test_a_pipeline_says_what_a_model_object_needs(tmp_path):
    model = lf.load_model(folder := write_model(tmp_path))
    for arguments, options, message in [
        (model, {}, "has no tokenizer"),
        (model, {"tokenizer": folder, "dtype": "bfloat16"}, "keeps the dtype"),
        (folder, {"tokenizer": folder}, "has its own tokenizer"),
        (model.layers[0], {"tokenizer": folder}, "Give a folder, or a model"),
    ]:
        with pytest.raises(ValueError, match=message):
            lf.Pipeline(arguments, **options)


def test_a_stored_model_gains_sinks_and_is_then_no_stock_longformer(tmp_path, caplog):
    randomized(lf.LongformerModel, ONE_LAYER).save_pretrained(tmp_path / "plain")
    model = lf.LongformerModel.from_pretrained(tmp_path / "plain", attention_sinks=True, attn_logit_softcapping=9)
    assert weights(model)["layers.0.attention.sinks"].tolist() == [0, 0, 0]
    model.layers[0].attention.sinks[...] += 2
    model.set_attributes(score_mod=only_itself)
    model.save_pretrained(tmp_path / "changed")
    assert "set the model's score_mod again" in caplog.text

    stored = json.loads((tmp_path / "changed" / "config.json").read_text())
    assert (stored["model_type"], stored["format_version"]) == ("longformer_jax", 3)
    opened = lf.load_model(tmp_path / "changed")
    assert (opened.config, weights(opened)["layers.0.attention.sinks"].tolist()) == (model.config, [2, 2, 2])


@needs("slow")
def test_fine_tuning_learns_sinks_that_its_config_adds(tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"text": f"the {x} of", "label": x} for x in COLOURS * 8])
    changes = {"model.attention_sinks": True, "model.attn_logit_softcapping": 5.0, "max_steps": 3}
    lf.train(task_config("classification", write_model(tmp_path / "start"), data, **changes), tmp_path / "run")
    model = lf.load_model(tmp_path / "run" / "model")
    assert model.config.attn_logit_softcapping == 5
    assert np.abs(weights(model)["longformer.layers.0.attention.sinks"]).min() > 0
