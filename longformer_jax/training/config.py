"""Run configs: finding them, filling in defaults, checking the keys that every task has, and splitting the stages."""

import numbers
import os
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import optax
from ml_collections import ConfigDict, FrozenConfigDict

from longformer_jax.attention import backends
from longformer_jax.errors import UsageError, real_number, suggestion, whole_number
from longformer_jax.files import Json, JsonDict, shipped_configs
from longformer_jax.settings import Setting, nest
from longformer_jax.tasks.registry import is_shipped, task_class
from longformer_jax.tasks.task import Stage, Task

# Those that every task has.
KEYS = {
    "task": Setting(None, "A task's name, or a subclass of `Task`."),
    "seed": Setting(0, "Fixes the weights, the batches and the dropout masks.", least=0),
    "max_steps": Setting(None, "Stops early without changing the schedule. Raise it to go on.", int, 1),
    "patience": Setting(None, "Stops after this many evaluations without a better score.", int, 1),
    "log_every": Setting(10, "It also logs, evaluates and saves at each stage's end and at `max_steps`.", least=1),
    "eval_every": Setting(1000, "None is once an epoch, where a task has epochs.", int | None, 1),
    "checkpoint_every": Setting(1000, "None is once an epoch, where a task has epochs.", int | None, 1),
    "keep_checkpoints": Setting(3, "Older ones are deleted.", least=1),
    "profile_steps": Setting(None, "A step, or the first and last of several, to write a JAX profile of."),
    "init_from": Setting(None, "A model folder, work directory or hub id whose weights start the run.", str, 1),
    "freeze": Setting((), "Patterns for the parameters to leave as they are, such as `embeddings,layers.[0-5]`."),
    "lora.rank": Setting(None, "Trains a change of this rank to the dense layers, and the task's head.", int, 1),
    "lora.alpha": Setting(None, "The change is scaled by this over the rank; by default twice that.", float, 1e-6),
    "lora.targets": Setting((), "Patterns for the dense layers to adapt, such as `query,value`; by default all."),
    "dtype": Setting("auto", "Of matmuls; bfloat16 on cards that have it.", Literal["auto", "float32", "bfloat16"]),
    "remat": Setting("auto", "Recomputes layers in the backward pass, if memory needs it.", bool | Literal["auto"]),
    "micro_batch_size": Setting(None, "Rows on a device at once; by default as many as fit.", int, 1),
    "implementation": Setting(None, "The attention back end; by default the best that passes its check."),
    "mesh.data": Setting(None, "Over how many devices the rows are split; by default all that are left.", int, 1),
    "mesh.fsdp": Setting(1, "Over how many devices the weights are split, and the rows too.", least=1),
    "mesh.sequence": Setting(1, "Over how many devices each sequence is split.", least=1),
    "data.path": Setting(None, "What to train on. When a run is resumed, the data may move but not change.", str, 1),
    "data.eval_path": Setting(None, "What to validate on; by default a part of the training data.", str, 1),
    "optimizer.b1": Setting(0.9, "Adam's decay of its first moment.", least=0, below=1),
    "optimizer.b2": Setting(0.999, "Adam's decay of its second moment.", least=0, below=1),
    "optimizer.eps": Setting(1e-8, "Adam's epsilon.", least=0),
    "optimizer.transform": Setting(None, "An Optax transformation in place of Adam's scaling."),
    "optimizer.weight_decay": Setting(0.01, "Decoupled, as in AdamW, and on matrices only.", least=0),
    "optimizer.clip_norm": Setting(None, "Clips the gradients by their global norm."),
    "optimizer.decay_power": Setting(1.0, "Of the polynomial schedule.", least=0),
    "stages.steps": Setting(None, "Required, unless the task works it out."),
    "stages.length": Setting(None, "The most tokens in a sequence; in fine-tuning by default the model's limit."),
    "stages.batch_size": Setting(None, "Required. It counts the rows on all devices together."),
    "stages.learning_rate": Setting(None, "Required. With LoRA, a shipped config's is ten times as high, up to 3e-4."),
    "stages.final_learning_rate": Setting(None, "Where the decay ends; by default no decay, or 0 for a cosine."),
    "stages.schedule": Setting("polynomial", "The decay after the warm-up.", Literal["polynomial", "cosine"]),
    "stages.warmup_steps": Setting(0, "A linear warm-up, in each stage."),
}

# These change a run's results by rounding at most, so they may differ when it is resumed.
FREE_KEYS = (
    "max_steps",
    "patience",
    "profile_steps",
    "log_every",
    "eval_every",
    "checkpoint_every",
    "keep_checkpoints",
    "dtype",
    "remat",
    "micro_batch_size",
    "implementation",
    "mesh.data",
    "mesh.fsdp",
    "mesh.sequence",
)
PATH_KEYS = ("init_from", "data.path", "data.eval_path")

_HIGHEST_LORA_RATE = 3e-4  # on Hyperpartisan, 5e-4 was too high


class UsualRate(float):
    """A shipped config's learning rate, until the user sets another. It is for training the whole model."""


class LoRARate(float):
    """What takes its place with LoRA. A resumed run keeps the one that it began with."""


def load_config(name: str | os.PathLike[str]) -> ConfigDict:
    """Loads a run config, with every key that its task has.

    Args:
        name: A shipped config's name or a Python file's path, with `:VARIANT` after it if wanted. The file defines
            `get_config()`, which is given the variant if there is one.

    Example:
        >>> import longformer_jax as lf
        >>> lf.load_config("enwik8:large").model.num_hidden_layers
        30
    """
    path, variant = locate(os.fspath(name))
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UsageError(f"{path} is not a config: it must define get_config().")
    if variant and not get_config.__code__.co_argcount:
        raise UsageError(f"{path} has no variants. Leave out ':{variant}'.")
    return resolve(get_config(variant) if variant else get_config())


def locate(name: str) -> tuple[Path, str]:
    """The config's file and variant."""
    base, _, variant = name.rpartition(":")
    if not base or name.endswith(".py"):
        base, variant = name, ""
    if base.endswith(".py") and Path(base).expanduser().is_file():
        return Path(base).expanduser(), variant
    shipped = shipped_configs()
    if base not in shipped:
        raise UsageError(f"There is no config {base}. Give a .py file, or one of {', '.join(sorted(shipped))}.")
    return shipped[base], variant


def resolve(config: ConfigDict | Json) -> ConfigDict:
    """A checked copy of `config` with the defaults filled in."""
    given = flatten(config)
    task = task_class(given.get("task"))
    known = defaults(task)
    # A user's own task may read keys that it does not declare.
    if is_shipped(task):
        for key in sorted(given.keys() - known.keys()):
            raise UsageError(f"The config has an unknown key, {key}. {suggestion(key, known)}")
    values = known | given
    for key, own in (KEYS | dict(task.KEYS)).items():
        if not key.startswith("stages.") and key in values:  # a stage's are checked once they are split
            own.checked(key, values[key])
    _check(values)
    if values["lora.rank"] and isinstance(rate := values["stages.learning_rate"], UsualRate):
        values["stages.learning_rate"] = LoRARate(min(round(10 * rate, 9), _HIGHEST_LORA_RATE))
    return ConfigDict(nest(values), type_safe=False)


def defaults(task: type[Task]) -> JsonDict:
    return {key: own.default for key, own in KEYS.items()} | flatten(task.defaults)


def flatten(config: ConfigDict | Json, prefix: str = "") -> JsonDict:
    """Plain Python values by dotted key."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping) and key == "class_weights":  # its keys are labels
            flat[f"{prefix}{key}"] = _plain([*value.items()])
        elif isinstance(value, ConfigDict | Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = _plain(value)
    return flat


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range) and not isinstance(value, optax.GradientTransformation):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check(values: JsonDict) -> None:
    _check_adaptation(values)
    backends.check_name(values["implementation"])
    if not isinstance(transform := values["optimizer.transform"], optax.GradientTransformation | None):
        raise UsageError(
            f"optimizer.transform must be one of Optax's, such as optax.scale_by_lion(), not {transform!r}."
        )
    if (steps := values["profile_steps"]) is not None:
        first, last = steps if isinstance(steps, tuple) and len(steps) == 2 else (steps, steps)
        whole_number("The last of profile_steps", last, whole_number("profile_steps", first, 1))
    clip_norm = values["optimizer.clip_norm"]
    if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and float(clip_norm) > 0):
        raise UsageError(f"optimizer.clip_norm must be above 0, or None for no clipping, not {clip_norm!r}.")


def _check_adaptation(values: JsonDict) -> None:
    for key in ("freeze", "lora.targets"):
        given = values[key].split(",") if isinstance(values[key], str) else values[key] or ()
        if not isinstance(given, list | tuple) or not all(isinstance(pattern, str) for pattern in given):
            raise UsageError(f"{key} must be patterns for names, with commas between, not {values[key]!r}.")
        values[key] = tuple(filter(None, map(str.strip, given)))
    if values["lora.rank"] is None and (values["lora.alpha"] is not None or values["lora.targets"]):
        raise UsageError("lora.alpha and lora.targets do nothing without a rank. Set lora.rank, for example to 8.")


def stage_values(config: ConfigDict, may_be_none: Collection[str] = ()) -> list[JsonDict]:
    """Each key under `config.stages` holds one value for all stages, or a tuple with one for each."""
    counted = "epochs" if config.stages.steps is None and "epochs" in config.stages else "steps"
    count = len(config.stages[counted]) if isinstance(config.stages[counted], tuple) else 1
    if not count:
        raise UsageError(f"stages.{counted} is empty. Give the number of {counted} in each stage.")
    columns = {}
    for key, value in config.stages.items():
        columns[key] = value if isinstance(value, tuple) else (value,) * count
        if len(columns[key]) != count:
            raise UsageError(
                f"stages.{key} has {len(value)} entries and stages.{counted} has {count}. "
                "Give one value, or one per stage."
            )
    return [_checked({key: column[index] for key, column in columns.items()}, may_be_none) for index in range(count)]


def split_stages(config: ConfigDict, task: Task | None = None) -> list[Stage]:
    """`task` must have started or resumed."""
    stages, first_step = [], 0
    for values in stage_values(config, () if task is None else task.inferred_stage_keys):
        completed = values if task is None else _checked(dict(task.complete_stage(values)), ())
        stages.append(FrozenConfigDict(completed | {"first_step": first_step}))
        first_step += completed["steps"]
    return stages


def _checked(values: JsonDict, may_be_none: Collection[str]) -> JsonDict:
    for key, minimum in (("steps", 1), ("length", 1), ("batch_size", 1), ("warmup_steps", 0)):
        if values[key] is not None or key not in may_be_none:
            whole_number(f"stages.{key}", values[key], minimum)
    real_number("stages.learning_rate", values["learning_rate"], 0)
    KEYS["stages.schedule"].checked("stages.schedule", values["schedule"])
    if values["final_learning_rate"] is not None:
        real_number("stages.final_learning_rate", values["final_learning_rate"], 0)
    return values


def last_step(stage: Stage) -> int:
    return stage.first_step + stage.steps
