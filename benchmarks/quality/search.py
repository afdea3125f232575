"""Trains a long all-MiniLM-L6-v2 on SQuALITY's training queries, and searches all its stories for the dev queries.

DIR holds squality/. Every contender reads the same share of each story, its first 4,096 tokens. The peers are the
source model in sentence-transformers, and BM25.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import longformer_jax as lf
from benchmarks.quality.converted.peer import LONGEST, Source, read_lines
from benchmarks.target import Findings, Target
from longformer_jax.cli import main as command
from longformer_jax.cli.process import keep_freed_memory
from longformer_jax.tasks.settings import PASSAGE_TOKENS

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
KINDS = ("question", "answer")
TARGETS = {"Ours, one vector": "Pieces of 256, averaged", "Ours, by passages": "Pieces of 256, the best"}


def train(folder: Path, workdir: Path, dtype: str) -> Path:
    """It validates only at its end, so the dev queries choose no checkpoint."""
    config = lf.load_config("retrieval:tiny")
    config.update(dtype=dtype, data={"path": str(folder)}, eval={"max_documents": 1})
    began = time.perf_counter()
    lf.train(config, workdir)
    print(f"Training took {(time.perf_counter() - began) / 60:.1f} minutes.", flush=True)
    return workdir / "model"


def ours(model: Path, home: Path, shape: tuple[int, int], dtype: str, *flags: str) -> np.ndarray:
    files = ["--corpus", home / "corpus.jsonl", "--queries", home / "queries.jsonl", "--output", home / "run.trec"]
    if status := command(
        ["search", *map(str, ["--model", model, *files]), "--dtype", dtype, "--mode", "vector", *flags]
    ):
        sys.exit(status)
    scores = np.full(shape, -np.inf)
    for query, _, document, _, score, _ in map(str.split, (home / "run.trec").read_text().splitlines()):
        scores[int(query), int(document)] = float(score)
    return scores


def peers(source: Source, stories: list[str], queries: list[str], dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    import bm25s
    from sentence_transformers import SentenceTransformer

    words: Any = lambda texts: bm25s.tokenize(texts, return_ids=False, show_progress=False)  # noqa: E731
    (index := bm25s.BM25()).index(words(stories), show_progress=False)
    yield "BM25", np.array([index.get_scores(query) for query in words(queries)])

    model = SentenceTransformer(SOURCE, device="cpu", model_kwargs={"dtype": dtype})
    asked = model.encode(queries)

    def pieces(text: str, size: int) -> np.ndarray:
        offsets = source.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [start for start, _ in offsets["offset_mapping"][::size]]
        return model.encode([text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)])

    long = [pieces(story, 254) for story in stories]
    yield "The source, cut at 256", asked @ np.array([x[0] for x in long]).T
    yield "Pieces of 256, averaged", asked @ np.array([x.mean(0) / np.linalg.norm(x.mean(0)) for x in long]).T
    yield "Pieces of 256, the best", np.transpose([(asked @ x.T).max(axis=1) for x in long])
    short = (pieces(story, PASSAGE_TOKENS) for story in stories)
    yield f"Pieces of {PASSAGE_TOKENS}, the best", np.transpose([(asked @ x.T).max(axis=1) for x in short])


def gains(scores: np.ndarray, right: list[int]) -> np.ndarray:
    """Each query's nDCG@10, with its one relevant story."""
    ranks = (scores >= scores[np.arange(len(scores)), right][:, None]).sum(axis=1)
    return np.where(ranks <= 10, 1 / np.log2(1 + ranks), 0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--workdir", type=Path, default=Path("runs/search"), metavar="DIR")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="scores this one, and trains none")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="for every contender")


def run(arguments: argparse.Namespace) -> Findings:
    keep_freed_memory()
    folder, home, dtype, source = arguments.data / "squality", arguments.workdir, arguments.dtype, Source(SOURCE)
    model = arguments.model or train(folder, home / "run", dtype)

    corpus = read_lines(folder / "corpus.jsonl.gz")
    story_of = dict(x.split("\t")[:2] for x in (folder / "qrels" / "dev.tsv").read_text().splitlines()[1:])
    dev = [query for query in read_lines(folder / "queries.jsonl.gz") if query["_id"] in story_of]
    stories, queries = [source.start_of(x["text"], LONGEST - 2) for x in corpus], [x["text"] for x in dev]
    right = [[story["_id"] for story in corpus].index(story_of[query["_id"]]) for query in dev]
    home.mkdir(parents=True, exist_ok=True)
    for name, texts in (("corpus", stories), ("queries", queries)):
        (home / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def contenders() -> Iterator[tuple[str, np.ndarray]]:
        for name, flags in zip(TARGETS, (("--no-passages",), ()), strict=True):
            yield name, ours(model, home, (len(queries), len(stories)), dtype, *flags)
        yield from peers(source, stories, queries, dtype)

    parts = {f"{kind}s": np.array([x["kind"] == kind for x in dev]) for kind in KINDS} | {
        "all": np.ones(len(dev), bool)
    }
    print(f"nDCG@10 among {len(stories)} stories, for", ", ".join(f"{name} ({x.sum()})" for name, x in parts.items()))
    results = {}
    for name, scores in contenders():
        results[name] = gains(scores, right)
        print(f"{name:26}", *(f"{results[name][part].mean():.3f}" for part in parts.values()), flush=True)
    for name, peer in TARGETS.items():
        for kind, part in parts.items():
            lead = (results[name] - results[peer])[part]
            error = lead.std(ddof=1) / len(lead) ** 0.5
            yield Target(f"{name} over {peer}, on {kind} (standard error {error:.3f})", lead.mean(), "above", 0)
