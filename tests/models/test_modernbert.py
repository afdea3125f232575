import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.models.modernbert.lengthen import _dense_encoder
from longformer_jax.models.pretrained import named_arrays
from tests.conversion.samples import in_torch, results, write_with_transformers
from tests.encoder.samples import SIZES, call, edit_config, randomized
from tests.needs import needs
from tests.tasks.samples import COLOURS, WORDS, text_with, word_tokenizer, write_lines

pytestmark = pytest.mark.usefixtures("full_precision")

SHAPE = {"num_hidden_layers": 3, "local_attention": 6, "global_attn_every_n_layers": 2, "max_position_embeddings": 32}
BIASED = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
BIASED |= {"decoder_bias": False, "tie_word_embeddings": False, "classifier_activation": "silu"}
REAL = np.arange(50) < np.array([[50], [31]])
INPUTS = {"input_ids": np.random.default_rng(0).integers(5, 20, REAL.shape) * REAL, "attention_mask": REAL.astype(int)}


def small(kind=lf.ModernBertModel, **fields):
    special = {"vocab_size": len(WORDS) + 5, "pad_token_id": 0, "sep_token_id": 3}
    return randomized(kind, lf.ModernBertConfig(**SIZES | SHAPE | special | fields))


@pytest.fixture
def folder(tmp_path):
    small(lf.ModernBertForMaskedLM, num_hidden_layers=2).save_pretrained(tmp_path / "start")
    word_tokenizer().save_pretrained(tmp_path / "start")
    return tmp_path / "start"


@needs("compare")
@pytest.mark.parametrize(
    ("head", "fields"),
    [
        ("ForMaskedLM", {}),
        ("ForSequenceClassification", {"classifier_pooling": "mean"}),
        *(
            pytest.param(*case, marks=needs("slow"))
            for case in (
                ("Model", {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
                ("ForMaskedLM", BIASED),
                ("ForSequenceClassification", BIASED),
                ("ForTokenClassification", {"global_rope_theta": 500.0, "local_rope_theta": 50.0}),
                ("ForQuestionAnswering", {}),
                ("ForMultipleChoice", {"classifier_pooling": "mean"}),
            )
        ),
    ],
)
def test_it_matches_transformers_both_ways(head, fields, tmp_path):
    source, _ = write_with_transformers(tmp_path / "source", "ModernBert", head, **SHAPE | fields)
    model = lf.load_model(tmp_path / "source")
    assert type(model).__name__ == f"ModernBert{head}"
    inputs = {name: x[None] if head == "ForMultipleChoice" else x for name, x in INPUTS.items()}
    ours, theirs = results(call(model, **inputs)), in_torch(source, inputs)
    real = REAL if ours.shape[1:3] == REAL.shape else ...
    np.testing.assert_allclose(ours[:, real], theirs[:, real], atol=1e-4)

    model.save_pretrained(tmp_path / "saved")
    peer, report = getattr(transformers, f"AutoModel{head.removeprefix('Model')}").from_pretrained(
        tmp_path / "saved", output_loading_info=True
    )
    assert not any(report.values())
    np.testing.assert_allclose(in_torch(peer.double().requires_grad_(False), inputs), theirs, atol=1e-9)
    assert lf.load_model(tmp_path / "saved").config == model.config


@needs("compare")
def test_its_gradients_match_transformers(tmp_path):
    import torch

    source, _ = write_with_transformers(tmp_path / "source", "ModernBert", "ForMaskedLM", **SHAPE)
    logits = source.requires_grad_(True)(**{name: torch.tensor(x) for name, x in INPUTS.items()}).logits
    logits[torch.tensor(REAL)].sin().mean().backward()
    model = lf.load_model(tmp_path / "source", remat=True)
    jax.jit(jax.grad(lambda x: jax.numpy.sin(x(**INPUTS).logits[REAL]).mean()))(model).save_pretrained(tmp_path / "d")
    ours = safetensors.numpy.load_file(tmp_path / "d" / "model.safetensors")
    for name, parameter in source.named_parameters():
        np.testing.assert_allclose(ours[name], parameter.grad, atol=1e-5, err_msg=name)


def test_long_input_matches_the_dense_formula_and_only_the_full_layers_take_global_tokens():
    model, ids = small(), np.random.default_rng(0).integers(5, 20, (1, 1300))
    expected = _dense_encoder(model.NAMES.from_ours(named_arrays(model)), model.config, ids[0])
    hidden = call(model, input_ids=ids, global_indices=np.array([[5]])).last_hidden_state
    np.testing.assert_allclose(hidden[0], expected, atol=1e-4)

    out = call(small(attention_window=10), input_ids=ids[:, :30], output_attentions=True)
    ahead, ends = np.abs(np.arange(30) - np.arange(30)[:, None]), np.isin(np.arange(30), (0, 29))
    for weights, pattern in zip(out.attentions, [(ahead <= 5) | ends | ends[:, None], ahead <= 3], strict=False):
        np.testing.assert_equal(np.asarray(weights.to_dense()[0, 0]) > 0, pattern)


def test_a_window_makes_a_folder_that_opens_here_and_that_transformers_refuses(folder, tmp_path):
    report = lf.convert(folder, tmp_path / "long", max_length=99, window=12)
    assert "ModernBertForMaskedLM for 99 tokens, with attention_window 12 and global special tokens" in report
    config = lf.load_model(tmp_path / "long").config
    assert [band.left for band in config.bands] == [6, 3]
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoConfig.from_pretrained(tmp_path / "long")
    with pytest.raises(Exception, match="local_attention"):
        transformers.ModernBertConfig.from_pretrained(tmp_path / "long").sliding_window  # noqa: B018


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "", "scales its rotary positions by 'yarn'"),
        ({}, "--dilation 2", "attention_dilation must be"),
        ({}, "--window 7", "must be even"),
        ({}, "--positions interpolate", "no table to extend"),
        ({}, "--pooling_layers auto", "ModernBERT has no pooling_layers"),
    ],
)
def test_what_it_cannot_do_is_refused(config, flags, message, folder, tmp_path, capsys):
    edit_config(folder, **config)
    assert main(["convert", "--model", str(folder), "--output", str(tmp_path / "long"), *flags.split()]) == 2
    assert message in capsys.readouterr().err


@needs("slow")
@pytest.mark.parametrize("task", ["classification", "tagging", "qa", "multiple_choice", "mlm"])
def test_every_task_trains_it(task, folder, tmp_path):
    random = np.random.default_rng(0)
    rows = [{"text": text_with(random, [x], longest=9), "label": x, "answers": [x]} for x in COLOURS * 12]
    rows = [x | {"question": "who", "choices": COLOURS, "tokens": x["text"].split()} for x in rows]
    rows = [x | {"tags": ["B-C" if word in COLOURS else "O" for word in x["tokens"]]} for x in rows]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    stages = {"steps": 40, "length": 32, "batch_size": 8, "learning_rate": 0.01}
    config = {"task": task, "init_from": str(folder), "data": {"path": str(data)}, "stages": stages, "log_every": 5}
    model = lf.train(config | {"model": {"hidden_dropout_prob": 0.01}}, tmp_path / "run")
    assert type(lf.load_model(tmp_path / "run" / "model")) is type(model)
    assert (type(model).__name__[:10], model.config.mlp_dropout) == ("ModernBert", 0.01)
    lines = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines if "loss" in line]
    assert losses[-1] < (0.99 if task == "multiple_choice" else 0.8) * losses[0]
