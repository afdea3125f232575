"""Runs `trial` in child processes. Nothing here starts a JAX device."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

import jax

from longformer_jax.errors import is_out_of_memory
from longformer_jax.files import JsonDict

TIMEOUT_SECONDS = 60  # for one run on the device, which takes milliseconds
REACHED_THE_DEVICE = "The device answers."

_COMMAND = (sys.executable, "-P", "-m", "longformer_jax.attention.selfcheck.trial")
_PACKAGES = ("longformer-jax", "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu", "flax", "optax")


class Trial(NamedTuple):
    status: str  # "passed", "wrong", "crashed", "timed out", "unavailable", or "unreachable" for the device
    detail: str
    milliseconds: float | None = None

    @property
    def failed(self) -> bool:
        return self.status not in ("passed", "unavailable")


class ChildError(Exception):
    def __init__(self, status: str, detail: str) -> None:
        super().__init__(f"{status}: {detail}")
        self.trial = Trial(status, detail)


class Child:
    def __init__(self, names: Sequence[str], timeout: float | None = None, device: str = "", sample: str = "") -> None:
        """`device` is the kind to run on, if not the first. `sample` is the file of a pickled score function."""
        timeout = timeout or TIMEOUT_SECONDS
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # this process may already hold most of the card
            "LONGFORMER_JAX_TRIAL_DEVICE": device,
            "LONGFORMER_JAX_TRIAL_SAMPLE": sample,
            "JAX_TRACEBACK_FILTERING": "off",  # or a note on the filtering would be the last line, not the error
        }
        if platforms := jax.config.jax_platforms:  # type: ignore[attr-defined]
            environment["JAX_PLATFORMS"] = platforms
        if cards := jax.config.values.get("jax_cuda_visible_devices"):  # jax.distributed gives each process its own
            environment["LONGFORMER_JAX_TRIAL_CARDS"] = cards
        # A full pipe would stop the child. In a session of its own, Ctrl-C cannot make it look like a crash.
        self._timeout, self._output = timeout, tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        command, output = [*_COMMAND, str(timeout), *names], self._output
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
        )

    def answer(self) -> JsonDict:
        try:
            code = self._process.wait()
            self._output.seek(0)
            output = self._output.read()
        finally:
            self.close()
        if not code and (answers := [line for line in output.splitlines() if line.startswith('{"')]):
            return json.loads(answers[-1])
        ending = f"signal {-code}" if code < 0 else f"exit status {code}"
        status, detail = "crashed", ", ".join([ending, *_last_error(output.replace(REACHED_THE_DEVICE, ""))])
        if "Timeout (" in output:  # faulthandler's words
            status, detail = "timed out", f"one run on the device had not ended after {self._timeout:g} seconds"
        # Memory that another process holds says nothing about a kernel.
        is_unreachable = REACHED_THE_DEVICE not in output or is_out_of_memory(RuntimeError(detail))
        raise ChildError("unreachable" if is_unreachable else status, detail)

    def trial(self) -> Trial:
        try:
            return Trial(**self.answer())
        except ChildError as error:
            return error.trial

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()


def versions() -> dict[str, str]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {name: found.version for name, found in installed.items() if found}


def _last_error(output: str) -> list[str]:
    lines = [line[:300] for line in output.splitlines() if line.strip()]
    return ([line for line in lines if "Error" in line.partition(":")[0]] or lines)[-1:]
