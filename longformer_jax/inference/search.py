"""Searches a corpus with an embedder, exactly, and scores that search."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from longformer_jax.data import ranking
from longformer_jax.data.examples import Example
from longformer_jax.data.readers.judgements import Collection
from longformer_jax.errors import UsageError, option
from longformer_jax.files import Json, JsonDict
from longformer_jax.inference.corpus_vectors import CorpusVectors, corpus_vectors, same_documents
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.tasks.classification import Classifier
from longformer_jax.tasks.embedding import Embedder, PassageEmbedder
from longformer_jax.weights.sentence_modules import normalize

Documents = Callable[[], Iterator[Example]]


class Searcher:
    """`settings` have an embedder's flags."""

    def __init__(self, trained: TrainedModel, settings: Json) -> None:
        own = {key: settings.get(key) for key in ("length", "pooling", "query_prompt", "document_prompt", "truncate")}
        self.asking = trained.embedding(own)
        assert isinstance(self.asking.predictor, Embedder)
        if (by_passage := settings.get("passages")) is None:
            by_passage = self.asking.predictor.poolings == ("mean",)
        self.reading = trained.embedding(
            own | {"passages": by_passage, "passage_tokens": settings.get("passage_tokens")}
        )
        for side, job in (("query", self.asking), ("document", self.reading)):
            assert isinstance(job.predictor, Embedder)
            job.predictor = job.predictor.for_side(side)
        modules = self.asking.predictor.modules
        # Between unit vectors, the distance ranks as the cosine does.
        is_euclidean = modules.similarity == "euclidean" and modules.steps[-1:] == (normalize,)
        if modules.similarity not in ("cosine", "dot") and not is_euclidean:
            raise UsageError(f"The model compares by {modules.similarity}, and search knows cosine and dot. Use embed.")
        self._finish = (lambda vector: vector) if modules.similarity == "dot" else normalize

    def search(self, documents: Documents, origin: str, queries: Sequence[Example], top: int) -> list[list[JsonDict]]:
        """For each query its best documents: their `id` and `score`, and with passages the best one."""
        corpus = self._corpus = corpus_vectors(self.reading, documents, origin, self._finish)
        results = self.asking.on_examples(queries, len(queries), "The queries")
        asked = np.array([self._finish(result["embedding"]) for _, result in results])
        embedder = self.reading.predictor
        if not isinstance(embedder, PassageEmbedder):
            best = ranking.rank(asked, corpus.vectors, corpus.ids, top)
            return [self._hits(corpus, *row) for row in zip(*best, strict=True)]
        best = ranking.rank(asked, corpus.vectors, corpus.ids, top, corpus.starts, embedder.counted_passages(queries))
        return [self._hits(corpus, *row) for row in zip(*best, asked, strict=True)]

    def texts(self, documents: Documents, hits: Sequence[Sequence[JsonDict]]) -> dict[str, Example]:
        """The documents that the last search found, by id. Only those are ever held in memory."""
        wanted = {hit["id"] for own in hits for hit in own}
        return {x.id: x for x in same_documents(documents(), self._corpus.digests) if x.id in wanted}

    def evaluate(self, collection: Collection, recall_at: Sequence[int]) -> tuple[dict[str, float], list[JsonDict]]:
        """With the queries whose best hit is not relevant, the highest scores first."""
        hits = self.search(collection.documents, collection.origin, collection.queries, max(10, *recall_at) + 1)
        ranked = ([hit["id"] for hit in own] for own in hits)
        mistakes = []
        for query, own in zip(collection.queries, hits, strict=True):
            right = [id for id, grade in query.answer.items() if grade > 0]
            best = next(
                (x for x in own if x["id"] in right or not (collection.shares_ids and x["id"] == query.id)), None
            )
            if best is not None and best["id"] not in right:
                mistakes.append({"place": query.place, "predicted": best["id"], "right": right})
                mistakes[-1] |= {"confidence": float(best["score"]), "query": query.document}
        scores = ranking.metrics(ranked, collection.queries, collection.shares_ids, recall_at)
        return scores, sorted(mistakes, key=lambda own: -own["confidence"])

    @staticmethod
    def _hits(
        corpus: CorpusVectors, numbers: np.ndarray, scores: np.ndarray, query: np.ndarray | None = None
    ) -> list[JsonDict]:
        hits = [{"id": corpus.ids[number], "score": score} for number, score in zip(numbers, scores, strict=True)]
        if query is None:
            return hits
        for hit, number in zip(hits, numbers, strict=True):
            rows = slice(*corpus.starts[number : number + 2])
            hit["start"], hit["end"] = corpus.offsets[rows][np.argmax(corpus.vectors[rows] @ query)].tolist()
        return hits


class Reranker:
    def __init__(self, trained: TrainedModel, relevant_label: str | None, truncate: bool | None) -> None:
        if trained.predictor_class() is not Classifier:
            raise UsageError(
                f"{option('rerank')} needs a model that gives a pair of texts one score, as a cross-encoder does."
            )
        if trained.stored and not trained.stored.get("pairs"):
            raise UsageError(f"{trained.source.name} was trained on single texts. Rerank with one trained on pairs.")
        self.job = trained.predicting({"truncate": truncate}, relevant_label=relevant_label)
        assert isinstance(self.job.predictor, Classifier)
        if (relevant := self.job.predictor.relevant) is None:
            names = self.job.predictor.labels.names[:9]
            raise UsageError(
                f"{trained.name} has the labels {names}. Say which is wanted, with {option('relevant_label')}."
            )
        self._relevant = relevant

    def rerank(
        self, queries: Sequence[Example], hits: Sequence[list[JsonDict]], texts: Mapping[str, Example]
    ) -> list[list[JsonDict]]:
        """It reads each hit's whole document."""
        pairs = (
            dataclasses.replace(
                query, answer=None, pair=f"{texts[hit['id']].title} {texts[hit['id']].document}".strip()
            )
            for query, own in zip(queries, hits, strict=True)
            for hit in own
        )
        results = [x for _, x in self.job.on_examples(pairs, sum(map(len, hits)), "Reranking")]
        scores = iter(np.ravel(x.get("value", [*x.get("probabilities", {}).values()]))[self._relevant] for x in results)
        rescored = [[hit | {"score": float(next(scores))} for hit in own] for own in hits]
        return [sorted(own, key=lambda hit: (hit["score"], hit["id"]), reverse=True) for own in rescored]
