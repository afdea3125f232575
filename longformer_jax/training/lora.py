"""Which parameters a run trains: those that `freeze` leaves, or LoRA's factors (Hu et al., 2021) and the head."""

import fnmatch
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from flax import nnx

from longformer_jax.errors import UsageError
from longformer_jax.files import JsonDict
from longformer_jax.layers.dense import Linear, LoRALinear
from longformer_jax.models.heads import EncoderWithHead
from longformer_jax.models.pretrained import Params, Pretrained, named_arrays, with_arrays
from longformer_jax.tasks.task import Task
from longformer_jax.weights import adapters
from longformer_jax.weights.folder import Arrays
from longformer_jax.weights.names import NameTable

_A, _B, _KERNEL = ".lora_a", ".lora_b", ".kernel"
_FOLDED = ("key_global", "value_global")  # attention moves these matrices to the few global queries' side


class Adaptation:
    """A run's parameters are the model's, and beside each adapted `X.kernel` the factors `X.lora_a` and `X.lora_b`.

    Attributes:
        shapes: Of all those.
        trainable: The names that get gradients.
        frozen: Those that the run stores once, in its base model. Empty without `lora.rank` and `freeze`.
    """

    def __init__(self, task: Task, model: nnx.Module) -> None:
        config, own = task.config, named_arrays(model)
        self.model, self.rank, self.copies = model, config.lora.rank, task.copied_parameters()
        self.alpha = self.rank and (config.lora.alpha or 2 * self.rank)
        self.names = model.NAMES if isinstance(model, Pretrained) else NameTable()
        held = self._matching("freeze", config.freeze, own) if config.freeze else set()
        free = [name for name in own if task.is_trainable(name) and name not in held]

        self.targets: list[str] = []
        if self.rank:
            heads = _head_parameters(model)
            dense = [name for name, x in own.items() if name.endswith(_KERNEL) and x.ndim == 2 and name not in heads]
            usual = {name for name in dense if not {"lm_head", "pooler"} & {*name.split(".")}}
            chosen = self._matching("lora.targets", config.lora.targets, dense) if config.lora.targets else usual
            self.targets = [name.removesuffix(_KERNEL) for name in free if name in chosen]
            if not self.targets:
                raise UsageError("LoRA has no dense layer to adapt: all are frozen. Check lora.targets and freeze.")
            free = [name for name in free if name in heads]
        factors = {}
        for target in self.targets:
            inputs, outputs = own[target + _KERNEL].shape
            if self.rank > max(inputs, outputs):
                raise UsageError(f"lora.rank is {self.rank}, and {target} is only {inputs} x {outputs}. Lower it.")
            factors[target + _A] = jax.ShapeDtypeStruct((inputs, self.rank), jnp.float32)
            factors[target + _B] = jax.ShapeDtypeStruct((self.rank, outputs), jnp.float32)
        self.shapes, self.trainable = own | factors, [*free, *factors]
        if held and not self.trainable:
            raise UsageError("freeze matches every parameter, so nothing is left to train. Take a pattern out.")
        self.frozen = own.keys() - free if self.rank or held else set()

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.rank else 0.0

    def first_factors(self, seed: int) -> Arrays:
        """As in PEFT. B is zero, so the model starts unchanged."""
        random, factors = np.random.default_rng([seed, 0, 0, 3]), {}
        for target in self.targets:
            shape = self.shapes[target + _A].shape
            factors[target + _A] = (random.uniform(-1, 1, shape) / shape[0] ** 0.5).astype(np.float32)
            factors[target + _B] = np.zeros(self.shapes[target + _B].shape, np.float32)
        return factors

    def stored(self, params: Params) -> Params:
        """What a checkpoint holds."""
        return {name: array for name, array in params.items() if name not in self.frozen}

    def training_model(self, params: Params) -> nnx.Module:
        """Our dense layers apply the factors to their input, so that no kernel's gradient is ever worked out."""
        model, merging = with_arrays(self.model, params), {x.removesuffix(_KERNEL) for x in self.copies.values()}
        layers: Any = {".".join(map(str, path)): x for path, x in nnx.iter_graph(model)} if self.targets else {}
        for name in self.targets:
            layer, a, b = layers[name], params[name + _A], params[name + _B] * self.scale
            if type(layer) is Linear and not name.endswith(_FOLDED) and name not in merging:
                LoRALinear.adapt(layer, a, b)
            else:
                kernel = layers[name + _KERNEL]
                kernel.set_value(kernel[...] + a @ b)
        return model

    def unmerged(self, whole: Arrays, base: Arrays) -> Arrays:
        """What a checkpoint would hold of a merged model. A change has the factors' rank, so its SVD gives them."""
        params = dict(whole)
        for target in self.targets:
            left, sizes, right = np.linalg.svd(whole[target + _KERNEL] - base[target + _KERNEL], full_matrices=False)
            spare = max(0, self.rank - len(sizes))
            params[target + _A] = np.pad((left * sizes / self.scale)[:, : self.rank], ((0, 0), (0, spare)))
            params[target + _B] = np.pad(right[: self.rank], ((0, spare), (0, 0)))
        return self.stored(params)

    def as_peft(self, params: Arrays, base: str) -> tuple[JsonDict, Arrays]:
        """The adapter's config and tensors, under transformers' names."""
        names, heads = self.names, _head_parameters(self.model)
        saved = {name: names.saved_name(name) for name in self.shapes}
        joined: dict[str, list[str]] = {}
        for name in sorted((x for x in saved if x.endswith(_KERNEL)), key=names.place_in_joined):
            joined.setdefault(saved[name].rpartition(".")[0], []).append(name)
        factors = {}
        for module, kernels in joined.items():
            owners = [self.copies.get(name, name).removesuffix(_KERNEL) for name in kernels]
            if any(owner in self.targets for owner in owners):
                inputs, outputs = self.shapes[kernels[0]].shape
                a = [params.get(x + _A, np.zeros((inputs, self.rank), np.float32)).T for x in owners]
                b = [params.get(x + _B, np.zeros((self.rank, outputs), np.float32)).T for x in owners]
                factors[module] = np.concatenate(a), scipy.linalg.block_diag(*b)
        whole = {saved[name]: next(iter(names.from_ours({name: params[name]}).values())) for name in heads}
        return adapters.laid_out(factors, whole, self.rank, self.alpha, base, type(self.model).__name__)

    def _matching(self, key: str, patterns: Iterable[str], names: Iterable[str]) -> set[str]:
        """A pattern stands for whole parts of a dotted name, ours or transformers'."""
        spellings = {name: (name, self.names.saved_name(name)) for name in names}
        matched = set()
        for pattern in patterns:
            wide = f"*.{pattern.strip('.')}.*"
            own = {x for x, both in spellings.items() if any(fnmatch.fnmatchcase(f".{y}.", wide) for y in both)}
            if not own:
                parts = dict.fromkeys(part for x in spellings for part in x.split(".") if not part.isdigit())
                raise UsageError(f"{key} has {pattern!r}, which matches nothing. Names are made of {', '.join(parts)}.")
            matched |= own
        return matched


def merged(params: Params, scale: float) -> Params:
    """The model's own parameters in float32, with any factors' products added."""
    own = {name: x.astype("float32") if x.dtype == jnp.bfloat16 else x for name, x in params.items()}
    with jax.default_matmul_precision("highest"):
        for target in [name.removesuffix(_A) for name in params if name.endswith(_A) and scale]:
            own[target + _KERNEL] = own[target + _KERNEL] + scale * (own.pop(target + _A) @ own.pop(target + _B))
    return own


def _head_parameters(model: nnx.Module) -> set[str]:
    """What LoRA trains whole: a task's head, and all that a user's module has around our models."""
    inner = {".".join(map(str, (*path, ""))): x for path, x in nnx.iter_graph(model) if isinstance(x, Pretrained)}
    heads = set()
    for name in named_arrays(model) if inner else ():
        if (start := min((x for x in inner if name.startswith(x)), key=len, default=None)) is not None:
            owner, own = inner[start], name.removeprefix(start)
            pools = isinstance(owner, EncoderWithHead) and owner.NAMES.part_of(own) == "pooler"
            if own.startswith("lm_head.") or not (pools or owner.NAMES.is_head(own)):
                continue
        heads.add(name)
    return heads
