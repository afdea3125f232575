"""What `evaluate` says of each class, and of the mistakes."""

import csv
import json
import shutil

import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.data.examples import Example
from longformer_jax.inference.review import Review, as_tables
from longformer_jax.tasks.classification import Classifier
from longformer_jax.tasks.tagging import Tagger
from tests.tasks.samples import tiny_config, word_tokenizer, write_csv, write_model
from tests.training.runs import read_metrics


def evaluated(capsys, *flags):
    capsys.readouterr()
    status, captured = main(["evaluate", *map(str, flags)]), capsys.readouterr()
    assert status == 0, captured.err
    return json.loads(captured.out), captured.err


def reviewed(predictor, results):
    review = Review(predictor, keeps_mistakes=True)
    assert list(review.watching(results)) == results
    return review.report(), review.mistakes()


def test_each_class_has_its_scores_and_the_surest_mistake_comes_first(home, capsys, tmp_path):
    rows = [("red", "Red"), ("the red of", "Red"), ("=red", "Blue"), ("to in red", "Blue"), ("blue", "Blue")]
    data, errors = write_csv(tmp_path / "a.csv", [*rows, ("blue of", "Green")]), tmp_path / "errors.csv"
    results, shown = evaluated(capsys, "--model", home / "run", "--data", data, "--errors", errors)
    assert results["confusion"] == {"labels": ["Blue", "Green", "Red"], "matrix": [[1, 0, 2], [1, 0, 0], [0, 0, 2]]}
    assert results["classes"]["Blue"] == pytest.approx({"precision": 1 / 2, "recall": 1 / 3, "f1": 0.4, "support": 3})
    assert np.mean([own["f1"] for own in results["classes"].values()]) == pytest.approx(results["f1"])
    table = [line.split() for line in shown.splitlines()]
    assert ["Red", "0.500", "1.000", "0.667", "2"] in table
    assert ["Blue", "1", "0", "2"] in table
    wrong = list(csv.DictReader(errors.read_text().splitlines()))
    wanted = {("'=red", "Red", "Blue"), ("to in red", "Red", "Blue"), ("blue of", "Blue", "Green")}
    assert {(x["text"], x["predicted"], x["right"]) for x in wrong} == wanted
    confidences = [float(own["confidence"]) for own in wrong]
    assert confidences == sorted(set(confidences), reverse=True)


def test_a_work_directory_is_scored_on_its_own_validation_part(home, capsys):
    results, _ = evaluated(capsys, "--model", home / "run")
    logged = [line for line in read_metrics(home / "run") if "eval/accuracy" in line]
    assert (results["examples"], results["accuracy"]) == (15, max(line["eval/accuracy"] for line in logged))


def test_a_run_whose_data_has_changed_has_no_validation_part(home, capsys, tmp_path):
    run, data = shutil.copytree(home / "run", tmp_path / "run"), tmp_path / "train.csv"
    data.write_text((home / "train.csv").read_text() + "red red,Red\n")
    (run / "config.json").write_text((run / "config.json").read_text().replace(str(home / data.name), str(data)))
    assert main(["evaluate", f"--model={run}"]) == 2
    assert "has changed since the run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=run/model"], "not a work directory"),
        (["--text_column=body"], "Name one with --data"),
        (["--errors=train.csv"], "is the data in"),
        (["--errors=test.csv", "--data=test.csv"], "is the data in"),
        (["--errors=a.json", "--output=a.json"], "the same file"),
        (["--errors=a.xlsx"], "does not write .xlsx"),
    ],
)
def test_bad_commands(home, capsys, monkeypatch, flags, message):
    monkeypatch.chdir(home)
    assert main(["evaluate", "--model=run", *flags]) == 2
    assert message in capsys.readouterr().err


def test_entities_are_missed_false_or_of_the_wrong_type():
    config = tiny_config(id2label=("O", "B-PER", "I-PER", "B-LOC", "I-LOC"))
    tagger = Tagger(config, word_tokenizer(), Tagger.SETTINGS(with_probabilities=True))
    words, truth = ("Ann", "Lee", "to", "Rome", "in", "Oslo"), ["B-PER", "I-PER", "O", "B-LOC", "O", "B-LOC"]
    guess = {"tags": ["B-PER", "O", "O", "B-PER", "O", "B-LOC"], "probabilities": np.array([7, 6, 9, 8, 9, 9]) / 10}
    report, mistakes = reviewed(tagger, [(Example("Here", 0, " ".join(words), truth, words=words), guess)])
    assert report["confusion"] == {"labels": ["LOC", "PER", None], "matrix": [[1, 1, 0], [0, 0, 1], [0, 1, 0]]}
    assert report["classes"]["LOC"] == pytest.approx({"precision": 1, "recall": 0.5, "f1": 2 / 3, "support": 2})
    wanted = [("Rome", "PER", "LOC", 0.8), ("Ann", "PER", None, 0.7), ("Ann Lee", None, "PER", 0.6)]
    assert [(x["text"], x["predicted"], x["right"], x["confidence"]) for x in mistakes] == wanted


def test_a_taggers_mistakes_in_running_text_have_their_offsets(tmp_path, capsys):
    model = write_model(tmp_path / "model", lf.LongformerForTokenClassification, id2label=("O", "B-PER", "I-PER"))
    text, errors = "who was  Ann Lee? where to Bob", tmp_path / "errors.jsonl"
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text, "entities": [{"start": 9, "end": 16, "label": "PER"}]}))
    evaluated(capsys, "--model", model, "--data", tmp_path / "a.jsonl", "--errors", errors)
    mistakes = list(map(json.loads, errors.read_text().splitlines()))
    assert ("Ann Lee", "who was  Ann Lee?") in [(x["text"], x["sentence"]) for x in mistakes if x["right"]]
    assert all(text[x["start"] : x["end"]] == x["text"] and 1 / 3 < x["confidence"] <= 1 for x in mistakes)


def test_labels_that_come_together_are_counted_apart():
    config = tiny_config(id2label=("a", "b", "\x1b[2J"), problem_type="multi_label_classification")
    guess = {"labels": ["a", "\x1b[2J"], "probabilities": {"a": 0.99, "b": 0.3, "\x1b[2J": 0.6}}
    classifier = Classifier(config, word_tokenizer(), Classifier.SETTINGS())
    report, (mistake,) = reviewed(classifier, [(Example("Here", 0, "", ("a", "b")), guess)])
    assert {name: own["f1"] for name, own in report["classes"].items()} == {"a": 1, "b": 0, "\x1b[2J": 0}
    assert (mistake["right"], mistake["confidence"]) == (["a", "b"], 0.7)
    assert "\x1b" not in as_tables(report)
