"""Training an embedder: its batches, its loss in any memory, and the folder that it writes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import longformer_jax as lf
from longformer_jax.data.contrastive import TrainingPairs
from longformer_jax.data.examples import Example
from longformer_jax.data.sequences import Piece
from longformer_jax.devices.mesh import arrange
from longformer_jax.errors import UsageError
from longformer_jax.models.pretrained import with_arrays
from longformer_jax.training.step import StageProgram
from tests.conversion.samples import add_sentence_modules
from tests.data.reading import write_beir
from tests.needs import needs
from tests.tasks.samples import (
    KEYS,
    command,
    started,
    task_config,
    text_with,
    triples,
    word_tokenizer,
    write_lines,
    write_model,
)
from tests.training.runs import one_device, results

PROMPTS = {"query": "who ", "document": "Lee ? "}


def texts_in(batch, side):
    ids = batch[f"{side}_input_ids"].reshape(batch[f"{side}_skipped"].size, -1)
    return word_tokenizer().batch_decode(ids, skip_special_tokens=True)


def test_a_relevant_document_is_never_a_negative_under_any_id(tmp_path):
    corpus = [{"_id": n, "text": text} for n, text in enumerate(["red", "green", "blue", "red", "Rome", "Oslo"])]
    queries = [{"_id": n, "text": text} for n, text in enumerate(["Ann", "Bob", "Ann", "Lee"])]
    lines = ["0 0 1", "0 1 1", "0 4 0", "1 3 1", "1 5 0", "2 2 1", "2 1 0", "3 4 1"]
    write_beir(tmp_path / "data", corpus, queries, "\n".join(lines))
    write_beir(tmp_path / "data", corpus, queries, "3 5 1", "dev.tsv")
    relevant = {"Ann": {"red", "green", "blue"}, "Bob": {"red"}, "Lee": {"Rome"}}
    config = task_config("retrieval", write_model(tmp_path / "start"), tmp_path / "data", **{"stages.batch_size": 4})
    (task, stage), pairs = started(config), []
    for step in range(stage.epoch_steps):
        batch = task.batch(stage, step)
        asked, documents, count = texts_in(batch, "query"), texts_in(batch, "document"), batch["is_query"].sum()
        for row in range(count):
            pairs.append((asked[row], documents[2 * row]))
            wanted = [
                at == 2 * row or (at < 2 * count and x not in relevant[asked[row]]) for at, x in enumerate(documents)
            ]
            assert batch["is_candidate"][row, 0].tolist() == wanted
            assert documents[2 * row + 1] == "Oslo" or asked[row] != "Bob"
    assert sorted(pairs) == sorted((query, text) for query, own in relevant.items() for text in own)


def test_queries_are_padded_apart_and_spans_come_from_the_part_that_is_read(tmp_path):
    changes = {"data.spans": 2, "data.random_start": True, "data.max_query_tokens": 12, "stages.length": 16}
    task, stage = started(triples(tmp_path, **changes, **{f"data.{side}_prompt": x for side, x in PROMPTS.items()}))
    seen = set()
    for batch in (task.batch(stage, step) for step in range(5)):
        assert (batch["document_input_ids"].shape, batch["query_input_ids"].shape) == ((7, 2 * 16), (7, 3 * 12))
        asked, documents = texts_in(batch, "query"), texts_in(batch, "document")
        assert all(text.startswith("Lee? ") for text in documents)
        assert all(text.startswith("who ") for text in asked)
        assert all(asked[3 * row + n].removeprefix("who ") in documents[2 * row] for row in range(7) for n in (1, 2))
        seen |= {*documents[::2]}
    assert len(seen) > 14


def loss_and_gradients(task, stage, mesh, rows_per_device, weights):
    """One step of plain gradient descent shows the gradients."""
    program = StageProgram(task, stage, mesh)
    batch = program.batch(0)
    step = program.compile(program.trace(batch, rows_per_device))
    state, metrics = step(program.first_state(weights), *program.step_arguments(batch, rows_per_device))
    return float(metrics["loss"]), {name: weights[name] - np.asarray(state.params[name]) for name in program.trainable}


@needs("slow")
@pytest.mark.parametrize(("devices", "fsdp", "rows"), [(1, 1, 2), (1, 1, 7), (4, 1, 1), (4, 2, 2)])
def test_loss_and_gradients_are_those_of_one_large_batch_with_dropout(tmp_path, devices, fsdp, rows, full_precision):
    import optax

    write_model(tmp_path / "start", hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2)
    descent = {"optimizer.transform": optax.identity(), "optimizer.clip_norm": None, "stages.learning_rate": 1.0}
    task, stage = started(triples(tmp_path, **descent, **{"stages.warmup_share": None, "temperature": 0.2}))
    program = StageProgram(task, stage, one_device())
    weights, batch = jax.device_get(program.starting_weights(task.config.init_from)), program.batch(0)

    def at_once(weights):
        step_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 1), 0)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(7))
        vectors = task.encode(with_arrays(program.model, weights), jax.tree.map(jnp.asarray, batch), keys)
        scores = vectors["query_vectors"][:, 0] @ vectors["document_vectors"].reshape(14, -1).T / 0.2
        scores = jnp.where(batch["is_candidate"][:, 0], scores, -1e9)
        return optax.softmax_cross_entropy_with_integer_labels(scores, 2 * jnp.arange(7)).mean()

    wanted, gradients = jax.jit(jax.value_and_grad(at_once))(weights)
    loss, ours = loss_and_gradients(task, stage, arrange(jax.devices()[:devices], fsdp), rows, weights)
    assert loss == pytest.approx(float(wanted), rel=1e-5)
    assert {name for name, x in gradients.items() if x.any()} <= ours.keys()
    for name, gradient in ours.items():
        np.testing.assert_allclose(gradient, gradients[name], atol=2e-5, err_msg=name)


@needs("slow")
def test_the_loss_is_over_the_vectors_that_embed_gives(tmp_path, full_precision):
    pooling = {"pooling_mode_mean_tokens": True, "include_prompt": False}
    add_sentence_modules(write_model(tmp_path / "start"), pooling, "Normalize", prompts=PROMPTS)
    add_sentence_modules(tmp_path / "start", pooling, "Dense", prompts=PROMPTS)
    lf.train(triples(tmp_path, max_steps=1, **{"data.negatives": 0}), tmp_path / "run")
    rows = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    pipeline = lf.Pipeline(tmp_path / "start", length=32)
    asked, read = (
        pipeline.embed([x[key] for x in rows], prompt_name=side) for key, side in zip(rows[0], PROMPTS, strict=False)
    )
    cosines = asked @ read.T / np.outer(*(np.linalg.norm(x, axis=1) for x in (asked, read)))
    wanted = -np.diag(special.log_softmax(cosines.astype(float) / 0.05, axis=1)).mean()
    assert results(tmp_path / "run")[0]["loss"] == pytest.approx(wanted, rel=1e-4)


@needs("slow")
def test_it_learns_resumes_exactly_and_evaluate_agrees(tmp_path, capsys):
    changes = {"stages.epochs": 40, "data.query_prompt": "who ", "eval_every": 20, "micro_batch_size": 3}
    lf.train(triples(tmp_path, **changes), tmp_path / "whole")
    lf.train(triples(tmp_path, max_steps=20, **changes), tmp_path / "run")
    lf.train(triples(tmp_path, **changes), tmp_path / "run")
    assert results(tmp_path / "run") == results(tmp_path / "whole")
    data = tmp_path / "dev.jsonl"
    assert command(capsys, "evaluate", tmp_path / "start", data, "--recall_at", "3")["ndcg_at_10"] < 0.7
    best = max(results(tmp_path / "run"), key=lambda line: line.get("eval/ndcg_at_10", 0))
    logged = {name.removeprefix("eval/"): x for name, x in best.items() if "eval/" in name}
    assert command(capsys, "evaluate", tmp_path / "run", data) == pytest.approx(logged)
    assert logged["ndcg_at_10"] > 0.9


@needs("compare")
@needs("slow")
@pytest.mark.parametrize("kind", ["plain", "first token", "dense with LoRA", "ModernBERT"])
def test_sentence_transformers_gives_the_same_vectors_of_long_texts(tmp_path, kind):
    from sentence_transformers import SentenceTransformer

    from tests.encoder.samples import MODERN, randomized

    changes = {"max_steps": 2, "data.document_prompt": "Lee ? ", "lora.rank": 2 if "LoRA" in kind else None}
    if kind == "ModernBERT":
        sizes = MODERN | {"vocab_size": len(word_tokenizer()), "max_position_embeddings": 32, "local_attention": 4}
        randomized(lf.ModernBertModel, lf.ModernBertConfig(**sizes)).save_pretrained(tmp_path / "start")
        word_tokenizer().save_pretrained(tmp_path / "start")
    elif kind != "plain":
        pooling = {"pooling_mode_cls_token" if kind == "first token" else "pooling_mode_max_tokens": True}
        later = ("Dense", "Normalize") if "dense" in kind else ()
        add_sentence_modules(write_model(tmp_path / "start", global_tokens="special"), pooling, *later, prompts=PROMPTS)
    lf.train(triples(tmp_path, **changes), tmp_path / "run")
    texts = [text_with(np.random.default_rng(n), KEYS, 18) for n in range(3)] + ["red"]
    theirs, ours = (
        SentenceTransformer(str(tmp_path / "run" / "model")),
        lf.Pipeline(tmp_path / "run" / "model", truncate=True),
    )
    assert theirs.prompts["document"] == "Lee ? "
    np.testing.assert_allclose(ours.embed(texts, prompt_name="document"), theirs.encode_document(texts), atol=1e-4)
    np.testing.assert_allclose(ours.embed(texts, prompt_name="query"), theirs.encode_query(texts), atol=1e-4)


def test_validation_is_split_off_by_document_and_searches_them_all(tmp_path):
    rows = [{"query": f"{key} {word}", "positive": key} for key in KEYS for word in ("the", "of")]
    task, _ = started(
        task_config("retrieval", write_model(tmp_path / "start"), write_lines(tmp_path / "x.jsonl", rows))
    )
    training, validation = (
        {x.document.split()[0] for x in part[0]} for part in (task.data.training, task.data.validation)
    )
    assert (len(training), len(validation), len(training | validation)) == (6, 1, 7)
    assert (len(task.data.training[1]), len(task.data.validation[1])) == (6, 7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages.batch_size": 1, "data.negatives": 0}, "has no negatives to learn from"),
        ({"temperature": 0}, "temperature must be a number"),
        ({"data.query_column": "asked"}, "has no column 'asked'"),
    ],
)
def test_mistakes(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        started(triples(tmp_path, **changes))


def test_the_rows_of_one_query_share_its_negatives_and_skip_a_missing_document():
    documents = [Example("", str(n), str(n)) for n in range(4000)]
    queries = [Example("", "q", "q", {str(n): n % 2 for n in range(4002)})]
    piece, settings = Piece(np.ones(3, np.int32)), lf.load_config("retrieval").data
    pairs = TrainingPairs(queries, documents, [piece], [piece] * 4000, {"query": piece}, 14, 16, settings, 0)
    assert [row.document for row in pairs.rows] == list(range(1, 4000, 2))
    assert pairs.rows[0].negatives == list(range(0, 4000, 2))
    assert all(row.negatives is pairs.rows[0].negatives for row in pairs.rows)  # or the start is quadratic
