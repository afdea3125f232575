import csv
import dataclasses
import json
import logging
import shutil

import jax
import numpy as np
import pytest
from pyarrow import parquet

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.cli.options import _other_settings
from longformer_jax.cli.output import write_records
from longformer_jax.data.examples import Example
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.settings import setting
from longformer_jax.tasks import runner
from longformer_jax.tasks.settings import Settings
from longformer_jax.weights.folder import Source
from longformer_jax.weights.tokenizer import open_tokenizer
from tests.conversion.samples import add_sentence_modules, write_bert, write_with_transformers
from tests.encoder.samples import TEXT, call, small_tokenizer
from tests.needs import needs
from tests.tasks.samples import COLOURS, command, started, task_config, write_lines, write_model

pytestmark = pytest.mark.usefixtures("full_precision")

SHORT = "the target list is a name"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    lf.convert(write_bert(home / "source"), home / "long", max_length=64, window=4)
    return home


@pytest.fixture(scope="module")
def pipeline(home):
    return lf.Pipeline(home / "long", batch_size=8)


def full_attention(folder, *texts, head=lambda out: jax.nn.softmax(out.logits[0])):
    inputs = small_tokenizer("bert")(*texts, return_tensors="np")
    assert 8 < inputs["input_ids"].size <= 20
    return np.asarray(head(call(lf.load_model(folder, attention_window=64, dense_length=None), **inputs)))


def chances(predictions):
    return np.array([list(own["probabilities"].values()) for own in predictions])


def test_text_that_the_source_could_read_gets_full_attention(home, pipeline):
    expected = full_attention(home / "long", SHORT)
    np.testing.assert_allclose(chances(pipeline.predict([SHORT, TEXT]))[0], expected, atol=1e-5)
    inputs = small_tokenizer("bert")(SHORT, return_tensors="np")
    np.testing.assert_allclose(
        jax.nn.softmax(call(lf.load_model(home / "long"), **inputs).logits[0]), expected, atol=1e-5
    )
    windowed = call(lf.load_model(home / "long", dense_length=None), **inputs).logits
    assert np.abs(jax.nn.softmax(windowed[0]) - expected).max() > 1e-3


def test_a_short_model_is_converted_on_the_way(home, pipeline, tmp_path, capsys):
    (line,) = command(capsys, "predict", home / "source", write_lines(tmp_path / "a.jsonl", [{"text": SHORT}]))
    np.testing.assert_allclose(chances([line]), chances(pipeline.predict([SHORT])), atol=1e-5)


def test_a_pair_is_read_as_the_tokenizer_lays_it_out(home, pipeline):
    pair = ("a name", "the target list")
    predictions = pipeline.predict([{"text": pair[0], "text_pair": pair[1]}, pair, list(pair)])
    np.testing.assert_allclose(chances(predictions), [full_attention(home / "long", *pair)] * 3, atol=1e-5)

    classifier, tokenizer = (
        TrainedModel(str(home / "long")).predicting({"truncate": True}).predictor,
        small_tokenizer("bert"),
    )
    for first, second in ((9, 900), (900, 9), (900, 800), (80, 100)):
        texts = [TEXT[:first], TEXT[999:][:second]]
        ours = classifier.inputs(classifier.pieces(Example("Here", 0, texts[0], pair=texts[1]), 63), 63, 64)
        theirs = tokenizer(*texts, truncation=True, max_length=63, padding="max_length", return_tensors="np")
        np.testing.assert_equal({name: ours[name] for name in theirs}, dict(theirs))


@needs("slow")
def test_a_model_learns_from_pairs_and_then_needs_them(tmp_path, capsys):
    records = [{"text": x, "other": y, "label": "same" if y == "red" else "not"} for x in COLOURS for y in COLOURS] * 4
    data = write_lines(tmp_path / "pairs.jsonl", records)
    changes = {"data.text_pair_column": "other", "data.eval_path": str(shutil.copy(data, tmp_path / "dev.jsonl"))}
    lf.train(task_config("classification", write_model(tmp_path / "start"), data, **changes), tmp_path / "run")
    assert command(capsys, "evaluate", tmp_path / "run", data)["accuracy"] == 1
    with pytest.raises(ValueError, match="Input 0 has no text_pair, and the model reads pairs"):
        lf.predict(tmp_path / "run", ["red"])


def test_a_run_that_was_stored_before_pairs_were_read_goes_on_without_them(tmp_path, caplog):
    data = write_lines(tmp_path / "a.jsonl", [{"text": x, "text_pair": "the", "label": x} for x in COLOURS * 3])
    task, _ = started(task_config("classification", write_model(tmp_path / "start"), data))
    task.save_assets(tmp_path / "assets")
    stored = json.loads((path := tmp_path / "assets" / "model_files" / "task.json").read_text())
    assert stored.pop("pairs")
    path.write_text(json.dumps(stored))
    task.resume(tmp_path / "assets")
    assert {example.pair for example in task.data.training} == {None}
    assert "text_pair is not read" in caplog.text


def test_a_pipeline_reads_and_compiles_once_and_shares_rows_among_the_devices(home, tmp_path, monkeypatch):
    own = lf.Pipeline(shutil.copytree(home / "long", tmp_path / "copy"), batch_size=8, truncate=True)
    shutil.rmtree(tmp_path / "copy")
    traced, outputs = [], type(own._job("predict").predictor).outputs

    def noting(self, model, inputs):
        traced.append((inputs["input_ids"].shape, jax.sharding.get_abstract_mesh().size))
        return outputs(self, model, inputs)

    monkeypatch.setattr(type(own._job("predict").predictor), "outputs", noting)
    texts = [*(TEXT[n : n + 400] for n in range(9)), "a"]
    together = chances(own.predict(texts))
    np.testing.assert_allclose(chances(own.predict(iter(texts[::-1]))), together[::-1], atol=1e-6)
    np.testing.assert_allclose(chances(own.predict(texts[3:4])), together[3:4], atol=1e-5)
    assert sorted(traced) == [((1, 20), 0), ((1, 64), 0), ((4, 192), 4)]


def test_a_stream_is_held_only_in_part(pipeline, monkeypatch):
    monkeypatch.setattr(runner, "_CALLS_PACKED_TOGETHER", 0)
    monkeypatch.setattr(runner, "_CHARACTERS_TOKENISED_TOGETHER", 0)
    taken = []
    results = pipeline._job("predict").on_inputs(taken.append(n) or SHORT for n in range(10**9))
    assert (next(results)[0].id, len(taken)) == (0, 17)  # one group is sent while the last is decoded


def test_what_a_pipeline_cannot_do_is_said(home, pipeline, tmp_path):
    assert pipeline.embed([]).shape == (0, 24)
    with pytest.raises(ValueError, match="has no task's head"):
        lf.Pipeline(write_model(tmp_path / "plain")).predict(["red"])
    for options, message in (({"batch_size": 0}, "batch_size must"), ({"overlap": 3}, "overlap is not for this model")):
        with pytest.raises(ValueError, match=message):
            lf.Pipeline(home / "long", **options)
    with pytest.raises(ValueError, match="has no prompt 'query'; it has none"):
        pipeline.embed(["a"], prompt_name="query")


@needs("slow")
@pytest.mark.usefixtures("unchecked_conversion")
def test_a_tagger_from_elsewhere_reads_plain_text_as_its_tokenizer_does(tmp_path):
    text, source = "don't_ \0 use\r\n東京, a-b", write_bert(tmp_path / "source", "ForTokenClassification")
    (prediction,) = lf.predict(source, [text])
    encoded = small_tokenizer("bert")(text, return_tensors="np")
    assert prediction["tokens"] == ["don", "'", "t", "_", "use", "東", "京", ",", "a", "-", "b"]
    best = call(lf.load_model(source), **encoded).logits[0].argmax(axis=1)
    firsts = [encoded.word_ids().index(word) for word in range(11)]
    assert prediction["tags"] == [("O", "B-X", "I-X")[best[first]] for first in firsts]


@needs("slow")
def test_a_sentence_transformers_folder_keeps_its_modules(tmp_path):
    source = write_bert(tmp_path / "source", "Model")
    prompts = {"prompts": {"query": "a ", "none": ""}, "default_prompt_name": "query"}
    add_sentence_modules(source, {"pooling_mode_cls_token": True}, "Dense", "Normalize", **prompts)
    for _ in range(2):
        report = lf.convert(source, tmp_path / "long", max_length=64, window=4, overwrite=True)
    assert "Kept: all layers, first pooling, a dense layer, normalisation, the prompt 'query'." in report
    assert json.loads((tmp_path / "long" / "sentence_bert_config.json").read_text())["max_seq_length"] == 64
    first = full_attention(source, f"a {SHORT}", head=lambda out: out.last_hidden_state[0, 0])
    dense = np.tanh(np.random.default_rng(3).normal(0, 0.2, (5, 24)) @ first + 0.1)
    own = lf.Pipeline(tmp_path / "long")
    vectors = [own.embed([f"a {SHORT}"], prompt_name="none"), own.embed([SHORT]), own.embed([SHORT], prompt="a ")]
    np.testing.assert_allclose(np.concatenate(vectors), [dense / np.linalg.norm(dense)] * 3, atol=1e-5)

    add_sentence_modules(source, {}, "LSTM")
    with pytest.raises(ValueError, match="has the module LSTM"):
        lf.embed(source, [SHORT])


@needs("compare")
@pytest.mark.parametrize(
    ("pooling", "later"),
    [
        ({"pooling_mode": ["weightedmean", "lasttoken", "cls", "mean"], "include_prompt": False}, ()),
        pytest.param(
            {"pooling_mode_max_tokens": True, "pooling_mode_mean_sqrt_len_tokens": True}, (), marks=needs("slow")
        ),
        pytest.param({"pooling_mode_mean_tokens": True}, ("Dense", "Normalize"), marks=needs("slow")),
    ],
)
def test_sentence_transformers_gives_the_same_vectors_before_and_after(pooling, later, tmp_path):
    from sentence_transformers import SentenceTransformer

    write_with_transformers(tmp_path / "source", "Bert", "Model")
    add_sentence_modules(tmp_path / "source", pooling, *later, prompts={"query": "a name "})
    lf.convert(tmp_path / "source", tmp_path / "long", max_length=64, window=40)
    texts = ["the target list", "a"]
    ours = lf.embed(tmp_path / "long", texts, prompt_name="query")
    for name in ("source", "long"):
        theirs = SentenceTransformer(str(tmp_path / name), trust_remote_code=True).encode(texts, prompt_name="query")
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@needs("slow")
def test_the_suffix_chooses_the_format(home, pipeline, tmp_path, capsys):
    data = write_lines(tmp_path / "a.jsonl", [{"id": "=1+1", "text": SHORT}])
    for name, output in (("predict", "out.CSV"), ("embed", "out.npy")):
        assert command(capsys, name, home / "long", data, "--output", str(tmp_path / output)) == []
    (row,) = csv.DictReader((tmp_path / "out.CSV").read_text().splitlines())
    (prediction,) = pipeline.predict([SHORT])
    assert (row["id"], row["label"]) == ("'=1+1", prediction["label"])
    assert float(row["probabilities.O"]) == pytest.approx(prediction["probabilities"]["O"])
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), pipeline.embed([SHORT]), atol=1e-6)
    assert (
        main(["predict", "--model", str(home / "long"), "--data", str(data), "--output", str(tmp_path / "x.npy")]) == 2
    )
    assert "does not write .npy" in capsys.readouterr().err


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    texts = ["=A1", "+1", "-x", "@sum", "\t=1", " =1", "'quoted", 'plain, "é"\nline', "007"]
    write_records([{"id": x, "value": -0.5, "tags": [x], "p": {"=x": 1}} for x in texts], tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["id", "value", "tags", "p.=x"]
    assert [row[0] for row in rows] == [*(f"'{x}" for x in texts[:7]), *texts[7:]]
    assert [(row[1], json.loads(row[2])) for row in rows] == [(-0.5, [x]) for x in texts]


def test_a_users_task_may_predict_numpy_values(tmp_path):
    record = {"a": np.float32(0.25), "b": np.int64(2**60 + 1), "c": np.eye(2, dtype=np.float32), "d": np.array([True])}
    for name in ("a.jsonl", "a.csv"):
        write_records([record], tmp_path / name)
    expected = {"a": 0.25, "b": 2**60 + 1, "c": [[1.0, 0.0], [0.0, 1.0]], "d": [True]}
    assert (tmp_path / "a.jsonl").read_text() == json.dumps(expected) + "\n"
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == f'0.25,{2**60 + 1},"[[1.0, 0.0], [0.0, 1.0]]","[true]"'


def test_a_users_settings_are_flags_and_keep_their_types():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Own(Settings):
        threshold: float = setting(0.5, "", least=0)
        unique: bool = setting(False, "")

    settings = _other_settings(["--unique", "--threshold", "0.25", "--x_column=7"])
    assert Own().updated(settings) == Own(unique=True, threshold=0.25, columns={"x": "7"})
    for words in (["--threshold=high"], ["--threshold", "-1"], ["--threshold"], ["--unique=3"], ["--x_column"]):
        with pytest.raises(ValueError, match="must"):
            Own().updated(_other_settings(words))


def test_a_folder_of_our_own_type_opens_without_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    assert open_tokenizer(Source(write_model(tmp_path, attention_dilation=2))).pad_token_id == 0
    assert not caplog.text


@pytest.mark.parametrize(
    ("ids", "stored"),
    [
        ([3, 0, None], None),
        (["a", "b", "c"], None),
        ([1, "b", None], ["1", "b", None]),
        ([2**64] * 3, [str(2**64)] * 3),
    ],
)
def test_parquet_keeps_ids_and_vectors(ids, stored, tmp_path, monkeypatch):
    monkeypatch.setattr("longformer_jax.cli.output._ROWS_IN_A_GROUP", 2)
    vectors = np.arange(6, dtype=np.float32).reshape(3, 2)
    write_records([{"id": x, "embedding": y} for x, y in zip(ids, vectors, strict=True)], tmp_path / "a.parquet")
    assert parquet.read_table(tmp_path / "a.parquet").to_pydict() == {
        "id": stored or ids,
        "embedding": vectors.tolist(),
    }
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]
