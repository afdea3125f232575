"""Chooses a back end from the call and the device kind."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from types import ModuleType

from jaxtyping import Array

from longformer_jax.attention import chunked, recompute, reference
from longformer_jax.attention.call import Operands, Settings, Tokens
from longformer_jax.attention.device import Device
from longformer_jax.errors import UsageError, one_of

IMPLEMENTATIONS = ("reference", "chunked", "triton", "mosaic")

logger = logging.getLogger(__name__)


def choose(
    implementation: str | None, device: Device, head_dim: int, interpret: bool = False, precision: str | None = None
) -> str:
    """The name of the back end that will run. A named one that cannot run is an error."""
    one_of("implementation", implementation, (None, *IMPLEMENTATIONS))
    if implementation is None:
        obstacle = _obstacle("triton", device, head_dim, interpret, precision)
        implementation = "chunked" if obstacle else "triton"
        _log_once(implementation, device, obstacle)
    elif obstacle := _obstacle(implementation, device, head_dim, interpret, precision):
        raise UsageError(f"implementation={implementation!r} cannot run: {obstacle}. Use 'chunked', or None to choose.")
    return implementation


def backend(name: str) -> Callable[[Settings, Operands, Tokens], Array]:
    if name == "reference":
        return reference.attend
    module = chunked if name == "chunked" else _import_kernel(name)
    return functools.partial(recompute.attend, module.PASSES)


def _obstacle(name: str, device: Device, head_dim: int, interpret: bool, precision: str | None) -> str | None:
    if name in ("reference", "chunked"):
        return None
    if importlib.util.find_spec(f"longformer_jax.attention.{name}") is None:
        return "this release has no such kernel"
    if not interpret and not device.is_ampere_or_newer:
        return f"the kernels need an NVIDIA card from Ampere on, or interpret=True, and the device is {device.kind}"
    try:
        return _import_kernel(name).obstacle(head_dim, precision)
    except ImportError as error:
        return f"this JAX lacks the Pallas back end for it ({error})"


def _import_kernel(name: str) -> ModuleType:
    # Imported on demand, so that a JAX without this Pallas back end still has the others.
    return importlib.import_module(f"longformer_jax.attention.{name}")


@functools.cache
def _log_once(name: str, device: Device, obstacle: str | None) -> None:
    if obstacle is None or device.is_cpu:
        logger.info("Banded attention uses the %s back end on %s.", name, device.kind)
    else:
        logger.warning("Banded attention uses the slower %s back end: %s.", name, obstacle)
