"""Searches SQuALITY and COVID-QA with a converted, untrained embedder: by vectors, by words, and by both.

DIR holds squality/ and covid_qa/. The fusion's weights are chosen on other queries than those that are scored.
"""

import argparse
import gzip
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import longformer_jax as lf
from benchmarks.target import Findings, Target
from longformer_jax.data import ranking
from longformer_jax.data.examples import Example, Tally
from longformer_jax.data.readers.judgements import read_collection
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.search.scoring import Query, Signals, Weights

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
_GRID = [Weights(x / 10, y / 10, (10 - x - y) / 10) for x, y in itertools.product(range(11), repeat=2) if x + y <= 10]


class Judged(NamedTuple):
    documents: dict[str, str]
    choosing: list[Example]
    scored: list[Example]


def squality(data: Path) -> Judged:
    """The training queries choose, and the dev queries are scored."""
    train, dev = (read_collection(Dataset(str(data / "squality"), split=x), {}, Tally(True)) for x in ("train", "dev"))
    return Judged({x.id: f"{x.title} {x.document}".strip() for x in dev.documents()}, train.queries, dev.queries)


def covid_qa(data: Path) -> Judged:
    """A question is to find its article. Every other article's questions choose."""
    with gzip.open(next((data / "covid_qa").glob("*.json.gz")), "rt", encoding="utf-8") as file:
        articles = [own for article in json.load(file)["data"] for own in article["paragraphs"]]
    asked = [[Example("", None, x["question"], {str(n): 1}) for x in own["qas"]] for n, own in enumerate(articles)]
    halves = ([query for own in asked[first::2] for query in own] for first in (0, 1))
    return Judged({str(n): own["context"] for n, own in enumerate(articles)}, *halves)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--workdir", type=Path, default=Path("runs/hybrid"), metavar="DIR", help="for the indexes")


def run(arguments: argparse.Namespace) -> Findings:
    by_weights = []
    for name, judged in (("SQuALITY", squality(arguments.data)), ("COVID-QA", covid_qa(arguments.data))):
        index = lf.Index(arguments.workdir / name, SOURCE)
        index.update({"id": id, "text": text} for id, text in judged.documents.items())
        signals = list(signals_of(index, judged.choosing))
        by_weights.append(
            [gains((ranking.best(x.fused(own), 10) for x in signals), judged.choosing).mean() for own in _GRID]
        )
        results = {"bm25s": gains(_bm25s(judged), judged.scored)}
        for mode in ("text", "vector", "hybrid"):
            results[mode] = gains(
                ([x.id for x in own] for own in index.search_all(judged.scored, 10, mode)), judged.scored
            )
        scores = ", ".join(f"{mode} {own.mean():.3f}" for mode, own in results.items())
        yield f"{name}, {len(judged.scored):,} queries among {len(index)} documents, nDCG@10: {scores}"
        for other in ("bm25s", "text", "vector"):
            lead = results["hybrid"] - results[other]
            error = lead.std(ddof=1) / len(lead) ** 0.5
            yield Target(f"{name}: hybrid over {other} (standard error {error:.3f})", lead.mean(), "above", 0)
    yield f"The other queries choose {_GRID[np.mean(by_weights, axis=0).argmax()]}, and search has {Weights()}."


def signals_of(index: lf.Index, queries: list[Example]) -> Iterator[Signals]:
    asked = map(Query, [query.document for query in queries], *index._encoders.queries(queries))
    return (Signals(index._scorer, query, 10, uses_words=True) for query in asked)


def gains(ranked: Iterable[list[str]], queries: list[Example]) -> np.ndarray:
    return np.array([ranking.metrics([x], [y], False)["ndcg_at_10"] for x, y in zip(ranked, queries, strict=True)])


def _bm25s(judged: Judged) -> Iterator[list[str]]:
    import bm25s

    words: Any = lambda texts: bm25s.tokenize(texts, return_ids=False, show_progress=False)  # noqa: E731
    (index := bm25s.BM25()).index(words(list(judged.documents.values())), show_progress=False)
    for query in words([query.document for query in judged.scored]):
        yield ranking.best(dict(zip(judged.documents, index.get_scores(query or [""]), strict=True)), 10)
