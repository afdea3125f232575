"""A module's arrays by name. These names are the ones in checkpoints."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from longformer_jax.attention.sharding import FSDP, weight_spec

Module = TypeVar("Module", bound=nnx.Module)


def named_arrays(model: nnx.Module) -> dict[str, Any]:
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(model))}


def with_arrays(model: Module, arrays: Mapping[str, Any]) -> Module:
    """A copy of `model`, which may be abstract, that holds `arrays`."""
    structure, state = nnx.split(model)
    return nnx.merge(structure, nnx.map_state(lambda path, variable: variable.replace(arrays[_name(path)]), state))


def with_weights(model: Module, weights: Mapping[str, Any]) -> Module:
    """As `with_arrays`, from the host's arrays. Under a mesh with `fsdp`, no device gets more than its shard."""
    mesh = jax.sharding.get_abstract_mesh()
    if FSDP not in mesh.auto_axes:
        return with_arrays(model, {name: jnp.asarray(x, jnp.float32) for name, x in weights.items()})
    specs = {name: weight_spec(x.shape, mesh) for name, x in weights.items()}
    return with_arrays(model, {name: jax.device_put(x.astype("float32"), specs[name]) for name, x in weights.items()})


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
