"""Puts a search's best documents in order, with a model that reads each one with the query."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from longformer_jax.data.examples import Example
from longformer_jax.errors import UsageError, option
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.search.scoring import Hit
from longformer_jax.tasks.classification import Classifier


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
        self, queries: Sequence[Example], hits: Sequence[list[Hit]], texts: Mapping[str, str]
    ) -> list[list[Hit]]:
        """It reads each hit's whole document."""
        pairs = (
            dataclasses.replace(query, answer=None, pair=texts[hit.id])
            for query, own in zip(queries, hits, strict=True)
            for hit in own
        )
        results = [x for _, x in self.job.on_examples(pairs, sum(map(len, hits)), "Reranking")]
        scores = iter(np.ravel(x.get("value", [*x.get("probabilities", {}).values()]))[self._relevant] for x in results)
        rescored = [[dataclasses.replace(hit, score=float(next(scores))) for hit in own] for own in hits]
        return [sorted(own, key=lambda hit: (hit.score, hit.id), reverse=True) for own in rescored]
