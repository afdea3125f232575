"""Times whole commands with no flags, beside the source model in its own library and in ONNX Runtime.

DIR has hyperpartisan/ and covid_qa/. The peers need the `benchmark` extra.
"""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed.commands import parts, training, whole
from benchmarks.speed.commands.jobs import JOBS
from benchmarks.target import Findings
from longformer_jax.cli.process import collect_garbage_rarely, keep_freed_memory

_SECTIONS = ("matmuls", *JOBS, "after-start-up", "host", "dtypes", "fine-tuning")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sections", nargs="+", choices=_SECTIONS, default=_SECTIONS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer_python", default=sys.executable, help="if the peers are in another environment")
    parser.add_argument("--work", type=Path, help="keeps the converted models for the next run")


def run(arguments: argparse.Namespace) -> Findings:
    keep_freed_memory()  # these two as the commands do
    collect_garbage_rarely()
    with tempfile.TemporaryDirectory() as temporary:
        given, rounds = (arguments.data, arguments.work or Path(temporary)), arguments.rounds
        sections: dict[str, Callable[[], Findings]] = {
            "matmuls": lambda: whole.matmuls(arguments.peer_python),
            **{x: functools.partial(whole.against_peers, x, *given, arguments.peer_python, rounds) for x in JOBS},
            "after-start-up": lambda: parts.after_start_up(*given, rounds),
            "host": lambda: parts.host(*given),
            "dtypes": lambda: parts.dtypes(*given),
            "fine-tuning": lambda: training.fine_tuning(*given),
        }
        for name in arguments.sections:
            yield f"\n{name}"
            yield from sections[name]()
