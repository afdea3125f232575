"""Opens a work directory, finished or not, where a model folder is expected."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from longformer_jax.errors import UsageError
from longformer_jax.models.registry import abstract_model
from longformer_jax.models.state import named_arrays, with_arrays
from longformer_jax.training import checkpoints
from longformer_jax.training.mesh import arrange
from longformer_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)


def with_copies(params: Mapping[str, Any], copies: Mapping[str, str]) -> dict[str, Any]:
    return {name: params[copies.get(name, name)] for name in params}


@contextlib.contextmanager
def model_folder(source: str) -> Iterator[str]:
    """Gives `source` back, unless it is a work directory: then a model folder with its best or newest weights."""
    workdir = Workdir(Path(source).expanduser())
    if workdir.stored_config() is None:
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        if _export(workdir, Path(folder)):
            yield folder
        elif workdir.model.exists():
            yield str(workdir.model)
        else:
            raise UsageError(f"The run in {source} has saved no model that can be read. Let it train further.")


def _export(workdir: Workdir, folder: Path) -> bool:
    """False if no checkpoint is as good as the run's model folder, or if the model is of a class of the user's."""
    passed_over, (exported_step, is_best) = False, workdir.exported()
    for saved in (workdir.best, workdir.checkpoints):
        numbers = checkpoints.numbers(saved)
        found = checkpoints.load_newest(saved, _describe_weights, alone=True)
        passed_over |= bool(numbers) and (found is None or found.number < numbers[-1])
        is_lost = is_best if found is None else saved == workdir.checkpoints and found.number < exported_step
        if is_lost:
            logger.warning("%s has lost the weights to use, so those in %s are taken.", saved, workdir.model)
            return False
        if found is None:
            continue
        if (stored := found.metadata["model_config"]) is None:
            return False
        if passed_over:
            logger.warning("Using the weights of step %d instead.", found.metadata.get("step", found.number))
        params = with_copies(found.items["params"], found.metadata["copied_parameters"])
        with_arrays(abstract_model(stored), params).save_pretrained(folder)
        workdir.copy_model_files(folder)
        return True
    return False


def _describe_weights(metadata: dict[str, Any]) -> checkpoints.Items:
    if metadata["model_config"] is None:
        return {}
    here = NamedSharding(arrange(jax.local_devices()[:1]), PartitionSpec())
    arrays = named_arrays(abstract_model(metadata["model_config"]))
    return {"params": {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for name, x in arrays.items()}}
