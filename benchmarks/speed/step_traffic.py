"""Shows where a training step's time goes on a card, by source line, from its compiled text. Nothing is run.

Each launch is given the longer of two times: its bytes at the card's copying rate, and its FLOPs at its matmul rate.
The attention kernels reach neither rate, so they are listed apart. Needs the cross-compile extra but not the card.
"""

import argparse
import collections
import math
from pathlib import Path

from benchmarks.target import Findings
from benchmarks.tools.cards import CARDS, Card, card_mesh
from benchmarks.tools.hlo import Launch, launches
from benchmarks.tools.steps import STEPS, shipped_step


def seconds(launch: Launch, card: Card) -> float:
    matmul_rate = card.tflops * 1e12 / (2 if launch.dtype == "f32" else 1)  # float32 is multiplied as TF32
    return launch.runs * max(launch.bytes / (card.terabytes_a_second * 1e12), launch.flops / matmul_rate)


def report(text: str, card: Card, lines: int) -> float:
    """Prints the table, and gives the milliseconds outside the attention kernels."""
    groups: dict[tuple[str, str], list[Launch]] = collections.defaultdict(list)
    for launch in launches(text):
        groups[f"{launch.kind} {launch.dtype}".strip(), launch.source].append(launch)

    def row(kind: str, source: str, members: list[Launch]) -> str:
        runs, moved, flops = (sum(x.runs * size(x) for x in members) for size in _COLUMNS)
        time = "" if kind == "kernel" else f"{1000 * sum(seconds(x, card) for x in members):.2f}"
        return f"{time:>8}{runs:10,}{moved / 1e9:8.2f}{flops / 1e9:9,.0f}  {kind:13}{source}"

    print("      ms  launches      GB    GFLOP  kind         source")
    for key in sorted(groups, key=lambda key: -sum(seconds(x, card) for x in groups[key]))[:lines]:
        print(row(*key, groups[key]))
    print()
    for kind in sorted({kind for kind, _ in groups}):
        print(row(kind, "in all", [x for key, members in groups.items() if key[0] == kind for x in members]))
    return 1000 * sum(seconds(x, card) for (kind, _), members in groups.items() if kind != "kernel" for x in members)


_COLUMNS = (lambda _: 1, lambda launch: launch.bytes, lambda launch: launch.flops)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", choices=STEPS, default="mlm")
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--rows", type=int, default=8, help="all in one micro-batch (default: %(default)s)")
    parser.add_argument("--stage", type=int, choices=range(1, 6), default=1, help="of enwik8")
    parser.add_argument("--lines", type=int, default=30, help="how many to list (default: %(default)s)")
    parser.add_argument(
        "--text", type=Path, help="a file with any program's `compiled.as_text()`, in place of a config"
    )


def run(arguments: argparse.Namespace) -> Findings:
    if arguments.text:
        text = arguments.text.read_text()
    else:
        program, batch = shipped_step(arguments.config, card_mesh(arguments.card), arguments.stage, arguments.rows)
        shape = next(iter(batch.values())).shape
        print(f"{arguments.config}, {' x '.join(f'{n:,}' for n in shape)} = {math.prod(shape):,} tokens", flush=True)
        text = program.compile(program.trace(batch, shape[0])).as_text() or ""
    card = CARDS[arguments.card]
    print(f"{card.name}: {card.tflops} TFLOP/s, {card.terabytes_a_second} TB/s")
    yield f"\nAt least {report(text, card, arguments.lines):.1f} ms outside the attention kernels."
