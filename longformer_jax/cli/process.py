"""Settings of the whole process, which only the commands make: the cluster, the compilation cache and memory."""

import argparse
import atexit
import contextlib
import ctypes
import gc
import importlib.util
import os
import platform
import signal
import threading

from longformer_jax.errors import UsageError, first_line, whole_number
from longformer_jax.files import cache_folder

_HEARTBEAT_SECONDS = 30  # how long a process outlives a peer that died while it was not listening
_LEAVING_SECONDS = 10


_MOST_BYTES = 2**31
_LEAST_SECONDS = 0.1  # a start compiles dozens of programs that take less than JAX's default of 1


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_KEPT_BLOCK = 2**29  # a step that needs more is long enough not to notice


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several processes", "each gets the same command and sees the same --workdir")
    group.add_argument("--distributed", action="store_true", help="take the next three from Slurm or Open MPI")
    group.add_argument("--coordinator_address", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num_processes", type=int, metavar="N", help="how many there are")
    group.add_argument("--process_id", type=int, metavar="I", help="this one's number, from 0")


def asks_for_cluster(arguments: argparse.Namespace) -> bool:
    given = [vars(arguments).get(name) for name in ("coordinator_address", "num_processes", "process_id")]
    return vars(arguments).get("distributed", False) or given != [None] * 3


def join_cluster(arguments: argparse.Namespace) -> None:
    """Call it before JAX touches a device."""
    address, count, number = given = (arguments.coordinator_address, arguments.num_processes, arguments.process_id)
    if not arguments.distributed and None in given:
        raise UsageError("Give --coordinator_address, --num_processes and --process_id together, or --distributed.")
    host, _, port = (address or "").rpartition(":")
    if address is not None and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UsageError(f"--coordinator_address must be HOST:PORT, such as node1:12345, not {address!r}.")
    if count is not None and number is not None:
        whole_number("--num_processes", count, whole_number("--process_id", number, 0) + 1)

    import jax

    is_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    try:
        jax.distributed.initialize(
            address,
            count,
            number,
            cluster_detection_method=None if arguments.distributed else "deactivate",
            coordinator_bind_address=address if is_loopback else None,  # None listens on every interface
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"This process could not join the others ({first_line(error)}). "
            "Start it with srun or mpirun, or check --coordinator_address, --num_processes and --process_id."
        ) from None
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # JAX has made it a notice that nothing here reads


def leave_soon(status: int) -> None:
    """At exit JAX waits minutes for the other processes, which after a failure may be waiting for this one."""
    timer = threading.Timer(_LEAVING_SECONDS, os._exit, (status,))
    timer.daemon = True
    timer.start()


def use_compilation_cache() -> None:
    """Keeps compiled programs on disk. Call it before JAX is imported. JAX's own variables take precedence."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = cache_folder() / "compiled"
    with contextlib.suppress(OSError):  # a command must work without it
        folder.mkdir(parents=True, exist_ok=True)
        # JAX writes an entry in place and then its time. One that a kill cut short would never be replaced.
        for entry in folder.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink(missing_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", str(_LEAST_SECONDS))


def collect_garbage_rarely() -> None:
    """Importing and tracing make millions of objects and few cycles. At exit, none is worth looking for."""
    gc.set_threshold(100_000, 20, 20)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """Call it before JAX starts its threads. docs/training.md has the same for `train` from Python.

    XLA's CPU back end allocates a step's scratch memory anew each time. glibc gives large blocks back to the system at
    once, and faulting them in again takes a third of a small model's time.
    """
    has_accelerator_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if platform.libc_ver()[0] != "glibc" or (has_accelerator_plugin and os.environ.get("JAX_PLATFORMS") != "cpu"):
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BLOCK)
        mallopt(_M_ARENA_MAX, 1)  # other arenas cannot hold blocks over 64 MB
