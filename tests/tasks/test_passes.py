"""A document that is longer than one pass is read whole."""

import csv
import json

import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.cli import main
from tests.conversion.samples import add_sentence_modules
from tests.needs import needs
from tests.tasks.samples import command, started, task_config, word_tokenizer, write_csv, write_lines, write_model
from tests.training.runs import read_metrics

pytestmark = pytest.mark.usefixtures("full_precision")

LONG = " ".join(["the red of the to in was and to in?"] * 2 + ["was blue and of the to in the of?"] * 9)


def parts_of(text, passes):
    """Their texts, which must make up the whole, and their tokens' numbers."""
    texts = [text[own["start"] : own["end"]] for own in passes]
    assert "".join(texts) == text
    return texts, [len(word_tokenizer().tokenize(own)) for own in texts]


def chances(prediction):
    own = prediction["probabilities"]
    return list(own.values()) if isinstance(own, dict) else own


def test_a_classifier_weighs_its_passes_by_their_tokens(home, caplog):
    pipeline = lf.Pipeline(home / "run")
    whole, short = pipeline.predict([LONG, "the red"])
    assert (whole["label"], whole["passes"][0]["label"], "passes" in short) == ("Blue", "Red", False)
    texts, counts = parts_of(LONG, whole["passes"])
    assert all(text.rstrip().endswith("?") for text in texts)
    alone = list(map(chances, pipeline.predict(texts)))
    np.testing.assert_allclose(list(map(chances, whole["passes"])), alone, atol=1e-5)
    np.testing.assert_allclose(chances(whole), np.average(alone, 0, counts), atol=1e-5)
    assert "cut" not in caplog.text


def test_truncate_reads_the_start_alone(home, capsys, tmp_path):
    start = word_tokenizer().convert_tokens_to_string(word_tokenizer().tokenize(LONG)[:30])
    data = write_lines(tmp_path / "a.jsonl", [{"text": LONG}, {"text": start}])
    cut, wanted = command(capsys, "predict", home / "run", data, "--truncate")
    assert cut | {"id": 1, "probabilities": pytest.approx(cut["probabilities"], abs=1e-5)} == wanted
    assert (cut["label"], "passes" in cut) == ("Red", False)


def test_a_table_has_a_column_for_passes_that_only_a_later_row_has(home, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"text": "red"}, {"text": LONG}])
    assert main(["predict", f"--model={home / 'run'}", f"--data={data}", f"--output={tmp_path / 'b.csv'}"]) == 0
    short, long = csv.DictReader((tmp_path / "b.csv").read_text().splitlines())
    assert (short["passes"], json.loads(long["passes"])[-1]["end"]) == ("", len(LONG))


def test_an_embedder_of_sentence_transformers_reads_passes_of_its_own_length(tmp_path, capsys):
    model = write_model(tmp_path / "model")
    add_sentence_modules(model, {"pooling_mode_mean_tokens": True}, prompts={"a": "who "}, default_prompt_name="a")
    (whole,) = command(capsys, "embed", model, write_lines(tmp_path / "a.jsonl", [{"text": LONG}]))
    texts, counts = parts_of(LONG, whole["passes"])
    assert max(counts) <= 20 - 3
    alone = lf.embed(model, texts)
    np.testing.assert_allclose([own["embedding"] for own in whole["passes"]], alone, atol=1e-5)
    np.testing.assert_allclose(whole["embedding"], np.average(alone, 0, counts), atol=1e-5)


@pytest.mark.parametrize("long_text", [1, pytest.param(0, marks=needs("slow"))])
def test_a_reranker_takes_its_best_pass(tmp_path, long_text):
    pipeline = lf.Pipeline(write_model(tmp_path, lf.LongformerForSequenceClassification, num_labels=1))
    (whole,) = pipeline.predict([("who", LONG)[:: 1 if long_text else -1]])
    prefix = "pair_" * long_text
    texts, _ = parts_of(LONG, [{x: own[prefix + x] for x in ("start", "end")} for own in whole["passes"]])
    alone = [own["value"] for own in pipeline.predict([("who", x)[:: 1 if long_text else -1] for x in texts])]
    assert np.ptp(alone) > 1e-3
    assert whole["value"] == pytest.approx(max(alone), abs=1e-5)


@needs("gate")
def test_choices_are_weighed_over_all_passes(tmp_path):
    pipeline, asked = lf.Pipeline(write_model(tmp_path, lf.LongformerForMultipleChoice)), {"question": "who"}
    asked |= {"choices": ["Ann", "Bob", "Lee"]}
    (whole,) = pipeline.predict([asked | {"context": LONG}])
    texts, counts = parts_of(LONG, whole["passes"])
    alone = list(map(chances, pipeline.predict([asked | {"context": text} for text in texts])))
    np.testing.assert_allclose(chances(whole), np.average(alone, 0, counts), atol=1e-5)


@pytest.mark.parametrize(("truncate", "count"), [(None, 4), (True, 1)])
def test_training_reads_every_pass(home, tmp_path, truncate, count):
    data = write_csv(tmp_path / "a.csv", [(f"{'of ' * n}{LONG}", "ab"[n % 2]) for n in range(6)])
    task, stage = started(task_config("classification", home / "start", data, **{"data.truncate": truncate}))
    assert len(task.tokenized(stage.length).rows) == count * len(task.data.training)


@needs("gate")
def test_validation_scores_long_documents_as_evaluate_does(home, tmp_path, capsys):
    rows = [(LONG, "Blue"), (LONG.replace("blue", "green"), "Green"), ("red", "Red"), ("of", "Red")]
    data = write_csv(tmp_path / "a.csv", rows)
    changes = {"data.eval_path": str(data), "stages.learning_rate": 1e-6, "max_steps": 1}
    lf.train(task_config("classification", home / "run" / "model", home / "train.csv", **changes), tmp_path / "run")
    whole, cut = (command(capsys, "evaluate", tmp_path / "run", data, *x) for x in ((), ("--truncate",)))
    assert read_metrics(tmp_path / "run")[-1]["eval/accuracy"] == whole["accuracy"] >= 0.75 > cut["accuracy"]
