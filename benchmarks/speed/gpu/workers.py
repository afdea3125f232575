"""Runs each job in a process of its own. All compile at once, and then each in turn has the card to itself."""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from longformer_jax.errors import first_line

Figures = dict[str, Any]
Job = Callable[[], Callable[[], Figures]]  # compiles and checks, and gives the function that times


def run_all(jobs: Mapping[str, Job], deadline: float) -> dict[str, Figures]:
    """A job that fails, hangs or is too late has only a reason, under "skipped"."""
    context, workers = multiprocessing.get_context("spawn"), {}
    for name, job in jobs.items():
        ours, theirs = context.Pipe()
        workers[name] = context.Process(target=_work, args=(job, theirs)), ours
        workers[name][0].start()
        theirs.close()
    try:
        # A share of the time is kept for the turns, so that one slow compilation cannot cost every figure.
        all_ready = deadline - 0.25 * (deadline - time.monotonic())
        figures = {name: _receive(*worker, all_ready) for name, worker in workers.items()}
        for name, (process, connection) in workers.items():
            print(f"\n{name}", flush=True)
            if not figures[name]:
                connection.send(None)
                figures[name] = _receive(process, connection, deadline)
            if "skipped" in figures[name]:
                print(f"  skipped: {figures[name]['skipped']}", flush=True)
            _end(process)  # which frees its memory for the next
        return figures
    finally:
        for process, _ in workers.values():
            _end(process)


def _work(job: Job, connection: Any) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    try:
        measure = job()
        connection.send({})
        connection.recv()
        connection.send(measure())
    except Exception as error:  # one job's fault must not cost the others' figures
        connection.send({"skipped": first_line(error)})


def _receive(process: Any, connection: Any, deadline: float) -> Figures:
    try:
        if connection.poll(max(0, deadline - time.monotonic())):
            return connection.recv()
    except EOFError:
        return {"skipped": "its process crashed"}
    _end(process)
    return {"skipped": "the time limit was reached; raise --minutes"}


def _end(process: Any) -> None:
    process.kill()
    process.join()
