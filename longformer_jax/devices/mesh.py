"""A run's mesh of devices, and moving arrays onto it and off it."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from longformer_jax.devices import processes
from longformer_jax.devices.sharding import AXES, DATA, FSDP, SEQUENCE, Shaped, weight_spec
from longformer_jax.errors import UsageError
from longformer_jax.files import Json


def arrange(devices: Sequence[jax.Device], fsdp: int = 1, sequence: int = 1) -> Mesh:
    """Neighbouring devices hold neighbouring shards, since they talk in every layer."""
    return Mesh(np.array(devices).reshape(-1, fsdp, sequence), AXES, axis_types=(AxisType.Auto,) * len(AXES))


def run_mesh(sizes: Json) -> Mesh:
    """From `config.mesh`. A single process may leave devices unused."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    group = sizes[FSDP] * sizes[SEQUENCE]
    wanted = group * (sizes[DATA] or -(-len(devices) // group))
    if wanted > len(devices) or (wanted < len(devices) and processes.count() > 1):
        product = " x ".join(f"mesh.{name} ({sizes[name]})" for name in AXES if sizes[name] is not None)
        relation = "be" if sizes[DATA] else "divide"
        raise UsageError(f"{product} must {relation} the number of devices, which is {len(devices)}. Change the mesh.")
    return arrange(devices[:wanted], sizes[FSDP], sizes[SEQUENCE])


def evaluation_mesh(mesh: Mesh) -> Mesh:
    """As much of the mesh's `sequence` and `fsdp` as this process has. A task's evaluation then knows no others."""
    devices = mesh.local_devices
    sequence = math.gcd(len(devices), mesh.shape[SEQUENCE])
    fsdp = math.gcd(len(devices) // sequence, mesh.shape[FSDP])
    return arrange(devices[: fsdp * sequence], fsdp, sequence)


def weight_sharding(array: Shaped, mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, weight_spec(array.shape, mesh))


def place(array: np.ndarray | jax.Array, sharding: NamedSharding) -> jax.Array:
    """Every process has the whole array, or its part of a global one. Each device is sent only its own shard."""
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def local_copy(array: jax.Array, mesh: Mesh | None) -> jax.Array:
    """On a mesh of this process's devices, or with None on its first. Every process must call it."""
    if not array.is_fully_addressable and not array.is_fully_replicated:
        assert isinstance(array.sharding, NamedSharding)
        array = jax.jit(_unchanged, out_shardings=array.sharding.update(spec=PartitionSpec()))(array)
    if array.is_fully_replicated:
        array = array.addressable_data(0)
    return jax.device_put(array, jax.local_devices()[0] if mesh is None else weight_sharding(array, mesh))


def _unchanged(array: jax.Array) -> jax.Array:
    return array
