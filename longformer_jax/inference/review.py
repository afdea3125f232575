"""What `evaluate` says besides its scores: each class's own, a confusion matrix, and the mistakes."""

import collections
from collections.abc import Iterable, Iterator

from longformer_jax.data.examples import Example
from longformer_jax.files import JsonDict
from longformer_jax.tasks.predictor import Prediction, Predictor

_WIDEST_MATRIX, _LONGEST_NAME, _NOTHING = 20, 30, "(none)"
_SCORES = ("precision", "recall", "f1")


class Review:
    """It counts pairs of the right and the predicted class. None stands for a miss, or for a finding that is false."""

    def __init__(self, predictor: Predictor, keeps_mistakes: bool) -> None:
        self._predictor, self._keeps_mistakes = predictor, keeps_mistakes
        self._counts = collections.Counter[tuple[str | None, str | None]]()
        self._mistakes: list[JsonDict] = []

    def watching(self, results: Iterable[tuple[Example, Prediction]]) -> Iterator[tuple[Example, Prediction]]:
        for example, prediction in results:
            pairs, mistakes = self._predictor.judge(example, prediction)
            self._counts.update(pairs)
            self._mistakes += [{"place": example.place, **own} for own in mistakes if self._keeps_mistakes]
            yield example, prediction

    def mistakes(self) -> list[JsonDict]:
        """The most confident first, or for a number the furthest off."""
        return sorted(self._mistakes, key=lambda own: -own.get("confidence", own.get("error", 0)))

    def report(self) -> JsonDict:
        """Empty for a task without classes. The matrix has a row for each right class."""
        right, predicted = collections.Counter[str | None](), collections.Counter[str | None]()
        for (truth, guess), count in self._counts.items():
            right[truth] += count
            predicted[guess] += count
        names = sorted(name for name in {*right, *predicted} if name is not None)
        classes = {
            name: {
                "precision": (hits := self._counts[name, name]) / max(1, predicted[name]),
                "recall": hits / max(1, right[name]),
                "f1": 2 * hits / (right[name] + predicted[name]),
                "support": right[name],
            }
            for name in names
        }
        labels = [*names, *[None] * (None in {*right, *predicted})]
        matrix = [[self._counts[truth, guess] for guess in labels] for truth in labels]
        return {"classes": classes, "confusion": {"labels": labels, "matrix": matrix}} if names else {}


def as_tables(report: JsonDict) -> str:
    """For people. With many classes, the commonest confusions stand for the matrix."""
    names, matrix = list(map(_shown, report["confusion"]["labels"])), report["confusion"]["matrix"]
    scores = [
        [_shown(name), *(f"{own[x]:.3f}" for x in _SCORES), own["support"]] for name, own in report["classes"].items()
    ]
    if len(names) <= _WIDEST_MATRIX:
        confusions = [["right \\ predicted", *names], *([name, *row] for name, row in zip(names, matrix, strict=True))]
    else:
        cells = ((a, b, count) for a, row in enumerate(matrix) for b, count in enumerate(row) if count and a != b)
        commonest = sorted(cells, key=lambda cell: -cell[2])[:_WIDEST_MATRIX]
        confusions = [["right", "predicted", "count"], *([names[a], names[b], count] for a, b, count in commonest)]
    return "\n\n".join(map(_aligned, ([["", *_SCORES, "support"], *scores], confusions)))


def _shown(name: str | None) -> str:
    text = _NOTHING if name is None else name if name.isprintable() and name not in ("", _NOTHING) else repr(name)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}..."


def _aligned(rows: list[list[object]]) -> str:
    cells = [list(map(str, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells)
