"""Runs `attention.trial` in child processes. Nothing here starts a JAX device, so this process takes no GPU memory."""

import json
import os
import platform
import subprocess
import sys
from importlib import metadata
from typing import Any, NamedTuple

import jax

TIMEOUT_SECONDS = 300

_COMMAND = (sys.executable, "-P", "-m", "longformer_jax.attention.trial")
_PACKAGES = ("longformer-jax", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "flax", "optax")


class Trial(NamedTuple):
    status: str  # "passed", "wrong", "crashed", "timed out" or "unavailable"
    detail: str
    milliseconds: float | None = None

    @property
    def failed(self) -> bool:
        return self.status not in ("passed", "unavailable")


class ChildError(Exception):
    def __init__(self, status: str, detail: str) -> None:
        super().__init__(f"{status}: {detail}")
        self.trial = Trial(status, detail)


def versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {name: found.version for name, found in installed.items() if found}


def describe_devices(timeout: float = TIMEOUT_SECONDS) -> dict[str, Any]:
    """Their `platform`, `runtime` and `kinds`, and for each back end the obstacle to running it there, or None."""
    return _ask_child([], timeout)


def try_backend(name: str, devices: dict[str, Any], timeout: float = TIMEOUT_SECONDS) -> Trial:
    if obstacle := devices["obstacles"][name]:
        return Trial("unavailable", obstacle)
    try:
        return Trial(**_ask_child([name], timeout))
    except ChildError as error:
        return error.trial


def fastest_first(trials: dict[str, Trial]) -> list[str]:
    """The back ends that passed."""
    times = {name: trial.milliseconds for name, trial in trials.items() if trial.milliseconds is not None}
    return sorted(times, key=times.__getitem__)


def _ask_child(arguments: list[str], timeout: float) -> dict[str, Any]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # a notebook may already hold most of the card
        "JAX_TRACEBACK_FILTERING": "off",  # or a note on the filtering would be the last line, not the error
    }
    if platforms := jax.config.jax_platforms:  # type: ignore[attr-defined]
        environment["JAX_PLATFORMS"] = platforms
    if cards := jax.config.values.get("jax_cuda_visible_devices"):  # jax.distributed gives each process its own
        environment["LONGFORMER_JAX_TRIAL_CARDS"] = cards
    try:
        child = subprocess.run(
            [*_COMMAND, *arguments], env=environment, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise ChildError("timed out", f"no result after {timeout:g} seconds") from None
    answers = [line for line in child.stdout.splitlines() if line.startswith('{"')]
    if child.returncode or not answers:
        ending = f"signal {-child.returncode}" if child.returncode < 0 else f"exit status {child.returncode}"
        raise ChildError("crashed", ", ".join([ending, *_last_error(child.stderr)]))
    return json.loads(answers[-1])


def _last_error(output: str) -> list[str]:
    lines = [line[:300] for line in output.splitlines() if line.strip()]
    return ([line for line in lines if "Error" in line.partition(":")[0]] or lines)[-1:]
