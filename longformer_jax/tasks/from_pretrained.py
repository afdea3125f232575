"""The start-up of every task that begins with a pretrained model, and the epochs of those that have examples."""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import ClassVar, Generic, Literal, Protocol, TypeVar, cast

import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from longformer_jax.data.batching import Epochs
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, one_of, real_number, whole_number
from longformer_jax.files import Json
from longformer_jax.layers.config import GlobalTokens, ModelConfig
from longformer_jax.layers.dense import DType
from longformer_jax.models.families import family_of
from longformer_jax.models.longformer.config import POOLING_FIELDS
from longformer_jax.models.pretrained import Model, named_arrays, weights_for, with_arrays
from longformer_jax.settings import Setting
from longformer_jax.tasks.predictor import Predictor
from longformer_jax.tasks.runner import Runner
from longformer_jax.tasks.settings import SHORTEST_LENGTH, Settings
from longformer_jax.tasks.starting_model import StartingModel, open_starting_model
from longformer_jax.tasks.task import MODEL_FILES, Metric, Stage, Task, keeps_our
from longformer_jax.weights.folder import Source
from longformer_jax.weights.tokenizer import check_tokenizer

_OWN = "By default the model's own"
DROPOUT, COLUMN = Setting(None, f"{_OWN}."), Setting(None, "A column's name, or its number from 1.")
LAYER_KEYS = {
    "model.attention_window": Setting(None, f"Both sides together: one, or one per layer. {_OWN}, or the converter's."),
    "model.attention_dilation": Setting(None, "An int, or one entry per layer, each an int or one per head."),
    **{f"model.{name}": Setting(None, "As in `LongformerConfig`.") for name in POOLING_FIELDS},
}
ENCODER_KEYS = LAYER_KEYS | {
    **dict.fromkeys(("model.hidden_dropout_prob", "model.attention_probs_dropout_prob"), DROPOUT),
    "model.attn_logit_softcapping": Setting(None, f"A soft cap on the attention scores. {_OWN}.", float, least=1e-6),
    "model.attention_sinks": Setting(None, f"Whether each layer learns a sink for each head. {_OWN}.", bool),
    "model.global_tokens": Setting(None, f"{_OWN}. A short model gets `special`, or a masked LM `none`.", GlobalTokens),
    "residual_dtype": Setting(
        None, "Between the encoder's layers; by default `dtype`.", Literal["float32", "bfloat16"] | None
    ),
}
DATA_KEYS = Dataset.config_keys() | {
    "data.split": Setting("train", "Of a hub dataset, or a file in BEIR's `qrels/`."),
    "data.eval_split": Setting("validation", "Likewise. For a hub dataset, give its name as `data.eval_path` too."),
}
TRUNCATE = {"data.truncate": Settings.settable()["truncate"]}
EPOCH_KEYS = DATA_KEYS | {
    "data.validation_share": Setting(0.1, "How much is split off without `data.eval_path`.", least=1e-6, below=1),
    "data.buckets": Setting(6, "The most lengths that sequences are padded to. Each is compiled once.", least=1),
    "stages.epochs": Setting(None, "May be a fraction. `stages.steps`, if set, is used in its place."),
    "stages.warmup_share": Setting(None, "The warm-up's share of the steps."),
    "stages.warmup_steps": Setting(None, "The most that it takes."),
    "eval.metric": Setting(None, "Chooses the best weights; by default the task's first."),
}


class Tokenized(Protocol):
    """The training data, cut for one length."""

    @property
    def rows(self) -> Sized: ...

    @property
    def epochs(self) -> Epochs: ...


Part = TypeVar("Part")
Rows = TypeVar("Rows", bound=Tokenized)


@dataclasses.dataclass(frozen=True)
class Splits(Generic[Part]):
    """A run's data."""

    training: Part
    validation: Part
    fingerprint: str
    eval_fingerprint: str


class PretrainedTask(Task[Model], Generic[Model, Part]):
    """A new run calls `read_data`, `open_model` and `prepare`. A resumed one takes its model from its assets."""

    SHORTEST: ClassVar[int] = SHORTEST_LENGTH
    free_keys: ClassVar[tuple[str, ...]] = ("residual_dtype", "data.format", "data.header_line", "data.quoting")

    starting_model: StartingModel
    data: Splits[Part]

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        if config.data.path is None:
            raise UsageError("There is no data to train on. Pass --config.data.path=FILE, a folder or a hub dataset.")
        lengths = [] if config.stages.length is None else np.ravel(config.stages.length).tolist()
        self.length = max((whole_number("stages.length", x, self.SHORTEST) for x in lengths), default=None)

    @property
    @abc.abstractmethod
    def head(self) -> str:
        """Which of a family's classes it trains."""

    @abc.abstractmethod
    def read_data(self, stored: Source | None) -> None:
        """As far as that needs no tokenizer. A resumed run has `stored` its model's files."""

    def open_model(self, source: str) -> StartingModel:
        return open_starting_model(source, self.head, self.config, self.length)

    @abc.abstractmethod
    def prepare(self, start: StartingModel) -> None:
        """Makes what the task needs for its batches."""

    def start(self, source: str | None) -> None:
        if source is None:
            raise UsageError("This task starts from a pretrained model. Pass --config.init_from=ID_OR_FOLDER.")
        self.read_data(None)  # first, as a mistake there should not wait for the model's download
        self._receive(self.open_model(source))

    def resume(self, assets: Path) -> None:
        start: StartingModel = StartingModel.load(assets)
        self.read_data(Source(assets / MODEL_FILES))
        self._receive(start)

    def _receive(self, start: StartingModel) -> None:
        config, self.starting_model = start.config, start
        check_tokenizer(start.tokenizer, config.vocab_size, config.pad_token_id, masks=self.head == "masked_lm")
        self.prepare(start)

    def save_assets(self, assets: Path) -> None:
        self.starting_model.save(assets)

    def model_class(self, config: ModelConfig) -> type[Model]:
        return cast(type[Model], family_of(config.to_dict()).classes[self.head])

    def build_model(
        self, stage: Stage, *, rngs: nnx.Rngs, dtype: DType, implementation: str | None, remat: bool
    ) -> Model:
        config, options = self.starting_model.config, {"dtype": dtype, "implementation": implementation, "remat": remat}
        return self.model_class(config).built(
            config, rngs, residual_dtype=self.config.residual_dtype or dtype, **options
        )

    def load_weights(self, model: Model, source: str) -> Model:
        weights = weights_for(model, self.starting_model.arrays, source)
        self.starting_model = dataclasses.replace(self.starting_model, arrays={})  # the host need not keep them
        return with_arrays(model, named_arrays(model) | weights)

    def copied_parameters(self) -> Mapping[str, str]:
        return self.starting_model.copies

    def fingerprint(self) -> str:
        return self.data.fingerprint

    def eval_fingerprint(self) -> str:
        return self.data.eval_fingerprint


class EpochTask(PretrainedTask[Model, Part], Generic[Model, Part, Rows]):
    """It goes over its rows in epochs, and keeps the weights that score best."""

    inferred_stage_keys = ("steps", "length", "warmup_steps")

    predictor: Predictor

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self.tokenized = functools.cache(self.tokenize)

    @abc.abstractmethod
    def metrics(self) -> Sequence[Metric]:
        """Those that may choose the best checkpoint, with the default first."""

    @abc.abstractmethod
    def tokenize(self, length: int) -> Rows: ...

    def runner_for(self, predictor: Predictor) -> Runner:
        predictor.packs &= keeps_our(self, "build_model")  # a changed model may mix a row's documents
        return Runner(predictor)

    def complete_stage(self, stage: Json) -> Json:
        length = stage["length"] or self.predictor.settings.length
        epoch_steps = math.ceil(len(self.tokenized(length).rows) / stage["batch_size"])
        steps, warmup = stage["steps"], stage["warmup_steps"]
        if steps is None:
            steps = math.ceil(real_number("stages.epochs", stage["epochs"], 1e-6) * epoch_steps)
        if stage["warmup_share"] is not None:
            share = round(real_number("stages.warmup_share", stage["warmup_share"], 0, below=1) * steps)
            warmup = share if warmup is None else min(warmup, share)
        return {**stage, "length": length, "steps": steps, "warmup_steps": warmup or 0, "epoch_steps": epoch_steps}

    def steps_to_compile(self, stage: Stage, step: int) -> list[int]:
        return self.tokenized(stage.length).epochs.steps_with_new_lengths(stage, step)

    def deciding_metric(self) -> Metric:
        metrics = {metric.name: metric for metric in self.metrics()}
        one_of("eval.metric", self.config.eval.metric, (None, *metrics))
        return metrics[self.config.eval.metric or next(iter(metrics))]
