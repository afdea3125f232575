"""Passages, and the command `search`."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pyarrow.parquet
import pytest

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.data.labels import LabelNumbers, relevant_number
from longformer_jax.errors import UsageError
from tests.conversion.samples import add_sentence_modules
from tests.data.reading import write_beir
from tests.needs import needs
from tests.tasks.samples import COLOURS, PLACES, command, text_with, word_tokenizer, write_lines, write_model

RANDOM = np.random.default_rng(0)
TEXTS = {f"{word} {number}.txt": text_with(RANDOM, [word] * 3, 12, 26) for number, word in enumerate(COLOURS + PLACES)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    return add_sentence_modules(
        folder, {"pooling_mode_mean_tokens": True}, prompts={"query": "who ", "passage": "Lee "}
    )


@pytest.fixture(scope="module")
def pipeline(model):
    return lf.Pipeline(model, length=32, passage_tokens=8)


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus").mkdir()
    for name, text in TEXTS.items():
        (tmp_path / "corpus" / name).write_text(text)
    return tmp_path / "corpus"


def search(model, corpus, *flags):
    output = corpus.parent / "hits.jsonl"
    assert main(["search", *map(str, ["--model", model, "--corpus", corpus, "--output", output, *flags])]) == 0
    return [json.loads(line) for line in output.read_text().splitlines()]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_a_passages_vector_is_its_tokens_mean_in_one_pass_over_the_whole(model, pipeline):
    text = next(iter(TEXTS.values()))
    encoded = word_tokenizer()(f"Lee {text}", return_offsets_mapping=True, return_tensors="np")
    hidden = jax.jit(lambda own: own(encoded["input_ids"]).last_hidden_state[0])(lf.load_model(model))
    (passages,), starts = pipeline.embed_passages([text], prompt_name="passage"), encoded["offset_mapping"][0, :, 0] - 4
    assert " ".join(passage["text"] for passage in passages) == text
    assert len(passages) > 1
    for passage in passages:
        assert text[passage["start"] : passage["end"]] == passage["text"]
        own = hidden[(passage["start"] <= starts) & (starts < passage["end"])]
        np.testing.assert_allclose(passage["embedding"], own.mean(axis=0), atol=1e-5)


def test_passages_cover_a_text_that_is_longer_than_the_model_and_an_empty_one_has_one(pipeline):
    text = " ".join(TEXTS.values())
    long, empty = pipeline.embed_passages([text, ""])
    assert " ".join(passage["text"] for passage in long) == text
    assert [(x["start"], x["end"], np.isfinite(x["embedding"]).all()) for x in empty] == [(0, 0, True)]


@needs("slow")
def test_embed_writes_offsets_into_the_users_own_text(model, tmp_path, capsys):
    text = "\r\n".join(TEXTS.values())
    (tmp_path / "data.csv").write_bytes(f'id,name,text\r\n7,Ann Bob,"{text}"\r\n'.encode())
    flags = ["--passages", "--passage_tokens", "8", "--title_column", "name"]
    lines = command(capsys, "embed", model, tmp_path / "data.csv", *flags)
    assert [word for x in lines for word in text[x["start"] : x["end"]].split()] == text.split()
    assert all(text[x["start"] : x["end"]] == x["text"] for x in lines)
    command(capsys, "embed", model, tmp_path / "data.csv", *flags, "--output", str(tmp_path / "out.parquet"))
    for row, line in zip(pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist(), lines, strict=True):
        assert row == line | {"embedding": pytest.approx(line["embedding"])}


def test_search_ranks_by_cosine_with_the_models_prompts(model, pipeline, corpus):
    hits = search(
        model,
        corpus,
        "--query",
        "red",
        "--query",
        "Oslo was",
        "--top",
        "3",
        "--no-passages",
        "--mode",
        "vector",
        "--length",
        "32",
    )
    asked, read = pipeline.embed(["red", "Oslo was"], prompt="who "), pipeline.embed(TEXTS.values(), prompt="Lee ")
    assert hits == [
        {"query_id": str(n), "rank": rank, "id": [*TEXTS][at], "score": pytest.approx(row[at], abs=1e-5)}
        for n, row in enumerate(unit(asked) @ unit(read).T, 1)
        for rank, at in enumerate(np.argsort(-row)[:3], 1)
    ]


@needs("slow")
def test_by_passage_it_shows_the_best_and_a_long_query_counts_several(model, pipeline, corpus, capsys):
    queries, flags = (
        ["red the", " ".join(["blue"] * 9)],
        ["--passages", "--passage_tokens", "8", "--length", "32", "--mode", "vector"],
    )
    hits = search(model, corpus, *flags, "--query", queries[0], "--query", queries[1])
    passages = dict(zip(TEXTS, pipeline.embed_passages(TEXTS.values(), prompt="Lee "), strict=True))
    for hit in hits:
        own, count = passages[hit["id"]], int(hit["query_id"])
        scores = unit(np.array([x["embedding"] for x in own])) @ unit(pipeline.embed(queries, prompt="who "))[count - 1]
        assert hit["score"] == pytest.approx(np.sort(scores)[-count:].mean(), abs=1e-5)
        assert [hit[x] for x in ("start", "end", "passage")] == [
            own[scores.argmax()][x] for x in ("start", "end", "text")
        ]
    capsys.readouterr()
    assert main(["search", "--model", str(model), "--corpus", str(corpus), *flags, "--query", queries[0]]) == 0
    assert capsys.readouterr().out.splitlines()[2].strip() == hits[0]["passage"]


@needs("slow")
def test_vectors_are_kept_until_the_corpus_or_the_model_changes(tmp_path, corpus, capsys, monkeypatch):
    model = write_model(tmp_path / "model")

    def run(cache):
        monkeypatch.setenv("LONGFORMER_JAX_CACHE", str(tmp_path / cache))
        logging.getLogger("longformer_jax").handlers.clear()
        capsys.readouterr()
        return {
            x["id"]: x["score"] for x in search(model, corpus, "--query", "red", "--mode", "vector")
        }, capsys.readouterr().err

    first, log = run("kept")
    assert "embedding 5." in log
    again, log = run("kept")
    assert (again, "embedding" in log) == (first, False)

    (corpus / "red 0.txt").write_text("green of the")
    (corpus / "blue 2.txt").rename(corpus / "a.txt")
    (corpus / "Rome 3.txt").unlink()
    changed, log = run("kept")
    assert "embedding 2, replacing 1, removing 2." in log
    assert changed == pytest.approx(run("fresh")[0], abs=1e-5)

    for name in ("index.json", "passages.lance/data/*", "documents.lance/_versions/*.manifest", "*_tokens.lance"):
        path = max((tmp_path / "kept").rglob(name))
        contents = bytearray(path.read_bytes())
        contents[len(contents) // 2] ^= 1
        path.write_bytes(contents)
        mended, log = run("kept")
        assert (mended, "is damaged" in log) == (pytest.approx(changed, abs=1e-5), True), name

    other = lf.load_model(model)
    other.layers[0].output.bias[...] += np.arange(24)
    other.save_pretrained(model)
    retrained, log = run("kept")
    assert "The model has changed" in log
    assert retrained != pytest.approx(changed, abs=1e-3)


@needs("compare")
@needs("slow")
def test_trec_eval_scores_the_run_as_evaluate_does(model, tmp_path, capsys):
    import pytrec_eval

    documents = [{"_id": f"d{n}", "title": "Ann" * (n % 2), "text": x} for n, x in enumerate(TEXTS.values())]
    queries = [{"_id": f"q{n}", "text": word} for n, word in enumerate(COLOURS)]
    data = write_beir(tmp_path / "data", documents, queries, "q0 0 d0 1\nq0 0 d3 2\nq1 0 d4 1\nq2 0 d2 1\n", "test.tsv")
    files = ["--model", model, "--corpus", data, "--queries", data, "--output", tmp_path / "run.trec"]
    assert main(["search", *map(str, files)]) == 0
    with (data / "qrels" / "test.tsv").open() as qrels, (tmp_path / "run.trec").open() as run:
        judge = pytrec_eval.RelevanceEvaluator(pytrec_eval.parse_qrel(qrels), {"ndcg_cut.10"})
        wanted = np.mean([x["ndcg_cut_10"] for x in judge.evaluate(pytrec_eval.parse_run(run)).values()])
    assert command(capsys, "evaluate", model, data, "--mode", "hybrid")["ndcg_at_10"] == pytest.approx(wanted)


@needs("slow")
def test_a_title_is_joined_and_a_space_in_an_id_keeps_the_runs_fields_apart(model, tmp_path):
    rows = [{"id": "a b", "title": "red", "text": "of the"}, {"id": "c", "title": None, "text": "red of the"}]
    files = ["--model", model, "--corpus", write_lines(tmp_path / "x.jsonl", rows), "--output", tmp_path / "run"]
    assert main(["search", *map(str, files), "--query", "red"]) == 0
    first, second = map(str.split, (tmp_path / "run").read_text().splitlines())
    assert (first[:4], second[:4], first[4]) == (["1", "Q0", "c", "1"], ["1", "Q0", "a%20b", "2"], second[4])


@needs("slow")
def test_a_reranker_orders_the_best_by_its_own_scores(model, corpus, tmp_path):
    reranker = write_model(tmp_path / "pairs", lf.LongformerForSequenceClassification, num_labels=1)
    best = [hit["id"] for hit in search(model, corpus, "--query", "red", "--top", "4")]
    values = [x["value"] for x in lf.predict(reranker, [("red", TEXTS[id]) for id in best])]
    hits = search(model, corpus, "--query", "red", "--top", "3", "--rerank", reranker, "--rerank_top", "4")
    assert [(x["score"], x["id"]) for x in hits] == [
        (pytest.approx(value, abs=1e-5), id) for value, id in sorted(zip(values, best, strict=True), reverse=True)[:3]
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--query", " "], "Query 1 is empty"),
        (["--query", "a", "--top", "0"], "--top must be a whole number"),
        (["--query", "a", "--rerank_top", "5"], "Name one with --rerank"),
        (["--query", "a", "--relevant_label", "a"], "--relevant_label does nothing"),
        (["--query", "a", "--rerank", "MODEL"], "--rerank needs a model that gives a pair"),
        (["--query", "a", "--no-passages", "--passage_tokens", "9"], "does nothing without --passages"),
        (["--query", "a", "--passages", "--pooling", "first"], "Set --pooling to mean"),
        (["--query", "a", "--passages", "--passage_tokens", "99"], "Lower --passage_tokens"),
        (["--query", "a", "--output", "CORPUS/run.trec"], "would become a part of it"),
    ],
)
def test_mistakes(model, corpus, capsys, flags, message):
    flags = [flag.replace("MODEL", str(model)).replace("CORPUS", str(corpus)) for flag in flags]
    assert main(["search", "--model", str(model), "--corpus", str(corpus), *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_pipeline_refuses_passages_only_when_asked_for_them(model):
    pipeline = lf.Pipeline(model, pooling="first")
    with pytest.raises(UsageError, match="Set pooling to mean"):
        pipeline.embed_passages(["red"])


def test_a_search_is_by_passages_unless_the_model_pools_otherwise(model, corpus):
    assert search(model, corpus, "--query", "red") == search(model, corpus, "--query", "red", "--passages")
    assert "passage" not in search(model, corpus, "--query", "red", "--pooling", "first")[0]


def test_embed_reads_a_title_as_search_does(model, pipeline, tmp_path, capsys):
    rows = [{"title": "Rome", "text": "was red"}]
    np.testing.assert_allclose(pipeline.embed(rows), pipeline.embed(["Rome was red"]), atol=1e-5)
    (line,) = command(capsys, "embed", model, write_lines(tmp_path / "a.jsonl", rows), "--title_column", "")
    np.testing.assert_allclose([line["embedding"]], pipeline.embed(["was red"]), atol=1e-5)


def test_calls_that_overlap_keep_their_own_prompts(pipeline):
    both_have_begun, prompts = threading.Barrier(2, timeout=60), ("who ", "Lee ")

    def texts():
        both_have_begun.wait()
        yield from TEXTS.values()

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(lambda prompt: pipeline.embed(texts(), prompt=prompt), prompts))
    for prompt, vectors in zip(prompts, together, strict=True):
        np.testing.assert_allclose(vectors, pipeline.embed([prompt + x for x in TEXTS.values()]), atol=1e-4)


@pytest.mark.parametrize(
    ("names", "given", "wanted"),
    [
        (("relevant", "unrelated"), None, 0),
        (("Not relevant", "Relevant"), None, 1),
        (("0", "1"), None, 1),
        (("1", "2"), None, None),
        (("good", "poor"), None, None),
        (("good", "poor"), "Good", 0),
        (("contradiction", "entailment", "neutral"), "entailment", 1),
        (("good", "poor"), "fine", "has no label 'fine'"),
    ],
)
def test_the_relevant_label_is_known_by_its_name_or_asked_for(names, given, wanted):
    if not isinstance(wanted, str):
        assert relevant_number(LabelNumbers(names), given) == wanted
    else:
        with pytest.raises(UsageError, match=wanted):
            relevant_number(LabelNumbers(names), given)


@needs("slow")
def test_a_reranker_orders_by_its_relevant_label(model, corpus, tmp_path):
    reranker = write_model(tmp_path / "rr", lf.LongformerForSequenceClassification, id2label=("relevant", "unrelated"))
    hits = search(model, corpus, "--query", "red", "--rerank", reranker)
    wanted = [x["probabilities"]["relevant"] for x in lf.predict(reranker, [("red", text) for text in TEXTS.values()])]
    assert [hit["score"] for hit in hits] == pytest.approx(sorted(wanted, reverse=True), abs=1e-5)
