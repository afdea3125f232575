"""Show how runs differ: their config keys, their final scores and their curves."""

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

from longformer_jax.errors import UsageError, printable
from longformer_jax.files import JsonDict, check_output, replacing

_WIDEST_CELL = 48
_MOST_CURVES = 6


class _Run(NamedTuple):
    name: str
    config: JsonDict
    lines: list[JsonDict]

    def curve(self, figure: str) -> list[tuple[int, float]]:
        return [(line["step"], line[figure]) for line in self.lines if line.get(figure) is not None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="work directories, finished or not")
    parser.add_argument("--output", type=Path, metavar="FIGURE", help="draws the curves into this .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> None:
    output, paths = arguments.output and arguments.output.expanduser(), [path.expanduser() for path in arguments.runs]
    if output and (output.suffix.lower() not in (".png", ".svg", ".pdf") or not output.parent.is_dir()):
        raise UsageError(f"--output {output} must name a .png, .svg or .pdf file in a folder that exists.")
    if output:
        check_output(output, data=[], models=paths)
    names = [path.resolve().name for path in paths]
    runs = [_read(path, name if names.count(name) == 1 else str(path)) for path, name in zip(paths, names, strict=True)]
    scores = list(dict.fromkeys(x for own in runs for line in own.lines for x in line if x.startswith("eval/")))
    print(printable(_table(runs, scores)))
    if output:
        _draw(runs, scores, output)


def _read(path: Path, name: str) -> _Run:
    from longformer_jax.tasks.registry import shipped_tasks
    from longformer_jax.tasks.task import Task
    from longformer_jax.training.run.logs import read_lines
    from longformer_jax.training.run.workdir import RECORDED_KEYS, Workdir

    if (stored := Workdir(path).stored_config()) is None:
        raise UsageError(f"{path} is not a run's work directory. Give the folder that holds its metrics.jsonl.")
    config = Workdir(path).recorded(shipped_tasks().get(stored["task"], Task))  # type: ignore[type-abstract]
    config = {key: value for key, value in config.items() if key not in RECORDED_KEYS}
    return _Run(name, config, read_lines(Workdir(path).metrics_file))


def _table(runs: list[_Run], scores: list[str]) -> str:
    rows = [["", *(own.name for own in runs)]]
    for key in sorted({key for own in runs for key in own.config}):
        cells = [json.dumps(own.config[key], ensure_ascii=False) if key in own.config else "-" for own in runs]
        if len(set(cells)) > 1:
            rows.append([key, *(_shortened(cell, cells) for cell in cells)])
    for figure in ("step", "loss", *scores):
        rows.append([figure, *(_number(curve[-1][1]) if (curve := own.curve(figure)) else "-" for own in runs)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _number(value: float) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _shortened(cell: str, others: list[str]) -> str:
    """From just before where it differs from the others."""
    if len(cell) <= _WIDEST_CELL:
        return cell
    start = max(0, next((at for at in range(len(cell)) if any(x[at : at + 1] != cell[at] for x in others)), 0) - 8)
    return "..." * (start > 0) + cell[start : start + _WIDEST_CELL] + "..." * (start + _WIDEST_CELL < len(cell))


def _draw(runs: list[_Run], scores: list[str], output: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("The figure needs matplotlib: pip install matplotlib.") from None

    # Counts, such as that of the examples, are whole numbers.
    changing = [
        x
        for x in scores
        if any(isinstance(y, float) and len(own.curve(x)) > 1 for own in runs for _, y in own.curve(x))
    ]
    figures = ["loss", *changing][:_MOST_CURVES]
    columns = min(3, len(figures))
    rows = math.ceil(len(figures) / columns)
    page = Figure(figsize=(4.8 * columns, 3.4 * rows + 0.5), layout="constrained")
    for number, figure in enumerate(figures, 1):
        axes = page.add_subplot(rows, columns, number, xlabel="step")
        axes.set_title(figure, parse_math=False)
        for own in runs:
            curve = own.curve(figure)
            axes.plot([x for x, _ in curve], [y for _, y in curve], marker="." * (len(curve) < 30), linewidth=1)
    legend = page.legend(page.axes[0].lines, [own.name for own in runs], loc="outside lower center", ncols=3)
    for text in legend.get_texts():
        text.set_parse_math(False)
    with replacing(output.resolve()) as draft:
        page.savefig(draft, format=output.suffix[1:].lower(), dpi=110)
