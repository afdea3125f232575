"""A model folder in Hugging Face's layout: config.json and the weights."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # teaches NumPy the name "bfloat16", which safetensors asks it for
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from longformer_jax.errors import UsageError
from longformer_jax.files import check_format_version, read_json, replacing, write_json
from longformer_jax.weights.source import CONFIG, Source
from longformer_jax.weights.torch_pickle import read_torch_file

WEIGHTS = "model.safetensors"


def write_folder(folder: Path, config: dict[str, Any], arrays: Mapping[str, Any]) -> None:
    if (folder / CONFIG).exists() and "model_type" not in read_json(folder / CONFIG):
        raise UsageError(f"{folder} holds a {CONFIG} that is not a model's. Save to another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / WEIGHTS) as temporary:
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        temporary.write_bytes(safetensors.numpy.save(contiguous, metadata={"format": "pt"}))
    write_json(folder / CONFIG, config)


def read_config(source: Source, newest_version: int) -> dict[str, Any]:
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
    return config


def read_arrays(source: Source) -> dict[str, np.ndarray]:
    readers: dict[str, Callable[[Path], dict[str, np.ndarray]]] = {
        WEIGHTS: _read_safetensors,
        "pytorch_model.bin": read_torch_file,
    }
    for name, read in readers.items():
        if path := source.file(name):
            return read(_checked(path))
        if index := source.file(f"{name}.index.json"):
            return {key: x for shard in _shards(source, index) for key, x in read(_checked(shard)).items()}
    raise UsageError(f"{source.name} has no {' or '.join(readers)}. Copy, download or save the model again.")


def read_exactly(source: Source, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The model's tensors, which must be exactly those in `shapes`."""
    arrays = read_arrays(source)
    for name in sorted(shapes.keys() | arrays.keys()):
        found, wanted = arrays[name].shape if name in arrays else "absent", shapes.get(name, "absent")
        if found != wanted:
            raise UsageError(
                f"Tensor {name} is {found} in {source.name} but {wanted} in the model. "
                "Use the config it was saved with."
            )
    return arrays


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


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except SafetensorError as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Copy or save the model again.") from None
