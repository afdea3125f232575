"""Trains an embedder for search, with in-batch negatives."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from longformer_jax.data import ranking
from longformer_jax.data.contrastive import TrainingPairs
from longformer_jax.data.examples import Example, Tally, split_off
from longformer_jax.data.readers.judgements import TABLE_COLUMNS, Collection, is_beir, qrels_file, read_collection
from longformer_jax.data.readers.locations import Dataset, check_apart, check_one_split
from longformer_jax.errors import UsageError
from longformer_jax.files import Json
from longformer_jax.layers.config import GlobalTokens
from longformer_jax.models.families import read_family
from longformer_jax.models.pretrained import Pretrained
from longformer_jax.settings import Setting
from longformer_jax.tasks.embedding import Embedder, PassageEmbedder
from longformer_jax.tasks.from_pretrained import COLUMN, ENCODER_KEYS, EPOCH_KEYS, EpochTask, Splits
from longformer_jax.tasks.settings import USUAL_LENGTH, EmbedderSettings
from longformer_jax.tasks.starting_model import StartingModel, open_starting_model
from longformer_jax.tasks.task import MODEL_FILES, Batch, DeviceBatch, Losses, Metric, Stage
from longformer_jax.weights.folder import Source
from longformer_jax.weights.sentence_modules import SentenceModules, normalize, read_sentence_modules

logger = logging.getLogger(__name__)

_SIDES = ("document", "query")


class Judged(NamedTuple):
    queries: list[Example]
    documents: list[Example]
    shares_ids: bool


class RetrievalTask(EpochTask[Pretrained, Judged, TrainingPairs]):
    """Makes a query's vector lie nearer to its documents' than to those of the batch's other documents."""

    NAME = "retrieval"
    KEYS: ClassVar = {
        **ENCODER_KEYS,
        **EPOCH_KEYS,
        "data.truncate": Setting(None, "Whether validation cuts a long document to one pass, as training does.", bool),
        "model.global_tokens": Setting(
            "none", "With another, sentence-transformers needs `trust_remote_code=True`.", GlobalTokens | None
        ),
        "temperature": Setting(0.05, "The cosines are divided by it before the softmax.", least=1e-4),
        **{f"data.{role}_column": COLUMN for role in TABLE_COLUMNS},
        **{f"data.{x}": EmbedderSettings.settable()[x] for x in ("pooling", "query_prompt", "document_prompt")},
        "data.negatives": Setting(1, "How many hard negatives a row has, if the data has any.", least=0),
        "data.queries_per_document": Setting(1, "How many of a document's queries share one pass over it.", least=1),
        "data.spans": Setting(0, "How many short stretches of each document serve as queries for it.", least=0),
        "data.max_query_tokens": Setting(128, "In training, a longer query is cut.", least=8),
        "data.random_start": Setting(False, "Whether training reads too long a document from a random place."),
        "eval.max_documents": Setting(10_000, "Validation adds others to the judged documents, up to this.", least=1),
        "eval.passages": Setting(None, "Whether it goes by passages; by default as a search does.", bool),
    }
    head = "encoder"

    predictor: Embedder

    def read_data(self, stored: Source | None) -> None:
        data = self.config.data
        eval_path = data.eval_path or (data.path if qrels_file(data.path, data.eval_split) else None)
        if not is_beir(data.path):
            check_apart(data.path, data.split, None if is_beir(eval_path or data.path) else eval_path, data.eval_split)
        elif eval_path and qrels_file(eval_path, data.eval_split) == qrels_file(data.path, data.split):
            raise UsageError("data.split and data.eval_split are the same. Keep them apart.")
        own = other = self._read(data.path, data.split, stored is not None)
        if eval_path is None:
            grouped = [Example(x.place, n, max(x.answer, key=x.answer.get)) for n, x in enumerate(own.queries)]
            parts = split_off(grouped, data.validation_share, self.config.seed, lambda _: "")
            training, validation = ([own.queries[x.id] for x in part] for part in parts)
            counts = f"{len(validation):,} of the {len(grouped):,}"
            logger.warning("With no data.eval_path, %s queries are split off for validation.", counts)
        else:
            other = self._read(eval_path, data.eval_split, stored is not None)
            training, validation = own.queries, other.queries
        judged = _judged(training, own, 0), _judged(validation, other, self.config.eval.max_documents)
        self.data = Splits(*judged, _digest(judged[0]), _digest(judged[1]))
        known = {query.document for query in training}
        if shared := sum(query.document in known for query in validation):
            logger.warning(
                "%d of the validation queries are in the training data too, which flatters the scores.", shared
            )

    def open_model(self, source: str) -> StartingModel:
        (family, stored), length = read_family(Source(source)), self.length
        if length and family.lengthener and family.lengthener.as_long_config(stored, None)[1]:
            length = max(length, USUAL_LENGTH)  # it may train on parts, but is to read whole documents
        return open_starting_model(source, self.head, self.config, length)

    def prepare(self, start: StartingModel) -> None:
        config, modules = start.config, read_sentence_modules(start.files)
        if not start.is_resumed:
            modules = self._new_modules(start, modules or SentenceModules(steps=(normalize,)))
        elif modules is None:
            raise UsageError(f"{start.files.name} has lost its modules.json. Restore the whole work directory.")
        config = config.pooled_by(modules.poolings)
        self.starting_model = dataclasses.replace(start, config=config)
        settings = EmbedderSettings(
            length=config.max_length or max(self.length or 0, USUAL_LENGTH),
            modules=modules,
            truncate=self.config.data.truncate,
        )
        self.predictor = Embedder(config, start.tokenizer, settings)
        by_passage = modules.poolings == ("mean",) if self.config.eval.passages is None else self.config.eval.passages
        asking = self.runner_for(self.predictor)
        reading = self.runner_for(PassageEmbedder(config, start.tokenizer, settings)) if by_passage else asking
        self._runners = dict(zip(_SIDES, (reading, asking), strict=True))

    def _new_modules(self, start: StartingModel, own: SentenceModules) -> SentenceModules:
        config, data = start.config, self.config.data
        poolings = (data.pooling,) if data.pooling else own.poolings
        if (
            not data.pooling
            and poolings == ("first",)
            and config.needs_global_tokens
            and config.global_tokens == "none"
        ):
            logger.warning("A first token that is not global sees only its neighbours, so the model gets mean pooling.")
            poolings = ("mean",)
        prompts = {x: own.prompt_for(x) if data[f"{x}_prompt"] is None else data[f"{x}_prompt"] for x in _SIDES}
        return dataclasses.replace(own, poolings=poolings, prompts={**own.prompts, **prompts}, similarity="cosine")

    def save_assets(self, assets: Path) -> None:
        super().save_assets(assets)
        own = self.predictor
        own.modules.write_changed(assets / MODEL_FILES, own.settings.length, own.config.hidden_size)

    def complete_stage(self, stage: Json) -> Json:
        stage = super().complete_stage(stage)
        if (
            min(stage["batch_size"], len((pairs := self.tokenized(stage["length"])).rows)) < 2
            and not pairs.negative_count
        ):
            raise UsageError(
                "A batch of one pair has no negatives to learn from. Raise stages.batch_size, or add data."
            )
        return stage

    def is_trainable(self, name: str) -> bool:
        """The others get no gradient."""
        return not name.startswith("pooler.") and (self.predictor.has_global_tokens or "_global." not in name)

    def batch(self, stage: Stage, step: int) -> Batch:
        """A row's sequences lie end to end in its arrays, so that all of them count as its tokens."""
        pairs, embedder = self.tokenized(stage.length), self.predictor
        drawn = pairs.draw(
            pairs.epochs.members(stage, step), stage.batch_size, np.random.default_rng([self.config.seed, step, 1])
        )
        batch: Batch = {}
        for side, pieces, length in (
            ("document", drawn.documents, drawn.length),
            ("query", drawn.queries, pairs.query_length),
        ):
            inputs = embedder.inputs(pieces, length, len(embedder.layout.global_positions(pieces[0])))
            batch |= {f"{side}_{name}": x.reshape(len(drawn.is_query), -1) for name, x in inputs.items()}
        return batch | {"is_query": drawn.is_query, "is_candidate": drawn.is_candidate}

    def encode(self, model: Pretrained, batch: DeviceBatch, dropout_key: jax.Array) -> dict[str, jax.Array]:
        """`query_vectors` and `document_vectors`, of unit length, each `[rows, texts in a row, features]`."""
        vectors = {}
        for number, side in enumerate(_SIDES):
            rows, count = batch[f"{side}_skipped"].shape
            own = {x.removeprefix(f"{side}_"): y for x, y in batch.items() if x.startswith(f"{side}_")}
            inputs = {name: x.reshape(rows * count, -1) for name, x in own.items()}
            fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))
            keys = fold(dropout_key, len(_SIDES) * jnp.arange(count) + number).reshape(-1)
            vectors[f"{side}_vectors"] = self.predictor.unit_vectors(model, inputs, keys).reshape(rows, count, -1)
        return vectors

    def loss(self, model: Pretrained, batch: DeviceBatch, dropout_key: jax.Array) -> Losses:
        queries, documents = batch["query_vectors"], batch["document_vectors"]
        scores = jnp.einsum("rqf,df->rqd", queries, documents.reshape(-1, documents.shape[2]), precision="highest")
        scores = jnp.where(batch["is_candidate"], scores / self.config.temperature, -jnp.inf)
        rows = jnp.arange(len(scores))
        own = scores[rows, :, rows * documents.shape[1]]
        losses, is_first = jax.nn.logsumexp(scores, axis=2) - own, own >= scores.max(axis=2)
        counted = batch["is_query"]
        return (losses * counted).sum(1), counted.sum(1), {"accuracy": (is_first & counted).sum(1)}

    def evaluate(self, model: Pretrained, final: bool) -> dict[str, float]:
        (queries, documents, shares_ids), vectors = self.data.validation, {}
        with tqdm(total=len(queries) + len(documents), desc="Evaluating", disable=None, leave=False) as bar:
            for (side, runner), examples in zip(self._runners.items(), (documents, queries), strict=True):
                assert isinstance(runner.predictor, Embedder)
                results = runner.use(model).predict(examples, bar.update, runner.predictor.for_side(side))
                vectors[side] = [
                    np.array([normalize(y["embedding"]) for y in x.get("passages", [x])]) for _, x in results
                ]
                runner.release()
                runner.predictor.tally.report("Validation")
        reader, ids = self._runners["document"].predictor, [document.id for document in documents]
        counts = reader.counted_passages(queries) if isinstance(reader, PassageEmbedder) else [1] * len(queries)
        asked, read = (np.concatenate(vectors[side]) for side in ("query", "document"))
        starts = np.cumsum([0, *map(len, vectors["document"])])
        scores = (
            ranking.mean_of_best(read @ x, starts, count).tolist() for x, count in zip(asked, counts, strict=True)
        )
        ranked = (ranking.best(dict(zip(ids, own, strict=True)), max(ranking.RECALL_AT) + 1) for own in scores)
        return ranking.metrics(ranked, queries, shares_ids)

    def metrics(self) -> Sequence[Metric]:
        return list(map(Metric, ranking.metric_names()))

    def _read(self, path: str, split: str, is_resumed: bool) -> Collection:
        data, tally = Dataset.with_options(self.config.data, path, split, is_resumed), Tally()
        if not is_beir(path):
            check_one_split(data, has_label_folders=False)
        collection = read_collection(data, self.config.data, tally)
        tally.report(path)
        return collection

    def tokenize(self, length: int) -> TrainingPairs:
        embedder, data = self.predictor, self.config.data
        pieces, texts = [], self.data.training[:2]
        most = {"query": min(data.max_query_tokens, length), "document": None if data.random_start else length}
        for side, examples in zip(("query", "document"), texts, strict=True):
            own = embedder.for_side(side)
            bar = tqdm(examples, desc="Tokenising", disable=None, leave=False)
            pieces.append([own.piece(example, most[side]) for example in bar])
        embedder.tally.report("Training")
        prompts = {side: embedder.prompt_piece(embedder.modules.prompt_for(side)) for side in _SIDES}
        room = length - embedder.layout.special_count
        return TrainingPairs(*texts, pieces[0], pieces[1], prompts, room, length, data, self.config.seed)


def _judged(queries: list[Example], collection: Collection, least: int) -> Judged:
    """With the documents that the queries judge, and the corpus's first others, to make up the number."""
    judged = {id for query in queries for id in query.answer}
    spare, kept = least - len(judged), []
    for document in collection.documents():
        spare -= document.id not in judged
        if document.id in judged or spare >= 0:
            kept.append(document)
    return Judged(queries, kept, collection.shares_ids)


def _digest(judged: Judged) -> str:
    hashed = hashlib.sha256()
    for example in (*judged.queries, *judged.documents):
        hashed.update(ascii((example.id, example.title, example.document, example.answer)).encode())
    return hashed.hexdigest()
