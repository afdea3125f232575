"""A model's files in Hugging Face's layout, in a folder or on the hub: config.json and the weights."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy the name "bfloat16", which safetensors asks it for
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from longformer_jax.errors import UsageError, first_line
from longformer_jax.files import JsonDict, check_format_version, could_be_on_hub, read_json, replacing, write_json
from longformer_jax.weights import adapters
from longformer_jax.weights.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from longformer_jax.weights.torch_pickle import read_torch_file

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
TASK_SETTINGS = "task.json"

Arrays = dict[str, np.ndarray]
Json = Mapping[str, Any]  # a stored config or record


class Source:
    """A PEFT adapter stands for its base model with the adapter merged in."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.on_hub = isinstance(name, str) and could_be_on_hub(name)
        self.name = os.fspath(name if self.on_hub else Path(name).expanduser())
        self.revision = revision
        if revision is not None and not self.on_hub:
            raise UsageError(f"{self.name} is a path, so it has no revision {revision}. Leave that out.")

    def file(self, name: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        if self.base is None:
            return self.own_file(name)
        return self.base.file(name) if name == CONFIG else self.own_file(name) or self.base.file(name)

    @functools.cached_property
    def base(self) -> "Source | None":
        """An adapter's base model. None for anything else."""
        if not self._is_adapter():
            return None
        adapters.check_settings(settings := self.adapter_settings(), self.name)
        name = settings["base_model_name_or_path"]
        beside = Path(self.name).resolve().with_name(Path(name).name)  # in a work directory that has moved
        has_moved = not self.on_hub and Path(name).is_absolute() and not Path(name).exists() and beside.is_dir()
        base = (
            Source(beside) if has_moved else Source(name, settings.get("revision") if could_be_on_hub(name) else None)
        )
        if base._is_adapter() or base.own_file(CONFIG) is None:
            raise UsageError(
                f"{self.name} is an adapter for {name}, which is not a whole model's folder. "
                f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        return base

    def adapter_settings(self) -> JsonDict:
        return read_json(self.own_file(ADAPTER_CONFIG) or Path(self.name, ADAPTER_CONFIG))

    def _is_adapter(self) -> bool:
        if not self.on_hub:
            return self.own_file(ADAPTER_CONFIG) is not None and self.own_file(CONFIG) is None
        try:
            return self.own_file(CONFIG) is None
        except UsageError:
            with contextlib.suppress(UsageError):
                if self.own_file(ADAPTER_CONFIG):
                    return True
            raise

    def own_file(self, name: str) -> Path | None:
        if not self.on_hub:
            return path if (path := Path(self.name, name)).is_file() else None

        from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except (OSError, ValueError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            if name != CONFIG:
                # Offline, a file that is not in the cache counts as absent, so that a cached .bin is still found.
                was_absent = is_offline_mode() or try_to_load_from_cache(self.name, name, revision=self.revision)
                responses = (getattr(x, "response", None) for x in (error, error.__cause__))
                if was_absent or any(getattr(response, "status_code", None) == 404 for response in responses):
                    return None
                raise UsageError(
                    f"The Hugging Face hub did not say whether {self.name} has a {name} "
                    f"({first_line(error.__cause__ or error)}). Try again, or set HF_HUB_OFFLINE=1 to use the cache."
                ) from None
            raise UsageError(
                f"{self.name} is not a model folder here, and the Hugging Face hub did not give its {name} "
                f"({first_line(error)}). Check the name and the connection; a private model needs HF_TOKEN."
            ) from None


def write_folder(folder: Path, config: JsonDict, arrays: Mapping[str, Any]) -> None:
    if (folder / CONFIG).exists() and "model_type" not in read_json(folder / CONFIG):
        raise UsageError(f"{folder} holds a {CONFIG} that is not a model's. Save to another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    write_arrays(folder / WEIGHTS, arrays)
    write_json(folder / CONFIG, config)


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as temporary:
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        temporary.write_bytes(safetensors.numpy.save(contiguous, metadata={"format": "pt"}))


def read_config(source: Source, newest_version: int) -> JsonDict:
    path = source.file(CONFIG)
    if path is None:
        raise UsageError(f"{source.name} is not a model folder: it has no {CONFIG}. Check the path.")
    config = read_json(path)
    if "data_fingerprint" in config:
        raise UsageError(f"{source.name} is a work directory. Its model is in {Path(source.name, 'model')}.")
    if "model_type" not in config:
        raise UsageError(f'{path} has no model_type. Add it, as in "model_type": "roberta".')
    if "format_version" in config:
        check_format_version(path, config, newest_version)
    return config if source.base is None else adapters.adapted_config(config, *_read_adapter(source))


def read_arrays(source: Source, inside: str = "") -> Arrays:
    if source.base is not None and not inside:
        return adapters.merged(read_arrays(source.base), *_read_adapter(source), source.name)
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
    try:
        return safetensors.numpy.load_file(path, backend="pread")  # a mapped file would count twice in memory
    except SafetensorError as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Copy or save the model again.") from None
