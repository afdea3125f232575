"""One picture for each section."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.speed.attention.sections import OURS
from benchmarks.speed.attention.timing import Result


def draw(results: list[Result], title: str, folder: Path) -> None:
    for section, panels in _PANELS.items():
        measured = [result for result in results if result.section == section and result.milliseconds]
        if measured:
            figure = Figure(figsize=(5 * len(panels), 3.6), layout="constrained")
            figure.suptitle(title, fontsize=10)
            for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
                panel(axes, measured)
            figure.savefig(folder / f"{section}.png", dpi=100)


def _bars(backward: bool, label: str) -> Callable[[Any, list[Result]], None]:
    def panel(axes: Any, results: list[Result]) -> None:
        shown = [result for result in results if result.work.backward == backward and not result.work.causal]
        colours = ["tab:blue" if result.name in OURS else "tab:gray" for result in shown]
        bars = axes.barh([getattr(r, label) for r in shown], [r.milliseconds for r in shown], color=colours)
        axes.bar_label(bars, [f"{r.milliseconds:,.4g} ms, {r.matmul_share:.0%}" for r in shown], padding=3, fontsize=8)
        axes.set(xlabel="ms (label: useful work as a share of the matmul rate)", xmargin=0.35)
        axes.set_title("Forward and backward" if backward else "Forward")
        axes.invert_yaxis()

    return panel


def _lines(field: str, unit: float, label: str) -> Callable[[Any, list[Result]], None]:
    def panel(axes: Any, results: list[Result]) -> None:
        for name in dict.fromkeys(result.name for result in results):
            own = [result for result in results if result.name == name]
            axes.loglog([r.work.length for r in own], [getattr(r, field) / unit for r in own], "o-", label=name)
        lengths = sorted({result.work.length for result in results})
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths], fontsize=8)
        axes.set_xticks([], minor=True)
        axes.set(xlabel="length", ylabel=label)
        axes.grid(alpha=0.3)
        axes.legend()

    return panel


_TIME = _lines("milliseconds", 1, "ms, forward and backward")
_PANELS = {
    "peers": [_bars(False, "name"), _bars(True, "name")],
    "lengths": [_TIME, _lines("total_bytes", 1e6, "MB")],
    "features": [_bars(True, "note")],
    "crossover": [_TIME],
}
