"""Which window suits a converted embedder and a reranker, on all of SQuALITY's stories and judged questions."""

import tempfile
from pathlib import Path

import numpy as np

import longformer_jax as lf
from benchmarks.quality.converted.peer import read_lines
from benchmarks.quality.converted.retrieval import EMBEDDER, RERANKER, ndcg
from benchmarks.target import Findings

# Each with its prompts for queries and documents, and the windows to try.
_EMBEDDERS = {EMBEDDER: ("", "", (64, 128, 256, 512)), "intfloat/e5-small-v2": ("query: ", "passage: ", (128, 512))}
_CHARACTERS, _CANDIDATES = 17_000, 5


def _data(data: Path) -> tuple[list[str], list[str], np.ndarray]:
    """The stories' starts, the questions, and each question's story."""
    folder = data / "squality"
    story_of = dict(x.split("\t")[:2] for file in folder.glob("qrels/*") for x in file.read_text().splitlines()[1:])
    stories = {x["_id"]: x["text"][:_CHARACTERS] for x in read_lines(folder / "corpus.jsonl.gz")}
    asked = [x for x in read_lines(folder / "queries.jsonl.gz") if x["_id"] in story_of and x["kind"] == "question"]
    return (
        [*stories.values()],
        [x["text"] for x in asked],
        np.array([[*stories].index(story_of[x["_id"]]) for x in asked]),
    )


def _converted(name: str, window: int) -> lf.Pipeline:
    with tempfile.TemporaryDirectory() as folder:
        lf.convert(name, folder, window=window)
        return lf.Pipeline(folder, dtype="bfloat16")


def embedders(data: Path, count: int | None = None) -> Findings:
    stories, questions, right = _data(data)
    for name, (query, document, windows) in _EMBEDDERS.items():
        for window in windows:
            pipeline = _converted(name, window)  # both normalise their vectors
            asked, whole = pipeline.embed(questions[:count], prompt=query), pipeline.embed(stories, prompt=document)
            passages = ([x["embedding"] for x in own] for own in pipeline.embed_passages(stories, prompt=document))
            best = np.transpose([(asked @ np.transpose(own)).max(axis=1) for own in passages])
            one, by_passage = (ndcg(scores, right[:count]) for scores in (asked @ whole.T, best))
            yield f"{name}, window {window}: nDCG@10 {one:.3f} from one vector, {by_passage:.3f} by passages"


def rerankers(data: Path, count: int = 50) -> Findings:
    (stories, questions, right), random = _data(data), np.random.default_rng(0)
    pairs = [
        (questions[n], stories[story])
        for n in random.permutation(len(questions))[:count]
        for story in (right[n], *random.permutation(np.delete(np.arange(len(stories)), right[n]))[: _CANDIDATES - 1])
    ]
    for window in (128, 256, 512):
        values = [own["value"] for own in _converted(RERANKER, window).predict(pairs)]
        yield f"window {window}: nDCG {ndcg(np.reshape(values, (-1, _CANDIDATES)), 0):.3f}"
