"""What the end tasks share in training: the data's two parts, packed or padded rows, and a new head."""

import abc
import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from longformer_jax.data.batching import Epochs, choose_buckets
from longformer_jax.data.examples import Example, Tally, digest, split_off, warn_if_shared
from longformer_jax.data.packed_epochs import PackedEpochs
from longformer_jax.data.readers.locations import Dataset, check_apart, check_one_split
from longformer_jax.data.readers.tables import has_label_folders
from longformer_jax.data.sequences import Piece, Place
from longformer_jax.errors import UsageError
from longformer_jax.files import Json, JsonDict, write_json
from longformer_jax.layers.config import EncoderConfig
from longformer_jax.migrations import RUNS_OWN_SETTINGS
from longformer_jax.models.pretrained import Model
from longformer_jax.settings import Setting
from longformer_jax.tasks.from_pretrained import COLUMN, ENCODER_KEYS, EPOCH_KEYS, EpochTask, Splits
from longformer_jax.tasks.predictor import SETTINGS_VERSION, Own, Prediction, Predictor, read_settings
from longformer_jax.tasks.runner import attention_layers, token_cost
from longformer_jax.tasks.settings import USUAL_LENGTH
from longformer_jax.tasks.starting_model import StartingModel
from longformer_jax.tasks.task import MODEL_FILES, Batch, DeviceBatch, Figures, Losses, Stage, keeps_our
from longformer_jax.weights.folder import TASK_SETTINGS, Source

logger = logging.getLogger(__name__)

_GLOBALS_STEP = 16
# A subclass that overrides one of these may expect a row for each sequence.
_SEE_ROWS = ("batch", "collate", "encode", "loss", "row_losses", "training_rows")

Baseline = Callable[[Example], Prediction]
RowLosses = tuple[jax.Array, jax.Array | int] | tuple[jax.Array, jax.Array | int, Figures]

PACK = {"data.pack": Setting(None, "Whether sequences share rows, where that saves work; by default they do.", bool)}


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


def task_keys(kind: type[Predictor], model: Mapping[str, Setting] = ENCODER_KEYS) -> dict[str, Setting]:
    return {**model, **EPOCH_KEYS, **{f"data.{x}_column": COLUMN for x in kind.COLUMNS}, **kind.SETTINGS.config_keys()}


class FineTuningTask(EpochTask[Model, list[Example], TrainingSet], Generic[Model, Own]):
    """Trains a pretrained model on a table of examples, which its `PREDICTOR` reads, predicts and scores."""

    PREDICTOR: ClassVar[type[Predictor]]
    IS_DEFAULT: ClassVar[bool] = False  # for a model with its head that names no task, such as one from transformers

    settings: Own

    @property
    def head(self) -> str:
        return self.PREDICTOR.HEAD

    @abc.abstractmethod
    def row_losses(self, model: Model, batch: DeviceBatch, dropout_key: jax.Array) -> RowLosses:
        """As `loss`, but a count may be a number, and the rows that fill up an epoch's last batch need no care."""

    def learnt_settings(self, settings: Own, examples: Sequence[Example]) -> JsonDict:
        """The settings that follow from the training data."""
        return {}

    def head_fields(self, examples: Sequence[Example]) -> JsonDict:
        """Likewise, the fields of the model's config."""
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
        arranged: Callable[[Iterable[str]], list[str]] = sorted if self.config.data.get("labels") is None else list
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
        placed = [(row, Place(number, 0, 0, length)) for number, row in enumerate(rows)]
        inputs = self.predictor.layout.pad([row.pieces[0] for row in rows], length, global_count)
        return inputs | self.targets(placed, (len(rows), length, 1))

    def targets(self, placed: Sequence[tuple[TrainingRow, Place]], shape: tuple[int, int, int]) -> Batch:
        """A task that packs needs it. `shape` has the rows, their length and the most sequences in one."""
        return {}

    def read_data(self, stored: Source | None) -> None:
        data, own = self.config.data, {} if stored is None else read_settings(stored)
        check_apart(data.path, data.split, data.eval_path, data.eval_split)
        given = {key: value for key, value in data.items() if f"data.{key}" in self.KEYS}
        settings = cast(Own, self.PREDICTOR.SETTINGS()).updated(given | {x: own.get(x) for x in RUNS_OWN_SETTINGS})
        settings, training = self._read(data.path, data.split, settings, stored is not None)
        self.settings = settings.updated(self.learnt_settings(settings, training))
        self._head_fields = self.head_fields(training)
        if data.eval_path is None:
            training, validation = self._split_off(training)
        else:
            self.settings, validation = self._read(data.eval_path, data.eval_split, self.settings, stored is not None)
            warn_if_shared(training, validation)
        with_aliases = (dataclasses.replace(x, answer=(x.answer, x.aliases)) for x in validation)
        # The best checkpoint depends on both parts.
        self.data = Splits(training, validation, digest([*training, *validation]), digest(with_aliases))

    def open_model(self, source: str) -> StartingModel:
        self.check_new_data()
        return self.with_head(super().open_model(source), self._head_fields)

    def with_head(self, start: StartingModel, head: Json) -> StartingModel:
        """Its own where that fits, and otherwise a place for a new one."""
        config, kind = start.config, self.model_class(start.config)
        if start.architectures == (kind.__name__,):
            if self.has_head(config, head):
                logger.info("The head of init_from fits this task, so it is trained further.")
                return dataclasses.replace(
                    start, config=dataclasses.replace(config, problem_type=head.get("problem_type"))
                )
            logger.warning("The head of init_from is for other labels, so a new one takes its place.")
        fields, names = dict.fromkeys(("num_labels", "id2label", "problem_type")) | dict(head), kind.NAMES
        if not names.shared:  # no part of the old head stays
            fields["classifier_activation"] = type(config).classifier_activation
        arrays = {x: y for x, y in start.arrays.items() if not names.is_head(x) or names.part_of(x) in names.shared}
        return dataclasses.replace(start, config=dataclasses.replace(config, **fields), arrays=arrays)

    def prepare(self, start: StartingModel) -> None:
        length = self.length or start.config.max_length or USUAL_LENGTH
        self.predictor = self.PREDICTOR(
            start.config, start.tokenizer, dataclasses.replace(self.settings, length=length)
        )
        self._runner = self.runner_for(self.predictor)
        for example in self.data.validation:
            self.predictor.target(example)
            self.predictor.pieces(example, length)
        self._said = set(self.predictor.tally.counts)
        self.predictor.tally.report(f"Validation on {len(self.data.validation):,} examples")

    def save_assets(self, assets: Path) -> None:
        self.starting_model.save(assets, prefix_space=self.PREDICTOR.SPLITS_WORDS)
        header = {"format_version": SETTINGS_VERSION, "task": self.stored_name()}
        write_json(assets / MODEL_FILES / TASK_SETTINGS, header | self.predictor.settings.stored())

    @classmethod
    def stored_name(cls) -> str:
        """By which a model folder finds its predictor again."""
        owner = next(base for base in cls.__mro__ if "PREDICTOR" in vars(base))
        return vars(owner).get("NAME", owner.__qualname__)

    def batch(self, stage: Stage, step: int) -> Batch:
        training_set = self.tokenized(stage.length)
        if training_set.packed and training_set.packed.saves_work(stage):
            shape, numbers = training_set.packed.draw(stage, step)
            pieces = [[training_set.rows[number].pieces[0] for number in own] for own in numbers]
            places = (place for _, place in self.predictor.layout.places(pieces))
            placed = list(zip((training_set.rows[number] for own in numbers for number in own), places, strict=True))
            batch = self.predictor.packed_inputs(pieces, shape) | self.targets(placed, shape[:3])
            return batch | {"is_new": np.ones(shape.rows, bool)}
        members = training_set.epochs.members(stage, step)
        count = min(stage.batch_size, len(training_set.rows))
        rows = [training_set.rows[member] for member in np.resize(members, count)]  # repeats keep the shape
        length, random = training_set.epochs.length(members), np.random.default_rng([self.config.seed, step, 0, 1])
        batch = self.collate(rows, length, min(training_set.global_count, length), random)
        return batch | {"is_new": np.arange(count) < len(members)}

    def steps_to_compile(self, stage: Stage, step: int) -> list[int]:
        if (packed := self.tokenized(stage.length).packed) and packed.saves_work(stage):
            return packed.steps_with_new_shapes(stage, step)
        return super().steps_to_compile(stage, step)

    def loss(self, model: Model, batch: DeviceBatch, dropout_key: jax.Array) -> Losses:
        return jax.tree.map(lambda per_row: per_row * batch["is_new"], self.row_losses(model, batch, dropout_key))

    def evaluate(self, model: Model, final: bool) -> dict[str, float]:
        with tqdm(total=len(self.data.validation), desc="Evaluating", disable=None, leave=False) as bar:
            scores = self.predictor.score(self._runner.use(model).predict(self.data.validation, bar.update))
        self._runner.release()
        self.predictor.tally.report("Validation", leaving_out=self._said)
        return scores

    def baseline(self) -> tuple[str, float] | None:
        (name, higher_is_better), found = self.deciding_metric(), dict[str, float]()
        for description, predict in self.baselines().items():
            scores = self.predictor.score((example, predict(example)) for example in self.data.validation)
            found |= {description: scores[name]} if name in scores else {}
        return (max if higher_is_better else min)(found.items(), key=lambda pair: pair[1], default=None)

    def _split_off(self, examples: list[Example]) -> tuple[list[Example], list[Example]]:
        share, seed = self.config.data.validation_share, self.config.seed
        parts = split_off(examples, share, seed, lambda x: str(sorted(self.classes_in(x))))
        counts = f"{len(parts[1]):,} of the {len(examples):,}"
        logger.warning("With no data.eval_path, %s examples are split off for validation.", counts)
        seen, held_out = (set().union(*map(self.classes_in, part)) for part in parts)
        if unseen := sorted(held_out - seen):
            logger.warning("These labels occur only among those, so training will not see them: %s.", unseen[:20])
        return parts

    def _read(self, path: str, split: str, settings: Own, is_resumed: bool) -> tuple[Own, list[Example]]:
        data, tally, kind = Dataset.with_options(self.config.data, path, split, is_resumed), Tally(), self.PREDICTOR
        check_one_split(data, has_label_folders(data, kind.columns(settings, True)[0]))
        if not (examples := list(kind.read(data, settings, tally, answers=True))):
            raise UsageError(f"{path} holds no examples. Check the path.")
        tally.report(path)
        return kind.settled(data, settings, answers=True), examples

    def tokenize(self, length: int) -> TrainingSet:
        random, layout = np.random.default_rng([self.config.seed, length, 0, 2]), self.predictor.layout
        examples = tqdm(self.data.training, desc="Tokenising", disable=None, leave=False)
        rows = [row for example in examples for row in self.training_rows(example, length, random)]
        self.predictor.tally.report(f"Training on {len(self.data.training):,} examples")
        if not rows:
            raise UsageError(f"No example in {self.config.data.path} can be trained on. See the counts above.")
        sizes = np.array([max(map(layout.length, row.pieces)) for row in rows])
        global_counts = np.array([max(len(layout.global_positions(x)) for x in row.pieces) for row in rows])
        epochs = Epochs(choose_buckets(sizes, length, self.config.data.buckets), self.config.seed)
        logger.info("An epoch has %s sequences, with %s tokens.", f"{len(rows):,}", f"{sizes.sum():,}")
        global_count, packed = int(global_counts.max()), None
        if self.config.data.get("pack", False) is not False and self.predictor.packs and keeps_our(self, *_SEE_ROWS):
            layers = attention_layers(self.model_class(config := self.predictor.config).abstract(config))
            packed = PackedEpochs(sizes, global_counts, length, epochs, token_cost(layers), self.config.seed)
        has_texts = global_count > 1 and rows[0].pieces[0].second is not None
        global_count += has_texts * (-global_count % _GLOBALS_STEP)
        return TrainingSet(rows, epochs, global_count, packed)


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
