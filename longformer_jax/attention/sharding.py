"""How arrays lie on a mesh: rows over `data` and `fsdp`, tokens over `sequence`, and weights over `fsdp`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array

from longformer_jax.attention.stretch import SEQUENCE, Stretch
from longformer_jax.errors import UsageError

DATA, FSDP = ROW_AXES = ("data", "fsdp")
AXES = (*ROW_AXES, SEQUENCE)

# An array's leading axes, for `over_mesh`: "r" runs over the rows, "t" over the tokens and "." over neither.
BY_TOKEN, BY_ROW, SHARED = "rt", "r", ""


def sequence_parts(array: Array) -> int:
    """Over how many devices the tokens of this [batch, length, ...] array are split."""
    mesh = _mesh_of(array)
    parts = mesh.shape[SEQUENCE] if SEQUENCE in _our_axes(mesh) else 1
    return parts if array.shape[1] >= parts else 1


def over_mesh(
    function: Callable[..., Any], arguments: tuple[Any, ...], layouts: tuple[Any, ...], result: str, whole: bool = False
) -> Any:
    """Calls `function(stretch, *arguments)` on each device's own rows and tokens. It must be under `jit`.

    Left to itself, XLA would gather a kernel's inputs. The first array in `arguments` is [batch, length, ...], and
    `layouts` has one for each array or tree of arrays. An axis of size 1 is shared. `whole` splits the rows only.
    """
    first = jax.tree.leaves(arguments)[0]
    mesh, (batch, length) = _mesh_of(first), first.shape[:2]
    stretch = Stretch(length, 1 if whole else sequence_parts(first))
    # Explicit axes of the user's count too, since the back ends' gathers name no output sharding.
    if not (axes := {*_our_axes(mesh), *mesh.explicit_axes}):
        return function(stretch, *arguments)
    names = {"r": _row_axes(mesh, batch), "t": (SEQUENCE,) * (stretch.parts > 1), ".": ()}

    def spec(layout: str, shape: tuple[int, ...], among: Any = axes) -> PartitionSpec:
        split = (names[role] * (size > 1) for role, size in zip(layout, shape, strict=False))
        return PartitionSpec(*(tuple(name for name in own if name in among) or None for own in split))

    def prepared(layout: str, array: Array) -> Array:
        if (extra := stretch.size * stretch.parts - length) and "t" in layout and array.shape[layout.index("t")] > 1:
            array = jnp.pad(array, [(0, extra * (role == "t")) for role in layout.ljust(array.ndim)])
        if not mesh.explicit_axes:
            return array
        return jax.sharding.reshard(array, NamedSharding(mesh, spec(layout, array.shape, mesh.explicit_axes)))

    layouts = jax.tree.map(lambda layout, tree: jax.tree.map(lambda _: layout, tree), layouts, arguments)
    out = jax.shard_map(
        lambda *own: function(stretch, *own),
        mesh=mesh,
        in_specs=jax.tree.map(lambda layout, array: spec(layout, array.shape), layouts, arguments),
        out_specs=spec(result, first.shape),
        axis_names=axes,
        check_vma=False,
    )(*jax.tree.map(prepared, layouts, arguments))
    if result != BY_TOKEN or length % stretch.parts == 0:
        return out
    if SEQUENCE in mesh.explicit_axes:  # which cannot split an array unevenly
        out = jax.sharding.reshard(out, NamedSharding(mesh, spec(BY_ROW, out.shape, mesh.explicit_axes)))
    return out[:, :length]


@jax.jit
def running_count(mask: Array) -> Array:
    """How many of a row's entries up to and with each are true. XLA would gather the row for that."""
    return over_mesh(Stretch.cumulative_sum, (mask.astype(jnp.int32),), (BY_TOKEN,), BY_TOKEN)


def by_token(array: Array) -> Array:
    """Holds a [batch, length, ...] array to its devices, so that XLA moves weights instead of activations."""
    mesh = _mesh_of(array)
    rows = tuple(name for name in _row_axes(mesh, len(array)) if name in mesh.auto_axes)
    tokens = SEQUENCE if sequence_parts(array) > 1 and SEQUENCE in mesh.auto_axes else None
    if tokens is None and all(mesh.shape[name] == 1 for name in rows):
        return array
    return _constrain(array, NamedSharding(mesh, PartitionSpec(rows or None, tokens)))


def require_automatic_axes(array: Array) -> None:
    """`jax.make_mesh` makes explicit axes by default, under which an encoder's gathers would fail obscurely."""
    mesh = _mesh_of(array)
    for name in mesh.explicit_axes:
        if name in AXES and mesh.shape[name] > 1:
            raise UsageError(
                f"The mesh's axis {name!r} is explicit, and this model shards itself. "
                f"Make the mesh with axis_types=(jax.sharding.AxisType.Auto,) * {len(mesh.axis_names)}."
            )


def gathered(weight: Array) -> Array:
    """A weight that may be stored in shards, whole on each device for one use."""
    mesh = _mesh_of(weight)
    is_split = FSDP in mesh.auto_axes and mesh.shape[FSDP] > 1
    return _constrain(weight, NamedSharding(mesh, PartitionSpec())) if is_split else weight


def weight_spec(shape: tuple[int, ...], mesh: Any) -> PartitionSpec:
    """A matrix is stored split along its longest axis that `fsdp` divides. Vectors are too small to matter."""
    parts = mesh.shape.get(FSDP, 1)
    divisible = [axis for axis, size in enumerate(shape) if size % parts == 0]
    if parts == 1 or len(shape) < 2 or not divisible:
        return PartitionSpec()
    return PartitionSpec(*(None,) * max(divisible, key=shape.__getitem__), FSDP)


# Only inside a program may an array be split unevenly.
_constrain = jax.jit(lax.with_sharding_constraint, static_argnums=1)


def _mesh_of(array: Array) -> AbstractMesh:
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(array).sharding.mesh if mesh.empty else mesh


def _our_axes(mesh: AbstractMesh) -> list[str]:
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    return [name for name in AXES if kinds.get(name, AxisType.Manual) != AxisType.Manual]


def _row_axes(mesh: AbstractMesh, batch: int) -> tuple[str, ...]:
    """An axis that does not divide the batch is left out."""
    names = [name for name in _our_axes(mesh) if name in ROW_AXES]
    while batch % math.prod(mesh.shape[name] for name in names):
        names.pop()
    return tuple(names)
