"""Finds a task by its name. Every file in this folder is looked at, so a new task needs no entry here."""

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from longformer_jax.errors import UsageError
from longformer_jax.tasks.task import Task


def shipped_tasks() -> dict[str, type[Task]]:
    return {task.NAME: task for task in every_task() if "NAME" in vars(task) and is_shipped(task)}


def every_task() -> list[type[Task]]:
    """Ours, and then those that the user's program has defined."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return sorted(_subclasses(Task), key=lambda task: (not is_shipped(task), task.NAME))


def is_shipped(task: type[Task]) -> bool:
    return task.__module__.startswith(f"{__package__}.")


def task_class(task: object) -> type[Task]:
    if isinstance(task, type) and issubclass(task, Task):
        return task
    tasks = shipped_tasks()
    if isinstance(task, str) and task in tasks:
        return tasks[task]
    raise UsageError(f"config.task must be {', '.join(map(repr, tasks))} or a subclass of Task, not {task!r}.")


def _subclasses(base: type) -> Iterator[type[Task]]:
    task: type[Task]
    for task in base.__subclasses__():
        yield task
        yield from _subclasses(task)
