"""A model as a search uses it: the vectors of queries and of documents, and what tells it from another model."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from longformer_jax.data.examples import Example
from longformer_jax.errors import UsageError
from longformer_jax.files import Json, JsonDict
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.tasks.embedding import Embedder, PassageEmbedder
from longformer_jax.weights.sentence_modules import Dense, normalize

SETTINGS = ("length", "pooling", "passages", "passage_tokens", "query_prompt", "document_prompt", "truncate")

Passages = tuple[list[tuple[int, int, str]], np.ndarray]  # their offsets and text, and their vectors


class Encoders:
    def __init__(self, trained: TrainedModel, settings: Json) -> None:
        """A setting that is None is the model's own."""
        own = {key: settings.get(key) for key in SETTINGS if not key.startswith("passage")}
        self.trained, self.asking = trained, trained.embedding(own)
        asker = cast(Embedder, self.asking.predictor)
        if (by_passage := settings.get("passages")) is None:
            by_passage = asker.poolings == ("mean",)
        self.reading = trained.embedding(
            own | {"passages": by_passage, "passage_tokens": settings.get("passage_tokens")}
        )
        reader = cast(Embedder, self.reading.predictor)
        self.asking.predictor = self._asker = asker.for_side("query")
        self.reading.predictor = self._reader = reader.for_side("document")
        self.size, modules = reader.size, reader.modules
        # Between unit vectors, the distance ranks as the cosine does.
        is_euclidean = modules.similarity == "euclidean" and modules.steps[-1:] == (normalize,)
        if modules.similarity not in ("cosine", "dot") and not is_euclidean:
            raise UsageError(f"The model compares by {modules.similarity}, and search knows cosine and dot. Use embed.")
        self._finish = (lambda vector: vector) if modules.similarity == "dot" else normalize

    @property
    def settings(self) -> JsonDict:
        """With the defaults filled in, so that a later release's cannot change an index."""
        reader, own = self._reader, self._reader.settings
        return {
            "length": own.length,
            "pooling": own.pooling,
            "passages": isinstance(reader, PassageEmbedder),
            "passage_tokens": getattr(reader, "passage_tokens", None),
            "query_prompt": self._asker.prompt,
            "document_prompt": reader.prompt,
            "truncate": bool(own.truncate),
        }

    def queries(self, queries: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
        """Their vectors, and for each how many passages make a document's score."""
        results = self.asking.on_examples(queries, len(queries), "The queries")
        vectors = np.array([self._finish(result["embedding"]) for _, result in results], np.float32)
        if isinstance(self._reader, PassageEmbedder):
            return vectors, self._reader.counted_passages(queries)
        return vectors, np.ones(len(queries), int)

    def documents(self, documents: Iterable[Example], count: int, origin: str) -> Iterator[tuple[Example, Passages]]:
        for document, result in self.reading.on_examples(documents, count, origin):
            whole = dict(zip(("start", "end", "text"), document.as_written(0, len(document.document)), strict=True))
            parts = result.get("passages") or [whole | result]
            vectors = np.array([self._finish(part["embedding"]) for part in parts], np.float32)
            yield document, ([(part["start"], part["end"], part["text"]) for part in parts], vectors)

    def fingerprint(self) -> str:
        """Of all in the model that a vector depends on. Dates and paths say nothing of that."""
        trained, modules = self.trained, self._reader.modules
        rules = json.loads(trained.tokenizer.backend_tokenizer.to_str()) | {"padding": None}
        rules["truncation"] = self._reader.settings.truncation_side
        config = trained.config.pooled_by(modules.poolings).to_dict()
        pooling = [
            modules.poolings,
            modules.pools_prompt,
            modules.most_features,
            modules.lowers_case,
            modules.similarity,
        ]
        steps = [step.activation if isinstance(step, Dense) else "normalize" for step in modules.steps]
        hashed = hashlib.blake2b(json.dumps([config, rules, pooling, steps], sort_keys=True).encode())
        dense = (array for step in modules.steps if isinstance(step, Dense) for array in (step.weight, step.bias))
        for array in (*(x for _, x in sorted(trained.checkpoint().arrays.items())), *dense):
            hashed.update(np.ascontiguousarray(array, np.float32).data)
        return hashed.hexdigest()
