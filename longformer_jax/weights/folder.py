"""A model's files in Hugging Face's layout, in a folder or on the hub: config.json and the weights."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  # teaches NumPy the name "bfloat16", which safetensors asks it for
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from longformer_jax.errors import UsageError, first_line
from longformer_jax.files import JsonDict, check_format_version, could_be_on_hub, read_json, replacing, write_json
from longformer_jax.weights import adapters
from longformer_jax.weights.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from longformer_jax.weights.torch_pickle import read_torch_file

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
TASK_SETTINGS = "task.json"

_WEIGHT_FILES = [name + end for name in (WEIGHTS, "pytorch_model.bin") for end in ("", ".index.json")]

Arrays = dict[str, np.ndarray]


class Source:
    """A PEFT adapter stands for its base model with the adapter merged in."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None, with_adapter: bool = True) -> None:
        self.on_hub = isinstance(name, str) and could_be_on_hub(name)
        self.name = os.fspath(name if self.on_hub else Path(name).expanduser())
        self.revision, self._with_adapter = revision, with_adapter
        if revision is not None and not self.on_hub:
            raise UsageError(f"{self.name} is a path, so it has no revision {revision}. Leave that out.")

    def file(self, name: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        return self.own_file(name) or (self.base.file(name) if self.base else None)

    def own_file(self, name: str) -> Path | None:
        if not self.on_hub:
            return path if (path := Path(self.name, name)).is_file() else None

        from huggingface_hub import errors, hf_hub_download, is_offline_mode

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except (OSError, ValueError, errors.EntryNotFoundError) as error:
            # A mirror may not say what it is that it lacks.
            status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
            if status == 404 or is_offline_mode():
                return None
            raise UsageError(
                f"{self.name} is not a model folder here, and the Hugging Face hub did not give it "
                f"({first_line(error.__cause__ or error)}). Check the name and the connection. A private model needs "
                "HF_TOKEN, and HF_HUB_OFFLINE=1 uses the cache alone."
            ) from None

    @functools.cached_property
    def base(self) -> "Source | None":
        """An adapter's base model. None for anything else."""
        if not (self._with_adapter and self.own_file(ADAPTER_CONFIG)):
            return None
        adapters.check_settings(settings := self.adapter_settings(), self.name)
        if not self.on_hub and self.own_file(CONFIG) and any(map(self.own_file, _WEIGHT_FILES)):
            return Source(self.name, with_adapter=False)  # as in transformers
        if not (isinstance(name := settings.get("base_model_name_or_path"), str) and name):
            raise UsageError(f"{self.name} names no base model. Set base_model_name_or_path in its {ADAPTER_CONFIG}.")
        base = Source(self._beside(name) or name, settings.get("revision") if could_be_on_hub(name) else None)
        if base.own_file(ADAPTER_CONFIG) or base.own_file(CONFIG) is None:
            raise UsageError(
                f"{self.name} is an adapter for {name}, which is not a whole model's folder. "
                f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        # A user who names another base vouches for its settings. `merged` checks its weights.
        if (record := self._base_record()).get("base_name") == name and record["base_files"] != files_digest(base):
            raise UsageError(
                f"{base.name} is not the base that {self.name} was trained on, or has changed since. "
                "Put that run's base folder beside the adapter."
            )
        return base

    def adapter_settings(self) -> JsonDict:
        return read_json(self.own_file(ADAPTER_CONFIG) or Path(self.name, ADAPTER_CONFIG))

    def _base_record(self) -> dict[str, str]:
        """What an adapter of ours says of its base. PEFT would warn of such keys in the config."""
        if (path := self.own_file(ADAPTER_WEIGHTS)) is None:
            return {}
        with _naming_damage(_checked(path)), safe_open(path, "numpy") as file:
            return file.metadata() or {}

    def _beside(self, name: str) -> Path | None:
        """After a work directory has moved, the base's old place is empty, or another run's."""
        beside = Path(self.name).resolve().with_name(Path(name).name or "base")
        if self.on_hub or not Path(name).is_absolute() or not beside.is_dir():
            return None
        is_in_a_run = beside.name == "base" and beside.with_name("metrics.jsonl").exists()
        return (
            beside if is_in_a_run or self._base_record().get("base_name") == name or not Path(name).exists() else None
        )


def files_digest(source: Source, names: Iterable[str] = (CONFIG, TASK_SETTINGS, WEIGHTS)) -> str:
    """By default, of those that make one run's base differ from another's."""
    hashed = hashlib.sha256()
    for path in filter(None, map(source.own_file, names)):
        with path.open("rb") as file:
            hashed.update(hashlib.file_digest(file, "sha256").digest())
    return hashed.hexdigest()


def write_folder(folder: Path, config: JsonDict, arrays: Mapping[str, np.ndarray]) -> None:
    if (folder / CONFIG).exists() and "model_type" not in read_json(folder / CONFIG):
        raise UsageError(f"{folder} holds a {CONFIG} that is not a model's. Save to another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    write_arrays(folder / WEIGHTS, arrays)
    write_json(folder / CONFIG, config)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], **metadata: str) -> None:
    with replacing(path) as temporary:
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        temporary.write_bytes(safetensors.numpy.save(contiguous, metadata={"format": "pt", **metadata}))


def read_config(source: Source, newest_version: int) -> JsonDict:
    path = source.file(CONFIG)
    if path is None:
        cure = "Check the name, and the revision if you gave one." if source.on_hub else "Check the path."
        raise UsageError(f"{source.name} is not a model folder: it has no {CONFIG}. {cure}")
    config = read_json(path)
    if "data_fingerprint" in config:
        raise UsageError(f"{source.name} is a work directory. Its model is in {Path(source.name, 'model')}.")
    if "model_type" not in config:
        raise UsageError(f'{path} has no model_type. Add it, as in "model_type": "roberta".')
    if "format_version" in config:
        check_format_version(path, config, newest_version)
    if source.base is None:
        return config
    return adapters.adapted_config(config, *_read_adapter(source), names_its_labels=bool(source.own_file(CONFIG)))


def read_arrays(source: Source, inside: str = "") -> Arrays:
    if source.base is not None and not inside:
        return adapters.merged(read_arrays(source.base), *_read_adapter(source), source.name, source._base_record())
    readers: dict[str, Callable[[Path], Arrays]] = {
        inside + WEIGHTS: _read_safetensors,
        inside + "pytorch_model.bin": read_torch_file,
    }
    for name, read in readers.items():
        if path := source.file(name):
            return read(_checked(path))
        if index := source.file(f"{name}.index.json"):
            return {key: x for shard in _shards(source, index) for key, x in read(_checked(shard)).items()}
    raise UsageError(f"{source.name} has no {' or '.join(readers)}. Copy, download or save the model again.")


def _read_adapter(source: Source) -> tuple[JsonDict, Arrays]:
    for name, read in ((ADAPTER_WEIGHTS, _read_safetensors), ("adapter_model.bin", read_torch_file)):
        if path := source.own_file(name):
            return source.adapter_settings(), read(_checked(path))
    raise UsageError(f"{source.name} has no {ADAPTER_WEIGHTS}. Copy, download or save the adapter again.")


def _shards(source: Source, index: Path) -> list[Path]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(x, str) and Path(x).name == x for x in files.values()):
        raise UsageError(f"{index} must have a weight_map that names files beside it. Copy the model again.")
    shards = []
    for name in sorted(set(files.values())):
        if (shard := source.file(name)) is None:
            raise UsageError(f"{source.name} lacks the shard {name}. Copy or download the model again.")
        shards.append(shard)
    return shards


def _checked(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UsageError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    return path


def _read_safetensors(path: Path) -> Arrays:
    with _naming_damage(path):
        return safetensors.numpy.load_file(path, backend="pread")  # a mapped file would count twice in memory


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Copy or save the model again.") from None
