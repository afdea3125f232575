"""Ranks documents by their vectors, exactly, and scores a ranking as trec_eval does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from longformer_jax.data.examples import Example

RECALL_AT = (1, 10, 100)

_ROWS_AT_ONCE, _QUERIES_AT_ONCE = 2**15, 256


class Ranking(NamedTuple):
    """Each is `[queries, top]`, the best first."""

    documents: np.ndarray
    scores: np.ndarray


def rank(
    queries: np.ndarray,
    vectors: np.ndarray,
    ids: Sequence[str],
    top: int,
    starts: np.ndarray | None = None,
    counts: np.ndarray | int = 1,
) -> Ranking:
    """By dot product. Of equal scores, the id that sorts last comes first, as in trec_eval.

    With `starts`, document n has the rows from `starts[n]` to `starts[n + 1]`. Its score is the mean of the best few,
    and `counts` says how many for each query.
    """
    counts = np.broadcast_to(counts, len(queries))
    starts = np.arange(len(vectors) + 1) if starts is None else starts
    groups = [slice(first, first + _QUERIES_AT_ONCE) for first in range(0, len(queries), _QUERIES_AT_ONCE)]
    best = [Ranking(np.zeros((len(queries[x]), 0), int), np.zeros((len(queries[x]), 0), np.float32)) for x in groups]
    first, precedence = 0, np.argsort(sorted(range(len(ids)), key=ids.__getitem__))
    while first < len(starts) - 1:
        last = max(first + 1, int(np.searchsorted(starts, starts[first] + _ROWS_AT_ONCE, "right")) - 1)
        block = np.asarray(vectors[starts[first] : starts[last]])
        for number, group in enumerate(groups):
            scores = queries[group] @ block.T
            if len(block) > last - first:
                scores = _mean_of_best(scores, starts[first : last + 1] - starts[first], counts[group])
            numbers = np.broadcast_to(np.arange(first, last), scores.shape)
            best[number] = _best(
                np.hstack([best[number].documents, numbers]), np.hstack([best[number].scores, scores]), precedence, top
            )
        first = last
    return Ranking(*map(np.concatenate, zip(*best, strict=True)))


def _mean_of_best(scores: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    result, sizes = np.maximum.reduceat(scores, starts[:-1], axis=1), np.diff(starts)
    for size in np.unique(sizes) if (several := np.flatnonzero(counts > 1)).size else ():
        alike = np.flatnonzero(sizes == size)
        ordered = -np.sort(-scores[several[:, None, None], starts[alike, None] + np.arange(size)], axis=2)
        is_counted = np.arange(size) < counts[several, None, None]
        result[several[:, None], alike] = ordered.mean(axis=2, where=is_counted)
    return result


def _best(documents: np.ndarray, scores: np.ndarray, precedence: np.ndarray, top: int) -> Ranking:
    top = min(top, scores.shape[1])
    least = np.partition(scores, -top, axis=1)[:, -top]
    kept = [np.flatnonzero(row >= limit) for row, limit in zip(scores, least, strict=True)]
    rows = zip(documents, scores, kept, strict=True)
    order = np.array([x[np.lexsort((precedence[own[x]], row[x]))[::-1][:top]] for own, row, x in rows])
    return Ranking(np.take_along_axis(documents, order, 1), np.take_along_axis(scores, order, 1))


def metrics(
    ranked: Iterable[Sequence[str]], queries: Iterable[Example], shares_ids: bool, recall_at: Sequence[int] = RECALL_AT
) -> dict[str, float]:
    """Means over the queries, from each one's ranked ids and its grades by id. A grade is its own gain.

    With `shares_ids` a query's own copy is left out, as in BEIR. If that is relevant, the ids only happen to be equal.
    """
    rows, discounts = [], 1 / np.log2(np.arange(10) + 2)
    for found_ids, query in zip(ranked, queries, strict=True):
        own: Mapping[str, float] = query.answer
        ids = [id for id in found_ids if not shares_ids or id != query.id or own.get(id, 0) > 0]
        gains = np.array([max(0, own.get(id, 0)) for id in ids], float)
        ideal = np.array(sorted((grade for grade in own.values() if grade > 0), reverse=True), float)
        found, best = ((x[:10] * discounts[: len(x)]).sum() for x in (gains, ideal))
        reciprocal = max((1 / (1 + place) for place in np.flatnonzero(gains[:10])), default=0)
        recalls = (np.count_nonzero(gains[:k]) / max(1, len(ideal)) for k in recall_at)
        rows.append([found / (best or 1), reciprocal, *recalls])
    return dict(zip(metric_names(recall_at), np.mean(rows, axis=0).tolist(), strict=True)) | {"examples": len(rows)}


def metric_names(recall_at: Sequence[int] = RECALL_AT) -> list[str]:
    return ["ndcg_at_10", "mrr_at_10", *(f"recall_at_{k}" for k in recall_at)]
