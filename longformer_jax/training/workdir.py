"""A run's work directory: what it holds, and whether a config may resume it."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from longformer_jax.errors import UsageError
from longformer_jax.files import check_format_version, read_json, write_json
from longformer_jax.models.char_lm import CharLM
from longformer_jax.models.config import CharLMConfig
from longformer_jax.models.state import named_arrays, with_arrays
from longformer_jax.tasks.task import Task
from longformer_jax.training import checkpoints
from longformer_jax.training.config import FREE_KEYS, defaults, flatten, nest

FORMAT_VERSION = 1


class Workdir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.json"
        self.metrics_file = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"

    def stored_config(self) -> dict[str, Any] | None:
        """None unless this folder is a run's."""
        stored = read_json(self.config_file) if self.config_file.is_file() else {}
        if "data_fingerprint" not in stored:
            return None
        check_format_version(self.config_file, stored, FORMAT_VERSION)
        return stored

    def resume_step(self, task: Task) -> int:
        """The step to continue from, once it is clear that training here would spoil nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Give a folder as --workdir.")
        stored, step = self.stored_config(), checkpoints.latest_step(self.checkpoints)
        if stored is None:
            for path in (self.config_file, self.metrics_file, self.checkpoints, self.model):
                if path.exists():
                    raise UsageError(
                        f"{self.path} has a {path.name} but is not a run's folder. Choose another --workdir."
                    )
        elif step is not None:
            self._check_compatible(stored, task)
        elif self.model.exists():
            raise UsageError(
                f"{self.path} has a model but no checkpoint to resume from. To train it further, "
                f"choose another --workdir and pass --config.init_from={self.model}."
            )
        return step or 0

    def record_config(self, task: Task) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        header = {"format_version": FORMAT_VERSION, "data_fingerprint": task.fingerprint()}
        write_json(self.config_file, header | nest(_as_stored(flatten(task.config))))

    def _check_compatible(self, stored: dict[str, Any], task: Task) -> None:
        free = {"format_version", "data_fingerprint", *FREE_KEYS, *task.free_keys}
        fingerprint = task.fingerprint()
        if fingerprint and fingerprint == stored["data_fingerprint"]:
            free |= {"data.path", "data.dataset"}  # the same data may move
        before = _as_stored(defaults(type(task)) | flatten(stored))
        now = _as_stored(flatten(task.config))
        differences = [
            f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
            for key in sorted((before.keys() | now.keys()) - free)
            if before.get(key) != now.get(key)
        ]
        if not differences and fingerprint != stored["data_fingerprint"]:
            differences = ["the training data at data.path has changed"]
        if differences:
            raise UsageError(
                f"Cannot resume {self.path}: {'; '.join(differences)}. Undo that, or choose another --workdir."
            )


@contextlib.contextmanager
def model_folder(source: str) -> Iterator[str]:
    """Gives `source` back, unless it is a work directory: then a model folder with its newest weights."""
    workdir = Workdir(Path(source).expanduser())
    if workdir.stored_config() is None:
        yield str(workdir.path)
        return
    step = checkpoints.latest_step(workdir.checkpoints)
    config = None if step is None else checkpoints.load_model_config(workdir.checkpoints, step)
    if step is None or config is None:
        if not workdir.model.exists():
            raise UsageError(f"The run in {source} has saved no model yet. Let it train further.")
        yield str(workdir.model)
        return
    model = nnx.eval_shape(lambda: CharLM(CharLMConfig.from_dict(config), rngs=nnx.Rngs(0)))
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    abstract = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for name, x in named_arrays(model).items()}
    with tempfile.TemporaryDirectory() as folder:
        with_arrays(model, checkpoints.load_params(workdir.checkpoints, step, abstract)).save_pretrained(folder)
        yield folder


def _as_stored(flat: dict[str, Any]) -> dict[str, Any]:
    """The values as they come back from JSON. A class or function is stored by name."""
    return json.loads(json.dumps(flat, default=lambda value: getattr(value, "__qualname__", None) or str(value)))
