"""Times what training does to get its first step: tracing, choosing the micro-batch and compiling, for an absent card.

No cache is used, so give each config a process of its own. Needs the cross-compile extra. A card that is present also
times its matmuls and fusions, which `speed.gpu` includes.
"""

import argparse
import time

from benchmarks.target import Findings
from benchmarks.tools.cards import CARDS, card_mesh
from benchmarks.tools.steps import STEPS, shipped_step
from longformer_jax.training.micro_batch import fit_step

_DEVICE_BYTES = 63_700_000_000  # JAX's share of an 80 GB card


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", choices=STEPS, default="mlm")
    parser.add_argument("--card", choices=CARDS, default="h100")


def run(arguments: argparse.Namespace) -> Findings:
    program, batch = shipped_step(arguments.config, card_mesh(arguments.card))
    start = time.perf_counter()
    step = fit_step(program, batch, _DEVICE_BYTES)
    seconds = time.perf_counter() - start
    yield (
        f"{arguments.config}: {seconds:.0f} s, for {step.rows_per_device} rows at a time in {step.memory / 1e9:.1f} GB"
    )
