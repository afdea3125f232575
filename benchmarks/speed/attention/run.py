"""Times banded attention against its peers on this machine's device, and writes results.json and plots.

Every result is checked against a float64 formula before it is timed.
Needs the benchmark extra, and a C++ compiler for FlexAttention on a CPU.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import time
from pathlib import Path

import jax

from benchmarks.speed.attention.contenders import on_gpu
from benchmarks.speed.attention.sections import OURS, SECTIONS, Sizes
from benchmarks.speed.attention.targets import crossover_length, targets
from benchmarks.speed.attention.timing import Timer
from benchmarks.speed.attention.workload import Workload
from benchmarks.target import Findings, Target
from longformer_jax.devices.cards import target_device

_SECONDS_TO_FINISH = 45  # for the contender that is compiling when time is up, and for the plots


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("runs/benchmark"), help="a folder (default: %(default)s)")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, help="default: all but tiles, the sweep")
    parser.add_argument("--minutes", type=float, help="skip what is left by then (default: 8 on a GPU, 20 on a CPU)")
    parser.set_defaults(sizes=None)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender (default: %(default)s)")


def run(arguments: argparse.Namespace) -> Findings:
    if arguments.rounds < 1:
        arguments.error("--rounds must be at least 1")
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        arguments.error(f"--output must be a folder that can be written ({error})")

    start = time.monotonic()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the card
    device, gpu = target_device(), on_gpu()
    sizes = arguments.sizes or _sizes(
        gpu, "bfloat16" if device.usual_dtype == "bfloat16" else "float16" if gpu else "float32"
    )
    timer = Timer(
        dtype=sizes.headline.dtype,
        matmul_size=sizes.headline.length * 2 if gpu else sizes.headline.length // 2,
        rounds=arguments.rounds,
        seconds_per_turn=0.02 if gpu else 0.3 * sizes.headline.length / 4096,
        deadline=start + 60 * (arguments.minutes or (8 if gpu else 20)) - _SECONDS_TO_FINISH,
    )
    machine = device.kind if gpu else f"{os.cpu_count()} CPU cores"
    print(f"{machine}, {_versions()}\n{sizes.headline}")
    for name in arguments.sections or [
        name for name in SECTIONS if name != "tiles" and not (gpu and name == "scaling")
    ]:
        print(f"\n{name}", flush=True)
        SECTIONS[name](timer, sizes)

    results = timer.results
    goals = list(targets(results, "hopper" if device.is_hopper else "other" if gpu else "cpu"))
    wrong = sum(bool(result.wrong) for result in results if result.name in (*OURS, "reference"))
    goals.append(Target("results of ours that were wrong", wrong, "at most", 0))
    report = {
        "machine": machine,
        "versions": _versions(),
        "seconds": round(time.monotonic() - start),
        "banded_beats_dense_from_length": crossover_length(results),
        "targets": [goal._asdict() | {"met": goal.met} for goal in goals],
        "results": [result.as_json() for result in results],
    }
    (arguments.output / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    if importlib.util.find_spec("matplotlib"):
        from benchmarks.speed.attention.plots import draw

        draw(results, f"{machine}, {sizes.headline.dtype}, jax {jax.__version__}", arguments.output)
    else:
        print("No plots: matplotlib is not installed; the benchmark extra has it.")
    if length := crossover_length(results):
        print(f"\nBanded attention beats dense attention at every length tried from {length:,} on.")
    yield f"\nTook {report['seconds']} s. See {arguments.output}."
    yield from goals


def _sizes(gpu: bool, dtype: str) -> Sizes:
    # Each length compiles anew, which is most of the time on a card.
    return Sizes(
        headline=Workload(batch=8 if gpu else 1, length=4096, heads=12, dtype=dtype),
        figure_heads=12 if gpu else 1,
        figure_lengths=(1024, 4096, 8192, 16384, 65536) if gpu else tuple(2**power for power in range(10, 17)),
        crossover_lengths=(256, 512, 1024, 2048),
    )


def _versions() -> dict[str, str]:
    names = ("jax", "torch", "transformers", "tokamax")
    return {name: importlib.metadata.version(name) for name in names if importlib.util.find_spec(name)}
