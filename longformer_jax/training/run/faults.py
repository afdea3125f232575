"""Stopping on Ctrl-C or SIGTERM between two steps, and saying what to do when the machine fails a run."""

import contextlib
import re
import signal
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from jax.sharding import Mesh
from ml_collections import ConfigDict

from longformer_jax.devices import processes
from longformer_jax.errors import UsageError, first_line, is_disk_full, is_out_of_memory
from longformer_jax.training.run import checkpoints
from longformer_jax.training.run.workdir import Workdir

_SECONDS_OF_ONE_PRESS = 1.0  # a launcher may pass on a signal that the terminal has sent too


_LOST_CONTACT = re.compile(r"gloo|nccl|coordination|barrier|heartbeat", re.IGNORECASE)


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self._time, self._abandons = 0.0, False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread gets signals, and one that the caller ignores stays ignored."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        with contextlib.ExitStack() as restore:
            for number in numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """For long work that can be done again: a request ends the block at once."""
        try:
            self._abandons = True
            yield
        except _Abandoned:
            pass
        finally:
            self._abandons = False

    def _receive(self, number: int, _: object) -> None:
        if not self.signal:
            self.signal, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > _SECONDS_OF_ONE_PRESS:
            raise KeyboardInterrupt
        if self._abandons:
            self._abandons = False
            raise _Abandoned


def end_as_asked(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


class _Abandoned(BaseException):
    """No `except Exception` in a library may swallow it."""


@contextlib.contextmanager
def explained(config: ConfigDict, workdir: Workdir) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Orbax, XLA and the tokenizers each raise their own kind
        step = max(checkpoints.numbers(workdir.checkpoints), default=0)
        kept = f"The checkpoint of step {step} is kept." if step else "No checkpoint was saved yet."
        if is_disk_full(error):
            path = getattr(error, "filename", None) or workdir.path
            raise OSError(f"The disk of {path} is full. {kept} Free some space, and run the command again.") from error
        if is_out_of_memory(error):
            raise UsageError(f"The device ran out of memory. {kept} Try {memory_cures(config)}.") from error
        if processes.count() > 1 and _LOST_CONTACT.search(str(error)):
            cure = "Start all of them again."
            raise ConnectionError(f"Another process has stopped ({first_line(error)}). {kept} {cure}") from error
        raise


@contextlib.contextmanager
def evaluating(run_mesh: Mesh, own_mesh: Mesh) -> Iterator[None]:
    """Most of a step's settings do nothing for an evaluation."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        is_cut = own_mesh.size < run_mesh.size // run_mesh.shape["data"]
        cure = "Start fewer processes with more devices each" if is_cut else "Raise --config.mesh.sequence or .fsdp"
        raise UsageError(
            f"Evaluation ran out of memory on {own_mesh.size} of this process's devices. The checkpoints are kept. "
            f"{cure}, or try --config.dtype=bfloat16."
        ) from error


def memory_cures(config: ConfigDict, rows_per_device: int | None = None, remat: bool = False) -> str:
    """The settings that are left, those that keep the run's results first."""
    cures = {
        "a smaller --config.micro_batch_size": (rows_per_device or config.micro_batch_size) != 1,
        "--config.remat=True": not (remat or config.remat is True),
        "--config.dtype=bfloat16": config.dtype == "float32",
        "--config.lora.rank=8": config.lora.rank is None and config.init_from is not None,
        "more devices in --config.mesh.sequence (for long inputs) or --config.mesh.fsdp (for large models)": True,
    }
    return ", ".join([*(cure for cure, helps in cures.items() if helps), "or a shorter --config.stages.length"])
