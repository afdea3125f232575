"""The stages of a run, and each one's learning rate."""

from typing import Any

import optax
from ml_collections import ConfigDict, FrozenConfigDict

from longformer_jax.errors import UsageError, real_number, whole_number

Stage = Any  # a FrozenConfigDict: one stage's value of each key under `config.stages`, and `first_step`


def split_stages(config: ConfigDict) -> list[Stage]:
    """Each key under `config.stages` holds one value for all stages, or a tuple with one for each."""
    count = len(config.stages.steps) if isinstance(config.stages.steps, tuple) else 1
    if not count:
        raise UsageError("stages.steps is empty. Give the number of steps in each stage.")
    columns = {}
    for key, value in config.stages.items():
        columns[key] = value if isinstance(value, tuple) else (value,) * count
        if len(columns[key]) != count:
            raise UsageError(
                f"stages.{key} has {len(value)} entries and stages.steps has {count}. Give one value, or one per stage."
            )

    stages, first_step = [], 0
    for index in range(count):
        stage = FrozenConfigDict({key: column[index] for key, column in columns.items()} | {"first_step": first_step})
        for key, minimum in (("steps", 1), ("length", 1), ("batch_size", 1), ("warmup_steps", 0)):
            whole_number(f"stages.{key}", stage[key], minimum)
        real_number("stages.learning_rate", stage.learning_rate, 0)
        if stage.final_learning_rate is not None:
            real_number("stages.final_learning_rate", stage.final_learning_rate, 0)
        stages.append(stage)
        first_step += stage.steps
    return stages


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
