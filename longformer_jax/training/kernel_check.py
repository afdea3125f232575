"""Which attention back end a run on a GPU uses: the fastest that proves right on this card, and takes its calls."""

import hashlib
import importlib.util
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from longformer_jax.attention.backends import KERNELS, UnsupportedCallError
from longformer_jax.errors import UsageError
from longformer_jax.files import read_json, write_json
from longformer_jax.training import processes, trials
from longformer_jax.training.progress import say
from longformer_jax.training.trials import ChildError, Trial

logger = logging.getLogger(__name__)

# By environment. A notebook may train many times, and holds the card's memory after the first.
_seen_by_this_process: dict[str, dict[str, Trial]] = {}


class KernelCheck(NamedTuple):
    environment: dict[str, Any]  # the versions and devices that the trials hold for
    trials: dict[str, Trial]
    named: str | None  # the config's own choice

    def choose(self, trace: Callable[[str], object]) -> str:
        """`trace` traces the model on a back end."""
        if self.named:
            return self.named
        passed = processes.everyones(trials.fastest_first(self.trials))
        for name in (name for name in passed[0] if all(name in own for own in passed)):
            try:
                trace(name)
            except UnsupportedCallError as error:
                say(f"This model cannot use the {name} back end: {error.reason}.")
            else:
                say(f"Attention uses the {name} back end, the fastest that passed its check and suits this model.")
                return name
        say("Attention uses the chunked back end, which needs no kernel.")
        return "chunked"

    def record(self, file: Path, implementation: str | None) -> None:
        results = {name: trial._asdict() for name, trial in self.trials.items()}
        write_json(file, {"implementation": implementation, "environment": self.environment, "trials": results})


def check_kernels(named: str | None, record: Path) -> KernelCheck | None:
    """None if there is nothing to check. Call it before this process touches a device."""
    if named not in (None, *KERNELS) or not _may_have_gpu():
        return None
    try:
        devices = trials.describe_devices()
    except ChildError as error:
        logger.warning("The attention kernels cannot be checked, as a second process cannot use JAX (%s).", error)
        return KernelCheck({}, {}, named)
    if devices["platform"] != "gpu":
        return None

    environment = {"versions": trials.versions(), "source": _source_hash(), "devices": devices}
    has_kernel = not all(devices["obstacles"][name] for name in KERNELS)
    names = [named] if named else ["chunked", *KERNELS] if has_kernel else list(KERNELS)
    known = _seen_by_this_process.setdefault(json.dumps(environment), {})
    results = {name: trial for name, trial in (known | _recorded(record, environment)).items() if not trial.failed}
    for name in names:
        if name not in results:
            if not devices["obstacles"][name]:
                say(f"Checking the {name} attention back end on {devices['kinds'][0]}.")
            results[name] = trials.try_backend(name, devices)
        _report(name, results[name], named)
    known.update(results)
    return KernelCheck(environment, results, named)


def _may_have_gpu() -> bool:
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return importlib.util.find_spec("jax_plugins") is not None and (platforms or "").split(",")[0] not in ("cpu", "tpu")


def _source_hash() -> str:
    """An editable install changes its kernels and keeps its version."""
    files = sorted((Path(__file__).parents[1] / "attention").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _recorded(record: Path, environment: dict[str, Any]) -> dict[str, Trial]:
    """So that a run which resumes on the same machine starts at once, and chooses as it did."""
    try:
        stored = read_json(record)
        found = {name: Trial(**trial) for name, trial in stored["trials"].items()}
        same = stored["environment"] == environment
    except (OSError, UsageError, KeyError, TypeError, AttributeError):
        return {}
    return found if same else {}


def _report(name: str, trial: Trial, named: str | None) -> None:
    if not trial.failed:
        return
    failure = f"The {name} attention back end failed its check ({trial.status}: {trial.detail})."
    # Memory that another process holds says nothing about a kernel.
    if name == named and "RESOURCE_EXHAUSTED" not in trial.detail:
        raise UsageError(f"{failure} Leave implementation unset to use one that passes.")
    if name == "chunked" and trial.status == "wrong":
        raise UsageError(f"{failure} It is plain XLA, so try another version of JAX or of the driver.")
    logger.warning(failure)
