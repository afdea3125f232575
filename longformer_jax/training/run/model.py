"""A run's model: keeping the weights that scored best, and opening a work directory as a model folder."""

import contextlib
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
from jax.sharding import NamedSharding, PartitionSpec

from longformer_jax.devices.mesh import arrange
from longformer_jax.errors import UsageError
from longformer_jax.files import Json, JsonDict
from longformer_jax.models.families import abstract_model
from longformer_jax.models.pretrained import Params, named_arrays, with_arrays, with_copies
from longformer_jax.training.lora import merged
from longformer_jax.training.run import checkpoints
from longformer_jax.training.run.base import read_frozen
from longformer_jax.training.run.workdir import Workdir

logger = logging.getLogger(__name__)


class BestCheckpoint:
    """Its checkpoints are numbered by count, not by step: a resumed run may go back before the best one."""

    def __init__(self, workdir: Workdir, abstract_params: Params, metric: str, higher_is_better: bool) -> None:
        self.folder, self.metric, self._sign = workdir.best, metric, 1 if higher_is_better else -1
        self._items = {"params": abstract_params}
        found = checkpoints.load_newest(self.folder, lambda _: self._items)
        self.is_in_model_folder = found is None and workdir.exported()[1]
        if found is None and checkpoints.numbers(self.folder) and not self.is_in_model_folder:
            logger.warning("The best weights so far are lost, so the run's model will be the best from here on.")
        self._number, stored = (found.number, found.metadata) if found else (0, {})
        workdir.set_aside(self.folder, after=self._number)
        self.step, self.value = stored.get("step", 0), stored.get("value", -self._sign * math.inf)

    @property
    def exists(self) -> bool:
        return self._number > 0

    def beats(self, value: float) -> bool:
        return self._sign * (self.value - value) > 1e-9

    def offer(self, step: int, scores: Json, params: Params, metadata: JsonDict) -> None:
        """Of equal scores, the later wins. Step 0 stands for one that is not known."""
        if f"eval/{self.metric}" not in scores:
            raise UsageError(f"Task.evaluate gives no {self.metric!r}, which deciding_metric names. Add it there.")
        value = scores[f"eval/{self.metric}"]
        if value is not None and (self._sign * value, step) > (self._sign * self.value, self.step):
            self._number, self.step, self.value = self._number + 1, step, value
            with contextlib.closing(checkpoints.CheckpointWriter(self.folder, keep=1)) as writer:
                writer.save(self._number, {"params": params}, metadata | {"step": step, "value": value})

    def evaluations_since_improving(self, lines: Iterable[Json]) -> int:
        values = [line.get(f"eval/{self.metric}") for line in lines]
        signed = [-math.inf if value is None else self._sign * value for value in values]
        return len(signed) - 1 - signed.index(max(signed)) if signed else 0

    def load(self) -> Params:
        found = checkpoints.load_newest(self.folder, lambda _: self._items)
        if found is None or found.number != self._number:
            raise UsageError(f"The best weights in {self.folder} cannot be read. Run again to end with the last ones.")
        return found.items["params"]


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
        model, params = abstract_model(stored), found.items["params"]
        if (base := found.metadata.get("base")) is not None:
            params = merged(read_frozen(workdir.base, model, base) | jax.device_get(params), base["lora_scale"])
        with_arrays(model, with_copies(params, found.metadata["copied_parameters"])).save_pretrained(folder)
        workdir.copy_model_files(folder)
        return True
    return False


def _describe_weights(metadata: JsonDict) -> checkpoints.Items:
    if metadata["model_config"] is None:
        return {}
    here = NamedSharding(arrange(jax.local_devices()[:1]), PartitionSpec())
    if (base := metadata.get("base")) is not None:
        return {
            "params": {name: jax.ShapeDtypeStruct(x, "float32", sharding=here) for name, x in base["trained"].items()}
        }
    arrays = named_arrays(abstract_model(metadata["model_config"]))
    return {"params": {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for name, x in arrays.items()}}
