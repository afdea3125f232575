"""A module's arrays by name. These names are the ones in checkpoints."""

from collections.abc import Mapping
from typing import Any, TypeVar

from flax import nnx

Module = TypeVar("Module", bound=nnx.Module)


def named_arrays(model: nnx.Module) -> dict[str, Any]:
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(model))}


def with_arrays(model: Module, arrays: Mapping[str, Any]) -> Module:
    """A copy of `model`, which may be abstract, that holds `arrays`."""
    structure, state = nnx.split(model)
    return nnx.merge(structure, nnx.map_state(lambda path, variable: variable.replace(arrays[_name(path)]), state))


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
