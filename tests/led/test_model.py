import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import transformers
from flax import nnx

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.models.pretrained import named_arrays
from tests.encoder.samples import SOURCE_LENGTH, TEXT, call, edit_config, edit_tensors, randomized, weights
from tests.led.samples import led_config, sources, write_bart
from tests.needs import needs

pytestmark = pytest.mark.usefixtures("full_precision")

LED = lf.LEDForConditionalGeneration
LABELS = np.array([[0, 5, 6, 7, 8, 2], [0, 9, 2, -100, -100, -100]])


def tensors(**arrays):
    import torch

    return {name: torch.tensor(array) for name, array in arrays.items()}


@needs("compare")
def test_logits_and_gradients_equal_transformers_and_folders_go_both_ways(tmp_path):
    model, (ids, mask) = randomized(LED, led_config(), remat=True), sources(rows=2)
    model.save_pretrained(tmp_path / "ours")
    peer, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    first = np.broadcast_to(np.arange(24) == 0, (2, 24)).astype(int)
    theirs = peer.eval()(**tensors(input_ids=ids, attention_mask=mask, global_attention_mask=first, labels=LABELS))
    theirs.loss.backward()

    def loss(model):
        logits = model(ids, attention_mask=mask, labels=LABELS).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.abs(LABELS) % 12).mean(
            where=LABELS >= 0
        ), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(model)
    np.testing.assert_allclose(logits, theirs.logits.detach(), atol=1e-4)
    gradients = LED.NAMES.as_saved(LED.NAMES.from_ours(named_arrays(gradients)))
    for name, parameter in peer.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-4, err_msg=name)

    peer.save_pretrained(tmp_path / "theirs")
    reopened = LED.from_pretrained(tmp_path / "theirs")
    assert reopened.config == model.config
    np.testing.assert_equal(weights(reopened), weights(model))


@needs("slow")
def test_dropout_depends_on_each_rows_key_alone_and_reaches_every_site():
    (ids, mask), keys = sources(rows=2), jax.random.split(jax.random.key(0), 2)
    quiet = {"dropout": 0.0, "encoder_layers": 1, "decoder_layers": 1, "attention_window": 4}
    model = randomized(LED, led_config(**quiet | {"dropout": 0.2, "attention_dropout": 0.2, "activation_dropout": 0.2}))
    both = call(model, input_ids=ids, attention_mask=mask, labels=LABELS, dropout_key=keys).logits
    alone = call(model, input_ids=ids[1:, :3], labels=LABELS[1:, :3], dropout_key=keys[1:]).logits
    np.testing.assert_allclose(both[1:, :3], alone, atol=1e-4)

    @jax.jit
    def decoded(model, keys):
        tokens, context = model._read(ids, None, None, None, None, None)
        return model._teacher_forced(
            jnp.ones((2, 24, 24)), context, tokens[:, :4], DropoutKeys(keys, context.positions)
        )

    for name in ("attention_dropout", "activation_dropout"):
        model = randomized(LED, led_config(**quiet | {name: 0.5}))
        assert not np.allclose(decoded(model, keys), decoded(model, keys[::-1]), atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": np.zeros((1, 17), int)}, "past the decoder's limit of 16 tokens"),
        ({"labels": [[0, 12]]}, "labels holds 12"),
        ({"labels": [[0, 5, 2], [0, 2]]}, "Tokenize and pad first"),
        ({"labels": LABELS}, "2 rows and input_ids has 1"),
        ({}, "call generate"),
        ({"input_ids": np.zeros((1, 41), int)}, "the model takes 40"),
    ],
)
def test_a_bad_call_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        randomized(LED, led_config())(**{"input_ids": [[0, 5, 2]]} | arguments)


def test_the_defaults_are_led_base_and_it_can_be_resized():
    model = nnx.eval_shape(lambda: LED(lf.LEDConfig(), rngs=nnx.Rngs(0)))
    assert sum(x.size for name, x in named_arrays(model).items() if name != "final_logits_bias") == 161_844_480
    small = randomized(LED, led_config())
    small.resize_token_embeddings(15, rngs=nnx.Rngs(0))
    assert jax.eval_shape(lambda: small([[14]], labels=[[14]]).logits).shape == (1, 1, 15)


@needs("compare")
@pytest.mark.parametrize("fields", [{"attention_dilation": 2}, {"pooling_layers": (1,), "pooling_window": 16}])
def test_what_transformers_cannot_express_reopens_here_and_is_refused_there(tmp_path, fields):
    model = randomized(LED, led_config(**fields, generation={"num_beams": 3}))
    model.save_pretrained(tmp_path)
    assert LED.from_pretrained(tmp_path).config == model.config
    for kind in (transformers.AutoModelForSeq2SeqLM, transformers.LEDForConditionalGeneration):
        with pytest.raises(Exception, match=r"longformer_jax_led|attention_window"):
            kind.from_pretrained(tmp_path)


@needs("compare")
def test_a_converted_bart_keeps_its_logits_and_its_generation_settings(tmp_path):
    source = write_bart(tmp_path / "bart", num_beams=3, forced_bos_token_id=0, max_length=9)
    report = lf.convert(source, tmp_path / "led", max_length=50, window=32)
    assert "an LEDForConditionalGeneration for 50 tokens" in report
    model, tokenizer = (
        LED.from_pretrained(tmp_path / "led"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "led"),
    )
    ids = np.array(tokenizer([TEXT], truncation=True)["input_ids"])
    assert ids.shape == (1, 50)
    short = {"input_ids": ids[:, :17], "labels": ids[:, :SOURCE_LENGTH]}
    expected = transformers.BartForConditionalGeneration.from_pretrained(source)(**tensors(**short)).logits.detach()
    np.testing.assert_allclose(call(model, **short).logits, expected, atol=1e-4)
    positions = weights(model)["encoder.position"]
    np.testing.assert_equal(positions[SOURCE_LENGTH:], positions[:-SOURCE_LENGTH])
    settings = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "led").generation_config
    assert (settings.num_beams, settings.forced_bos_token_id, settings.max_length) == (3, 0, 9)


@needs("slow")
def test_an_led_is_extended_and_keeps_what_it_learned(tmp_path, capsys):
    assert main(["convert", "--model", str(write_bart(tmp_path / "bart")), "--output", str(tmp_path / "led")]) == 0
    assert "for 16,384 tokens, with attention_window 1024" in capsys.readouterr().out
    own = "led.encoder.layers.0.self_attn.longformer_self_attn.value_global.bias"
    edit_tensors(tmp_path / "led", lambda arrays: arrays | {own: arrays[own] + 1})
    before = weights(LED.from_pretrained(tmp_path / "led"))
    lf.convert(tmp_path / "led", tmp_path / "led", max_length=20_000, overwrite=True, pooling_layers="auto")
    after = weights(LED.from_pretrained(tmp_path / "led"))
    assert len(after["encoder.position"]) == 20_000
    assert not after["encoder.layers.1.attention.pooled.value.kernel"].any()
    np.testing.assert_equal({name: after[name][: len(array)] for name, array in before.items()}, before)


def test_an_odd_checkpoint_is_refused(tmp_path):
    source = write_bart(tmp_path / "bart")
    with pytest.raises(ValueError, match=r"'bart', not an LED\. Make it one"):
        LED.from_pretrained(source)
    edit_config(source, scale_embedding=True)
    with pytest.raises(ValueError, match="scales its embeddings"):
        lf.convert(source, tmp_path / "led")
    edit_config(source, scale_embedding=None)
    (source / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 0}))
    with pytest.raises(ValueError, match="differ in decoder_start_token_id"):
        lf.convert(source, tmp_path / "led")
    (source / "generation_config.json").unlink()
    edit_tensors(source, lambda x: x | {"lm_head.weight": x["model.decoder.embed_tokens.weight"] + 1})
    with pytest.raises(ValueError, match="two different tensors"):
        lf.convert(source, tmp_path / "led")
