"""What the processes of a `jax.distributed` run tell each other. In a single process, nothing here touches a device.

Every process must make the same calls in the same order.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from longformer_jax.errors import UsageError

_USUAL_BYTES = 1024  # messages are padded, so that few shapes are compiled

Value = TypeVar("Value")


def count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_first() -> bool:
    """The first process writes the logs and the model."""
    return count() == 1 or jax.process_index() == 0


def all_gather(value: Value) -> list[Value]:
    """Each process's value, which JSON must be able to hold."""
    if count() == 1:
        return [value]
    message = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    padded = message.ljust(-(-longest // _USUAL_BYTES) * _USUAL_BYTES)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A block that fails on one process fails on all, instead of leaving them waiting. It must exchange nothing."""
    try:
        yield
    except (UsageError, OSError) as error:
        all_gather(str(error))
        raise
    for number, message in enumerate(all_gather(None)):
        if message is not None:
            raise UsageError(f"In process {number}: {message}")


def start_maximum(mesh: Mesh, value: int) -> Callable[[], int]:
    """The highest of every process's value, to be read later, so that asking does not leave the devices idle."""
    if count() == 1:
        return lambda: value
    spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    values = jax.make_array_from_callback((mesh.size,), spread, lambda _: np.array([value], np.int32))
    return jnp.max(values).item
