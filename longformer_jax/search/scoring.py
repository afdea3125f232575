"""A query's best documents: by their vectors, by their words, or by both."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from longformer_jax.data import ranking
from longformer_jax.search.store import Snapshot

_FEWEST_CANDIDATES = 20  # documents, from each signal
_PASSAGES_FOR_A_CANDIDATE = 5


class Weights(NamedTuple):
    """Of the signals in a hybrid score. `quality.hybrid` chooses them."""

    vector: float = 0.3
    document_words: float = 0.2
    passage_words: float = 0.5


@dataclasses.dataclass(frozen=True)
class Hit:
    """A document that a search found.

    Attributes:
        id: The document's.
        score: The higher, the better. It is the vectors' cosine or product, BM25, or for a hybrid search up to 1.
        text: Its passage that matched best.
        start: That passage's first character in the document.
        end: Where it ends.
    """

    id: str
    score: float
    text: str
    start: int
    end: int


class Query(NamedTuple):
    text: str
    vector: np.ndarray | None = None
    counted: int = 1  # how many passages make a document's score


class Passages:
    """Some documents' own, with each document's together."""

    def __init__(self, snapshot: Snapshot, ids: Sequence[str] | None, with_vectors: bool = True) -> None:
        table = snapshot.rows("passages", ["id", "start", "end", "text", *["vector"] * with_vectors], ids)
        owners = table["id"].combine_chunks().dictionary_encode()
        self._table, self.ids = table, owners.dictionary.to_pylist()
        self._order = np.argsort(numbers := owners.indices.to_numpy(), kind="stable")
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(numbers))])
        self._numbers = {id: number for number, id in enumerate(self.ids)}

    def similarities(self, vector: np.ndarray) -> np.ndarray:
        parts = (x.flatten().to_numpy().reshape(-1, len(vector)) @ vector for x in self._table["vector"].chunks)
        return np.concatenate([np.zeros(0, np.float32), *parts])[self._order]

    def document_scores(self, similarities: np.ndarray, counted: int) -> dict[str, float]:
        return dict(zip(self.ids, ranking.mean_of_best(similarities, self._starts, counted).tolist(), strict=True))

    def of(self, id: str) -> tuple[slice, pa.Table]:
        rows = slice(*self._starts[self._numbers[id] :][:2])
        return rows, self._table.select(["start", "end", "text"]).take(self._order[rows])


class Signals:
    """Each is worked out when it is first needed. In a small index they are exact, for every document."""

    def __init__(self, scorer: "Scorer", query: Query, top: int, uses_words: bool) -> None:
        self._scorer, self._snapshot, self.query, self._uses_words = scorer, scorer.snapshot, query, uses_words
        self._depth = max(top, _FEWEST_CANDIDATES) if uses_words else top

    @functools.cached_property
    def document_words(self) -> dict[str, float]:
        count = self._snapshot.document_count if self._scorer.is_exact else self._depth
        return {row["id"]: row["_score"] for row in self._snapshot.matching("documents", self.query.text, count)}

    @functools.cached_property
    def passage_words(self) -> dict[str, dict[int, float]]:
        """By document, and then by the passage's start."""
        count = _PASSAGES_FOR_A_CANDIDATE * 10 * self._depth
        found: dict[str, dict[int, float]] = {}
        for row in self._snapshot.matching("passages", self.query.text, count, ("id", "start")):
            found.setdefault(row["id"], {})[row["start"]] = row["_score"]
        return found

    @functools.cached_property
    def passages(self) -> Passages:
        """Of all documents, or in a large index of those that either signal puts near the top."""
        if self._scorer.is_exact:
            return self._scorer.all_passages
        assert self.query.vector is not None
        count, wanted = _PASSAGES_FOR_A_CANDIDATE * self._depth, self._depth * min(2, self.query.counted)
        while True:  # a few documents may have all the nearest passages
            near = list(dict.fromkeys(found := self._snapshot.nearest(self.query.vector, count)))
            if len(near) >= wanted or len(found) < count:
                break
            count *= 4
        return Passages(self._snapshot, list({*near[:wanted], *(self.document_words if self._uses_words else ())}))

    @functools.cached_property
    def similarities(self) -> np.ndarray:
        assert self.query.vector is not None
        return self.passages.similarities(self.query.vector)

    @functools.cached_property
    def vector(self) -> dict[str, float]:
        return self.passages.document_scores(self.similarities, self.query.counted)

    def fused(self, weights: Weights) -> dict[str, float]:
        """Each signal is a share of its best. The vectors' counts from the 20th best, as embedders' zeros differ."""
        ids = list(self.vector)
        near = np.array([*self.vector.values()])
        least_lead = abs(near.max()) / 100  # or rounding would decide among a few equal documents
        near -= np.sort(near)[-min(len(near), _FEWEST_CANDIDATES)]
        near = np.maximum(near, near / 100)  # the others keep their order, and can still win by their words
        words = [self.document_words.get(id, 0) for id in ids]
        passages = [max(self.passage_words.get(id, {0: 0}).values()) for id in ids]
        shares = [_share_of_best(near, least_lead), _share_of_best(words), _share_of_best(passages)]
        return dict(zip(ids, np.dot(weights, shares).tolist(), strict=True))


class Scorer:
    def __init__(self, snapshot: Snapshot, is_exact: bool = False) -> None:
        """Even a large index `is_exact` if asked, at the price of holding its vectors in memory."""
        self.snapshot, self.is_exact = snapshot, is_exact or snapshot.is_exact

    @functools.cached_property
    def all_passages(self) -> Passages:
        return Passages(self.snapshot, None)

    def hits(self, query: Query, top: int, mode: str) -> list[Hit]:
        if not self.snapshot.document_count:
            return []
        signals = Signals(self, query, top, mode != "vector")
        if mode == "hybrid":
            scores = signals.fused(Weights())
        else:
            scores = signals.vector if mode == "vector" else signals.document_words
        best = ranking.best(scores, top)
        passages = Passages(self.snapshot, best, with_vectors=False) if mode == "text" else signals.passages
        hits = []
        for id in best:
            rows, own = passages.of(id)
            merits = np.zeros(len(own)) if mode == "text" else signals.similarities[rows]
            if mode != "vector":
                words = [signals.passage_words.get(id, {}).get(start, 0) for start in own["start"].to_pylist()]
                merits = _share_of_best(merits - merits.min()) + _share_of_best(words)
            start, end, text = own.slice(int(merits.argmax()), 1).to_pylist()[0].values()
            hits.append(Hit(id, scores[id], text[len(text) - (end - start) :], start, end))
        return hits


def _share_of_best(scores: Sequence[float] | np.ndarray, least: float = 0) -> np.ndarray:
    return np.asarray(scores, float) / (np.max(scores, initial=least) or 1)
