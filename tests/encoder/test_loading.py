import os
import pickle
import re
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import longformer_jax as lf
from longformer_jax.weights.torch_pickle import read_torch_file
from tests.encoder.samples import SIZES, edit_config, edit_tensors, randomized, small_config, weights
from tests.led.samples import led_config
from tests.needs import needs

MODEL = randomized(lf.LongformerForMaskedLM, small_config())
WORDS = "longformer.embeddings.word_embeddings.weight"
KEY = "longformer.encoder.layer.1.attention.self.key_global.weight"


@pytest.fixture
def folder(tmp_path):
    MODEL.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def assert_opens_whole(source, **options):
    reopened = lf.LongformerForMaskedLM.from_pretrained(source, **options)
    assert reopened.config == MODEL.config
    np.testing.assert_equal(weights(reopened), weights(MODEL))


def renamed(pattern, replacement):
    return lambda arrays: {re.sub(pattern, replacement, name): x for name, x in arrays.items()}


def without(pattern):
    return lambda arrays: {name: x for name, x in arrays.items() if not re.search(pattern, name)}


@pytest.mark.parametrize(
    "change",
    [
        renamed("^longformer", "roberta"),
        renamed(r"^longformer\.", ""),
        lambda arrays: renamed("LayerNorm.bias", "LayerNorm.beta")(
            renamed("LayerNorm.weight", "LayerNorm.gamma")(arrays)
        ),
        lambda arrays: arrays | {"longformer.embeddings.position_ids": np.arange(66)},
        lambda arrays: arrays | {"lm_head.decoder.weight": arrays[WORDS], "longformer.pooler.dense.bias": np.ones(24)},
    ],
)
def test_other_spellings_give_the_same_model(folder, change):
    edit_tensors(folder, change)
    assert_opens_whole(folder)


def test_the_authors_windows_are_doubled(folder, caplog):
    authors = {"attention_dilation": [1, 1], "autoregressive": False, "attention_mode": "tvm", "format_version": None}
    edit_config(folder, model_type="roberta", attention_window=[2, 4], **authors)
    assert_opens_whole(folder)
    assert "doubling [2, 4] to [4, 8]" in caplog.text
    edit_config(folder, model_type="longformer", autoregressive=None)
    assert lf.LongformerModel.from_pretrained(folder).config.attention_window == (2, 4)


def test_a_key_that_is_left_out_means_what_it_does_to_transformers(folder):
    edit_config(folder, layer_norm_eps=None)
    assert lf.LongformerModel.from_pretrained(folder).config.layer_norm_eps == 1e-12


def test_a_decoder_of_its_own_is_kept(folder):
    edit_tensors(folder, lambda arrays: arrays | {"lm_head.decoder.weight": 2 * arrays[WORDS]})
    opened = weights(lf.LongformerForMaskedLM.from_pretrained(folder))
    np.testing.assert_equal(opened["lm_head.decoder"], 2 * opened["longformer.embeddings.word"])


def test_only_a_whole_head_may_start_fresh_and_that_is_logged(folder, caplog):
    edit_tensors(folder, without("lm_head"))
    opened = weights(lf.LongformerForMaskedLM.from_pretrained(folder))
    assert "has no lm_head, which starts from random weights" in caplog.text
    assert opened["lm_head.dense.kernel"].std() == pytest.approx(0.02, rel=0.2)
    np.testing.assert_equal(opened["longformer.embeddings.word"], weights(MODEL)["longformer.embeddings.word"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: edit_tensors(folder, without(KEY)),
            "no tensor encoder.layer.1.attention.self.key_global.weight",
        ),
        (lambda folder: edit_tensors(folder, without("lm_head.dense")), "no tensor lm_head.dense"),
        (lambda folder: edit_tensors(folder, lambda x: x | {KEY: x[KEY][1:]}), r"is \(23, 24\).*makes it \(24, 24\)"),
        (lambda folder: edit_tensors(folder, lambda x: x | {KEY: x[KEY] * np.nan}), "holds NaN"),
        (lambda folder: edit_tensors(folder, lambda x: x | {KEY: x[KEY].astype(np.int8)}), "not quantised"),
        (lambda folder: edit_config(folder, num_hidden_layers=1, attention_window=4), "encoder.layer.1.*no place for"),
        (lambda folder: edit_config(folder, model_type="roberta", attention_window=None), "convert_roberta.py"),
        (lambda folder: edit_config(folder, model_type="bert"), "a BERT that other code made long"),
        (lambda folder: edit_config(folder, tie_word_embeddings=False), "no tensor lm_head.decoder.weight"),
        (lambda folder: edit_config(folder, model_type="gpt2"), "'gpt2', not a Longformer"),
        (lambda folder: edit_config(folder, attention_dilation=[1, 1], autoregressive=True), "is autoregressive"),
        (lambda folder: edit_config(folder, format_version=99), "Upgrade"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "cut short"),
        (
            lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com"),
            "git lfs pull",
        ),
    ],
)
def test_a_damaged_model_gets_a_clear_error(folder, damage, message):
    damage(folder)
    with pytest.raises(ValueError, match=message):
        lf.LongformerForMaskedLM.from_pretrained(folder)


def test_a_hub_model_opens_offline_from_the_cache(folder, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--long"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert_opens_whole("someone/long", revision="v2")
    with pytest.raises(ValueError, match="someone/long is not a model folder: it has no config"):
        lf.LongformerModel.from_pretrained("someone/long")


@needs("compare")
@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files_open_and_a_cut_one_is_named(folder, zipped):
    import torch

    state = {name: torch.tensor(x) for name, x in safetensors.numpy.load_file(folder / "model.safetensors").items()}
    state["lm_head.decoder.weight"] = state[WORDS]
    state["longformer.embeddings.position_ids"] = torch.arange(66).expand(1, -1)
    (folder / "model.safetensors").unlink()
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_opens_whole(folder)
    whole = (folder / "pytorch_model.bin").read_bytes()
    for size in (0, 1, 20, 300, 3000, len(whole) // 2, len(whole) - 1):
        (folder / "pytorch_model.bin").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"pytorch_model\.bin is cut short or damaged"):
            lf.LongformerModel.from_pretrained(folder)


@needs("compare")
@pytest.mark.parametrize("zipped", [True, False])
def test_views_and_dtypes_in_pytorch_files(tmp_path, zipped):
    import torch

    base = torch.arange(24.0).reshape(4, 6) / 7
    state = torch.nn.Linear(2, 3).state_dict()
    state.update(turned=base.T, strided=base[1:, 2::2], half=base.half(), brain=base.bfloat16(), one=base[3, 3])
    state.update(parameter=torch.nn.Parameter(base.double()), empty=torch.zeros(0, 3))
    torch.save(state, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    arrays = {name: array.astype(float) for name, array in read_torch_file(tmp_path / "file").items()}
    np.testing.assert_equal(arrays, {name: x.detach().double().numpy() for name, x in state.items()})


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_refused_and_not_run(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    if zipped:
        with zipfile.ZipFile(tmp_path / "file", "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(MakesAFolder()))
    else:
        (tmp_path / "file").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(ValueError, match="mkdir', so it holds more than weights"):
        read_torch_file(tmp_path / "file")
    assert not (tmp_path / "ran").exists()


def test_a_config_that_transformers_saved_keeps_its_windows_beside_the_authors_keys(folder):
    edit_config(folder, attention_dilation=[1, 2], autoregressive=False, transformers_version="4.30.0")
    assert_opens_whole(folder)


@pytest.mark.parametrize("name", ["encoder", "head", "LED", "character LM", "NaN"])
def test_what_would_not_open_is_not_saved(name, tmp_path):
    if name == "LED":
        model = randomized(lf.LEDForConditionalGeneration, led_config())
    elif name == "character LM":
        model = randomized(lf.CharLM, lf.CharLMConfig(**SIZES, attention_window=4))
    else:
        model = randomized(lf.LongformerForMaskedLM, small_config())
    layers = (model.encoder if name == "LED" else getattr(model, "longformer", model)).layers
    parent, attribute = (model.lm_head, "dense") if name == "head" else (layers[0].attention, "query")
    plain = getattr(parent, attribute)
    if name == "NaN":
        plain.kernel[...] *= np.nan
    else:
        setattr(parent, attribute, nnx.LoRA(24, 2, 24, base_module=plain, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="holds NaN" if name == "NaN" else f"{attribute}.* would not open"):
        model.save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_model_without_its_pooler_or_with_a_further_head_is_saved(tmp_path):
    model = randomized(lf.LongformerModel, small_config(), add_pooling_layer=False)
    model.own_head = nnx.Linear(24, 2, rngs=nnx.Rngs(0))
    model.save_pretrained(tmp_path)
    opened = lf.LongformerModel.from_pretrained(tmp_path)
    np.testing.assert_array_equal(opened.embeddings.word[...], model.embeddings.word[...])
