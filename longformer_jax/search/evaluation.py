"""Scores a search against judged queries."""

from collections.abc import Sequence

from longformer_jax.data import ranking
from longformer_jax.data.readers.judgements import Collection
from longformer_jax.files import JsonDict
from longformer_jax.search.corpus import EmbeddedCorpus


def evaluate(
    index: EmbeddedCorpus, collection: Collection, mode: str, recall_at: Sequence[int]
) -> tuple[dict[str, float], list[JsonDict]]:
    """By an exact search. With the queries whose best hit is not relevant, the highest scores first."""
    hits = index.search_all(collection.queries, max(10, *recall_at) + 1, mode, is_exact=True)
    mistakes: list[JsonDict] = []
    for query, own in zip(collection.queries, hits, strict=True):
        right = [id for id, grade in query.answer.items() if grade > 0]
        best = next((x for x in own if x.id in right or not (collection.shares_ids and x.id == query.id)), None)
        if best is not None and best.id not in right:
            found = {"place": query.place, "predicted": best.id, "right": right}
            mistakes.append({**found, "confidence": best.score, "query": query.document})
    scores = ranking.metrics(
        ([hit.id for hit in own] for own in hits), collection.queries, collection.shares_ids, recall_at
    )
    return scores, sorted(mistakes, key=lambda own: -own["confidence"])
