"""The weights that a run with LoRA or `freeze` starts from. It stores them once, and not in every checkpoint."""

from pathlib import Path

import jax
import numpy as np
from flax import nnx

from longformer_jax.devices.mesh import local_copy
from longformer_jax.errors import UsageError, first_line
from longformer_jax.files import JsonDict, replacing_folder, write_json
from longformer_jax.models.pretrained import Params, Pretrained, read_weights, why_unlike_its_class, with_arrays
from longformer_jax.tasks.task import CHANGED_MODEL_TYPE
from longformer_jax.training.lora import Adaptation
from longformer_jax.training.run.checkpoints import checksum
from longformer_jax.training.run.workdir import Workdir
from longformer_jax.weights.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapted_checksum
from longformer_jax.weights.folder import Arrays, Source, files_digest, read_arrays, write_arrays, write_folder


def on_host(params: Params) -> Arrays:
    """Every process must call it."""
    return {name: np.asarray(local_copy(x, None) if isinstance(x, jax.Array) else x) for name, x in params.items()}


def write_base(workdir: Workdir, model: nnx.Module, weights: Arrays) -> None:
    with replacing_folder(workdir.base) as draft:
        if isinstance(model, Pretrained) and not why_unlike_its_class(model):
            with_arrays(model, weights).save_pretrained(draft)
        else:
            write_folder(draft, {"model_type": CHANGED_MODEL_TYPE}, weights)
        workdir.copy_model_files(draft)


def base_record(adaptation: Adaptation, weights: Arrays) -> JsonDict:
    """For a checkpoint's metadata: enough to load it, and to merge it with the right base."""
    trained = {name: x.shape for name, x in adaptation.stored(adaptation.shapes).items()}
    return {"trained": trained, "lora_scale": adaptation.scale, "checksum": _total(weights, trained)}


def read_frozen(folder: Path, model: nnx.Module, record: JsonDict) -> Arrays:
    cure = "It holds the run's frozen weights, so restore it from a copy."
    try:
        weights = read_weights(model, Source(folder))
    except UsageError as error:
        raise UsageError(f"{folder} cannot be read ({first_line(error)}). {cure}") from None
    if _total(weights, record["trained"]) != record["checksum"]:
        raise UsageError(f"{folder} has changed since the run started. {cure}")
    return {name: array for name, array in weights.items() if name not in record["trained"]}


def write_adapter(workdir: Workdir, adaptation: Adaptation, params: Arrays) -> None:
    base = Source(workdir.base.resolve())
    settings, tensors = adaptation.as_peft(params, base.name)
    record = {"base_files": files_digest(base), "base_weights": adapted_checksum(read_arrays(base), tensors)}
    with replacing_folder(workdir.adapter) as draft:
        write_arrays(draft / ADAPTER_WEIGHTS, tensors, base_name=base.name, **record)
        write_json(draft / ADAPTER_CONFIG, settings)


def _total(weights: Arrays, leaving_out: JsonDict) -> int:
    return sum(checksum(array) for name, array in weights.items() if name not in leaving_out) % 2**52
