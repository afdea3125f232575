import csv
import json
import shutil
import subprocess
import sys
import tracemalloc
import types

import datasets
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.data.examples import Example
from longformer_jax.tasks.classification import Classifier
from tests.encoder.samples import call, edit_tensors, weights, write_source
from tests.needs import DATA, ROOT, needs
from tests.tasks.samples import (
    COLOURS,
    LENGTH,
    TEXTS,
    classification_arguments,
    command,
    in_transformers,
    started,
    task_config,
    text_with,
    tiny_config,
    word_tokenizer,
    write_csv,
    write_lines,
)
from tests.training.runs import read_metrics, results

pytestmark = pytest.mark.usefixtures("full_precision")


def test_two_commands_go_from_a_csv_to_predictions(home, capsys, tmp_path):
    log = read_metrics(home / "run")
    assert [line["step"] for line in log if "eval/accuracy" in line] == [17, 34, 51, 68, 85]  # 135 rows, 8 at a time
    assert log[-1]["eval/examples"] == 15
    assert np.argmax([line["learning_rate"] for line in log]) + 1 == 8

    assert (
        main(
            [
                "predict",
                "--model",
                str(home / "run"),
                "--data",
                str(home / "test.csv"),
                "--output",
                str(tmp_path / "a.jsonl"),
            ]
        )
        == 0
    )
    predictions = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    with (home / "test.csv").open() as file:
        assert [(x["id"], x["label"]) for x in predictions] == [
            (n, x["label"]) for n, x in enumerate(csv.DictReader(file))
        ]
    assert command(capsys, "evaluate", home / "run", home / "test.csv") == {"accuracy": 1, "f1": 1, "examples": 23}


@needs("compare")
def test_transformers_gives_the_same_probabilities_and_names(home):
    model, tokenizer = in_transformers(home / "run" / "model", "AutoModelForSequenceClassification")
    theirs = model(**tokenizer(TEXTS, truncation=True, padding=True, return_tensors="pt")).logits.softmax(-1)
    for ours, row in zip(lf.predict(home / "run", TEXTS, truncate=True), theirs.tolist(), strict=True):
        assert ours["probabilities"] == pytest.approx(
            dict(zip(model.config.id2label.values(), row, strict=True)), abs=1e-5
        )


@needs("gate")
def test_a_resumed_run_equals_an_unbroken_one_without_its_starting_model(home, tmp_path):
    for name in ("start", "train.csv"):
        (shutil.copytree if name == "start" else shutil.copy)(home / name, tmp_path / name)
    assert main([*classification_arguments(tmp_path, tmp_path / "run"), "--config.max_steps=34"]) == 0
    shutil.rmtree(tmp_path / "start")
    assert main(classification_arguments(tmp_path, tmp_path / "run")) == 0
    assert results(tmp_path / "run") == results(home / "run")
    for file in (home / "run" / "model").iterdir():
        assert (tmp_path / "run" / "model" / file.name).read_bytes() == file.read_bytes()


@needs("slow")
def test_the_runs_model_is_the_one_that_validated_best(home, capsys, tmp_path):
    """The validation labels are wrong, so the model gets worse on them as it learns."""
    wrong = write_csv(tmp_path / "dev.csv", [(f"the {x}", y) for x in COLOURS for y in COLOURS if x != y])
    changes = {"data.eval_path": str(wrong), "eval_every": 2, "stages.epochs": 4, "stages.learning_rate": 0.005}
    model = lf.train(task_config("classification", home / "start", home / "train.csv", **changes), tmp_path / "run")
    scores = [line["eval/accuracy"] for line in read_metrics(tmp_path / "run") if "eval/accuracy" in line]
    assert max(scores) > scores[-1]
    for source in (tmp_path / "run", tmp_path / "run" / "model"):
        assert command(capsys, "evaluate", source, wrong)["accuracy"] == max(scores)
    saved = lf.LongformerForSequenceClassification.from_pretrained(tmp_path / "run" / "model")
    np.testing.assert_equal(weights(model), weights(saved))


@needs("slow")
def test_several_labels(home, tmp_path):
    random = np.random.default_rng(0)
    sets = [[colour for colour in COLOURS if random.random() < 0.4] for _ in range(200)]
    table = write_csv(tmp_path / "a.csv", [(text_with(random, own, 1, 8), "|".join(own)) for own in sets])
    with pytest.raises(ValueError, match=r"looks like several. Set data.label_separator to '\|'"):
        started(task_config("classification", home / "start", table))
    lf.train(
        task_config("classification", home / "start", table, **{"data.label_separator": "|", "stages.epochs": 12}),
        tmp_path / "run",
    )
    predictions = lf.predict(tmp_path / "run", ["the of", "red the blue", "to green"])
    assert [x["labels"] for x in predictions] == [[], ["blue", "red"], ["green"]]


@needs("slow")
def test_regression_reaches_large_targets(home, tmp_path):
    random, prices = np.random.default_rng(0), {"red": 200_000.5, "green": 300_000.0, "blue": 400_000.0}
    rows = [{"text": text_with(random, [x], 1, 8), "label": prices[x]} for x in random.choice(COLOURS, 100)]
    lf.train(task_config("classification", home / "start", write_lines(tmp_path / "a.jsonl", rows)), tmp_path / "run")
    values = [x["value"] for x in lf.predict(tmp_path / "run", [f"the {colour} of" for colour in prices])]
    assert values == pytest.approx(list(prices.values()), rel=0.1)
    assert read_metrics(tmp_path / "run")[-1]["eval/rmse"] < 20_000


@pytest.mark.parametrize(
    ("problem", "answers", "logits", "expected"),
    [
        # F1 is 2/3 for a, 1/2 for b and 0 for c.
        ("single_label_classification", "aabc", np.eye(3)[[0, 1, 1, 1]], {"accuracy": 1 / 2, "f1": 7 / 18}),
        # F1 is 2/3 for a and 1 for b. Nobody gives c.
        (
            "multi_label_classification",
            [("a", "b"), ("a",), ()],
            [[1, 1, -1], [-1, -1, -1], [-1, -1, -1]],
            {"accuracy": 2 / 3, "f1": 5 / 6, "micro_f1": 4 / 5},
        ),
        ("regression", ["1", "2,5"], [[4], [-1.5]], {"rmse": 12.5**0.5, "mae": 3.5, "pearson": -1, "spearman": -1}),
    ],
)
def test_metrics_by_hand(problem, answers, logits, expected):
    config = tiny_config(id2label=list("abc"[: len(logits[0])]), problem_type=problem)
    classifier = Classifier(config, word_tokenizer(), Classifier.SETTINGS())
    examples = [Example("", 0, "", answer) for answer in answers]
    decided = [(x, classifier.decide(x, [], [np.array(row)])) for x, row in zip(examples, logits, strict=True)]
    assert classifier.score(decided) == pytest.approx(expected | {"examples": len(answers)})


def test_an_epoch_has_each_example_once_in_few_shapes(tmp_path, caplog):
    """It also converts a short model on the way."""
    random = np.random.default_rng(0)
    rows = [(f"{n} " + "x" * int(random.lognormal(4.5, 1.3)), n % 2) for n in range(103)]
    changes = {
        "stages.length": 1024,
        "data.buckets": 3,
        "data.truncate": True,
        "data.pack": False,
        "data.eval_path": str(write_csv(tmp_path / "b.csv", rows[:2])),
    }
    task, stage = started(
        task_config("classification", write_source(tmp_path / "short"), write_csv(tmp_path / "a.csv", rows), **changes)
    )
    assert "2 of the 2 validation examples share their document" in caplog.text
    tokenizer = task.predictor.layout.tokenizer
    expected = tokenizer([text for text, _ in rows], truncation=True, max_length=1024)["input_ids"]
    assert f"cut to fit 1,024 tokens: {sum(len(ids) == 1024 for ids in expected)}" in caplog.text
    orders = []
    for epoch in range(2):
        batches = [task.batch(stage, 13 * epoch + step) for step in range(13)]
        assert len({batch["input_ids"].shape for batch in batches}) == 3
        assert sum(batch["input_ids"].size for batch in batches) < 0.5 * 103 * 1024
        seen = [
            (ids[mask].tolist(), target.argmax())
            for batch in batches
            for ids, mask, target in zip(
                *(batch[x][batch["is_new"]] for x in ("input_ids", "attention_mask", "targets")), strict=True
            )
        ]
        assert sorted(seen) == sorted(zip(expected, (label for _, label in rows), strict=True))
        orders.append(seen)
    assert orders[0] != orders[1]


@needs("slow")
def test_rows_that_fill_a_batch_have_no_loss(home):
    task, stage = started(
        task_config("classification", home / "run" / "model", home / "train.csv", **{"data.pack": False})
    )
    batch = next(x for step in range(17) if not (x := task.batch(stage, step))["is_new"].all())
    model = task.load_weights(
        task.build_model(stage, rngs=nnx.Rngs(0), dtype=None, implementation=None, remat=False), ""
    )
    losses, counts = jax.jit(task.loss)(model, batch, None)
    assert counts.tolist() == [1] * 7 + [0]
    trained = lf.LongformerForSequenceClassification.from_pretrained(home / "run" / "model")  # its head is kept
    logits = call(trained, input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    expected = -(special.log_softmax(np.asarray(logits, float), axis=1) * batch["targets"]).sum(1) * counts
    np.testing.assert_allclose(losses, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        ([("a", "x"), ("b", "y"), ("c", " ")], {}, "Line 4 of .* has no label"),
        ([("a", "x"), ("b", "x")], {}, "two or more"),
        ([("a", "1.5"), ("b", "NA"), ("c", "2")], {}, "Line 3 of .* 'NA' as its label"),
        ([("a", "0"), ("b", "NA"), ("c", "1")], {}, "Line 3 of .* may mark a missing value"),
        ([("a", "x"), ("a", "y")], {}, "one document"),
        (
            [("a", "Red"), ("b", "Green")],
            {"data.eval_path": "test.csv"},
            r"Line \d+ of .*test.csv has the label 'Blue'",
        ),
        ([("a", "x"), ("b", "y")], {"data.label_column": "class"}, r"no column 'class', only \['text', 'label'\]"),
        ([("a", "x"), ("b", "y")], {"eval.metric": "rmse"}, "eval.metric must be one of"),
        ([("a", "x"), ("b", "y")], {"stages.epochs": 0}, "stages.epochs must be"),
        ([("a", "x"), ("b", "y")], {"data.text_column": ("text", "label")}, "must name one column"),
        ([("a", "x"), ("b", "y"), ("c", "x,y")], {"data.problem_type": "multi_label_classification"}, "like several"),
        ([("a", "x"), ("b", "y")], {"data.path": "."}, "holds both train.csv and test.csv"),
        ([], {}, "holds no examples"),
    ],
)
def test_bad_training_data_is_refused_before_anything_is_written(home, tmp_path, monkeypatch, rows, changes, message):
    monkeypatch.chdir(home)
    with pytest.raises(ValueError, match=message):
        lf.train(
            task_config("classification", "start", write_csv(tmp_path / "a.csv", rows), **changes), tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_a_head_is_kept_only_for_the_same_labels(home, tmp_path, caplog):
    rows = [(f"text {number}", x.title()) for number, x in enumerate([*COLOURS * 3, "pink"])]
    for count, changes, names in (
        (9, {}, ("Blue", "Green", "Red")),
        (9, {"data.labels": "Red,Green,Blue"}, ("Red", "Green", "Blue")),
        (10, {"data.validation_share": 0.9}, ("Blue", "Green", "Pink", "Red")),
    ):
        caplog.clear()
        task, _ = started(
            task_config(
                "classification", home / "run" / "model", write_csv(tmp_path / "a.csv", rows[:count]), **changes
            )
        )
        assert task.predictor.config.id2label == names
        assert ("a new one takes its place" in caplog.text) == bool(changes)
    assert "training will not see them: ['blue', 'pink', 'red']" in caplog.text


def test_a_hub_dataset_is_read_by_split_with_its_class_names(home, monkeypatch):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))

    def load_dataset(name, subset, split, streaming):
        rows = {"text": [f"{name} {subset} {split} {n}" for n in range(2)], "label": [1, 0]}
        return datasets.Dataset.from_dict(rows, features).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    changes = {"data.eval_path": "some/reviews", "data.subset": "en", "data.eval_split": "test"}
    task, _ = started(task_config("classification", home / "start", "some/reviews", **changes))
    firsts = [(part[0].document, part[0].answer) for part in (task.data.training, task.data.validation)]
    assert firsts == [("some/reviews en train 0", "yes"), ("some/reviews en test 0", "yes")]


@needs("data")
def test_the_hyperpartisan_example_splits_the_corpus_into_disjoint_parts(tmp_path):
    files = sorted((DATA / "hyperpartisan").glob("*.xml*"))
    subprocess.run([sys.executable, ROOT / "examples" / "hyperpartisan.py", *files, tmp_path], check=True)
    parts = [list(map(json.loads, file.read_text().splitlines())) for file in tmp_path.iterdir()]
    labels = [row["label"] for part in parts for row in part]
    assert (len(parts), len(labels), labels.count("hyperpartisan")) == (3, 645, 238)
    bodies = [{row["text"].partition("\n")[2] for row in part} for part in parts]
    assert sum(map(len, bodies)) == len(set().union(*bodies)) == 643


@needs("slow")
def test_only_a_global_token_reaches_far_evidence():
    """Two layers of window 4 reach 4 tokens, and the evidence is at least 16 away."""
    random = np.random.default_rng(0)
    ids, labels = random.integers(5, 11, (170, 32, LENGTH)), random.integers(2, size=(170, 32))
    np.put_along_axis(ids, random.integers(16, LENGTH, (170, 32, 1)), 11 + labels[..., None], axis=2)
    structure, start = nnx.split(
        lf.LongformerForSequenceClassification(tiny_config(num_hidden_layers=2), rngs=nnx.Rngs(0))
    )
    optimizer = optax.adam(0.003)

    @jax.jit
    def accuracy_on_new_batches(global_indices):
        def loss(state, ids, labels):
            logits = nnx.merge(structure, state)(ids, global_indices=global_indices).logits
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits.argmax(1) == labels

        def step(carry, batch):
            gradients, right = jax.grad(loss, has_aux=True)(carry[0], *batch)
            updates, moments = optimizer.update(gradients, carry[1])
            return (optax.apply_updates(carry[0], updates), moments), right

        return jax.lax.scan(step, (start, optimizer.init(start)), (ids, labels))[1][-20:].mean()

    assert accuracy_on_new_batches(np.full((32, 1), 0)) > 0.97
    assert accuracy_on_new_batches(np.full((32, 1), -1)) < 0.58


def test_scoring_holds_no_rows():
    classifier = Classifier(tiny_config(num_labels=2000), word_tokenizer(), Classifier.SETTINGS())
    tracemalloc.start()
    scores = classifier.score((Example("", 0, "", str(n)), {"label": str(n - n % 2)}) for n in range(200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (scores["accuracy"], peak < 1e6) == (0.5, True)


def test_the_model_folder_is_kept_when_best_is_lost(home, tmp_path):
    """In a run of the first release, which has no record of its model folder."""
    run = shutil.copytree(home / "run", tmp_path / "run")
    shutil.rmtree(run / "best")
    (run / "model.json").unlink()
    edit_tensors(run / "model", lambda x: x | {"classifier.out_proj.weight": 2 * x["classifier.out_proj.weight"]})
    assert lf.predict(run, TEXTS) == lf.predict(run / "model", TEXTS) != lf.predict(home / "run", TEXTS)
    assert main(classification_arguments(home, run)) == 0


@pytest.mark.parametrize("given", ["balanced", {"red": 0.75, "Blue": 1.5}, (1.5, 0.75)])
def test_class_weights_are_torchs(home, tmp_path, given):
    rows = write_csv(tmp_path / "a.csv", [("the", "Red"), ("of", "Red"), ("to", "Blue")])
    config = task_config(
        "classification",
        home / "start",
        rows,
        **{"data.eval_path": str(write_csv(tmp_path / "b.csv", [("in", "Red")]))},
    )
    config.data.update(class_weights=given, pack=False)
    task, stage = started(config)
    batch, logits = task.batch(stage, 0), np.array([[0.0, 1], [2, 0], [0, 3]])
    losses, counts = task.loss(lambda **_: types.SimpleNamespace(logits=logits), batch, None)
    weights = batch["targets"] @ [1.5, 0.75]
    each = -(special.log_softmax(logits, axis=1) * batch["targets"]).sum(1)
    assert losses.sum() / counts.sum() == pytest.approx(np.average(each, weights=weights))


class Smoothed(lf.ClassificationTask):
    def row_losses(self, model, batch, dropout_key):
        losses, counts = super().row_losses(model, batch | {"targets": 0.9 * batch["targets"] + 0.1 / 3}, dropout_key)
        return losses, counts, {"plain_loss": super().row_losses(model, batch, dropout_key)[0]}


@needs("slow")
def test_a_shipped_task_can_be_subclassed(home, tmp_path):
    config = task_config("classification", home / "start", home / "train.csv")
    config.task = Smoothed
    lf.train(config, tmp_path)
    last = read_metrics(tmp_path)[-1]
    assert last["plain_loss"] < 0.15 < 0.29 < last["loss"]  # the smoothed targets' entropy
    assert lf.predict(tmp_path, ["the red"])[0]["label"] == "Red"


def test_a_run_that_predicts_the_majority_is_scored_so_and_says_that_it_learnt_nothing(home, tmp_path, capsys):
    data = write_csv(tmp_path / "a.csv", [("the " * (n % 20) + "of " * (n // 20), "ab"[n % 8 == 0]) for n in range(80)])
    lf.train(task_config("classification", home / "start", data, max_steps=6), tmp_path / "run")
    said = capsys.readouterr().err
    assert "eval/accuracy 0.8750" in said
    assert f"The best f1 was {14 / 15 / 2:.4f}" in said
    assert "has learnt nothing: always answering 'a' scores 0.4667" in said
    assert main(classification_arguments(home, home / "run")) == 0
    assert "learnt nothing" not in capsys.readouterr().err
