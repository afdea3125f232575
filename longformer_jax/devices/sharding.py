"""How arrays lie on a mesh: rows over `data` and `fsdp`, tokens over `sequence`, and weights over `fsdp`."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PyTree

from longformer_jax.errors import UsageError

SEQUENCE = "sequence"  # the mesh axis


Shaped = np.ndarray | jax.Array | jax.ShapeDtypeStruct

DATA, FSDP = ROW_AXES = ("data", "fsdp")
AXES = (*ROW_AXES, SEQUENCE)

# An array's leading axes, for `over_mesh`: "r" runs over the rows, "t" over the tokens and "." over neither.
BY_TOKEN, BY_ROW, SHARED = "rt", "r", ""


class SequenceShard(NamedTuple):
    """With one part it is the whole sequence, and nothing is exchanged. Arrays are [batch, size, ...]."""

    length: int  # of the whole sequence
    parts: int = 1

    @property
    def size(self) -> int:
        """The last shards may reach past the sequence's end."""
        return -(-self.length // self.parts)

    @property
    def start(self) -> Array | int:
        return 0 if self.parts == 1 else lax.axis_index(SEQUENCE) * self.size

    def positions(self) -> Int[Array, " size"]:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    def sum(self, array: Array) -> Array:
        return array if self.parts == 1 else lax.psum(array, SEQUENCE)

    def max(self, array: Array) -> Array:
        return array if self.parts == 1 else lax.pmax(array, SEQUENCE)

    def cumulative_sum(self, array: Int[Array, "batch size"]) -> Int[Array, "batch size"]:
        sums = jnp.cumsum(array, axis=1)
        if self.parts == 1:
            return sums
        totals = lax.all_gather(sums[:, -1], SEQUENCE, axis=1)
        return sums + totals.sum(axis=1, keepdims=True, where=jnp.arange(self.parts) < lax.axis_index(SEQUENCE))

    def read_rows(self, array: Array, positions: Int[Array, "batch globals"]) -> Array:
        """Every device gets them all. A position outside the sequence gives zeros."""
        return self.sum(read_rows(array, positions - self.start))

    def write_rows(self, array: Array, positions: Int[Array, "batch globals"], values: Array) -> Array:
        return write_rows(array, positions - self.start, values)

    def with_halo(self, array: Array, before: int, after: int) -> Array:
        """Adds the neighbours' tokens on both sides, and zeros where the sequence has no more shards."""

        def passed(piece: Array, hops: int) -> Array:
            pairs = [(part, part + hops) for part in range(self.parts) if 0 <= part + hops < self.parts]
            return lax.ppermute(piece, SEQUENCE, pairs)

        left = [passed(array[:, -count:], hops) for hops, count in enumerate(range(before, 0, -self.size), 1)]
        right = [passed(array[:, :count], -hops) for hops, count in enumerate(range(after, 0, -self.size), 1)]
        return jnp.concatenate([*reversed(left), array, *right], axis=1)


def sequence_parts(array: Array) -> int:
    """Over how many devices the tokens of this [batch, length, ...] array are split."""
    mesh = _mesh_of(array)
    parts = mesh.shape[SEQUENCE] if SEQUENCE in _our_axes(mesh) else 1
    return parts if array.shape[1] >= parts else 1


def over_mesh(
    function: Callable[..., PyTree],
    arguments: tuple[PyTree, ...],
    layouts: tuple[PyTree, ...],
    result: str,
    whole: bool = False,
) -> PyTree:
    """Calls `function(shard, *arguments)` on each device's own rows and tokens. It must be under `jit`.

    Left to itself, XLA would gather a kernel's inputs. The first array in `arguments` is [batch, length, ...], and
    `layouts` has one for each array or tree of arrays. An axis of size 1 is shared. `whole` splits the rows only.
    """
    first = jax.tree.leaves(arguments)[0]
    mesh, (batch, length) = _mesh_of(first), first.shape[:2]
    shard = SequenceShard(length, 1 if whole else sequence_parts(first))
    # Explicit axes of the user's count too, since the back ends' gathers name no output sharding.
    if not (axes := {*_our_axes(mesh), *mesh.explicit_axes}):
        return function(shard, *arguments)
    names = {"r": _row_axes(mesh, batch), "t": (SEQUENCE,) * (shard.parts > 1), ".": ()}

    def spec(layout: str, shape: tuple[int, ...], among: Iterable[str] = axes) -> PartitionSpec:
        split = (names[role] * (size > 1) for role, size in zip(layout, shape, strict=False))
        return PartitionSpec(*(tuple(name for name in own if name in among) or None for own in split))

    def prepared(layout: str, array: Array) -> Array:
        if (extra := shard.size * shard.parts - length) and "t" in layout and array.shape[layout.index("t")] > 1:
            array = jnp.pad(array, [(0, extra * (role == "t")) for role in layout.ljust(array.ndim)])
        if not mesh.explicit_axes:
            return array
        return jax.sharding.reshard(array, NamedSharding(mesh, spec(layout, array.shape, mesh.explicit_axes)))

    layouts = jax.tree.map(lambda layout, tree: jax.tree.map(lambda _: layout, tree), layouts, arguments)
    out = jax.shard_map(
        lambda *own: function(shard, *own),
        mesh=mesh,
        in_specs=jax.tree.map(lambda layout, array: spec(layout, array.shape), layouts, arguments),
        out_specs=spec(result, first.shape),
        axis_names=axes,
        check_vma=False,
    )(*jax.tree.map(prepared, layouts, arguments))
    if result != BY_TOKEN or length % shard.parts == 0:
        return out
    if SEQUENCE in mesh.explicit_axes:  # which cannot split an array unevenly
        out = jax.sharding.reshard(out, NamedSharding(mesh, spec(BY_ROW, first.shape, mesh.explicit_axes)))
    return jax.tree.map(lambda x: x[:, :length], out)


@jax.jit
def running_count(mask: Array) -> Array:
    """How many of a row's entries up to and with each are true. XLA would gather the row for that."""
    return over_mesh(SequenceShard.cumulative_sum, (mask.astype(jnp.int32),), (BY_TOKEN,), BY_TOKEN)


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


def weight_spec(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> PartitionSpec:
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


def read_rows(array: Array, indices: Int[Array, "batch globals"], axis: int = 1) -> Array:
    """As [batch, globals, ...], whichever `axis` has the tokens. An index outside the array gives zeros."""
    rows = array.at[_places(array, indices, axis)].get(mode="fill", fill_value=0, unique_indices=True)
    return lax.optimization_barrier(rows)


def write_rows(array: Array, indices: Int[Array, "batch globals"], values: Array, axis: int = 1) -> Array:
    """In place, if nothing else reads `array`.

    The barrier keeps what computes the rows out of the scatter. Fused into it, one row's softmax took longer on an H200
    than the whole band.
    """
    values = lax.optimization_barrier(values.astype(array.dtype))
    return array.at[_places(array, indices, axis)].set(values, mode="drop", unique_indices=True)


def _places(array: Array, indices: Array, axis: int) -> tuple[Array | slice, ...]:
    # Each unused entry gets its own index past the end: distinct indices keep the scatters free of atomics.
    length = array.shape[axis]
    tokens = jnp.where((indices >= 0) & (indices < length), indices, length + jnp.arange(indices.shape[1]))
    return jnp.arange(len(array))[:, None], *[slice(None)] * (axis - 1), tokens
