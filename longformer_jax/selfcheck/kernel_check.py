"""Tries the kernels that a step will run, on the kinds of call that it makes, while that step compiles."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path

import jax

from longformer_jax.attention.backends import KERNELS
from longformer_jax.attention.call import CallKind, kinds_in
from longformer_jax.errors import first_line, is_out_of_memory
from longformer_jax.files import JsonDict, cache_folder
from longformer_jax.selfcheck import children, trial
from longformer_jax.selfcheck.children import Child, Trial

_DRIVER = Path("/proc/driver/nvidia/version")


class KernelCheck:
    """What has passed is remembered for the machine. A failure is not, as its cause may be gone by the next run."""

    def __init__(self) -> None:
        self.trials: dict[str, Trial] = {}  # by back end
        self._passed: set[CallKind] = set()
        self._running: dict[str, tuple[list[CallKind], Child]] = {}
        self._unchecked: set[CallKind] = set()
        self.environment = _environment() if _has_gpu() else None

    def begin(self, traced: jax.stages.Traced) -> None:
        """Starts a child process for each kernel that has something to prove."""
        if self.environment is None:
            return
        kinds = _worth_trying({kind for kind in kinds_in(traced.jaxpr.jaxpr) if kind.backend in KERNELS})
        self._unchecked = {kind for kind in kinds - self._passed if not self._mark(kind).exists()}
        for name in {kind.backend for kind in kinds - self._unchecked}:
            self.trials.setdefault(name, Trial("passed", "on this machine before"))
        self._start_children()

    def failures(self, say: Callable[[str], None]) -> dict[str, Trial]:
        """Waits for the children, and gives the failed kernels among those of the step last begun."""
        while self._running:
            name, (kinds, child) = self._running.popitem()
            if child.is_running:
                say(f"Waiting for the check of the {name} attention kernels, which is made once on each machine.")
            result = child.trial()
            self.trials[name] = _try_here(kinds) if result.status == "unreachable" else result
            if not self.trials[name].failed:
                self._remember(kinds)
            self._start_children()  # that child may have been an earlier step's
        return {kind.backend: self.trials[kind.backend] for kind in self._unchecked if self._has_failed(kind.backend)}

    def close(self) -> None:
        for _, child in self._running.values():
            child.close()

    def _start_children(self) -> None:
        waiting = sorted(self._unchecked - self._passed)
        for name in {kind.backend for kind in waiting} - self._running.keys():
            if not self._has_failed(name):
                own = [kind for kind in waiting if kind.backend == name]
                self._running[name] = own, Child([kind.name for kind in own])

    def _has_failed(self, name: str) -> bool:
        return name in self.trials and self.trials[name].failed

    def _remember(self, kinds: Collection[CallKind]) -> None:
        self._passed.update(kinds)
        with contextlib.suppress(OSError):  # a run must work without the cache
            for mark in map(self._mark, kinds):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def _mark(self, kind: CallKind) -> Path:
        machine = hashlib.sha256(json.dumps(self.environment).encode()).hexdigest()[:16]
        return cache_folder() / "checked" / machine / kind.name


def _worth_trying(kinds: set[CallKind]) -> set[CallKind]:
    """With their forms in evaluation, and without those that a dilated one covers: its other heads are not dilated."""

    def changed(kind: CallKind, add: set[str], remove: set[str]) -> CallKind:
        return kind._replace(features=tuple(sorted({*kind.features, *add} - remove)))

    kinds = {kind for kind in kinds if "dilation" in kind.features or changed(kind, {"dilation"}, set()) not in kinds}
    with_cache = {kind: {"offset"} if "causal" in kind.features else set() for kind in kinds}
    return kinds | {changed(kind, {"forward", "padding", *with_cache[kind]}, {"dropout"}) for kind in kinds}


def _try_here(kinds: list[CallKind]) -> Trial:
    """For a card that takes one process only, or has no room for a second."""
    try:
        return Trial(**trial.try_calls(kinds))
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):  # which says nothing about the kernel
            raise
        return Trial("crashed", first_line(error))


def _has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _environment() -> JsonDict:
    """All that a result depends on. An editable install changes its kernels and keeps its version."""
    package, device = Path(__file__).parents[1], jax.local_devices()[0]
    files = sorted(
        file for folder in ("attention", "devices", "selfcheck") for file in (package / folder).rglob("*.py")
    )
    return {
        "versions": children.versions(),
        "source": hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16],
        "device": device.device_kind,
        "runtime": " ".join(device.client.platform_version.split()),
        "driver": _DRIVER.read_text().partition("\n")[0] if _DRIVER.exists() else None,
    }
