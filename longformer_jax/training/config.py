"""Run configs: finding them, filling in defaults, and checking the keys that every task has."""

import numbers
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from longformer_jax.attention.backends import IMPLEMENTATIONS
from longformer_jax.errors import UsageError, one_of, real_number, suggestion, whole_number
from longformer_jax.files import shipped_configs
from longformer_jax.tasks.char_lm import CharLMTask
from longformer_jax.tasks.classification import ClassificationTask
from longformer_jax.tasks.mlm import MaskedLMTask
from longformer_jax.tasks.multiple_choice import MultipleChoiceTask
from longformer_jax.tasks.qa import QuestionAnsweringTask
from longformer_jax.tasks.summarization import SummarizationTask
from longformer_jax.tasks.tagging import TaggingTask
from longformer_jax.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "char_lm": CharLMTask,
    "mlm": MaskedLMTask,
    "classification": ClassificationTask,
    "qa": QuestionAnsweringTask,
    "multiple_choice": MultipleChoiceTask,
    "tagging": TaggingTask,
    "summarization": SummarizationTask,
}

# A key added later must default to the earlier behaviour: stored runs are compared with these filled in.
DEFAULTS: dict[str, Any] = {
    "task": None,
    "seed": 0,
    "max_steps": None,
    "log_every": 10,
    "eval_every": 1000,
    "checkpoint_every": 1000,
    "keep_checkpoints": 3,
    "init_from": None,
    "dtype": "auto",
    "remat": False,
    "micro_batch_size": None,
    "implementation": None,
    "mesh": {"data": None, "fsdp": 1, "sequence": 1},
    "data": {"path": None, "eval_path": None},
    "optimizer": {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.01, "clip_norm": None, "decay_power": 1.0},
    "stages": {
        "steps": None,
        "length": None,
        "batch_size": None,
        "learning_rate": None,
        "final_learning_rate": None,
        "warmup_steps": 0,
    },
}

# These change a run's results by rounding at most, so they may differ when it is resumed.
FREE_KEYS = (
    "max_steps",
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


def resolve(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A checked copy of `config` with the defaults filled in."""
    given = flatten(config)
    task = task_class(given.get("task"))
    known = defaults(task)
    # A user's own task may read keys that it does not declare.
    if task in TASKS.values():
        for key in sorted(given.keys() - known.keys()):
            raise UsageError(f"The config has an unknown key, {key}. {suggestion(key, known)}")
    values = known | given
    _check(values)
    return ConfigDict(nest(values), type_safe=False)


def task_class(task: object) -> type[Task]:
    if isinstance(task, type) and issubclass(task, Task):
        return task
    if isinstance(task, str) and task in TASKS:
        return TASKS[task]
    raise UsageError(f"config.task must be {', '.join(map(repr, TASKS))} or a subclass of Task, not {task!r}.")


def defaults(task: type[Task]) -> dict[str, Any]:
    return flatten(DEFAULTS) | flatten(task.defaults)


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Plain Python values by dotted key."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = _plain(value)
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for dotted, value in flat.items():
        *parents, key = dotted.split(".")
        branch = nested
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[key] = value
    return nested


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check(values: dict[str, Any]) -> None:
    whole_number("seed", values["seed"], 0)
    for key in ("log_every", "keep_checkpoints", "mesh.fsdp", "mesh.sequence"):
        whole_number(key, values[key], 1)
    for key in ("max_steps", "eval_every", "checkpoint_every", "micro_batch_size", "mesh.data"):
        if values[key] is not None:
            whole_number(key, values[key], 1)
    for key in PATH_KEYS:
        if values[key] is not None and not (isinstance(values[key], str) and values[key]):
            raise UsageError(f"{key} must be a path or None, not {values[key]!r}.")
    one_of("dtype", values["dtype"], ("auto", "float32", "bfloat16"))
    one_of("remat", values["remat"], (True, False, "auto"))
    one_of("residual_dtype", values.get("residual_dtype"), (None, "float32", "bfloat16"))
    one_of("implementation", values["implementation"], (None, *IMPLEMENTATIONS))
    for key in ("optimizer.b1", "optimizer.b2"):
        real_number(key, values[key], 0, below=1)
    for key in ("optimizer.eps", "optimizer.weight_decay", "optimizer.decay_power"):
        real_number(key, values[key], 0)
    clip_norm = values["optimizer.clip_norm"]
    if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and float(clip_norm) > 0):
        raise UsageError(f"optimizer.clip_norm must be above 0, or None for no clipping, not {clip_norm!r}.")
