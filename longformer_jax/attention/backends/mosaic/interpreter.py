"""Runs a kernel in Pallas's interpreter from inside any program. It reaches into JAX's private modules."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike
from jaxlib import xla_client
from jaxtyping import Array, PyTree

from longformer_jax.errors import UsageError

_WORKERS = 8  # more than a kernel has threads
_one_at_a_time = threading.Lock()  # the interpreter's state is global


def interpreted(kernel: Callable[..., object], shapes: Sequence[object], arrays: Sequence[Array]) -> PyTree:
    """The interpreter has side effects, which `checkpoint`, `vmap` and `shard_map` refuse. A callback hides them."""
    # It runs programs from inside this one, and XLA may have no more threads than devices.
    if jax.sharding.get_abstract_mesh().size >= max(2, jax.local_device_count()):
        raise UsageError("Interpreting the Mosaic kernels can hang on a mesh of all devices. Leave one device out.")
    private = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call")
    compiled = jax.jit(kernel)

    def on_the_host(*arrays: ArrayLike) -> list[np.ndarray]:
        run_thread = functools.partial(_run_thread, threading.Lock())
        with (
            _one_at_a_time,
            jax.enable_x64(False),  # as in the interpreter's own threads; this may run in the caller's
            jax.no_tracing(False),
            mock.patch.object(private.thread_map, "_run_jaxpr", run_thread),
            mock.patch("jax._src.callback.io_callback_impl", _call_back),
        ):
            private.reset_gpu_interpret_mode_state()  # an earlier kernel may have failed
            results = [np.asarray(result) for result in compiled(*map(np.asarray, arrays))]
            jax.effects_barrier()
            return results

    return jax.pure_callback(on_the_host, shapes, *arrays, vmap_method="sequential")


def _call_back(*arrays: np.ndarray, callback: Callable[..., Sequence[object]], **_: object) -> list[ArrayLike]:
    """It makes thousands of callbacks, and JAX would spend most of the time putting their scalars on a device."""
    results = callback(*(int(x) if x.shape == () and x.dtype == np.int32 else np.array(x) for x in arrays))
    return [np.int32(x) if isinstance(x, int) else np.asarray(x) for x in results]


def _run_thread(compiling: contextlib.AbstractContextManager[object], jaxpr: Jaxpr, *arguments: object) -> None:
    """A thread that waits at a barrier holds one of XLA's workers, and the usual client has only one for each core."""
    arguments = jax.tree.map(np.asarray, arguments)
    with compiling, jax.default_device(_spare_device()):
        program = _evaluate.lower(jaxpr, *arguments).compile()
    program(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(jaxpr: Jaxpr, constants: object, *arguments: object) -> None:
    jax.core.eval_jaxpr(jaxpr, constants, *arguments)


@functools.cache
def _spare_device() -> jax.Device:
    client: Any = xla_client.make_cpu_client(num_devices=_WORKERS)
    return client.devices()[0]
