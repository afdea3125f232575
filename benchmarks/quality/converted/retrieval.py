"""Embedding and reranking SQuALITY's stories, and the results and cost of short text."""

import statistics
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import longformer_jax as lf
from benchmarks.quality.converted.peer import LONGEST, Source, read_lines, timed
from benchmarks.target import Findings, Target

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

_CANDIDATES = 5


def squality(data: Path, source: Source) -> tuple[list[str], list[tuple[str, int]]]:
    """The dev stories, cut so that every contender reads the same share; and each question with its story's number."""
    folder = data / "squality"
    story_of = dict(x.split("\t")[:2] for x in (folder / "qrels" / "dev.tsv").read_text().splitlines()[1:])
    stories = {x["_id"]: x["text"] for x in read_lines(folder / "corpus.jsonl.gz") if x["_id"] in story_of.values()}
    queries = [x for x in read_lines(folder / "queries.jsonl.gz") if x["_id"] in story_of and x["kind"] == "question"]
    questions = [(x["text"], list(stories).index(story_of[x["_id"]])) for x in queries]
    return [source.start_of(text, LONGEST - 64) for text in stories.values()], questions


def ndcg(scores: Any, right: Any) -> float:
    """At 10, with one relevant document for each row of scores."""
    scores = np.asarray(scores)
    ranks = (scores >= scores[np.arange(len(scores)), right][:, None]).sum(axis=1)
    return float(np.where(ranks <= 10, 1 / np.log2(1 + ranks), 0).mean())


def embedding(data: Path, count: int | None = None) -> Findings:
    source, pipeline = Source(EMBEDDER), lf.Pipeline(EMBEDDER)
    stories, questions = squality(data, source)
    texts, right = zip(*questions[:count], strict=True)

    def pieces(text: str) -> np.ndarray:
        means = torch.stack([output.last_hidden_state[0].mean(0) for _, _, output in source.on_pieces(text, 256, 0)])
        return torch.nn.functional.normalize(means).numpy()

    vectors, seconds = timed(lambda: pipeline.embed(stories))
    theirs, their_seconds = timed(lambda: list(map(pieces, stories)))
    asked = np.array([pieces(text)[0] for text in texts])
    yield f"{len(texts)} questions, {len(stories)} stories: {seconds:.0f} s, and {their_seconds:.0f} s for the source"
    averaged = ndcg(asked @ np.array([x.mean(0) / np.linalg.norm(x.mean(0)) for x in theirs]).T, right)
    best = ndcg(np.transpose([(asked @ x.T).max(axis=1) for x in theirs]), right)
    yield f"nDCG@10 of the source on pieces of 256: {averaged:.3f} averaged, and {best:.3f} by the best"
    ours, cut = ndcg(pipeline.embed(texts) @ vectors.T, right), ndcg(asked @ np.array([x[0] for x in theirs]).T, right)
    yield Target("nDCG@10, against the source cut at 256", ours, "above", cut)


def reranking_pairs(data: Path, source: Source, count: int) -> list[tuple[str, str]]:
    """For each question its own story, and then others drawn at random."""
    (stories, questions), random = squality(data, source), np.random.default_rng(0)
    return [
        (text, stories[number])
        for text, right in (questions[number] for number in random.permutation(len(questions))[:count])
        for number in (right, *random.permutation(np.delete(np.arange(len(stories)), right))[: _CANDIDATES - 1])
    ]


def reranking(data: Path, count: int = 24) -> Findings:
    source, pipeline = Source(RERANKER, "ForSequenceClassification"), lf.Pipeline(RERANKER)
    pairs = reranking_pairs(data, source, count)

    def pieces(question: str, story: str) -> list[float]:
        return [output.logits.item() for _, _, output in source.on_pieces(story, 512, 0, question)]

    def score(values: list[float]) -> float:
        return ndcg(np.reshape(values, (-1, _CANDIDATES)), 0)

    values, seconds = timed(lambda: [own["value"] for own in pipeline.predict(pairs)])
    theirs, their_seconds = timed(lambda: [pieces(*pair) for pair in pairs])
    yield f"{count} questions with {_CANDIDATES} stories: {seconds:.0f} s, and {their_seconds:.0f} s for the source"
    yield f"nDCG of the source by its best piece of 512: {score(list(map(max, theirs))):.3f}"
    ours, cut = score(values), score([own[0] for own in theirs])
    yield Target("nDCG, against the source cut at 512", ours, "above", cut)


def short_text(data: Path, count: int = 50) -> Findings:
    source, pipeline = Source(CLASSIFIER, "ForSequenceClassification"), lf.Pipeline(CLASSIFIER)
    story = read_lines(data / "squality" / "corpus.jsonl.gz")[0]["text"]
    texts = [source.start_of(story, tokens) for tokens in (12, 100, 500)]
    theirs = np.array([next(source.on_pieces(text, 512, 0))[2].logits[0].numpy() for text in texts])
    chances = np.array([list(own["probabilities"].values()) for own in pipeline.predict(texts)])
    error = np.abs(np.diff(np.log(chances)) - np.diff(theirs)).max()
    yield Target("error of the log-odds on 12, 100 and 500 tokens", error, "at most", 1e-4)

    weights, structure = jax.tree.flatten(lf.load_model(CLASSIFIER))
    forward = jax.jit(lambda weights, ids: jax.tree.unflatten(structure, weights)(ids, global_indices=[[0]]).logits)
    for text in texts[:2]:
        ids = source.tokenizer(text, return_tensors="np")["input_ids"]
        works = (lambda: pipeline.predict([text]), lambda: np.asarray(forward(weights, ids)))  # noqa: B023
        own, bare = map(statistics.median, zip(*([timed(x)[1] for x in works] for _ in range(count)), strict=True))
        yield Target(
            f"{ids.size} tokens in a Pipeline ({1000 * own:.0f} ms), in forward passes", own / bare, "at most", 2
        )
