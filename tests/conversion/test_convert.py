import json

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import transformers

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.data.readers.documents import Corpus
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.weights.folder import Source
from longformer_jax.weights.tokenizer import open_tokenizer, save_tokenizer
from tests.conversion.samples import assert_transformers_agrees
from tests.encoder.samples import SOURCE_LENGTH, TEXT, edit_config, edit_tensors, weights, write_source
from tests.needs import needs

pytestmark = pytest.mark.usefixtures("full_precision")

POSITIONS = "longformer.embeddings.position"


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source")


@needs("compare")
@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "camembert", "bert"])
def test_each_family_keeps_its_outputs(family, tmp_path):
    source = write_source(tmp_path / "source", family)
    lf.convert(source, tmp_path / "long", max_length=75, window=(32, 64))
    assert_transformers_agrees(source, tmp_path / "long", TEXT, 1e-4)


def test_bert_gains_a_reserved_row_and_keeps_its_settings(tmp_path, caplog):
    source = write_source(tmp_path / "source", "bert", pad_token_id=7)  # BERT itself never reads that
    report = lf.convert(source, tmp_path / "long", max_length=45, window=8)
    assert "on 5 tokens" in report
    assert "By design" not in report
    assert "cls.seq_relationship.weight" in caplog.text
    config = json.loads((tmp_path / "long" / "config.json").read_text())
    expected = {"model_type": "longformer", "max_position_embeddings": 46, "attention_window": [8, 8]}
    expected |= {"type_vocab_size": 2, "layer_norm_eps": 0.01, "pad_token_id": 0, "bos_token_id": 2, "sep_token_id": 3}
    assert {key: config[key] for key in expected} == expected
    old, new = (safetensors.numpy.load_file(tmp_path / name / "model.safetensors") for name in ("source", "long"))
    rows = old["bert.embeddings.position_embeddings.weight"]
    np.testing.assert_equal(new["longformer.embeddings.position_embeddings.weight"][1:], [*rows, *rows, *rows[:5]])
    np.testing.assert_equal(new["lm_head.layer_norm.weight"], old["cls.predictions.transform.LayerNorm.gamma"])
    np.testing.assert_equal(new["longformer.pooler.dense.weight"], old["bert.pooler.dense.weight"])
    layer = "encoder.layer.1.attention.self"
    np.testing.assert_equal(new[f"longformer.{layer}.key_global.bias"], old[f"bert.{layer}.key.bias"])


def test_interpolated_positions_and_dilation_differ_by_design(source, tmp_path, capsys):
    options = "--max_length 39 --window 4,6 --dilation 1,(1,1,2) --positions interpolate"
    assert main(["convert", "--model", str(source), "--output", str(tmp_path / "long"), *options.split()]) == 0
    report = capsys.readouterr().out
    assert all(words in report for words in ("Tokenizer: ", "on 3 tokens", "are interpolated", "is dilated"))
    model = lf.LongformerForMaskedLM.from_pretrained(tmp_path / "long")
    assert (model.config.attention_window, model.config.attention_dilation) == ((4, 6), ((1, 1, 1), (1, 1, 2)))
    old = safetensors.numpy.load_file(source / "model.safetensors")["roberta.embeddings.position_embeddings.weight"]
    new = weights(model)[POSITIONS]
    np.testing.assert_allclose(new[2::2], old[2:], atol=1e-6)
    np.testing.assert_allclose(new[3::2], (old[2:-1] + old[3:]) / 2, atol=1e-6)
    np.testing.assert_equal(new[:2], old[:2])


@needs("slow")
def test_a_long_model_is_extended_in_place_and_keeps_what_it_learned(source, tmp_path):
    folder = tmp_path / "long"
    lf.convert(source, folder, max_length=30, window=(4, 6))
    edit_tensors(folder, lambda arrays: {name: x + ("_global" in name) for name, x in arrays.items()})
    before = weights(lf.LongformerForMaskedLM.from_pretrained(folder))
    with pytest.raises(ValueError, match="pass --overwrite"):
        lf.convert(folder, folder, max_length=130)
    lf.convert(folder, folder, max_length=130, positions="random", overwrite=True)
    model = lf.LongformerForMaskedLM.from_pretrained(folder)
    assert (model.config.attention_window, model.config.source_max_length) == ((4, 6), 30)
    assert transformers.AutoTokenizer.from_pretrained(folder).model_max_length == 130
    after = weights(model)
    assert after[POSITIONS][32:].std() == pytest.approx(0.02, rel=0.1)
    np.testing.assert_equal(after | {POSITIONS: after[POSITIONS][:32]}, before)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["long", "source"]


def test_overwriting_never_deletes_another_checkpoint(source, tmp_path):
    (write_source(tmp_path / "output") / "model_best.safetensors").touch()
    with pytest.raises(ValueError, match=r"holds model_best\.safetensors"):
        lf.convert(source, tmp_path / "output", overwrite=True)


def test_a_model_without_a_head_or_a_tokenizer_can_be_made_shorter(source, tmp_path):
    edit_tensors(source, lambda x: {name[8:]: x[name] for name in x if name.startswith("roberta.")})
    for path in source.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ValueError, match="--tokenizer"):
        lf.convert(source, tmp_path / "long")
    words = write_source(tmp_path / "words")
    assert "a LongformerModel" in lf.convert(source, tmp_path / "long", max_length=SOURCE_LENGTH - 9, tokenizer=words)
    assert lf.LongformerModel.from_pretrained(tmp_path / "long").config.max_length == SOURCE_LENGTH - 9
    with pytest.raises(ValueError, match="has no lm_head"):
        TrainedModel(str(tmp_path / "long")).score_masked(Corpus(__file__))


def save_another_tokenizer(words, folder, length):
    save = words.save_pretrained
    words.save_pretrained = lambda folder: (words.add_tokens(["Köln"]), save(folder))
    save_tokenizer(words, folder, length)


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        (
            "models.longformer.lengthen.lengthen_positions",
            lambda rows, length, *_: np.resize(rows[::-1], (length, 24)),
            "differs from",
        ),
        ("conversion.convert.save_tokenizer", save_another_tokenizer, "gives other ids"),
    ],
)
def test_the_checks_catch_a_fault_and_the_old_model_stays(source, tmp_path, monkeypatch, name, fault, message):
    output = write_source(tmp_path / "output")
    before = {path.name: path.read_bytes() for path in output.iterdir()}
    monkeypatch.setattr(f"longformer_jax.{name}", fault)
    with pytest.raises(ValueError, match=message):
        lf.convert(source, output, max_length=30, overwrite=True)
    assert {path.name: path.read_bytes() for path in output.iterdir()} == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["output", "source"]


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "deberta"}, "", "is a 'deberta'. Only these are supported: roberta"),
        ({"position_embedding_type": "relative_key"}, "", "'relative_key' positions"),
        ({"is_decoder": True}, "", "decoder"),
        ({"max_position_embeddings": 30}, "", "position_embeddings.weight of shape (30, 24)"),
        ({"num_hidden_layers": 3}, "", "has no tensor encoder.layer.2"),
        ({"vocab_size": 99}, "", "The tokenizer has 400 tokens"),
        ({"pad_token_id": 0}, "", "pads with id 1 and the model with 0"),
        ({}, "--window 7", "must be even"),
        ({}, "--window 4,4,4", "3 entries for 2 layers"),
        ({}, "--window wide", "'wide' is not a number"),
        ({}, "--max_length 0", "max_length must be"),
        ({}, "--output notes --overwrite", "holds mine.txt, which is no part of a model"),
        ({}, "--output notes/mine.txt --overwrite", "is a file"),
        ({}, "--model ./absent", "absent is not a model folder"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(source, tmp_path, monkeypatch, capsys, config, options, message):
    monkeypatch.chdir(tmp_path)
    edit_config(source, **config)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").touch()
    assert main(f"convert --model source --output long {options}".split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "source"]
    assert (tmp_path / "notes" / "mine.txt").exists()


def test_a_length_that_no_memory_holds_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="max_length of 1,000,000,000,000 needs"):
        lf.convert(write_source(tmp_path / "short"), tmp_path / "long", max_length=10**12)


def test_an_xlm_r_with_only_its_sentencepiece_file_opens(tmp_path):
    source = write_source(tmp_path / "short", "xlm-roberta")
    for file in source.glob("tokenizer*"):
        file.unlink()
    with (source / "sentencepiece.bpe.model").open("wb") as file:
        options = {"vocab_size": 200, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT.splitlines()), model_writer=file, **options
        )
    theirs = sentencepiece.SentencePieceProcessor(str(source / "sentencepiece.bpe.model")).encode("the target list")
    ours = open_tokenizer(Source(source))("the target list")["input_ids"]
    assert ours == [0, *(number + 1 for number in theirs), 2]  # fairseq has one more special token
