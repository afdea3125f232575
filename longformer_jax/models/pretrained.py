"""What every model shares: its arrays by name, loading and saving. Weights stay on the host until the last step."""

import dataclasses
import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from longformer_jax.devices.sharding import FSDP, weight_spec
from longformer_jax.errors import UsageError, whole_number
from longformer_jax.files import Json, JsonDict, read_json, replacing, write_json
from longformer_jax.layers.config import ModelConfig
from longformer_jax.layers.dense import DType, Linear
from longformer_jax.layers.self_attention import SelfAttention
from longformer_jax.weights import folder
from longformer_jax.weights.folder import CONFIG, Arrays, Source
from longformer_jax.weights.names import NameTable

logger = logging.getLogger(__name__)

TORCH_FILE = Path(__file__).parents[1] / "exporting" / "modeling_longformer_jax.py"
_TORCH_HEADS = [
    f"For{head}"
    for head in ("MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice")
]

Module = TypeVar("Module", bound=nnx.Module)
Model = TypeVar("Model", bound="Pretrained")
Params = dict[str, Any]  # by dotted name: arrays on a device or the host, or only their shapes


class ChangedModelError(UsageError):
    """A model no longer has the parameters that its class and config give."""


class Pretrained(nnx.Module):
    """It is built as `cls(config, rngs=..., dtype=..., implementation=..., remat=..., residual_dtype=...)`.

    Attributes:
        CONFIG: The class of its config.
        NAMES: Its family's table of tensor names.
        PER_TOKEN: How the names end of the parameters that have a row for each token.
    """

    CONFIG: ClassVar[type[ModelConfig]]
    NAMES: ClassVar[NameTable] = NameTable()
    PER_TOKEN: ClassVar[tuple[str, ...]] = ()

    config: ModelConfig

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | os.PathLike[str],
        revision: str | None = None,
        dtype: DType = None,
        implementation: str | None = None,
        *,
        remat: bool = False,
        residual_dtype: DType = None,
        **config_overrides: object,
    ) -> Self:
        """Opens a model saved by this package, by transformers or by the authors' code.

        A head that the checkpoint lacks starts from random weights, and that is logged. Under `jax.set_mesh` with
        an `fsdp` axis, each device gets only its shard of the weights.

        Args:
            path_or_hub_id: A model folder, or a model on the Hugging Face hub.
            revision: A branch, tag or commit on the hub.
            dtype: The dtype of matmuls; float32 by default.
            implementation: The attention back end, as in `banded_attention`.
            remat: Recompute each layer in the backward pass.
            residual_dtype: The dtype of the hidden states inside the encoder's layers, as the class takes it.
            **config_overrides: Fields of the config that hold no weights, such as `attention_window`.
        """
        source = Source(path_or_hub_id, revision)
        options = {"dtype": dtype, "implementation": implementation, "remat": remat, "residual_dtype": residual_dtype}
        return assemble(cls, read_checkpoint(cls, source, config_overrides), source.name, options, takes_arrays=True)

    @classmethod
    def built(cls, config: ModelConfig, rngs: nnx.Rngs, **options: object) -> Self:
        return cls(config, rngs=rngs, **options)  # type: ignore[call-arg]

    @classmethod
    def abstract(cls, config: ModelConfig, **options: object) -> Self:
        """With only the shapes of its weights."""
        return nnx.eval_shape(lambda: cls.built(config, nnx.Rngs(0), **options))

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Writes config.json and model.safetensors into the folder `path`, as transformers lays them out.

        An encoder that stock transformers cannot express also gets a PyTorch file, for `trust_remote_code=True`.

        Raises:
            ValueError: If the folder would not open again, as when layers were wrapped or a weight is NaN.
        """
        check_finite(arrays := named_arrays(self), "the model")
        if problem := why_unlike_its_class(self, may_have_more=self.NAMES.parts is not None):
            raise ChangedModelError(
                f"The model was changed after it was built ({problem}), so a saved copy would not open. Merge such "
                "layers back into plain ones, or save nnx.state(model) with Orbax."
            )
        if any(getattr(node, "score_mod", None) is not None for _, node in nnx.iter_graph(self)):
            logger.warning("A folder holds no code, so set the model's score_mod again after loading %s.", path)
        write_checkpoint(type(self), Path(path).expanduser(), self.stored_config(), self.NAMES.from_ours(arrays))

    def stored_config(self) -> JsonDict:
        """What config.json holds."""
        return {"architectures": [type(self).__name__], **self.config.to_dict()}

    def resize_token_embeddings(self, size: int, *, rngs: nnx.Rngs) -> None:
        """Cuts or extends the vocabulary in place. New tokens start near the old ones' mean."""
        config: Any = dataclasses.replace(self.config, vocab_size=whole_number("size", size, 1))
        for path, node in list(nnx.iter_graph(self)):
            if isinstance(node, nnx.Module) and isinstance(getattr(node, "config", None), self.CONFIG):
                node.config = config  # type: ignore[attr-defined]
            elif isinstance(node, nnx.Param) and _name(path).endswith(self.PER_TOKEN):
                old = node[...]
                noise = jax.random.normal(rngs.params(), (max(0, size - len(old)), *old.shape[1:]), old.dtype)
                node.set_value(jnp.concatenate([old[:size], old.mean(0) + config.initializer_range * noise]))


class Checkpoint(NamedTuple):
    """A model's contents, on the host."""

    config: Any  # of its family's class
    arrays: Arrays  # under canonical names
    architectures: tuple[str, ...] = ()


def read_checkpoint(kind: type[Pretrained], source: Source, overrides: Json) -> Checkpoint:
    stored = kind.CONFIG.read(source)
    config: Any = kind.CONFIG.from_dict(stored, **overrides)
    is_tied = getattr(config, "tie_word_embeddings", True)
    arrays = kind.NAMES.canonical(folder.read_arrays(source), is_tied)
    if kind.NAMES.tied is not None:
        words, output = kind.NAMES.tied
        has_head = any(kind.NAMES.part_of(name) == kind.NAMES.part_of(output) for name in arrays)
        if has_head and not is_tied and stored.get("tie_word_embeddings", True):
            arrays.setdefault(output, arrays[words])  # the caller asked to untie it
        if is_tied and output in arrays:
            logger.warning("The decoder in %s differs from the word embeddings, so they stay untied.", source.name)
            config = dataclasses.replace(config, tie_word_embeddings=False)
    checkpoint = Checkpoint(config, arrays, tuple(stored.get("architectures") or ()))
    return checkpoint if stored.get("attention_sinks") else with_new_sinks(kind, checkpoint)


def with_new_sinks(kind: type[Pretrained], checkpoint: Checkpoint) -> Checkpoint:
    """For a model that is given them only now. They start as a new model's do."""
    if not getattr(checkpoint.config, "attention_sinks", False):
        return checkpoint
    shapes = _shapes(kind.abstract(checkpoint.config))
    sinks = {name: np.zeros(shape, np.float32) for name, shape in shapes.items() if name.endswith(".attention.sinks")}
    return checkpoint._replace(arrays=kind.NAMES.from_ours(sinks) | checkpoint.arrays)


def write_checkpoint(kind: type[Pretrained], path: Path, stored: Json, arrays: Arrays) -> None:
    extra, torch_config = kind.CONFIG.EXTRA_FILES, kind.CONFIG.TORCH_CONFIG
    if carries_code := torch_config and stored["model_type"] == kind.CONFIG.MODEL_TYPE:
        family = torch_config.removesuffix("JaxConfig")
        classes = {"AutoConfig": torch_config, "AutoModel": f"{family}Model"}
        classes |= {f"AutoModel{head}": family + head for head in _TORCH_HEADS}
        stored = {**stored, "auto_map": {auto: f"{TORCH_FILE.stem}.{own}" for auto, own in classes.items()}}
    folder.write_folder(path, {key: x for key, x in stored.items() if key not in extra}, kind.NAMES.as_saved(arrays))
    for key, name in extra.items():
        write_json(path / name, stored[key])
    if carries_code:
        with replacing(path / TORCH_FILE.name) as draft:
            shutil.copyfile(TORCH_FILE, draft)


def assemble(
    kind: type[Model],
    checkpoint: Checkpoint,
    origin: str,
    options: Mapping[str, object],
    needs_head: bool = False,
    takes_arrays: bool = False,
    is_for_inference: bool = False,
) -> Model:
    """`takes_arrays` empties the checkpoint, so that the weights are never in memory twice."""
    model = kind.abstract(checkpoint.config, **options)
    weights = weights_for(model, checkpoint.arrays, origin)
    if takes_arrays:
        checkpoint.arrays.clear()
    fresh = missing_head(model, weights, origin, needs_head)
    weights |= draw_only(fresh, lambda: kind.built(checkpoint.config, nnx.Rngs(0), **options))
    return with_weights(model, weights, _simplify(model, weights) if is_for_inference else {})


def _simplify(model: Pretrained, weights: Params) -> dict[str, np.dtype]:
    """Drops the global projections that are copies, and gives the kernels that can be kept in their matmul's dtype."""
    for path, node in list(nnx.iter_graph(model)):
        if isinstance(node, SelfAttention) and node.has_global_projections:
            copies = [name for name in weights if re.fullmatch(rf"{re.escape(_name(path))}\.\w+_global\.\w+", name)]
            if all(np.array_equal(weights[name], weights[name.replace("_global.", ".")]) for name in copies):
                node.share_global_projections()
                for name in copies:
                    del weights[name]
    return {_name((*path, "kernel")): node.dtype for path, node in nnx.iter_graph(model) if type(node) is Linear}


def draw_only(names: set[str], build: Callable[[], nnx.Module]) -> Params:
    """Those of a new model's weights. Under jit, the others are never drawn."""
    return jax.jit(lambda: {name: x for name, x in named_arrays(build()).items() if name in names})() if names else {}


def weights_for(model: Pretrained, stored: Arrays, origin: str) -> Arrays:
    """In float32 and under the model's own names. A head that `stored` lacks is left out."""
    arrays = {
        name: np.asarray(x, np.float32) for name, x in model.NAMES.to_ours(stored, _shapes(model), origin).items()
    }
    check_finite(arrays, origin)
    return arrays


def read_weights(model: nnx.Module, source: Source) -> Arrays:
    """Those of a saved copy of any module, under its own names."""
    if isinstance(model, Pretrained) and (path := source.file(CONFIG)) and "architectures" in read_json(path):
        is_tied = getattr(model.config, "tie_word_embeddings", True)
        return weights_for(model, model.NAMES.canonical(folder.read_arrays(source), is_tied), source.name)
    return NameTable().to_ours(folder.read_arrays(source), _shapes(model), source.name)


def missing_head(model: Pretrained, weights: Params, origin: str, is_needed: bool) -> set[str]:
    """The parameters that must start from random values, after a warning."""
    if fresh := named_arrays(model).keys() - weights.keys():
        heads = " and ".join(sorted({model.NAMES.part_of(name) for name in fresh}))
        if is_needed:
            raise UsageError(f"{origin} has no {heads}, and a random one is of no use here. Train it first.")
        logger.warning("%s has no %s, which starts from random weights. Train it before use.", origin, heads)
    return fresh


def check_finite(arrays: Params, origin: str) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise UsageError(f"Tensor {name} in {origin} holds NaN or infinity. Use an earlier copy of the model.")


def why_unlike_its_class(model: Pretrained, may_have_more: bool = False) -> str | None:
    """Dropping the pooler is no change, as that part is optional. Opening passes over `more` heads."""
    try:
        built = model.abstract(model.config)
    except TypeError:  # a user's class, with arguments and a way of loading of its own
        return None
    own, usual = _shapes(model), _shapes(built)
    parts = {name.partition(".")[0] for name in usual}
    for name in sorted(x for x in own.keys() | usual.keys() if x.partition(".")[0] in parts or not may_have_more):
        if own.get(name) != usual.get(name) and not (name.startswith("pooler.") and not getattr(model, "pooler", 0)):
            return f"{name} is {own.get(name, 'absent')} and was {usual.get(name, 'absent')}"
    return None


def _shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in named_arrays(model).items()}


def named_arrays(model: nnx.Module) -> Params:
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(model))}


def with_arrays(model: Module, arrays: Params) -> Module:
    """A copy of `model`, which may be abstract, that holds `arrays`."""
    structure, state = nnx.split(model)
    return nnx.merge(structure, nnx.map_state(lambda path, variable: variable.replace(arrays[_name(path)]), state))


def with_copies(params: Params, copies: Mapping[str, str]) -> Params:
    return {name: params[copies.get(name, name)] for name in params}


def with_weights(model: Module, weights: Params, dtypes: Mapping[str, np.dtype] | None = None) -> Module:
    """As `with_arrays`, taking the host's arrays out of `weights`. Under `fsdp`, a device gets only its shard."""
    mesh = jax.sharding.get_abstract_mesh()

    def placed(name: str) -> jax.Array:
        array = weights.pop(name).astype((dtypes or {}).get(name, np.float32), copy=False)
        return jax.device_put(array, weight_spec(array.shape, mesh) if FSDP in mesh.auto_axes else None)

    return with_arrays(model, {name: placed(name).block_until_ready() for name in list(weights)})


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))
