"""A run's work directory: what it holds, and whether a config may resume it."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from longformer_jax.errors import UsageError
from longformer_jax.files import check_format_version, read_json, replacing, replacing_folder, write_json
from longformer_jax.models.registry import abstract_model
from longformer_jax.models.state import named_arrays, with_arrays
from longformer_jax.tasks.task import MODEL_FILES, Task
from longformer_jax.training import checkpoints
from longformer_jax.training.config import FREE_KEYS, defaults, flatten, nest

FORMAT_VERSION = 1

_DATA_KEYS = ("data.path", "data.dataset")


class Workdir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.json"
        self.metrics_file = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.best = path / "best"
        self.model = path / "model"
        self.assets = path / "assets"
        self.kernel_check = path / "attention.json"

    def stored_config(self) -> dict[str, Any] | None:
        """None unless this folder is a run's."""
        stored = read_json(self.config_file) if self.config_file.is_file() else {}
        if "data_fingerprint" not in stored:
            return None
        check_format_version(self.config_file, stored, FORMAT_VERSION)
        return stored

    def resume_step(self, task: Task) -> int:
        """The step to continue from, once it is clear that training here would spoil nothing. See `check_data` too."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Give a folder as --workdir.")
        stored, step = self.stored_config(), checkpoints.latest_step(self.checkpoints)
        if stored is None:
            for path in (self.config_file, self.metrics_file, self.checkpoints, self.best, self.model, self.assets):
                if path.exists():
                    raise UsageError(
                        f"{self.path} has a {path.name} but is not a run's folder. Choose another --workdir."
                    )
        elif step is not None:
            self._check_compatible(stored, task, ignoring=_DATA_KEYS)
        elif self.model.exists():
            raise UsageError(
                f"{self.path} has a model but no checkpoint to resume from. To train it further, "
                f"choose another --workdir and pass --config.init_from={self.model}."
            )
        return step or 0

    def check_data(self, task: Task) -> None:
        """For a resumed run, once the task has read its data. The same data may move."""
        stored, fingerprint = self.stored_config(), task.fingerprint()
        assert stored is not None
        if not fingerprint or fingerprint != stored["data_fingerprint"]:
            self._check_compatible(stored, task, ignoring=())
        if fingerprint != stored["data_fingerprint"]:
            raise self._cannot_resume(["the data has changed"])

    def record_assets(self, task: Task) -> None:
        with replacing_folder(self.assets) as draft:
            task.save_assets(draft)
        if not any(self.assets.iterdir()):
            self.assets.rmdir()

    def copy_model_files(self, folder: Path) -> None:
        for file in (self.assets / MODEL_FILES).glob("*"):
            folder.mkdir(exist_ok=True)
            with replacing(folder / file.name) as temporary:
                shutil.copyfile(file, temporary)

    def record_config(self, task: Task) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        header = {"format_version": FORMAT_VERSION, "data_fingerprint": task.fingerprint()}
        write_json(self.config_file, header | nest(_as_stored(flatten(task.config))))

    def _check_compatible(self, stored: dict[str, Any], task: Task, ignoring: tuple[str, ...]) -> None:
        free = {"format_version", "data_fingerprint", *FREE_KEYS, *task.free_keys, *ignoring}
        before = _as_stored(defaults(type(task)) | flatten(stored))
        now = _as_stored(flatten(task.config))
        differences = [
            f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
            for key in sorted((before.keys() | now.keys()) - free)
            if before.get(key) != now.get(key)
        ]
        if differences:
            raise self._cannot_resume(differences)

    def _cannot_resume(self, reasons: list[str]) -> UsageError:
        return UsageError(f"Cannot resume {self.path}: {'; '.join(reasons)}. Undo that, or choose another --workdir.")


def with_copies(params: Mapping[str, Any], copies: Mapping[str, str]) -> dict[str, Any]:
    return {name: params[copies.get(name, name)] for name in params}


@contextlib.contextmanager
def model_folder(source: str) -> Iterator[str]:
    """Gives `source` back, unless it is a work directory: then a model folder with its best or newest weights."""
    workdir = Workdir(Path(source).expanduser())
    if workdir.stored_config() is None:
        yield source
        return
    saved = workdir.checkpoints if checkpoints.latest_step(workdir.best) is None else workdir.best
    step = checkpoints.latest_step(saved)
    metadata = {} if step is None else checkpoints.load_metadata(saved, step)
    if step is None or metadata["model_config"] is None:
        if not workdir.model.exists():
            raise UsageError(f"The run in {source} has saved no model yet. Let it train further.")
        yield str(workdir.model)
        return
    model = abstract_model(metadata["model_config"])
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    abstract = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for name, x in named_arrays(model).items()}
    with tempfile.TemporaryDirectory() as folder:
        params = checkpoints.load_params(saved, step, abstract)
        with_arrays(model, with_copies(params, metadata["copied_parameters"])).save_pretrained(folder)
        del params  # the caller loads its own
        workdir.copy_model_files(Path(folder))
        yield folder


def _as_stored(flat: dict[str, Any]) -> dict[str, Any]:
    """The values as they come back from JSON. A class or function is stored by name."""
    return json.loads(json.dumps(flat, default=lambda value: getattr(value, "__qualname__", None) or str(value)))
