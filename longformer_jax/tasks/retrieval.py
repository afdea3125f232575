"""Trains an embedder for search, with in-batch negatives."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from longformer_jax.data import ranking
from longformer_jax.data.contrastive import TrainingPairs
from longformer_jax.data.examples import Example, Tally, split_off
from longformer_jax.data.readers.judgements import TABLE_COLUMNS, Collection, is_beir, qrels_file, read_collection
from longformer_jax.data.readers.locations import READING_OPTIONS, Dataset, check_apart, check_one_split
from longformer_jax.errors import UsageError, one_of, real_number, whole_number
from longformer_jax.files import write_json
from longformer_jax.layers.dense import DType
from longformer_jax.models.families import read_family
from longformer_jax.models.pretrained import Pretrained, weights_for
from longformer_jax.tasks.embedding import Embedder
from longformer_jax.tasks.fine_tuning import with_epochs
from longformer_jax.tasks.predictor import SHORTEST_LENGTH, USUAL_LENGTH
from longformer_jax.tasks.runner import Runner
from longformer_jax.tasks.starting_model import (
    MODEL_KEYS,
    RECORD,
    model_class,
    open_starting_model,
    read_record,
    residual_dtype,
)
from longformer_jax.tasks.task import MODEL_FILES, Batch, DeviceBatch, Losses, Metric, Stage, Task, keeps_our
from longformer_jax.weights.folder import Arrays, Source
from longformer_jax.weights.sentence_modules import SentenceModules, normalize, read_sentence_modules
from longformer_jax.weights.tokenizer import Tokenizer, check_tokenizer, open_tokenizer, save_tokenizer

logger = logging.getLogger(__name__)

_SIDES = ("document", "query")


class RetrievalTask(Task[Pretrained]):
    """Makes a query's vector lie nearer to its documents' than to those of the batch's other documents.

    Keys:
        model.global_tokens: none, or special, which sentence-transformers would not follow. None keeps the model's own.
        temperature: The cosines are divided by it before the softmax.
        data.split: Of a hub dataset, or the name of a file in BEIR's `qrels/`.
        data.eval_split: Likewise. A folder in BEIR's layout that has it, or `dev`, needs no `data.eval_path`.
        data.pooling: mean or first. None is the model's own, but mean in place of a first token that is not global.
        data.query_prompt: A text to put before each query. None is the model's own.
        data.document_prompt: Likewise for documents.
        data.negatives: How many hard negatives a row has, if the data has any.
        data.queries_per_document: How many of a document's queries share one pass over it.
        data.spans: How many short stretches of each document serve as further queries for it.
        data.max_query_tokens: In training, a longer query is cut.
        data.random_start: Whether training reads a document that is too long from a random place, and not its start.
        eval.max_documents: Validation searches the judged documents, and as many others as make up this number.
    """

    NAME = "retrieval"
    defaults: ClassVar[Mapping[str, Any]] = {
        "model": MODEL_KEYS | {"global_tokens": "none"},
        "residual_dtype": None,
        "temperature": 0.05,
        "data": {
            **dict.fromkeys((*READING_OPTIONS, *(f"{role}_column" for role in TABLE_COLUMNS))),
            **{"split": "train", "eval_split": "validation", "validation_share": 0.1, "buckets": 6},
            **dict.fromkeys(("pooling", "query_prompt", "document_prompt")),
            **{"negatives": 1, "queries_per_document": 1, "spans": 0, "max_query_tokens": 128, "random_start": False},
        },
        "stages": {"epochs": None, "warmup_share": None, "warmup_steps": None},
        "eval": {"metric": None, "max_documents": 10_000},
    }
    free_keys = ("residual_dtype", "data.format", "data.header_line", "data.quoting")
    inferred_stage_keys = ("steps", "length", "warmup_steps")

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        data = config.data
        if data.path is None:
            raise UsageError("There is no data to train on. Pass --config.data.path=FILE, a folder or a hub dataset.")
        real_number("temperature", config.temperature, 1e-4)
        real_number("data.validation_share", data.validation_share, 1e-6, below=1)
        least = {"buckets": 1, "negatives": 0, "queries_per_document": 1, "spans": 0, "max_query_tokens": 8}
        for key, minimum in least.items():
            whole_number(f"data.{key}", data[key], minimum)
        whole_number("eval.max_documents", config.eval.max_documents, 1)
        one_of("data.pooling", data.pooling, (None, "mean", "first"))
        one_of("data.random_start", data.random_start, (True, False))
        for side in _SIDES:
            if not isinstance(prompt := data[f"{side}_prompt"], str | None):
                raise UsageError(f"data.{side}_prompt must be a piece of text, not {prompt!r}.")
        lengths = [] if config.stages.length is None else np.ravel(config.stages.length).tolist()
        self._length = max((whole_number("stages.length", x, SHORTEST_LENGTH) for x in lengths), default=None)
        self._pairs, self._is_resumed = functools.cache(self._tokenize), False

    def start(self, source: str | None) -> None:
        if source is None:
            raise UsageError("An embedder starts from a pretrained model. Pass --config.init_from=ID_OR_FOLDER.")
        self._read_data()
        (family, stored), length = read_family(Source(source)), self._length
        if length and family.lengthener and family.lengthener.as_long_config(stored, None)[1]:
            length = max(length, USUAL_LENGTH)  # it may train on parts, but is to read whole documents
        checkpoint, tokenizer = open_starting_model(source, "encoder", self.config, length)
        self._arrays, config, data = checkpoint.arrays, checkpoint.config, self.config.data
        modules = read_sentence_modules(Source(source)) or SentenceModules(steps=(normalize,))
        poolings = (data.pooling,) if data.pooling else modules.poolings
        if (
            not data.pooling
            and poolings == ("first",)
            and config.needs_global_tokens
            and config.global_tokens == "none"
        ):
            logger.warning("A first token that is not global sees only its neighbours, so the model gets mean pooling.")
            poolings = ("mean",)
        prompts = {x: modules.prompt_for(x) if data[f"{x}_prompt"] is None else data[f"{x}_prompt"] for x in _SIDES}
        modules = dataclasses.replace(modules, poolings=poolings, prompts={**modules.prompts, **prompts})
        self._prepare(config, tokenizer, dataclasses.replace(modules, similarity="cosine"))
        if lacking := getattr(config, "beyond_transformers", ()):
            logger.warning("sentence-transformers will not open the model, for its %s.", " and ".join(lacking))
        elif self.embedder.has_global_tokens:
            logger.warning("sentence-transformers makes no token global, so its vectors of long texts will differ.")

    def save_assets(self, assets: Path) -> None:
        config, folder = self.embedder.config, assets / MODEL_FILES
        save_tokenizer(self.embedder.layout.tokenizer, folder, config.max_length)
        self.embedder.modules.write_changed(folder, self.embedder.settings["length"], config.hidden_size)
        write_json(assets / RECORD, {"model": config.to_dict()})

    def resume(self, assets: Path) -> None:
        config, files = read_record(assets)[0], Source(assets / MODEL_FILES)
        if (modules := read_sentence_modules(files)) is None:
            raise UsageError(f"{files.name} has lost its modules.json. Restore the whole work directory.")
        self._is_resumed = True
        self._read_data()
        self._prepare(config, open_tokenizer(files), modules)

    def complete_stage(self, stage: Mapping[str, Any]) -> Mapping[str, Any]:
        length = stage["length"] or self.embedder.settings["length"]
        pairs = self._pairs(length)
        if min(stage["batch_size"], len(pairs.rows)) < 2 and not pairs.negative_count:
            raise UsageError(
                "A batch of one pair has no negatives to learn from. Raise stages.batch_size, or add data."
            )
        return with_epochs(stage, length, len(pairs.rows))

    def build_model(
        self, stage: Stage, *, rngs: nnx.Rngs, dtype: DType, implementation: str | None, remat: bool
    ) -> Pretrained:
        config, options = self.embedder.config, {"dtype": dtype, "implementation": implementation, "remat": remat}
        options["residual_dtype"] = residual_dtype(self.config, dtype)
        return model_class(config, "encoder")(config, rngs=rngs, **options)

    def _stored_weights(self, model: Pretrained, source: str) -> Arrays:
        arrays, self._arrays = self._arrays, {}
        return weights_for(model, arrays, source)

    def is_trainable(self, name: str) -> bool:
        """The others get no gradient."""
        return not name.startswith("pooler.") and (self.embedder.has_global_tokens or "_global." not in name)

    def batch(self, stage: Stage, step: int) -> Batch:
        """A row's sequences lie end to end in its arrays, so that all of them count as its tokens."""
        pairs, embedder = self._pairs(stage.length), self.embedder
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

    def steps_to_compile(self, stage: Stage, step: int) -> list[int]:
        return self._pairs(stage.length).epochs.steps_with_new_lengths(stage, step)

    def encode(self, model: Pretrained, batch: DeviceBatch, dropout_key: jax.Array) -> dict[str, jax.Array]:
        """`query_vectors` and `document_vectors`, of unit length, each `[rows, texts in a row, features]`."""
        vectors = {}
        for number, side in enumerate(_SIDES):
            rows, count = batch[f"{side}_skipped"].shape
            own = {x.removeprefix(f"{side}_"): y for x, y in batch.items() if x.startswith(f"{side}_")}
            inputs = {name: x.reshape(rows * count, -1) for name, x in own.items()}
            fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))
            keys = fold(dropout_key, len(_SIDES) * jnp.arange(count) + number).reshape(-1)
            vectors[f"{side}_vectors"] = self.embedder.unit_vectors(model, inputs, keys).reshape(rows, count, -1)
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
        (queries, documents), runner, vectors = self.validation, self._runner.use(model), {}
        with tqdm(total=len(queries) + len(documents), desc="Evaluating", disable=None, leave=False) as bar:
            for side, examples in zip(_SIDES, (documents, queries), strict=True):
                results = runner.predict(examples, bar.update, self.embedder.for_side(side))
                vectors[side] = np.array([normalize(x["embedding"]) for _, x in results])
        runner.release()
        self.embedder.tally.report("Validation")
        ids = [document.id for document in documents]
        best = ranking.rank(vectors["query"], vectors["document"], ids, max(ranking.RECALL_AT) + 1).documents
        return ranking.metrics(([ids[number] for number in row] for row in best), queries, self._shares_ids)

    def deciding_metric(self) -> Metric:
        one_of("eval.metric", self.config.eval.metric, (None, *ranking.metric_names()))
        return Metric(self.config.eval.metric or ranking.metric_names()[0])

    def fingerprint(self) -> str:
        return _digest(*self.training)

    def eval_fingerprint(self) -> str:
        return _digest(*self.validation)

    def _read_data(self) -> None:
        data = self.config.data
        eval_path = data.eval_path or (data.path if qrels_file(data.path, data.eval_split) else None)
        if not is_beir(data.path):
            check_apart(data.path, data.split, None if is_beir(eval_path or data.path) else eval_path, data.eval_split)
        elif eval_path and qrels_file(eval_path, data.eval_split) == qrels_file(data.path, data.split):
            raise UsageError("data.split and data.eval_split are the same. Keep them apart.")
        own = self._read(data.path, data.split)
        if eval_path is None:
            grouped = [Example(x.place, n, max(x.answer, key=x.answer.get)) for n, x in enumerate(own.queries)]
            parts = split_off(grouped, data.validation_share, self.config.seed, lambda _: "")
            training, validation = ([own.queries[x.id] for x in part] for part in parts)
            counts = f"{len(validation):,} of the {len(grouped):,}"
            logger.warning("With no data.eval_path, %s queries are split off for validation.", counts)
            other = own
        else:
            other = self._read(eval_path, data.eval_split)
            training, validation = own.queries, other.queries
        self.training = training, _documents_for(training, own, 0)
        self.validation = validation, _documents_for(validation, other, self.config.eval.max_documents)
        self._shares_ids, known = other.shares_ids, {query.document for query in training}
        if shared := sum(query.document in known for query in validation):
            logger.warning(
                "%d of the validation queries are in the training data too, which flatters the scores.", shared
            )

    def _read(self, path: str, split: str) -> Collection:
        data, tally = Dataset.with_options(self.config.data, path, split, self._is_resumed), Tally()
        if not is_beir(path):
            check_one_split(data, has_label_folders=False)
        collection = read_collection(data, self.config.data, tally)
        tally.report(path)
        return collection

    def _prepare(self, config: Any, tokenizer: Tokenizer, modules: SentenceModules) -> None:
        check_tokenizer(tokenizer, config.vocab_size, config.pad_token_id, masks=False)
        length = config.max_length or max(self._length or 0, USUAL_LENGTH)
        settings = {**Embedder.SETTINGS, "modules": modules, "is_classifier": False, "length": length}
        self.embedder = Embedder(config, tokenizer, settings)
        self.embedder.packs &= keeps_our(self, "build_model")  # a changed model may mix a row's documents
        self._runner = Runner(self.embedder)

    def _tokenize(self, length: int) -> TrainingPairs:
        embedder, data = self.embedder, self.config.data
        pieces = []
        most = {"query": min(data.max_query_tokens, length), "document": None if data.random_start else length}
        for side, examples in zip(("query", "document"), self.training, strict=True):
            own = embedder.for_side(side)
            bar = tqdm(examples, desc="Tokenising", disable=None, leave=False)
            pieces.append([own.piece(example, most[side]) for example in bar])
        embedder.tally.report("Training")
        prompts = {side: embedder.prompt_piece(embedder.modules.prompt_for(side)) for side in _SIDES}
        room = length - embedder.layout.special_count
        return TrainingPairs(*self.training, pieces[0], pieces[1], prompts, room, length, data, self.config.seed)


def _documents_for(queries: Sequence[Example], collection: Collection, least: int) -> list[Example]:
    """Those that the queries judge, and the corpus's first others, to make up the number."""
    judged = {id for query in queries for id in query.answer}
    spare, kept = least - len(judged), []
    for document in collection.documents():
        spare -= document.id not in judged
        if document.id in judged or spare >= 0:
            kept.append(document)
    return kept


def _digest(queries: Sequence[Example], documents: Sequence[Example]) -> str:
    hashed = hashlib.sha256()
    for example in (*queries, *documents):
        hashed.update(ascii((example.id, example.title, example.document, example.answer)).encode())
    return hashed.hexdigest()
