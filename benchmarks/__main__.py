"""Runs one benchmark: python -m benchmarks GROUP.NAME [--help]

A benchmark is a module, or a folder's run.py, with `add_arguments(parser)` and `run(arguments)`, which yields its
findings. The exit status is 1 if a target is missed. README.md has the methods.
"""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.target import Target

BENCHMARKS = {
    f"{group}.{module.name}": f"benchmarks.{group}.{module.name}{'.run' * module.ispkg}"
    for group in ("speed", "quality", "memory")
    for module in pkgutil.iter_modules([str(Path(__file__).with_name(group))])
}


def main(argv: Sequence[str], **overrides: object) -> int:
    """`overrides` are arguments that have no flag, such as smaller sizes for a test."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    name = parser.parse_args(argv[:1]).name
    benchmark = importlib.import_module(BENCHMARKS[name])
    parser = argparse.ArgumentParser(f"{parser.prog} {name}", description=benchmark.__doc__)
    benchmark.add_arguments(parser)
    missed = False
    for finding in benchmark.run(parser.parse_args(argv[1:], argparse.Namespace(error=parser.error, **overrides))):
        print(finding, flush=True)
        missed |= isinstance(finding, Target) and not finding.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
