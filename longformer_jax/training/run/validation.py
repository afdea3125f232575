"""A stored run's own validation data."""

from pathlib import Path

from longformer_jax.errors import UsageError
from longformer_jax.settings import nest
from longformer_jax.tasks.task import Task
from longformer_jax.training.config import defaults, resolve
from longformer_jax.training.run.workdir import Workdir

_CURE = "Name the data with --data."


def resumed_task(path: str, kind: type[Task]) -> Task:
    """It has read the run's data again, and split it as the run did. A user's subclass is read as `kind`."""
    workdir = Workdir(Path(path).expanduser())
    if (stored := workdir.stored_config()) is None:
        raise UsageError(f"{path} is not a work directory, so it has no validation data. {_CURE}")
    values = {key: value for key, value in workdir.recorded(kind).items() if key in defaults(kind)}
    # The optimizer's values do not all survive JSON, and reading needs none.
    config = resolve(nest({x: y for x, y in values.items() if not x.startswith("optimizer.")} | {"task": kind}))
    try:
        (task := kind(config)).resume(workdir.assets)
    except UsageError as error:
        raise UsageError(f"The run's own data cannot be read. {error} Or name other data with --data.") from None
    found = {"data_fingerprint": task.fingerprint(), "eval_fingerprint": task.eval_fingerprint()}
    if any(stored.get(key, own) != own for key, own in found.items()):
        raise UsageError(f"The data of {path} has changed since the run, so its validation part is lost. {_CURE}")
    return task
