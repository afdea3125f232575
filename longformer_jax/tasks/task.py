"""What the training loop asks of a task."""

import abc
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, TypeAlias

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict, FrozenConfigDict

from longformer_jax.files import Json
from longformer_jax.layers.dense import DType
from longformer_jax.models.pretrained import ChangedModelError, Module, named_arrays, read_weights, with_arrays
from longformer_jax.settings import Setting, nest
from longformer_jax.weights.folder import Source, write_folder

logger = logging.getLogger(__name__)

MODEL_FILES = "model_files"
CHANGED_MODEL_TYPE = "longformer_jax_arrays"  # of a model that only its own task can build

Stage: TypeAlias = FrozenConfigDict  # one stage's value of each key under `config.stages`, and `first_step`
Batch = dict[str, np.ndarray]
DeviceBatch = Mapping[str, jax.Array]
Figures = Mapping[str, jax.Array | tuple[jax.Array, jax.Array]]
Losses = tuple[jax.Array, jax.Array] | tuple[jax.Array, jax.Array, Figures]


class Metric(NamedTuple):
    name: str
    higher_is_better: bool = True


def keeps_our(instance: object, *methods: str) -> bool:
    """Whether no subclass of the user's has overridden one of these."""
    return all(getattr(type(instance), name, keeps_our).__module__.startswith("longformer_jax.") for name in methods)


class Task(abc.ABC, Generic[Module]):
    """A model, its batches and its loss. Set `config.task` to a subclass to train it with `train`.

    A `stage` is a frozen ConfigDict with that stage's value of every key under `config.stages`, and `first_step`,
    the number of steps before it.

    Attributes:
        NAME: What `config.task` calls it, if its file is in this package.
        needs_whole_batch: Whether `loss` couples the rows, as in-batch negatives do. It then gets each batch whole.
            A task that defines `encode` needs neither this nor that much memory.
        defaults: The task's own config keys and their default values, nested as in the config.
        KEYS: For a task in this package, those keys by their dotted names, each with its meaning and its check.
        free_keys: Those of them, dotted, that may change when a run is resumed.
        inferred_stage_keys: The keys under `config.stages` that may be None, because `complete_stage` fills them in.
    """

    NAME: ClassVar[str] = ""
    needs_whole_batch: bool = False
    KEYS: ClassVar[Mapping[str, Setting]] = {}
    defaults: ClassVar[Json] = {}
    free_keys: ClassVar[tuple[str, ...]] = ()
    inferred_stage_keys: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "KEYS" in vars(cls):
            cls.defaults = nest({key: own.default for key, own in cls.KEYS.items()})

    def __init__(self, config: ConfigDict) -> None:
        self.config = config

    @abc.abstractmethod
    def build_model(
        self, stage: Stage, *, rngs: nnx.Rngs, dtype: DType, implementation: str | None, remat: bool
    ) -> Module:
        """A new NNX module without random state. Every stage's model must have the same parameters."""

    @abc.abstractmethod
    def batch(self, stage: Stage, step: int) -> Mapping[str, np.ndarray]:
        """Up to `stage.batch_size` rows, determined by the seed and `step`, which counts from 0 over the whole run.

        Each array has rows on its first axis. Tokens per second are counted from the first array's first two axes.
        """

    @abc.abstractmethod
    def loss(self, model: Module, batch: DeviceBatch, dropout_key: jax.Array) -> Losses:
        """For each row of a part of a batch, its summed loss and how many items that sum covers.

        `dropout_key` has one key per row. The loop divides by the whole batch's count. A third result may be a dict of
        figures to log: each a sum for each row, which is divided likewise, or a pair of a sum and its own count.
        """

    def encode(self, model: Module, batch: DeviceBatch, dropout_key: jax.Array) -> dict[str, jax.Array]:
        """For a loss that couples rows, the part that does not: float arrays with a row for each, such as vectors.

        If a task defines this, `loss` gets the whole batch from all devices, with these arrays added to it. The loop
        runs only `encode` in micro-batches, and the gradients are exactly those of one large batch.
        """
        return {}

    def start(self, source: str | None) -> None:
        """Called first in a new run. `source` is the model folder or hub id of `config.init_from`."""

    def save_assets(self, assets: Path) -> None:
        """Writes what `start` found out into this folder of the run, so that resuming does not need `init_from`.

        Whatever it puts in the subfolder `model_files`, such as a tokenizer, goes into the run's model folder too.
        """

    def resume(self, assets: Path) -> None:
        """Called in place of `start` when a run is resumed."""

    def complete_stage(self, stage: Json) -> Json:
        """Adds what depends on the data or the model to a stage's values, after `start` or `resume`.

        An added `epoch_steps` is the interval that None stands for in `eval_every` and `checkpoint_every`.
        """
        return stage

    def steps_to_compile(self, stage: Stage, step: int) -> Iterable[int]:
        """From `step` on, the steps of this stage whose batches may have a new shape, to be compiled ahead."""
        return (step,)

    def deciding_metric(self) -> tuple[str, bool] | None:
        """A name from `evaluate`, and whether higher is better. The run's model is then its best, not its last."""
        return None

    def baseline(self) -> tuple[str, float] | None:
        """What a model could do without learning, such as "always answering 'no'", and its deciding metric.

        A run whose best is no better says so.
        """
        return None

    def evaluate(self, model: Module, final: bool) -> Mapping[str, float]:
        """Metrics to log under `eval/`. `final` is true at the end of the last stage.

        Every process calls it, with the model on its own devices. The first one's results count.
        """
        return {}

    def is_trainable(self, name: str) -> bool:
        """Whether the optimizer may change the parameter with this dotted name."""
        return True

    def trainable_mask(self, name: str) -> np.ndarray | None:
        """Which entries of a trainable parameter may change, as booleans that broadcast to it. None means all."""
        return None

    def copied_parameters(self) -> Mapping[str, str]:
        """Frozen parameters that take another's trained value whenever the model is evaluated or saved."""
        return {}

    def load_weights(self, model: Module, source: str) -> Module:
        """Returns `model` with the weights of `config.init_from`, where `source` is as in `start`.

        `model` has only shapes, and what the result leaves so is drawn as `build_model` would. NumPy arrays go to the
        devices already sharded.
        """
        return with_arrays(model, named_arrays(model) | read_weights(model, Source(source)))

    def save_model(self, model: Module, folder: Path) -> None:
        """Writes the run's model folder."""
        try:
            model.save_pretrained(folder)  # type: ignore[attr-defined]
        except ChangedModelError:
            logger.warning("The task changed the model's layers, so only that task can open %s, as init_from.", folder)
            write_folder(folder, {"model_type": CHANGED_MODEL_TYPE}, named_arrays(model))

    def fingerprint(self) -> str:
        """Identifies the training data, so that a run is not resumed on other data. Empty compares the paths."""
        return ""

    def eval_fingerprint(self) -> str:
        """Likewise for the validation data, so that scores on two sets are never compared."""
        return ""

    def sample(self, model: Module) -> str:
        """Something to show when the run ends."""
        return ""
