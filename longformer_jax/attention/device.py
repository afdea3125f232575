"""The device that a call is being compiled for, which need not be present."""

import re
from typing import Any, NamedTuple

import jax

# NVIDIA cards before Ampere have no bfloat16, and Triton does not support them. That list is closed,
# so any other NVIDIA name is a newer card.
_BEFORE_AMPERE = re.compile(
    r"\b(T4G?|T\d{2,4}|[KMP]\d{1,4}[A-Z]?|G?[PV]100S?|GTX?|MX\d+|RTX 20[6-8]0|TITAN|Quadro|Tesla)\b", re.IGNORECASE
)
_HOPPER = re.compile(r"\bG?H(100|200|800|20)(?!\d)", re.IGNORECASE)
_H100_MULTIPROCESSORS = 132


class Device(NamedTuple):
    kind: str  # such as "cpu" or "NVIDIA H100 80GB HBM3"
    multiprocessors: int = _H100_MULTIPROCESSORS  # only a kernel's speed depends on this being right
    capability: tuple[int, int] | None = None  # CUDA's; an absent card is classed by its name

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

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
    def has_bfloat16(self) -> bool:
        return self.is_ampere_or_newer or "TPU" in self.kind or "Instinct" in self.kind


def target_device() -> Device:
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    present = describe_device(jax.devices(default)[0] if default is None or isinstance(default, str) else default)
    described = jax.sharding.get_abstract_mesh().abstract_device
    if described is None or described.device_kind == present.kind:
        return present
    return Device(described.device_kind, described.num_cores or _H100_MULTIPROCESSORS)


def describe_device(device: Any) -> Device:
    numbers = re.fullmatch(r"(\d+)\.(\d+)a?", str(getattr(device, "compute_capability", "")))  # AMD's is a name
    capability = numbers and (int(numbers[1]), int(numbers[2]))
    return Device(device.device_kind, getattr(device, "core_count", None) or _H100_MULTIPROCESSORS, capability)
