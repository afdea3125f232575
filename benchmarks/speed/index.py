"""Times queries on an index of 2 million passages against an exact scan, and measures their recall and memory.

The vectors are made from real ones: those of `quality.hybrid`'s indexes, so run that first with the same --workdir.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import longformer_jax as lf
from benchmarks.quality import hybrid
from benchmarks.target import Findings, Target
from benchmarks.tools.process import in_own_process, peak_gigabytes
from longformer_jax.search import store
from longformer_jax.search.scoring import Query, Scorer

_IN_A_DOCUMENT, _DOCUMENTS_AT_ONCE, _QUERIES, _SCANS = 100, 1000, 200, 5
_NAMES = ("SQuALITY", "COVID-QA")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hybrid.add_arguments(parser)
    parser.add_argument("--passages", type=int, default=2_000_000, metavar="N")


def run(arguments: argparse.Namespace) -> Findings:
    random = np.random.default_rng(0)
    asked = hybrid.squality(arguments.data).scored + hybrid.covid_qa(arguments.data).scored
    asked = [asked[n] for n in random.permutation(len(asked)) if len(asked[n].document) < 150][:_QUERIES]
    vectors, _ = lf.Index(arguments.workdir / _NAMES[0])._encoders.queries(asked)
    queries = list(map(Query, (x.document for x in asked), vectors))
    with tempfile.TemporaryDirectory(dir=arguments.workdir) as folder:
        start = time.perf_counter()
        best = in_own_process(build, Path(folder), arguments.workdir, arguments.passages, vectors)
        yield f"Built {arguments.passages:,} passages in {time.perf_counter() - start:.0f} s."
        yield from measure(Path(folder), queries, best)


def measure(path: Path, queries: list[Query], best: np.ndarray) -> Findings:
    found, seconds, gigabytes = in_own_process(_search, path, queries)
    scan = in_own_process(_scan, path, queries[:_SCANS])
    yield f"An exact scan takes {1000 * scan:.0f} ms, and a query: " + ", ".join(
        f"{x} {1000 * y:.1f} ms" for x, y in seconds.items()
    )
    for mode in ("vector", "hybrid"):
        yield Target(f"{mode} search over the exact scan", seconds[mode] / scan, "at most", 1 / 20)
    recall = np.mean([len({*own} & {*map(str, right)}) / 10 for own, right in zip(found, best, strict=True)])
    yield Target("recall@10 of the vectors", float(recall), "at least", 0.95)
    yield Target("the searching process's GB", gigabytes, "at most", 2)


def build(path: Path, workdir: Path, count: int, queries: np.ndarray) -> np.ndarray:
    """Gives each query's ten best documents, by NumPy.

    A document blends two real ones. Each passage is the sum of a passage of each and of noise that has the real
    vectors' covariance, so no two are alike.
    """
    tables = [_snapshot(workdir / name).rows("passages", ["id", "text", "vector"]) for name in _NAMES]
    real = np.concatenate([np.stack(x["vector"].to_numpy()) for x in tables])
    texts = [text for x in tables for text in x["text"].to_pylist()]
    owners = np.array([f"{n} {id}" for n, x in enumerate(tables) for id in x["id"].to_pylist()])
    members = [np.flatnonzero(owners == id) for id in np.unique(owners)]
    spread = np.linalg.cholesky(np.cov(real.T) + 1e-9 * np.eye(real.shape[1])).T.astype(np.float32)
    random, scores = np.random.default_rng(0), []
    store.create(path, real.shape[1])
    with store.updating(path) as writer:
        for first in range(0, count // _IN_A_DOCUMENT, _DOCUMENTS_AT_ONCE):
            pairs = random.integers(len(members), size=(_DOCUMENTS_AT_ONCE, 2))
            rows = np.array([[random.choice(members[n], _IN_A_DOCUMENT) for n in pair] for pair in pairs])
            noise = random.standard_normal((rows[:, 0].size, real.shape[1]), np.float32) @ spread
            vectors = real[rows[:, 0]] + (real[rows[:, 1]] + noise.reshape(len(rows), _IN_A_DOCUMENT, -1)) / 2
            vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
            scores.append(
                (vectors.reshape(-1, real.shape[1]) @ queries.T).reshape(len(rows), _IN_A_DOCUMENT, -1).max(1)
            )
            documents = []
            for number, (own, passages) in enumerate(zip(rows[:, 0], vectors, strict=True), first):
                spans = [(n, n + 1, texts[row]) for n, row in enumerate(own)]
                documents.append(store.Document(str(number), "", "", " ".join(x[2] for x in spans), spans, passages))
            writer.add(documents)
    return np.argsort(np.concatenate(scores), axis=0)[-10:].T


def _snapshot(path: Path) -> store.Snapshot:
    return store.Snapshot(path, store.read_record(path))


def _search(path: Path, queries: list[Query]) -> tuple[list[list[str]], dict[str, float], float]:
    """The median time of each mode, without the model's pass over the query. No query is asked twice in a mode."""
    scorer, found, seconds = Scorer(_snapshot(path)), [], {}
    for mode in ("vector", "hybrid", "text"):
        times = []
        for query in queries:
            start = time.perf_counter()
            hits = scorer.hits(query, 10, mode)
            times.append(time.perf_counter() - start)
            found += [[hit.id for hit in hits]] * (mode == "vector")
        seconds[mode] = statistics.median(times)
    return found, seconds, peak_gigabytes()


def _scan(path: Path, queries: list[Query]) -> float:
    """LanceDB's own, with the files in the system's cache."""
    passages, times = _snapshot(path).passages, []
    for query in queries:
        start = time.perf_counter()
        scan = passages.search(query.vector).distance_type("dot").bypass_vector_index()
        scan.select(["id", "_distance"]).limit(50).to_arrow()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
