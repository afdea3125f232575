"""The device that a program is compiled for, which need not be present, and how we compile for it."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

# NVIDIA cards before Ampere have no bfloat16, and Triton does not support them. That list is closed,
# so any other NVIDIA name is a newer card.
_BEFORE_AMPERE = re.compile(
    r"\b(T4G?|T\d{2,4}|[KMP]\d{1,4}[A-Z]?|G?[PV]100S?|GTX?|MX\d+|RTX 20[6-8]0|TITAN|Quadro|Tesla)\b", re.IGNORECASE
)
_HOPPER = re.compile(r"\bG?H(100|200|800|20)(?!\d)", re.IGNORECASE)
_H100_MULTIPROCESSORS = 132


COMPILER_OPTIONS: dict[str, str | bool | int] = {
    # cuBLAS was as fast on an H100, and tuning XLA's Triton matmuls took most of each compilation there.
    "xla_gpu_enable_triton_gemm": False,
    # Joined, the projections' matmuls were no faster, and their results are then copied apart for the kernels.
    "xla_gpu_dot_merger_threshold_mb": 1,
}


class Device(NamedTuple):
    kind: str  # such as "cpu" or "NVIDIA H100 80GB HBM3"
    multiprocessors: int = _H100_MULTIPROCESSORS  # only a kernel's speed depends on this being right
    capability: tuple[int, int] | None = None  # CUDA's; an absent card is classed by its name
    is_present: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def is_tpu(self) -> bool:
        return "TPU" in self.kind

    @property
    def is_ampere_or_newer(self) -> bool:
        if self.capability is not None:
            return self.capability >= (8, 0)
        return "NVIDIA" in self.kind and not _BEFORE_AMPERE.search(self.kind)

    @property
    def is_hopper(self) -> bool:
        if self.capability is not None:
            return self.capability == (9, 0)
        return "NVIDIA" in self.kind and bool(_HOPPER.search(self.kind))

    @property
    def usual_dtype(self) -> str:
        """Of matmuls: bfloat16 on the accelerators that have it."""
        return "bfloat16" if self.is_ampere_or_newer or self.is_tpu or "Instinct" in self.kind else "float32"


def target_device() -> Device:
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    present = describe_device(jax.devices(default)[0] if default is None or isinstance(default, str) else default)
    described = jax.sharding.get_abstract_mesh().abstract_device
    if described is None or described.device_kind == present.kind:
        return present
    if (other := local_device(described.device_kind)) is not None:
        return describe_device(other)
    return Device(described.device_kind, described.num_cores or _H100_MULTIPROCESSORS)


def local_device(kind: str) -> jax.Device | None:
    """This process's first of that kind, or None."""
    return next((x for x in jax.local_devices() if x.device_kind == kind), None)


def describe_device(device: Any) -> Device:
    numbers = re.fullmatch(r"(\d+)\.(\d+)a?", str(getattr(device, "compute_capability", "")))  # AMD's is a name
    capability = numbers and (int(numbers[1]), int(numbers[2]))
    multiprocessors = getattr(device, "core_count", None) or _H100_MULTIPROCESSORS
    return Device(device.device_kind, multiprocessors, capability, is_present=True)


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` with our options. Inside another program, whose options hold, JAX would refuse them."""
    alone, nested = jax.jit(function, compiler_options=COMPILER_OPTIONS, **options), jax.jit(function, **options)

    @functools.wraps(function)
    def call(*arguments: PyTree, **named: PyTree) -> PyTree:
        is_nested = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arguments, named)))
        return (nested if is_nested else alone)(*arguments, **named)

    return call


def einsum_to_float32(
    subscripts: str, left: Array, right: Array, precision: str | None = None, *, is_plain: bool = False
) -> Array:
    """Multiplies in the dtype of `right`, and accumulates in float32. A plain product has its batch axes first."""
    left = left.astype(right.dtype)
    if target_device().is_cpu and not (is_plain and right.dtype == jnp.bfloat16):
        # XLA's CPU back end lacks some of the other mixed-precision products, and fails only when they run.
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    # Gradients would underflow in float16.
    return (_bfloat16_einsum if right.dtype == jnp.bfloat16 else _einsum)(subscripts, precision, left, right)


def _einsum(subscripts: str, precision: str | None, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


_bfloat16_einsum = jax.custom_jvp(_einsum, nondiff_argnums=(0, 1))


@_bfloat16_einsum.defjvp
def _(
    subscripts: str, precision: str | None, factors: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The result's gradient is float32, and left so it would make the backward matmuls float32 too."""
    einsum = functools.partial(jnp.einsum, subscripts, precision=precision)
    tangent = einsum(tangents[0], factors[1]) + einsum(factors[0], tangents[1])
    return _bfloat16_einsum(subscripts, precision, *factors), tangent.astype(jnp.float32)
