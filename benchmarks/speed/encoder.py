"""Times the base-size encoder on the CPU against transformers, and checks the speed targets.

Needs the compare extra and 20 GB of memory.
"""

import argparse
import importlib.metadata
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.target import Findings, Target
from benchmarks.tools import encoder_workloads as workloads
from benchmarks.tools.process import in_own_process, peak_gigabytes


class Measurement(NamedTuple):
    seconds: float
    peak_gigabytes: float
    result: np.ndarray


def measure(library: str, works: tuple[str, ...], folder: Path, repeats: int) -> list[Measurement]:
    """The works take turns. Each one's first run, which may compile, is not timed."""
    runs = [getattr(workloads, library)(work, folder) for work in works]
    results = [run() for run in runs]
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(repeats):
        for run, own in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
    peak = peak_gigabytes()
    return [Measurement(statistics.median(own), peak, result) for own, result in zip(times, results, strict=True)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=3)


def run(arguments: argparse.Namespace) -> Findings:
    repeats = arguments.repeats
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(
        f"{os.cpu_count()} cores,",
        {name: importlib.metadata.version(name) for name in ("jax", "torch", "transformers")},
    )

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        in_own_process(workloads.write_model, folder)
        for library, name in (("ours", "JAX"), ("theirs", "torch")):
            (matmul,) = in_own_process(measure, library, ("matmul",), folder, 10 * repeats)
            print(f"matmul in {name}: {2 * workloads.MATMUL_SIZE**3 / matmul.seconds / 1e9:.0f} GFLOP/s", flush=True)
        # The training losses differ by their dropout masks.
        for work, least, tolerance in (("inference", 2.0, 1e-3), ("training", 2.5, 0.1)):
            (own,), (peer,) = (in_own_process(measure, x, (work,), folder, repeats) for x in ("ours", "theirs"))
            np.testing.assert_allclose(own.result, peer.result, atol=tolerance)
            for name, figures in (("ours", own), ("transformers", peer)):
                print(f"{work}, {name}: {figures.seconds:.2f} s, peak {figures.peak_gigabytes:.1f} GB", flush=True)
            yield Target(f"speed-up of {work}", peer.seconds / own.seconds, "at least", least)
        banded, dense = in_own_process(measure, "ours", ("short", "short and dense"), folder, 10 * repeats)
    np.testing.assert_allclose(banded.result, dense.result, atol=1e-3)
    print(f"128 tokens: {1000 * banded.seconds:.0f} ms, and {1000 * dense.seconds:.0f} ms with dense attention")
    yield Target("cost at 128 tokens over dense attention", banded.seconds / dense.seconds, "at most", 1.2)
