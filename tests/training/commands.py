"""Runs train.py in processes of its own, which a test may signal."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

from tests.needs import ROOT

PATIENCE = 900  # seconds; only so that a hang fails the test instead of stalling the suite


def write_config(folder, config, preamble=""):
    path = folder / "config.py"
    path.write_text(f"{preamble}\ndef get_config():\n    return {config!r}\n".replace("<class '", "").replace("'>", ""))
    return path


class Training:
    def __init__(self, config, workdir, *arguments, launcher=(), **environment):
        command = [*launcher, sys.executable, ROOT / "train.py", "--config", config, "--workdir", workdir, *arguments]
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass it on as ignored
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._output.close()

    @property
    def output(self):
        return os.pread(self._output.fileno(), 2**24, 0).decode(errors="replace")

    def until(self, has_come):
        deadline = time.monotonic() + PATIENCE
        while not has_come():
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def until_it_trains(self):
        self.until(lambda: "Stage " in self.output)

    def ends_with(self, status):
        """Gives its output."""
        assert self.process.wait(PATIENCE) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output


def train(*arguments, status=0, **options):
    with Training(*arguments, **options) as training:
        return training.ends_with(status)


def peer_arguments(count):
    """For each of `count` processes on the loopback address. The command then detects no cluster."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return [(f"--coordinator_address={address}", f"--num_processes={count}", f"--process_id={n}") for n in range(count)]
