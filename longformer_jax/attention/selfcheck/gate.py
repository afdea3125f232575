"""Lets a kernel run on a device only once it has passed there, on that kind of call. The op asks while it is traced.

A pass is remembered on disk. A failure bars the whole back end from that device, but only in this process: its cause
may be gone by the next start. A failure with a user's score function bars only that function.
"""

import contextlib
import contextvars
import functools
import hashlib
import json
import logging
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import jax

from longformer_jax.attention.call import CallKind
from longformer_jax.attention.score_mod.tracing import Sample
from longformer_jax.attention.selfcheck import children
from longformer_jax.attention.selfcheck.children import Trial
from longformer_jax.devices import processes
from longformer_jax.devices.cards import Device, local_device
from longformer_jax.errors import first_line, is_out_of_memory
from longformer_jax.files import cache_folder

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_DRIVER = Path("/proc/driver/nvidia/version")

_passed: set[tuple[CallKind, str]] = set()  # with the device's kind
_failures: dict[tuple[str, str], str] = {}  # by `_culprit` and the device's kind
_agreed: set[tuple[str, str]] = set()  # the failures that every process knows of
_one_at_a_time = threading.Lock()
_is_on_trial = contextvars.ContextVar("is_on_trial", default=False)


def failure(kind: CallKind, device: Device, sample: Callable[[], Sample] | None = None) -> str | None:
    """None if the kernel may run. A kind with a score function needs its `sample`."""
    if _is_on_trial.get():
        return None

    def known() -> str | None:
        return _failures.get((kind.backend, device.kind)) or _failures.get((_culprit(kind), device.kind))

    with _one_at_a_time:
        if not known() and (kind, device.kind) not in _passed:
            _settle(kind, device, sample)
        return known()


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """For the calls that make up a trial."""
    before = _is_on_trial.set(True)
    try:
        yield
    finally:
        _is_on_trial.reset(before)


def share_failures() -> bool:
    """Bars a back end in all processes if it failed in one. True if what was traced so far must be traced again."""
    if processes.count() == 1:
        return False
    found = processes.all_gather([(*key, why) for key, why in _failures.items() if key not in _agreed])
    if not (news := {(name, device): why for own in found for name, device, why in own}):
        return False
    _failures.update(news)
    _agreed.update(news)
    jax.clear_caches()
    return True


def _culprit(kind: CallKind) -> str:
    return f"{kind.backend} {kind.scores}".strip()


def _settle(kind: CallKind, device: Device, sample: Callable[[], Sample] | None) -> None:
    mark = cache_folder() / "checked" / _machine(device.kind) / kind.name
    if not mark.exists():
        logger.info("Checking the %s attention kernels (%s), once on this machine.", kind.backend, kind)
        own = None if sample is None else _outside_the_trace(sample)
        trial = None if device.is_tpu else _try_in_a_child(kind, device.kind, own)  # a TPU takes one process
        trial = _try_here(kind, device.kind, own) if trial is None or trial.status == "unreachable" else trial
        if trial.failed:
            _failures[_culprit(kind), device.kind] = f"{trial.status}: {trial.detail}"
            return
        with contextlib.suppress(OSError):  # the op must work without the cache
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    _passed.add((kind, device.kind))


def _outside_the_trace(function: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as thread:  # a new one is outside the caller's mesh too
        return thread.submit(function).result()


def _try_in_a_child(kind: CallKind, device: str, sample: Sample | None) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "sample")).write_bytes(pickle.dumps(sample))
        return children.Child([kind.name], device=device, sample=str(path)).trial()


def _try_here(kind: CallKind, device: str, sample: Sample | None) -> Trial:
    """For a card that takes one process only, or has no room for a second."""
    from longformer_jax.attention.selfcheck import trial  # it imports the op, which imports this

    def run() -> Trial:
        with jax.default_device(local_device(device)):
            return Trial(**trial.try_calls([kind], sample=sample))

    try:
        return _outside_the_trace(run)
    except Exception as error:  # a kernel that does not compile raises what its compiler likes
        if is_out_of_memory(error):  # which says nothing about the kernel
            raise
        return Trial("crashed", first_line(error))


@functools.cache
def _machine(device: str) -> str:
    """A digest of all that a result depends on. An editable install changes its kernels and keeps its version."""
    package = Path(__file__).parents[2]
    files = sorted(file for folder in ("attention", "devices") for file in (package / folder).rglob("*.py"))
    driver = _DRIVER.read_text().partition("\n")[0] if _DRIVER.exists() else None
    present = local_device(device)
    assert present is not None
    described = [children.versions(), device, present.client.platform_version, driver]
    return hashlib.sha256(b"".join([json.dumps(described).encode(), *map(Path.read_bytes, files)])).hexdigest()[:16]
