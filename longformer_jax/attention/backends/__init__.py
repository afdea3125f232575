"""Chooses a back end from the call and the device kind."""

import functools
import importlib
import logging
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
from jaxtyping import Array

from longformer_jax.attention.backends import chunked, recompute, reference
from longformer_jax.attention.backends import recompute as relative
from longformer_jax.attention.call import Operands, Settings, Tokens
from longformer_jax.devices.cards import Device
from longformer_jax.errors import UsageError, one_of

logger = logging.getLogger(__name__)

KERNELS = ("triton", "mosaic")
IMPLEMENTATIONS = ("reference", "chunked", *KERNELS)

WITH_GLOBAL_ROWS = ("reference", "mosaic")  # the others leave the global queries' rows to XLA

_PREFERRED = ("mosaic", "triton", "chunked")  # what None takes, best first


class Request(NamedTuple):
    """All that the choice depends on."""

    device: Device
    dtype: str
    head_dim: int
    has_bias: bool = False
    precision: str | None = None
    interpret: bool = False
    is_relative: bool = False


class UnsupportedCallError(UsageError):
    """A named back end cannot take this call, though another can."""

    reason = ""


def choose(implementation: str | None, request: Request) -> str:
    """The name of the back end that will run. A named one that cannot run is an error."""
    one_of("implementation", implementation, (None, *IMPLEMENTATIONS))
    if implementation is None:
        implementation = _best(request)
        _log_once(implementation, request.device, obstacle("triton", request))
    elif reason := obstacle(implementation, request):
        error = UnsupportedCallError(
            f"implementation={implementation!r} cannot run: {reason}. Use {_best(request)!r}, or None to choose."
        )
        error.reason = reason
        raise error
    return implementation


def backend(name: str) -> Callable[[Settings, Operands, Tokens], Array]:
    if name == "reference":
        return functools.partial(relative.through_bias, reference.attend)
    module = chunked if name == "chunked" else import_kernel(name)
    attend = functools.partial(recompute.attend, module.PASSES)
    return attend if name == "mosaic" else functools.partial(relative.through_bias, attend, compact=name == "triton")


def obstacle(name: str, request: Request) -> str | None:
    """Why a back end cannot take a call, if it cannot."""
    if name not in KERNELS:
        return None
    if reason := (_triton_obstacle if name == "triton" else _mosaic_obstacle)(request):
        return reason
    try:
        import_kernel(name)
    except ImportError as error:
        return f"this JAX lacks the Pallas back end for it ({error})"
    return None


def _triton_obstacle(request: Request) -> str | None:
    if not request.interpret and not request.device.is_ampere_or_newer:
        return _wrong_device("an NVIDIA card from Ampere on", request)
    if request.head_dim > 128:
        return f"the Triton kernels take head sizes up to 128, not {request.head_dim}"
    return _precision_obstacle(request)


def _mosaic_obstacle(request: Request) -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"the Mosaic kernels need jax 0.11.2 or newer, and so Python 3.12, and this is jax {jax.__version__}"
    if request.interpret and jax.__version_info__ < (0, 12, 1):
        return f"interpreting the Mosaic kernels needs jax 0.12.1 or newer, and this is jax {jax.__version__}"
    if not request.interpret and not request.device.is_hopper:
        return _wrong_device("a Hopper card such as the H100", request)
    if request.dtype not in ("bfloat16", "float16"):
        return f"the Mosaic kernels take bfloat16 and float16, not {request.dtype}"
    if request.head_dim not in (64, 128):
        return f"the Mosaic kernels take the head sizes 64 and 128, not {request.head_dim}"
    if request.has_bias:
        return "the Mosaic kernels take no bias"
    if request.is_relative and request.head_dim != 64:
        return f"the Mosaic kernels take relative positions at head size 64, not {request.head_dim}"
    return _precision_obstacle(request)


def _wrong_device(needed: str, request: Request) -> str:
    return f"the kernels need {needed}, or interpret=True, and the device is {request.device.kind}"


def _precision_obstacle(request: Request) -> str | None:
    if request.precision is not None and request.precision.isupper():
        return f"the kernels take the precisions default, high and highest, not the algorithm {request.precision}"
    return None


def _best(request: Request) -> str:
    names = _PREFERRED[1:] if request.interpret else _PREFERRED  # Mosaic's interpreter is far slower than Triton's
    return next(name for name in names if obstacle(name, request) is None)


def import_kernel(name: str) -> ModuleType:
    # Imported on demand, so that a JAX without this Pallas back end still has the others.
    return importlib.import_module(f"{__name__}.{name}")


@functools.cache
def _log_once(name: str, device: Device, obstacle: str | None) -> None:
    if name != "chunked" or device.is_cpu:
        logger.info("Banded attention uses the %s back end on %s.", name, device.kind)
    else:
        logger.warning("Banded attention uses the slower %s back end: %s.", name, obstacle)
