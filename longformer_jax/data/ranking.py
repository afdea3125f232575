"""A document's score from its passages', the order of documents, and trec_eval's scores of that order."""

import heapq
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from longformer_jax.data.examples import Example

RECALL_AT = (1, 10, 100)


def mean_of_best(scores: np.ndarray, starts: np.ndarray, count: int) -> np.ndarray:
    """Document n has the passages from `starts[n]` to `starts[n + 1]`."""
    if count == 1:
        return np.maximum.reduceat(scores, starts[:-1])
    sizes = np.diff(starts)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    is_counted = np.arange(len(scores)) - starts[owners] < count
    return np.add.reduceat(scores[np.lexsort((-scores, owners))] * is_counted, starts[:-1]) / np.minimum(sizes, count)


def best(scores: Mapping[str, float], top: int) -> list[str]:
    """Of equal scores, the id that sorts last comes first, as in trec_eval."""
    return [id for _, id in heapq.nlargest(top, zip(scores.values(), scores, strict=True))]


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
