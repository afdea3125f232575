"""A run's work directory: what it holds, and whether a config may resume it."""

import contextlib
import json
import logging
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np
import optax
from ml_collections import ConfigDict

from longformer_jax import migrations
from longformer_jax.devices import processes
from longformer_jax.errors import UsageError
from longformer_jax.files import (
    JsonDict,
    check_format_version,
    read_json,
    remove_drafts,
    replacing,
    replacing_folder,
    write_json,
)
from longformer_jax.settings import nest
from longformer_jax.tasks.task import MODEL_FILES, Task
from longformer_jax.training.config import FREE_KEYS, PATH_KEYS, LoRARate, defaults, flatten
from longformer_jax.training.run import checkpoints

logger = logging.getLogger(__name__)


FORMAT_VERSION = 1

RECORDED_KEYS = ("format_version", "data_fingerprint", "eval_fingerprint", "optimizer_response")  # not the config's
_DATA_KEYS = ("data.path", "data.eval_path", "data.dataset")
_PROBE, _SECONDS_TO_APPEAR = "probe", 10


class Workdir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.json"
        self.metrics_file = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.best = path / "best"
        self.model = path / "model"
        self.base = path / "base"
        self.adapter = path / "adapter"
        self.export_record = path / "model.json"
        self.assets = path / "assets"
        self.damaged = path / "damaged"
        self.lock = path / ".lock"

    def stored_config(self) -> JsonDict | None:
        """None unless this folder is a run's."""
        stored = read_json(self.config_file) if self.config_file.is_file() else {}
        if "data_fingerprint" not in stored:
            return None
        check_format_version(self.config_file, stored, FORMAT_VERSION)
        return stored

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock when its process ends, however that happens."""
        with contextlib.ExitStack() as release:
            with processes.together():
                if processes.is_first():
                    self._check_is_ours()
                    self._lock(release)
            if processes.count() > 1:
                self._check_is_shared()
            yield

    def can_resume(self, task: Task) -> bool:
        """False for a new run. It raises if training here would spoil something. See `check_data` too."""
        if self.stored_config() is None:
            return False
        if checkpoints.numbers(self.checkpoints):
            self._check_compatible(task, ignoring=_DATA_KEYS)
            return True
        if self.model.exists():
            raise UsageError(
                f"{self.path} has a model but no checkpoint to resume from. To train it further, "
                f"choose another --workdir and pass --config.init_from={self.model}."
            )
        return False

    def recorded(self, task: type[Task]) -> JsonDict:
        """The run's config by dotted key, with those that its release did not have."""
        known, stored = defaults(task), self.stored_config() or {}
        return known | {x: y for x, y in migrations.unrecorded_keys(stored).items() if x in known} | flatten(stored)

    def keep_own_values(self, config: ConfigDict, task: type[Task]) -> None:
        if checkpoints.numbers(self.checkpoints):
            given, own = flatten(config), self.recorded(task)
            kept = [key for key in migrations.RUNS_OWN_KEYS if key in own and given.get(key, "") is None]
            kept += [key for key, value in given.items() if isinstance(value, LoRARate) and key in own]
            config.update_from_flattened_dict({key: own[key] for key in kept})

    def check_has_room_for_base(self) -> None:
        """Before a new run with frozen weights writes its config, which makes the folder a run's."""
        for path in (self.base, self.adapter) if self.stored_config() is None else ():
            if path.exists():
                raise UsageError(f"{self.path} has a {path.name} but is not a run's folder. Choose another --workdir.")

    def check_data(self, task: Task) -> None:
        """For a resumed run, once the task has read its data. The same data may move."""
        stored, fingerprint = self.stored_config(), task.fingerprint()
        assert stored is not None
        if not fingerprint or fingerprint != stored["data_fingerprint"]:
            self._check_compatible(task, ignoring=())
        if fingerprint != stored["data_fingerprint"]:
            raise self._cannot_resume(["the data has changed"])
        fingerprint, before = task.eval_fingerprint(), stored.get("eval_fingerprint")
        if not fingerprint:
            self._check_compatible(task, ignoring=("data.path", "data.dataset"))
        elif before not in (None, fingerprint):
            raise self._cannot_resume(["the validation data (data.eval_path) has changed"])
        elif before is None and stored["data"]["eval_path"] != task.config.data.eval_path:
            logger.warning("data.eval_path has changed. Unless that file only moved, earlier scores do not compare.")

    def record_export(self, step: int, is_best: bool) -> None:
        write_json(self.export_record, {"step": step, "is_best": is_best})

    def exported(self) -> tuple[int, bool]:
        """The step at which model/ was written, and whether it holds the best weights. Format 1 had no record."""
        if not self.model.exists():
            return 0, False
        if self.export_record.is_file():
            record = read_json(self.export_record)
            return record["step"], record["is_best"]
        return 0, self.best.exists() or "metric" in (self.stored_config() or {}).get("eval", {})

    def set_aside(self, folder: Path, after: int) -> None:
        """Moves the checkpoints that could not be read out of the way of new ones. Every process must call it."""
        with processes.together():
            for number in checkpoints.numbers(folder) if processes.is_first() else ():
                if number > after:
                    self.damaged.mkdir(exist_ok=True)
                    new = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=self.damaged), str(number))
                    logger.warning("It is kept as %s.", (folder / str(number)).rename(new))

    def remove_drafts(self) -> None:
        for path in (
            self.config_file,
            self.assets,
            self.base,
            self.adapter,
            self.export_record,
            self.path / _PROBE,
            self.model / "*",
        ):
            remove_drafts(path.parent, path.name)

    def record_assets(self, task: Task) -> None:
        with replacing_folder(self.assets) as draft:
            task.save_assets(draft)
        if not any(self.assets.iterdir()):
            self.assets.rmdir()

    def copy_model_files(self, folder: Path) -> None:
        for file in filter(Path.is_file, (self.assets / MODEL_FILES).rglob("*")):
            (copy := folder / file.relative_to(self.assets / MODEL_FILES)).parent.mkdir(parents=True, exist_ok=True)
            with replacing(copy) as temporary:
                shutil.copyfile(file, temporary)

    def check_optimizer(self, response: tuple[float, ...]) -> None:
        before = (self.stored_config() or {}).get("optimizer_response", ())
        if len(before) != len(response) or not np.allclose(before, response, rtol=1e-3, atol=0):
            raise self._cannot_resume(["optimizer.transform has changed"])

    def record_config(self, task: Task, optimizer_response: tuple[float, ...]) -> None:
        header: JsonDict = {"format_version": FORMAT_VERSION, "data_fingerprint": task.fingerprint()}
        header["eval_fingerprint"] = task.eval_fingerprint()
        header |= {"optimizer_response": optimizer_response} if optimizer_response else {}
        write_json(self.config_file, header | nest(_as_stored(flatten(task.config))))

    def _check_is_ours(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Give a folder as --workdir.")
        held = (self.config_file, self.metrics_file, self.checkpoints, self.best, self.model, self.assets)
        if (name := next((path.name for path in held if path.exists()), None)) and self.stored_config() is None:
            raise UsageError(f"{self.path} has a {name} but is not a run's folder. Choose another --workdir.")

    def _lock(self, release: contextlib.ExitStack) -> None:
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            release.enter_context(filelock.FileLock(self.lock, timeout=0))
        except filelock.Timeout:
            raise UsageError(f"Another run is using {self.path}. Stop it, or choose another --workdir.") from None

        @release.callback
        def leave_nothing_after_a_mistake() -> None:
            if not self.config_file.exists():
                with contextlib.suppress(OSError):
                    self.lock.unlink()
                    for folder in made:
                        folder.rmdir()

    def _check_is_shared(self) -> None:
        """Or each would save its shards to a disk of its own. An old copy of the run must not pass."""
        probe = self.path / f".{_PROBE}.{processes.all_gather(uuid.uuid4().hex)[0]}.partial"
        with contextlib.ExitStack() as cleanup:
            with processes.together():
                if processes.is_first():
                    probe.touch()
                    cleanup.callback(probe.unlink)
            deadline = time.monotonic() + _SECONDS_TO_APPEAR
            with processes.together():
                while probe not in self.path.glob("*"):  # a listing refreshes what NFS has cached
                    if time.monotonic() > deadline:
                        raise UsageError(f"{self.path} is not process 0's folder. Give a --workdir that all share.")
                    time.sleep(0.2)

    def _check_compatible(self, task: Task, ignoring: tuple[str, ...]) -> None:
        free = {*RECORDED_KEYS, "optimizer.transform", *FREE_KEYS, *task.free_keys, *ignoring}
        free |= set() if processes.is_first() else set(PATH_KEYS)  # the stored paths are the first host's
        before = _as_stored(self.recorded(type(task)))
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


def what_processes_share(task: Task) -> JsonDict:
    """All but the paths, which may differ from host to host."""
    config = {key: value for key, value in _as_stored(flatten(task.config)).items() if key not in PATH_KEYS}
    return config | {"their data": (task.fingerprint(), task.eval_fingerprint())}


def _as_stored(flat: JsonDict) -> JsonDict:
    """The values as they come back from JSON. A class or function is stored by name, and infinity as a word."""
    flat = {
        key: _described(value) if isinstance(value, optax.GradientTransformation) else value
        for key, value in flat.items()
    }
    text = json.dumps(flat, default=lambda value: getattr(value, "__qualname__", None) or str(value))
    return json.loads(text, parse_constant=str)


def _described(transform: optax.GradientTransformation) -> str:
    return getattr(transform.init, "__qualname__", "a transformation").partition(".")[0]
