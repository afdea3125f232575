"""The table of back ends, and the choice of one for a call."""

import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Literal, NamedTuple

import jax

from longformer_jax.attention.backends import recompute
from longformer_jax.attention.call import Attended, CallKind, Operands, Settings, Tokens
from longformer_jax.attention.score_mod.tracing import Scoring
from longformer_jax.attention.selfcheck import gate
from longformer_jax.devices.cards import Device
from longformer_jax.errors import UsageError, one_of

logger = logging.getLogger(__name__)


class Request(NamedTuple):
    """All that the choice depends on."""

    device: Device
    dtype: str
    head_dim: int
    has_bias: bool = False
    precision: str | None = None
    interpret: bool = False
    is_relative: bool = False
    features: tuple[str, ...] = ()  # as in `CallKind`
    scoring: Scoring | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend:
    """One way to compute the op.

    Attributes:
        module: Has `PASSES`, or else an `attend` that JAX differentiates. It is imported on demand, so that a JAX
            without one Pallas back end still has the others.
        devices: Those that `runs_on` accepts, in words.
        refusal: Why it cannot take a call on such a device, if it cannot.
        is_kernel: Whether it must pass a trial on a device before it is used there.
        interprets_quickly: Whether `implementation=None` may choose it for the interpreter.
        trims: Whether the op first drops the slots that no query can use, and makes the scale positive.
        relative_as: How it takes relative positions. A compact bias has the query's dtype and spare columns.
        has_global_rows: Whether it computes the global queries' rows. The others leave those to XLA.
        has_projected_rows: Whether its module has `attend_rows`, for global queries with projections of their own.
    """

    name: str
    module: str
    devices: str = "any device"
    runs_on: Callable[[Device], bool] = lambda _: True
    refusal: Callable[[Request], str | None] = lambda _: None
    is_kernel: bool = False
    interprets_quickly: bool = True
    trims: bool = True
    relative_as: Literal["distances", "bias", "compact bias"] = "bias"
    has_global_rows: bool = False
    has_projected_rows: bool = False

    def imported(self) -> ModuleType:
        return importlib.import_module(self.module)

    def attend(self, settings: Settings, operands: Operands, tokens: Tokens) -> Attended:
        module = self.imported()
        attend = functools.partial(recompute.attend, module.PASSES) if hasattr(module, "PASSES") else module.attend
        if self.relative_as == "distances":
            return attend(settings, operands, tokens)
        return recompute.through_bias(attend, settings, operands, tokens, compact=self.relative_as == "compact bias")

    def obstacle(self, request: Request) -> str | None:
        """Why it cannot take a call, if it cannot."""
        if not request.interpret and not self.runs_on(request.device):
            return f"the kernels need {self.devices}, or interpret=True, and the device is {request.device.kind}"
        if reason := self.refusal(request):
            return reason
        try:
            self.imported()
        except ImportError as error:
            return f"this JAX lacks the Pallas back end for it ({error})"
        return None

    def failure(self, request: Request) -> str | None:
        """Why it is not trusted with a call that it takes. The first time, this waits for a trial."""
        if not self.is_kernel or request.interpret or not request.device.is_present:
            return None
        kind = CallKind(self.name, request.dtype, request.head_dim, request.features)
        return gate.failure(kind, request.device, request.scoring and request.scoring.sample)


def _triton_refusal(request: Request) -> str | None:
    if request.head_dim > 128:
        return f"the Triton kernels take head sizes up to 128, not {request.head_dim}"
    return _kernel_refusal(request)


def _mosaic_refusal(request: Request) -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"the Mosaic kernels need jax 0.11.2 or newer, and so Python 3.12, and this is jax {jax.__version__}"
    if request.interpret and jax.__version_info__ < (0, 12, 1):
        return f"interpreting the Mosaic kernels needs jax 0.12.1 or newer, and this is jax {jax.__version__}"
    if request.dtype not in ("bfloat16", "float16"):
        return f"the Mosaic kernels take bfloat16 and float16, not {request.dtype}"
    if request.head_dim not in (64, 128):
        return f"the Mosaic kernels take the head sizes 64 and 128, not {request.head_dim}"
    if request.has_bias:
        return "the Mosaic kernels take no bias"
    if request.is_relative and request.head_dim != 64:
        return f"the Mosaic kernels take relative positions at head size 64, not {request.head_dim}"
    return _kernel_refusal(request)


def _splash_refusal(request: Request) -> str | None:
    lacks = {
        "float16": request.dtype == "float16",
        "attention dropout": "dropout" in request.features,
        "bias": request.has_bias,
        "relative positions": request.is_relative,
        "score_mod but a soft cap": request.scoring and request.scoring.function.program.soft_cap is None,
    }
    lacked = next((name for name, is_used in lacks.items() if is_used), None)
    return f"the splash kernels take no {lacked}" if lacked else _kernel_refusal(request)


def _kernel_refusal(request: Request) -> str | None:
    if request.precision is not None and request.precision.isupper():
        return f"the kernels take the precisions default, high and highest, not the algorithm {request.precision}"
    return request.scoring and request.scoring.function.program.obstacle


# The best first. `chunked` takes every call, so `reference` runs only where it is named.
BACKENDS = [
    Backend(
        name="mosaic",
        module=f"{__name__}.mosaic",
        devices="a Hopper card such as the H100",
        runs_on=lambda device: device.is_hopper,
        refusal=_mosaic_refusal,
        is_kernel=True,
        interprets_quickly=False,
        relative_as="distances",
        has_global_rows=True,
        has_projected_rows=True,
    ),
    Backend(
        name="triton",
        module=f"{__name__}.triton",
        devices="an NVIDIA card from Ampere on",
        runs_on=lambda device: device.is_ampere_or_newer,
        refusal=_triton_refusal,
        is_kernel=True,
        relative_as="compact bias",
    ),
    Backend(
        name="splash",
        module=f"{__name__}.splash",
        devices="a TPU",
        runs_on=lambda device: device.is_tpu,
        refusal=_splash_refusal,
        is_kernel=True,
        interprets_quickly=False,
    ),
    Backend(name="chunked", module=f"{__name__}.chunked"),
    Backend(name="reference", module=f"{__name__}.reference", trims=False, has_global_rows=True),
]


def check_name(implementation: object) -> None:
    one_of("implementation", implementation, (None, *(backend.name for backend in reversed(BACKENDS))))


def named(implementation: str) -> Backend:
    check_name(implementation)
    return next(backend for backend in BACKENDS if backend.name == implementation)


def candidates(implementation: str | None, request: Request) -> list[Backend]:
    """Those that may run, the best first. A named one that cannot take the call is an error."""
    if implementation is None:
        return [x for x in BACKENDS if (x.interprets_quickly or not request.interpret) and not x.obstacle(request)]
    if reason := named(implementation).obstacle(request):
        best = candidates(None, request)[0].name
        raise UsageError(f"implementation={implementation!r} cannot run: {reason}. Use {best!r}, or None to choose.")
    return [named(implementation)]


def choose(implementation: str | None, request: Request) -> Backend:
    """The best that takes the call and has passed on the device."""
    failures: list[str] = []
    for backend in candidates(implementation, request):
        if (failure := backend.failure(request)) is None:
            if implementation is None:
                _log_once(backend, request.device, " ".join(failures), _why_no_kernel(backend, request))
            return backend
        failures.append(f"The {backend.name} attention back end failed its check ({failure}).")
    raise UsageError(f"{failures[0]} Leave implementation unset to use one that passes.")


def for_learned_terms(chosen: Backend, is_named: bool, device: Device) -> Backend:
    """In place of a kernel, once it turns out that a score function's arrays are differentiated."""
    reason = "the kernels give no gradient for an array that score_mod closes over"
    if is_named:
        raise UsageError(f"implementation={chosen.name!r} cannot run: {reason}. Use 'chunked', or None to choose.")
    _log_once(named("chunked"), device, "", reason)
    return named("chunked")


def _why_no_kernel(chosen: Backend, request: Request) -> str | None:
    """In the words of the device's kernel that takes the most."""
    if chosen.is_kernel or (request.device.is_cpu and not request.interpret):
        return None
    kernels = [backend for backend in BACKENDS if backend.is_kernel and backend.runs_on(request.device)]
    return (kernels[-1] if kernels else named("triton")).obstacle(request)


@functools.cache
def _log_once(backend: Backend, device: Device, failures: str, obstacle: str | None) -> None:
    if failures:
        logger.warning("%s Attention uses the slower %s back end.", failures, backend.name)
    elif obstacle:
        logger.warning("Banded attention uses the slower %s back end: %s.", backend.name, obstacle)
    else:
        logger.info("Banded attention uses the %s back end on %s.", backend.name, device.kind)
