"""The stages of a run, and each one's learning rate."""

from collections.abc import Collection
from typing import Any

import optax
from ml_collections import ConfigDict, FrozenConfigDict

from longformer_jax.errors import UsageError, real_number, whole_number
from longformer_jax.tasks.task import Task

Stage = Any  # a FrozenConfigDict: one stage's value of each key under `config.stages`, and `first_step`


def stage_values(config: ConfigDict, may_be_none: Collection[str] = ()) -> list[dict[str, Any]]:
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


def _checked(values: dict[str, Any], may_be_none: Collection[str]) -> dict[str, Any]:
    for key, minimum in (("steps", 1), ("length", 1), ("batch_size", 1), ("warmup_steps", 0)):
        if values[key] is not None or key not in may_be_none:
            whole_number(f"stages.{key}", values[key], minimum)
    real_number("stages.learning_rate", values["learning_rate"], 0)
    if values["final_learning_rate"] is not None:
        real_number("stages.final_learning_rate", values["final_learning_rate"], 0)
    return values


def last_step(stage: Stage) -> int:
    return stage.first_step + stage.steps


def learning_rate_schedule(stage: Stage, decay_power: float) -> optax.Schedule:
    """A linear warm-up, then constant or decaying to `final_learning_rate`. It takes the run's step, from 0."""
    peak, warmup = float(stage.learning_rate), stage.warmup_steps
    final = peak if stage.final_learning_rate is None else float(stage.final_learning_rate)
    schedule = optax.polynomial_schedule(peak, final, decay_power, max(1, stage.steps - warmup))
    if warmup:
        # Starts one increment above 0, so that no step is wasted.
        schedule = optax.join_schedules([optax.linear_schedule(peak / warmup, peak, warmup - 1), schedule], [warmup])
    return lambda step: schedule(step - stage.first_step)
