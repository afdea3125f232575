"""Joins the processes of one run, when the user asks for that."""

import argparse
import os
import signal
import threading

from longformer_jax.errors import UsageError, first_line, whole_number

_HEARTBEAT_SECONDS = 30  # how long a process outlives a peer that died while it was not listening
_LEAVING_SECONDS = 10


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
