"""A model folder in Hugging Face's layout: config.json and model.safetensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from longformer_jax.errors import UsageError
from longformer_jax.files import read_json, replacing, write_json

CONFIG = "config.json"
WEIGHTS = "model.safetensors"


def write_folder(folder: Path, config: dict[str, Any], arrays: Mapping[str, Any]) -> None:
    if (folder / CONFIG).exists() and "model_type" not in read_json(folder / CONFIG):
        raise UsageError(f"{folder} holds a {CONFIG} that is not a model's. Save to another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / WEIGHTS) as temporary:
        temporary.write_bytes(safetensors.numpy.save({name: np.ascontiguousarray(x) for name, x in arrays.items()}))
    write_json(folder / CONFIG, config)


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise UsageError(f"{folder} is not a model folder: it has no {CONFIG}. Check the path.")
    config = read_json(folder / CONFIG)
    if "model_type" not in config:
        raise UsageError(f"{folder / CONFIG} has no model_type. A run keeps its model in {folder / 'model'}.")
    return config


def read_arrays(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The folder's tensors, which must be exactly those in `shapes`."""
    path = folder / WEIGHTS
    try:
        arrays = safetensors.numpy.load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise UsageError(f"{path} is missing, cut short or damaged ({error}). Copy or save the model again.") from None
    for name in sorted(shapes.keys() | arrays.keys()):
        found, wanted = arrays[name].shape if name in arrays else "absent", shapes.get(name, "absent")
        if found != wanted:
            raise UsageError(
                f"Tensor {name} is {found} in {path} but {wanted} in the model. Use the config it was saved with."
            )
    return arrays
