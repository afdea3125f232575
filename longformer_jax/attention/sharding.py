"""Runs a back end on each device's own rows. Left to itself, XLA would gather a kernel's inputs."""

import math
from collections.abc import Callable

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array

from longformer_jax.attention.call import Operands, TokenArrays

_BATCH_AXES = ("data", "fsdp")
_SEQUENCE_AXIS = "sequence"


def over_mesh(function: Callable[[Operands, TokenArrays], Array], operands: Operands, arrays: TokenArrays) -> Array:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = jax.typeof(operands.query).sharding.mesh
    # The axes that we know, and explicit ones, since the back ends' gathers name no output sharding.
    axes = {
        name
        for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True)
        if kind == AxisType.Explicit or (kind == AxisType.Auto and name in (*_BATCH_AXES, _SEQUENCE_AXIS))
    }
    if not axes:
        return function(operands, arrays)

    batch = len(operands.query)
    splitting = [name for name in _BATCH_AXES if name in axes]
    while batch % math.prod(mesh.shape[name] for name in splitting):
        splitting.pop()

    def spec(array: Array, names: list[str]) -> PartitionSpec:
        return PartitionSpec(tuple(names)) if names and array.shape[:1] == (batch,) else PartitionSpec()

    arguments = (operands, arrays)
    if mesh.explicit_axes:
        explicit = [name for name in splitting if name in mesh.explicit_axes]
        arguments = jax.tree.map(lambda x: jax.sharding.reshard(x, NamedSharding(mesh, spec(x, explicit))), arguments)
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=jax.tree.map(lambda x: spec(x, splitting), arguments),
        out_specs=spec(operands.query, splitting),
        axis_names=axes,
        check_vma=False,
    )(*arguments)
