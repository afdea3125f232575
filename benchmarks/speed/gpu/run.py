"""Checks and times the op beside its peers, whole training steps and the time to the first step, against their targets.

It is sized for 8 minutes on 16 cores and an 80 GB card, and downloads nothing. The targets are an H100's.
"""

import argparse
import json
import os
import time
from pathlib import Path

from benchmarks.speed.gpu import first_step, jobs, targets, workers
from benchmarks.target import Findings
from longformer_jax.attention.selfcheck.children import Child, ChildError, versions

_SHARE_FOR_WORKERS = 0.7  # of the time; the rest is for the first steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"), help="a folder (default: %(default)s)")
    parser.set_defaults(plan=jobs.FULL_SIZE)
    parser.add_argument("--minutes", type=float, default=8, help="give up what is left by then (default: %(default)s)")


def run(arguments: argparse.Namespace) -> Findings:
    plan = arguments.plan
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        devices = Child([]).answer()  # this process stays off the card
    except (OSError, ChildError) as error:
        arguments.error(str(error))
    if devices["platform"] != "gpu" and plan is jobs.FULL_SIZE:
        arguments.error("JAX sees no card. Run `longformer-jax doctor`, or speed.attention for a CPU")
    start, seconds = time.monotonic(), 60 * arguments.minutes
    print(f"{devices['kinds'][0]}, {os.cpu_count()} cores, {versions()}", flush=True)

    figures = workers.run_all(jobs.of(plan), start + _SHARE_FOR_WORKERS * seconds)
    figures |= first_step.measure(plan.commands, start + seconds)
    goals = list(targets.targets(figures))
    report = {"devices": devices, "versions": versions(), "seconds": round(time.monotonic() - start)}
    report |= {"figures": figures, "targets": [goal._asdict() | {"met": goal.met} for goal in goals]}
    (arguments.output / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    yield f"\nTook {report['seconds']} s. See {arguments.output}."
    yield from goals
