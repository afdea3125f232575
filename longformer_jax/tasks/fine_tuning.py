"""What the end tasks share in training: the data's two parts, epochs, packed or padded rows, and a new head."""

import abc
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.typing import ArrayLike
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from longformer_jax.data.batching import Epochs, choose_buckets
from longformer_jax.data.examples import Example, Tally, digest, split_off, warn_if_shared
from longformer_jax.data.packed_epochs import PackedEpochs
from longformer_jax.data.readers.locations import READING_OPTIONS, Dataset, check_apart, check_one_split
from longformer_jax.data.readers.tables import has_label_folders
from longformer_jax.data.sequences import Piece, Place
from longformer_jax.errors import UsageError, one_of, real_number, whole_number
from longformer_jax.files import JsonDict, write_json
from longformer_jax.layers.config import EncoderConfig
from longformer_jax.layers.dense import DType
from longformer_jax.models.led.config import LEDConfig
from longformer_jax.models.pretrained import Checkpoint, Model, weights_for
from longformer_jax.tasks import predictor
from longformer_jax.tasks.predictor import Prediction, Predictor
from longformer_jax.tasks.runner import Runner, attention_layers, token_cost
from longformer_jax.tasks.starting_model import (
    MODEL_KEYS,
    RECORD,
    model_class,
    open_starting_model,
    read_record,
    residual_dtype,
)
from longformer_jax.tasks.task import MODEL_FILES, Batch, DeviceBatch, Losses, Metric, Stage, Task, keeps_our
from longformer_jax.weights.folder import TASK_SETTINGS, Arrays, Json, Source
from longformer_jax.weights.tokenizer import Tokenizer, check_tokenizer, open_tokenizer, save_tokenizer

logger = logging.getLogger(__name__)

_GLOBALS_STEP = 16
# A subclass that overrides one of these may expect a row for each sequence.
_SEE_ROWS = ("batch", "collate", "encode", "loss", "row_losses", "training_rows")

Baseline = Callable[[Example], Prediction]
RowLosses = tuple[jax.Array, jax.Array | int] | tuple[jax.Array, jax.Array | int, Mapping[str, Any]]


class TrainingRow(NamedTuple):
    """One row of a training batch."""

    pieces: list[Piece]
    target: Any


class TrainingSet(NamedTuple):
    """The training set, cut for one length."""

    rows: list[TrainingRow]
    epochs: Epochs
    global_count: int  # for global tokens
    packed: PackedEpochs | None


def task_defaults(kind: type[Predictor], **data: Any) -> JsonDict:
    reading = dict.fromkeys(READING_OPTIONS) | {"split": "train", "eval_split": "validation"}
    columns = {f"{role}_column": None for role in kind.COLUMNS}
    return {
        "model": MODEL_KEYS,
        "residual_dtype": None,
        "data": reading | columns | {"validation_share": 0.1, "buckets": 6} | data,
        "stages": {"epochs": None, "warmup_share": None, "warmup_steps": None},
        "eval": {"metric": None},
    }


class FineTuningTask(Task[Model]):
    """Trains a pretrained model on a table of examples, which its `PREDICTOR` reads, predicts and scores.

    Keys:
        model.attention_window: Both sides together: one, or one per layer. None keeps the model's own, as it does for
            every key under `model`; a short model gets the converter's.
        model.attention_dilation: An int, or one entry per layer, each an int or one per head.
        model.global_tokens: special or none. A short model gets special.
        model.pooling_*: Poolingformer's second level, as in `LongformerConfig`.
        model.*dropout*: The dropout rates, by the names in the model's config.
        residual_dtype: Of the hidden states inside the encoder's layers: float32 or bfloat16. None is that of the
            matmuls in a new run, and the run's own on resuming.
        data.*_column: A column's name, where it is not a usual one, or its number from 1.
        data.encoding: Of the files. None is UTF-8, or what a file shows.
        data.subset: Of a hub dataset; or a workbook's sheet, or the key of a JSON file's records.
        data.format: table, text or conll, where a file's suffix does not tell.
        data.header_line: Of a table, from 1. 0 is no header.
        data.quoting: Whether a cell may be in quotation marks.
        data.split: Of a hub dataset.
        data.eval_split: Likewise. To validate on it, give the dataset's name as `data.eval_path` too.
        data.validation_share: How much is split off without `data.eval_path`.
        data.buckets: The most lengths that sequences are padded to. Each is compiled once.
        data.pack: Whether a batch's sequences share rows, where that saves work. None is True in a new run, and the
            run's own on resuming.
        stages.epochs: May be a fraction. `stages.steps`, if set, is used in its place.
        stages.warmup_share: The warm-up takes this share of the steps, or `stages.warmup_steps` if that is fewer.
        eval.metric: Chooses the best weights. None is the task's first.
    """

    PREDICTOR: ClassVar[type[Predictor]]
    IS_DEFAULT: ClassVar[bool] = False  # for a model with its head that names no task, such as one from transformers
    free_keys: ClassVar[tuple[str, ...]] = ("residual_dtype", "data.format", "data.header_line", "data.quoting")
    inferred_stage_keys = ("steps", "length", "warmup_steps")

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        data = config.data
        if data.path is None:
            raise UsageError("There is no data to train on. Pass --config.data.path=FILE, a folder or a hub dataset.")
        real_number("data.validation_share", data.validation_share, 1e-6, below=1)
        whole_number("data.buckets", data.buckets, 1)
        one_of("data.pack", data.get("pack"), (None, True, False))
        lengths = config.stages.length if isinstance(config.stages.length, tuple) else (config.stages.length,)
        self._length = None
        if config.stages.length is not None:
            self._length = max(whole_number("stages.length", x, predictor.SHORTEST_LENGTH) for x in lengths)
        check_apart(data.path, data.split, data.eval_path, data.eval_split)
        keys = (*self.PREDICTOR.SETTINGS, *(f"{role}_column" for role in self.PREDICTOR.COLUMNS))
        self.settings = dict(self.PREDICTOR.SETTINGS) | {key: data[key] for key in keys if key in data}
        self.PREDICTOR.check_settings(self.settings)
        self.settings["balanced_metric"], self._is_resumed = True, False
        self._training_set = functools.cache(self._tokenize)

    @abc.abstractmethod
    def metrics(self) -> Sequence[Metric]:
        """Those that may choose the best checkpoint, with the default first."""

    @abc.abstractmethod
    def row_losses(self, model: Model, batch: DeviceBatch, dropout_key: jax.Array) -> RowLosses:
        """As `loss`, but a count may be a number, and the rows that fill up an epoch's last batch need no care."""

    def head_fields(self, examples: Sequence[Example]) -> JsonDict:
        """The fields of the model's config that follow from the training data. It may add to `settings`."""
        return {}

    def check_new_data(self) -> None:
        """Refuses what a run should not start on, but what need not end one that has."""

    def baselines(self) -> Mapping[str, Baseline]:
        """Ways to predict without reading the text, by their descriptions."""
        return {}

    def has_head(self, config: EncoderConfig, head: Json) -> bool:
        """Whether a head with this config gives the wanted labels."""
        if "id2label" not in head:
            return True
        arranged: Any = sorted if self.config.data.get("labels") is None else list
        same_problem = config.problem_type in (None, head.get("problem_type"))
        return same_problem and arranged(config.label_names) == arranged(head["id2label"])

    def classes_in(self, example: Example) -> set[str]:
        """What the validation set should have its share of."""
        return set()

    def training_rows(self, example: Example, length: int, random: np.random.Generator) -> list[TrainingRow]:
        return [TrainingRow(self.predictor.pieces(example, length), self.predictor.target(example))]

    def collate(
        self, rows: Sequence[TrainingRow], length: int, global_count: int, random: np.random.Generator
    ) -> Batch:
        return self.predictor.layout.pad([row.pieces[0] for row in rows], length, global_count)

    def packed_targets(self, placed: Sequence[tuple[TrainingRow, Place]], shape: tuple[int, int, int]) -> Batch:
        """For a task with the key `data.pack`. `shape` has the rows, their length and the most sequences in one."""
        raise NotImplementedError

    def with_head(
        self, checkpoint: Checkpoint, head: Json, tokenizer: Tokenizer
    ) -> tuple[EncoderConfig | LEDConfig, bool]:
        """The config of the model to train, from that of `init_from`, and whether that model's head is kept."""
        config = checkpoint.config
        if checkpoint.architectures == (model_class(config, self.PREDICTOR.HEAD).__name__,):
            if self.has_head(config, head):
                logger.info("The head of init_from fits this task, so it is trained further.")
                return dataclasses.replace(config, problem_type=head.get("problem_type")), True
            logger.warning("The head of init_from is for other labels, so a new one takes its place.")
        fields = dict.fromkeys(("num_labels", "id2label", "problem_type")) | dict(head)
        if not model_class(config, self.PREDICTOR.HEAD).NAMES.shared:  # no part of the old head stays
            fields["classifier_activation"] = type(config).classifier_activation
        return dataclasses.replace(config, **fields), False

    def start(self, source: str | None) -> None:
        if source is None:
            raise UsageError("Fine-tuning starts from a pretrained model. Pass --config.init_from=ID_OR_FOLDER.")
        head = self._read_data()  # first, as a mistake there should not wait for the model's download
        self.check_new_data()
        checkpoint, tokenizer = open_starting_model(source, self.PREDICTOR.HEAD, self.config, self._length)
        config, self._keeps_head = self.with_head(checkpoint, head, tokenizer)
        names = model_class(config, self.PREDICTOR.HEAD).NAMES
        self._arrays = {
            name: x
            for name, x in checkpoint.arrays.items()
            if self._keeps_head or not names.is_head(name) or names.part_of(name) in names.shared
        }
        self._prepare(config, tokenizer)

    def save_assets(self, assets: Path) -> None:
        config = self.predictor.config
        save_tokenizer(
            self.predictor.layout.tokenizer, assets / MODEL_FILES, config.max_length, self.PREDICTOR.SPLITS_WORDS
        )
        stored = {"format_version": predictor.SETTINGS_VERSION, "task": self.stored_name(), **self.settings}
        write_json(assets / MODEL_FILES / TASK_SETTINGS, stored)
        write_json(assets / RECORD, {"model": config.to_dict()})

    @classmethod
    def stored_name(cls) -> str:
        """By which a model folder finds its predictor again."""
        owner = next(base for base in cls.__mro__ if "PREDICTOR" in vars(base))
        return vars(owner).get("NAME", owner.__qualname__)

    def resume(self, assets: Path) -> None:
        (config, _), stored = read_record(assets), predictor.read_settings(Source(assets / MODEL_FILES))
        self.settings |= {key: stored[key] for key in predictor.UNRECORDED if key in stored}
        self._is_resumed = True
        self._read_data()
        self._prepare(config, open_tokenizer(Source(assets / MODEL_FILES)))

    def complete_stage(self, stage: Mapping[str, Any]) -> Mapping[str, Any]:
        length = stage["length"] or self.settings["length"]
        return with_epochs(stage, length, len(self._training_set(length).rows))

    def build_model(
        self, stage: Stage, *, rngs: nnx.Rngs, dtype: DType, implementation: str | None, remat: bool
    ) -> Model:
        options = {"dtype": dtype, "implementation": implementation, "remat": remat}
        options["residual_dtype"] = residual_dtype(self.config, dtype)
        return model_class(self.predictor.config, self.PREDICTOR.HEAD)(self.predictor.config, rngs=rngs, **options)

    def _stored_weights(self, model: Model, source: str) -> Arrays:
        arrays, self._arrays = self._arrays, {}
        return weights_for(model, arrays, source)

    def batch(self, stage: Stage, step: int) -> Batch:
        training_set = self._training_set(stage.length)
        if training_set.packed and training_set.packed.saves_work(stage):
            shape, numbers = training_set.packed.draw(stage, step)
            pieces = [[training_set.rows[number].pieces[0] for number in own] for own in numbers]
            places = (place for _, place in self.predictor.layout.places(pieces))
            placed = list(zip((training_set.rows[number] for own in numbers for number in own), places, strict=True))
            batch = self.predictor.packed_inputs(pieces, shape) | self.packed_targets(placed, shape[:3])
            return batch | {"is_new": np.ones(shape.rows, bool)}
        members = training_set.epochs.members(stage, step)
        count = min(stage.batch_size, len(training_set.rows))
        rows = [training_set.rows[member] for member in np.resize(members, count)]  # repeats keep the shape
        length, random = training_set.epochs.length(members), np.random.default_rng([self.config.seed, step, 0, 1])
        batch = self.collate(rows, length, min(training_set.global_count, length), random)
        return batch | {"is_new": np.arange(count) < len(members)}

    def steps_to_compile(self, stage: Stage, step: int) -> list[int]:
        training_set = self._training_set(stage.length)
        if training_set.packed and training_set.packed.saves_work(stage):
            return training_set.packed.steps_with_new_shapes(stage, step)
        return training_set.epochs.steps_with_new_lengths(stage, step)

    def loss(self, model: Model, batch: DeviceBatch, dropout_key: jax.Array) -> Losses:
        return jax.tree.map(lambda per_row: per_row * batch["is_new"], self.row_losses(model, batch, dropout_key))

    def evaluate(self, model: Model, final: bool) -> dict[str, float]:
        with tqdm(total=len(self.validation), desc="Evaluating", disable=None, leave=False) as bar:
            scores = self.predictor.score(self._runner.use(model).predict(self.validation, bar.update))
        self._runner.release()
        self.predictor.tally.report("Validation", leaving_out=self._said)
        return scores

    def deciding_metric(self) -> Metric:
        metrics = {metric.name: metric for metric in self.metrics()}
        one_of("eval.metric", self.config.eval.metric, (None, *metrics))
        return metrics[self.config.eval.metric or next(iter(metrics))]

    def baseline(self) -> tuple[str, float] | None:
        (name, higher_is_better), found = self.deciding_metric(), dict[str, float]()
        for description, predict in self.baselines().items():
            scores = self.predictor.score((example, predict(example)) for example in self.validation)
            found |= {description: scores[name]} if name in scores else {}
        return (max if higher_is_better else min)(found.items(), key=lambda pair: pair[1], default=None)

    def fingerprint(self) -> str:
        return self._digest

    def eval_fingerprint(self) -> str:
        aliases = (dataclasses.replace(x, answer=(x.answer, x.aliases)) for x in self.validation)
        return digest(aliases)

    def _read_data(self) -> JsonDict:
        """Gives the head's fields."""
        data = self.config.data
        examples = self._read(data.path, data.split)
        head = self.head_fields(examples)
        if data.eval_path is None:
            self._split_off(examples)
        else:
            self.training, self.validation = examples, self._read(data.eval_path, data.eval_split)
            warn_if_shared(self.training, self.validation)
        self._digest = digest([*self.training, *self.validation])  # the best checkpoint depends on both
        return head

    def _split_off(self, examples: list[Example]) -> None:
        share, seed = self.config.data.validation_share, self.config.seed
        self.training, self.validation = split_off(examples, share, seed, lambda x: str(sorted(self.classes_in(x))))
        counts = f"{len(self.validation):,} of the {len(examples):,}"
        logger.warning("With no data.eval_path, %s examples are split off for validation.", counts)
        seen, held_out = (set().union(*map(self.classes_in, part)) for part in (self.training, self.validation))
        if unseen := sorted(held_out - seen):
            logger.warning("These labels occur only among those, so training will not see them: %s.", unseen[:20])

    def _read(self, path: str, split: str) -> list[Example]:
        data, tally = Dataset.with_options(self.config.data, path, split, self._is_resumed), Tally()
        check_one_split(data, has_label_folders(data, self.PREDICTOR.columns(self.settings, True)[0]))
        if not (examples := list(self.PREDICTOR.read(data, self.settings, tally, answers=True))):
            raise UsageError(f"{path} holds no examples. Check the path.")
        tally.report(path)
        return examples

    def _prepare(self, config: EncoderConfig | LEDConfig, tokenizer: Tokenizer) -> None:
        check_tokenizer(tokenizer, config.vocab_size, config.pad_token_id, masks=False)
        self.settings["length"] = self._length or config.max_length or predictor.USUAL_LENGTH
        self.settings |= predictor.tokenizer_settings(tokenizer) | self.settings
        self.predictor = self.PREDICTOR(config, tokenizer, self.settings)
        self.predictor.packs &= keeps_our(self, "build_model")  # a changed model may mix a row's documents
        self._runner = Runner(self.predictor)
        for example in self.validation:
            self.predictor.target(example)
            self.predictor.pieces(example, self.settings["length"])
        self._said = set(self.predictor.tally.counts)
        self.predictor.tally.report(f"Validation on {len(self.validation):,} examples")

    def _tokenize(self, length: int) -> TrainingSet:
        random, layout = np.random.default_rng([self.config.seed, length, 0, 2]), self.predictor.layout
        examples = tqdm(self.training, desc="Tokenising", disable=None, leave=False)
        rows = [row for example in examples for row in self.training_rows(example, length, random)]
        self.predictor.tally.report(f"Training on {len(self.training):,} examples")
        if not rows:
            raise UsageError(f"No example in {self.config.data.path} can be trained on. See the counts above.")
        sizes = np.array([max(map(layout.length, row.pieces)) for row in rows])
        global_counts = np.array([max(len(layout.global_positions(x)) for x in row.pieces) for row in rows])
        epochs = Epochs(choose_buckets(sizes, length, self.config.data.buckets), self.config.seed)
        logger.info("An epoch has %s sequences, with %s tokens.", f"{len(rows):,}", f"{sizes.sum():,}")
        global_count, packed = int(global_counts.max()), None
        if self.config.data.get("pack", False) is not False and self.predictor.packs and keeps_our(self, *_SEE_ROWS):
            kind = model_class(self.predictor.config, self.PREDICTOR.HEAD)
            layers = attention_layers(nnx.eval_shape(lambda: kind(self.predictor.config, rngs=nnx.Rngs(0))))
            packed = PackedEpochs(sizes, global_counts, length, epochs, token_cost(layers), self.config.seed)
        has_texts = global_count > 1 and rows[0].pieces[0].second is not None
        global_count += has_texts * (-global_count % _GLOBALS_STEP)
        return TrainingSet(rows, epochs, global_count, packed)


def with_epochs(stage: Mapping[str, Any], length: int, rows: int) -> JsonDict:
    """A stage's values, with those that follow from an epoch of so many rows."""
    epoch_steps, steps, warmup = math.ceil(rows / stage["batch_size"]), stage["steps"], stage["warmup_steps"]
    if steps is None:
        steps = math.ceil(real_number("stages.epochs", stage["epochs"], 1e-6) * epoch_steps)
    if stage["warmup_share"] is not None:
        share = round(real_number("stages.warmup_share", stage["warmup_share"], 0, below=1) * steps)
        warmup = share if warmup is None else min(warmup, share)
    return {**stage, "length": length, "steps": steps, "warmup_steps": warmup or 0, "epoch_steps": epoch_steps}


def summed_by_row(losses: jax.Array, counts: jax.Array | int, batch: DeviceBatch) -> tuple[jax.Array, jax.Array | int]:
    """From each sequence's loss and count, which in packed rows have an axis for the sequences."""
    if "document_starts" not in batch:
        return losses, counts
    is_used = batch["document_ends"] > batch["document_starts"]
    return (losses * is_used).sum(axis=1), (counts * is_used).sum(axis=1)


def token_losses(logits: jax.Array, labels: jax.Array, weights: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
    """Each row's summed cross-entropy, and how many tokens it covers. `weights` has one for each class."""
    losses, scored = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0)), labels >= 0
    if weights is not None:
        scored = scored * jnp.asarray(weights)[jnp.maximum(labels, 0)]
    return (losses * scored).sum(axis=1), scored.sum(axis=1)
