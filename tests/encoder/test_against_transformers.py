import jax
import numpy as np
import pytest
import safetensors.numpy

import longformer_jax as lf
from tests.encoder.samples import INPUTS, LENGTH, RANDOM, REAL, call, randomized, small_config, tensors, theirs
from tests.needs import needs

pytestmark = [needs("compare"), pytest.mark.usefixtures("full_precision")]


@pytest.mark.parametrize(("fields", "slots"), [({}, 3), ({"tie_word_embeddings": False, "hidden_act": "gelu_new"}, 9)])
def test_logits_and_gradients(fields, slots, tmp_path):
    model = randomized(lf.LongformerForMaskedLM, small_config(**fields))
    peer = theirs(model, tmp_path / "model")
    cotangent = np.random.default_rng(1).normal(size=(*REAL.shape, 50)).astype(np.float32)
    expected = peer(**tensors(INPUTS)).logits
    expected.backward(tensors({"": cotangent})[""])

    @jax.jit
    def both_passes(model, inputs):
        logits, pullback = jax.vjp(lambda model: model(**inputs, max_global_tokens=slots).logits, model)
        return logits, pullback(cotangent)[0]

    logits, gradient = both_passes(model, INPUTS)
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)
    gradient.save_pretrained(tmp_path / "gradient")
    gradients = safetensors.numpy.load_file(tmp_path / "gradient" / "model.safetensors")
    wanted = {name: x.grad.numpy() for name, x in peer.named_parameters() if x.grad is not None}
    assert len(wanted) == 54 + (not model.config.tie_word_embeddings)
    for name, array in wanted.items():
        if ".key" in name and name.endswith("bias"):  # zero but for rounding: the softmax cancels it
            assert np.abs(gradients[name]).max() < 1e-4
        else:
            assert np.linalg.norm(gradients[name] - array) < 1e-3 * np.linalg.norm(array), name


def test_hidden_states_pooler_and_attention_weights_from_vectors(tmp_path):
    model = randomized(lf.LongformerModel, small_config(hidden_act="relu"))
    inputs = INPUTS | {"inputs_embeds": RANDOM.normal(size=(*REAL.shape, 24)).astype(np.float32)}
    del inputs["input_ids"]
    flags = {"output_hidden_states": True, "output_attentions": True}
    expected = theirs(model, tmp_path).requires_grad_(False)(**tensors(inputs), **flags)
    out = call(model, **inputs, **flags, max_global_tokens=3)
    np.testing.assert_allclose(out.pooler_output, expected.pooler_output, atol=1e-4)
    np.testing.assert_allclose(np.stack(out.hidden_states), np.stack(expected.hidden_states), atol=1e-4)
    for own, local, from_globals in zip(out.attentions, expected.attentions, expected.global_attentions, strict=True):
        np.testing.assert_allclose(own.band, local[..., 3:], atol=1e-5)
        np.testing.assert_allclose(own.to_globals[0], local[0, ..., :3], atol=1e-5)
        np.testing.assert_allclose(own.from_globals[0], from_globals[0, :, :LENGTH].swapaxes(1, 2), atol=1e-5)


@pytest.mark.parametrize("fields", [{"attention_dilation": (1, 2)}, {"position_embedding_type": "rotary"}])
def test_transformers_refuses_what_it_cannot_express(fields, tmp_path):
    import transformers

    randomized(lf.LongformerForMaskedLM, small_config(**fields)).save_pretrained(tmp_path)
    assert lf.LongformerForMaskedLM.from_pretrained(tmp_path).config == small_config(**fields)
    with pytest.raises(Exception, match="trust_remote_code"):
        transformers.AutoModel.from_pretrained(tmp_path)
    with pytest.raises(Exception, match="attention_window"):
        transformers.LongformerForMaskedLM.from_pretrained(tmp_path)


def test_we_open_what_transformers_saves_in_shards(tmp_path):
    import torch

    model = randomized(lf.LongformerForMaskedLM, small_config())
    peer = theirs(model, tmp_path / "ours").to(torch.bfloat16)
    peer.save_pretrained(tmp_path / "theirs", max_shard_size="9KB")
    assert len(list((tmp_path / "theirs").glob("*.safetensors"))) > 2
    logits = call(lf.LongformerForMaskedLM.from_pretrained(tmp_path / "theirs"), **INPUTS, max_global_tokens=3).logits
    np.testing.assert_allclose(logits, peer.float()(**tensors(INPUTS)).logits.detach(), atol=1e-4)
    next((tmp_path / "theirs").glob("*.safetensors")).unlink()
    with pytest.raises(ValueError, match="lacks the shard"):
        lf.LongformerForMaskedLM.from_pretrained(tmp_path / "theirs")
