"""Packed rows give what a direct call of the model gives for each sequence in a row of its own."""

import dataclasses
import threading

import jax
import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.data.examples import Example
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.layers.plan import Restarts
from longformer_jax.models.pretrained import named_arrays, with_arrays, with_copies
from longformer_jax.tasks import runner
from longformer_jax.tasks.predictor import model_arguments
from longformer_jax.weights.sentence_modules import SentenceModules
from tests.encoder.samples import SIZES, call, randomized
from tests.needs import needs
from tests.tasks.samples import (
    COLOURS,
    WORDS,
    started,
    task_config,
    text_with,
    tiny_config,
    word_tokenizer,
    write_lines,
    write_model,
)

pytestmark = pytest.mark.usefixtures("full_precision")

LONG = {"max_position_embeddings": 129, "num_hidden_layers": 2, "global_tokens": "special"}
CONVERTED = LONG | {"dense_length": 24, "source_max_length": 12, "moved_positions": 12}
RESTARTS = Restarts(2, 12, ((5,), (6, 7)), (8,))
MODERN = {"vocab_size": len(WORDS) + 5, "pad_token_id": 0, "sep_token_id": 3, "max_position_embeddings": 128}
MODERN |= SIZES | {"local_attention": 6, "global_attn_every_n_layers": 2}
FAMILIES = {
    "converted": tiny_config(**CONVERTED, restarts=RESTARTS),
    "converted and trained elsewhere": tiny_config(**CONVERTED),
    "mpnet": tiny_config(**CONVERTED, relative_attention_num_buckets=32),
    "longformer": tiny_config(**LONG | {"global_tokens": "none"}),
    "rotary, dilated and pooled": tiny_config(
        **LONG, position_embedding_type="rotary", attention_dilation=(1, 2), pooling_layers=(1,), pooling_window=16
    ),
    "modernbert": lf.ModernBertConfig(**MODERN, classifier_pooling="mean"),
    "linear modernbert": lf.ModernBertConfig(**MODERN, attention_window=10),
}
HEADS = {
    "texts": "ForSequenceClassification",
    "pairs": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
    "choice": "ForMultipleChoice",
    "vectors": "Model",
    "passages": "Model",
}
POOLINGS = ("mean", "max", "last", "weighted_mean", "mean_sqrt_length")
IN_THE_GATE = [*zip(FAMILIES, ("pairs", "qa", "vectors", "choice", "passages", "texts", "tagging"), strict=True)]


def write(folder, family, head):
    config = FAMILIES[family]
    model = randomized(getattr(lf, type(config).__name__.removesuffix("Config") + head), config)
    if family in ("converted", "mpnet"):
        arrays = named_arrays(model)
        model = with_arrays(model, with_copies(arrays, {x: x.replace("_global.", ".") for x in arrays}))
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return model


def examples(task):
    random, found = np.random.default_rng(0), []
    for size in (0, 1, 5, 9, 11, 15, 20, 22, 23, 26, 31, 40, 55, 90):
        text, short = (" ".join(random.choice(WORDS[:-2], n)) for n in (size, random.integers(1, 5)))
        found.append(Example("Here", size, text, None, short, ("red", short), pair=short if task == "pairs" else None))
    return found


def pooled(hidden):
    ranks = np.arange(1, len(hidden) + 1)
    sums = (hidden.mean(0), hidden.max(0), hidden[-1], ranks @ hidden / ranks.sum(), hidden.sum(0) / len(hidden) ** 0.5)
    return np.concatenate(sums)


@pytest.mark.parametrize(
    ("family", "task"),
    [pytest.param(x, y, marks=() if (x, y) in IN_THE_GATE else needs("slow")) for x in FAMILIES for y in HEADS],
)
def test_a_result_does_not_depend_on_its_neighbours_and_is_that_of_a_direct_call(family, task, tmp_path, monkeypatch):
    model = write(tmp_path, family, HEADS[task])
    modules = SentenceModules(poolings=POOLINGS if task == "vectors" else ("mean",))
    monkeypatch.setattr("longformer_jax.inference.trained.read_sentence_modules", lambda _: modules)
    trained, settings = TrainedModel(str(tmp_path)), {"length": 128}
    settings |= {"passages": True, "passage_tokens": 8} if task == "passages" else {}
    job = (trained.embedding if HEADS[task] == "Model" else trained.predicting)(settings)
    monkeypatch.setattr(job.predictor, "decide", lambda _, pieces, outputs: list(zip(pieces, outputs, strict=True)))
    with jax.default_device(jax.devices()[0]):
        pieces, got = zip(*(x for _, own in job.runner.predict(examples(task)) for x in own), strict=True)
    assert sum(shape.rows for shape in job.runner.shapes) < len(pieces)

    inputs = job.predictor.layout.pad(pieces, 104, 16)
    if model.config.global_tokens == "special" or task not in ("qa", "choice"):
        del inputs["global_indices"]  # the model's own plan must find the same
    out = call(model, **{name: x[:, None] if task == "choice" else x for name, x in inputs.items()})
    for row, (piece, own, real) in enumerate(zip(pieces, got, inputs["attention_mask"], strict=True)):
        if task == "qa":
            wanted = np.c_[out.start_logits[row], out.end_logits[row]][real]
        elif task == "vectors":
            wanted = pooled(np.asarray(out.last_hidden_state)[row, real])
        elif task == "passages":
            parts = np.split(np.asarray(out.last_hidden_state)[row], piece.anchors.bounds)[1:-1]
            wanted, own = [part.sum(axis=0) for part in parts], own[: len(parts)]
        elif task == "tagging":
            wanted = out.logits[row, real].argmax(axis=1) + jax.nn.softmax(out.logits[row, real]).max(axis=1) / 2
        else:
            wanted = out.logits[row]
        np.testing.assert_allclose(own, wanted, atol=2e-4, err_msg=f"{real.sum()} tokens")


def test_a_direct_call_gives_full_attention_to_the_short_rows_alone():
    """The dense reference is a model with a window over everything and its position rows in the source's order."""
    config = tiny_config(**CONVERTED)
    model, rows = randomized(lf.LongformerModel, config), np.r_[1:13, 117:129]
    windowed, full = (
        randomized(lf.LongformerModel, dataclasses.replace(config, dense_length=None, attention_window=x))
        for x in (4, 64)
    )
    ids = np.random.default_rng(0).integers(5, 20, (3, 30))
    mask = np.array([np.arange(30) < 24, np.arange(30) >= 6, np.arange(30) < 25])
    inputs = {"input_ids": ids * mask, "attention_mask": mask}
    short = call(full, input_ids=np.array([ids[0, :24], ids[1, 6:]]), position_ids=rows[None]).last_hidden_state
    wanted = np.concatenate([*short, call(windowed, **inputs).last_hidden_state[2, :25]])
    traced = call(model, **inputs, output_attentions=True)
    for out in (traced, jax.jit(lambda model: model(**inputs))(model)):
        np.testing.assert_allclose(out.last_hidden_state[mask], wanted, atol=1e-4)
    beyond_the_window = np.asarray(traced.attentions[0].band)[:, :, 10, 27:].sum(axis=(1, 2))
    assert (beyond_the_window > 0).tolist() == [True, True, False]


def test_a_nan_is_blamed_on_its_own_text_and_not_on_a_neighbour(tmp_path):
    pipeline = lf.Pipeline(write_model(tmp_path))
    own = pipeline._job("embed").runner
    (at,) = [n for n, x in enumerate(own._weights) if len(x) == len(WORDS) + 5]
    own._weights[at] = own._weights[at].at[word_tokenizer().vocab["blue"]].set(np.nan)
    with pytest.raises(FloatingPointError, match="Input 1 makes the model give NaN"):
        pipeline.embed(["the red of the", "blue", "of"])


def test_the_host_reads_on_while_the_device_works(tmp_path, monkeypatch):
    """The first call ends only once the input has been read past its group."""
    monkeypatch.setattr(runner, "_CALLS_PACKED_TOGETHER", 0)
    monkeypatch.setattr(runner, "_CHARACTERS_TOKENISED_TOGETHER", 0)
    has_read_on, run, waits = threading.Event(), runner.Runner._run, []
    monkeypatch.setattr(runner.Runner, "_run", lambda *given: waits.append(has_read_on.wait(20)) or run(*given))
    texts = ((n == 2 and has_read_on.set()) or "the red" for n in range(3))
    assert len(lf.Pipeline(write_model(tmp_path)).embed(texts)) == 3
    assert waits == [True] * 3


def record(task, random):
    colour = random.choice(COLOURS)
    text = text_with(random, [colour], 2, 30 if random.random() < 0.3 else 6)
    if task == "tagging":
        return {"tokens": text.split(), "tags": ["B-C" if word in COLOURS else "O" for word in text.split()]}
    return {"question": "who ?", "context": text, "answer": colour} if task == "qa" else {"text": text, "label": colour}


@pytest.mark.parametrize("name", ["classification", *(pytest.param(x, marks=needs("gate")) for x in ("tagging", "qa"))])
def test_a_packed_batch_has_the_loss_and_gradients_of_padded_rows(name, tmp_path):
    random = np.random.default_rng(0)
    data = write_lines(tmp_path / "a.jsonl", [record(name, random) for _ in range(21)])
    changes = {} if name == "qa" else {"data.class_weights": "balanced"}
    task, stage = started(task_config(name, write_model(tmp_path / "start", **LONG), data, **changes))
    kind = task.model_class(task.predictor.config)
    model, training_set = randomized(kind, task.predictor.config), task.tokenized(stage.length)

    @jax.jit
    @jax.value_and_grad
    def loss(model, batch):
        losses, counts = task.loss(model, batch, None)
        return losses.sum() / counts.sum()

    for step in range(stage.epoch_steps):  # one of them is short
        rows = [training_set.rows[n] for own in training_set.packed.draw(stage, step)[1] for n in own]
        is_new, rows = np.arange(8) < len(rows), (8 * rows)[:8]
        packed, padded = task.batch(stage, step), task.collate(rows, 48, 16, random) | {"is_new": is_new}
        assert len(packed["input_ids"]) < 8
        assert "documents" in model_arguments(packed)
        for got, wanted in zip(*(jax.tree.leaves(loss(model, x)) for x in (packed, padded)), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=1e-4)


class OwnLoss(lf.ClassificationTask):
    def loss(self, model, batch, dropout_key):
        return super().loss(model, batch, dropout_key)


class OwnModel(lf.ClassificationTask):
    def build_model(self, stage, **options):
        return super().build_model(stage, **options)


@pytest.mark.parametrize("changes", [{"data.pack": False}, {"task": OwnLoss}, {"task": OwnModel}])
def test_a_run_that_expects_a_row_for_each_example_gets_that(changes, tmp_path):
    random = np.random.default_rng(0)
    data = write_lines(tmp_path / "a.jsonl", [record("classification", random) for _ in range(21)])
    task, stage = started(task_config("classification", write_model(tmp_path / "start", **LONG), data, **changes))
    assert task.batch(stage, 0)["targets"].shape == (8, 3)
    assert task.predictor.packs == (changes.get("task") is not OwnModel)  # in evaluation
