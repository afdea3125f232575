"""Reads labels as people write them: words or numbers, one or several."""

import ast
import collections
import contextlib
import json
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from longformer_jax.data.examples import Example, is_missing
from longformer_jax.data.readers.delimited import SEMICOLONS
from longformer_jax.data.readers.tables import Row
from longformer_jax.errors import UsageError, option, real_number

logger = logging.getLogger(__name__)

Label = str | tuple[str, ...]  # "" where a row has none

SINGLE, MULTIPLE, REGRESSION = "single_label_classification", "multi_label_classification", "regression"

_WHOLE = re.compile(r"[+-]?\d+")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_WITH_COMMA = re.compile(r"[+-]?\d+,\d+")
_LIKE_A_NUMBER = re.compile(r"\W*\d[\W\de]*", re.IGNORECASE)  # also with a currency, brackets or thousands marked
_GROUPED = {".": r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", ",": r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"}  # by decimal mark
_MISSING = re.compile(r"n[./]?a\.?|nan|null|nil|<na>|\\n|#n/a|#[\w/]+[!?]|[-?.]+", re.IGNORECASE)
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_FEW_CLASSES = 20  # past this, labels that rarely repeat look like amounts
_MOST_LISTED = 12
# The names of two labels that tell which is which.
_RELEVANT = {"1", "true", "yes", "relevant", "related", "positive", "match", "similar", "duplicate"}
_IRRELEVANT = re.compile(r"0|-1|false|negative|(un|ir|dis|mis|no).*")


def parse_label(value: object, place: str, separator: str | None) -> Label:
    """One spelling for 1, 1.0 and "1", and a tuple for a list, whether it is real or written into a cell."""
    value = list_in(value) if isinstance(value, str) and len(value) <= 10_000 else value
    if isinstance(marked := _dict_in(value), dict):
        marks = {name: label_name(mark, place) for name, mark in marked.items()}
        for name in (name for name, mark in marks.items() if mark not in ("0", "1", "true", "false", "")):
            raise UsageError(f"{place} has {marks[name][:40]!r} for the label {name!r}. In a dict, give each 0 or 1.")
        value = [name for name, mark in marks.items() if mark in ("1", "true")]
    if isinstance(value, str) and separator is not None:
        value = value.split(separator)
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(name for item in value if (name := label_name(item, place)))
    return label_name(value, place)


def _dict_in(value: object) -> object:
    """One that JSON or Python has written into a cell."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(value.strip())
    return value


def label_name(value: object, place: str) -> str:
    if is_missing(value):
        return ""
    if isinstance(value, dict | list | bytes):
        raise UsageError(f"{place} has a {type(value).__name__} as a label. Give a word or a number.")
    name = str(value).strip()
    if name.lower() in ("true", "false"):  # a spreadsheet writes them in capitals
        return name.lower()
    return name.partition(".")[0] if re.fullmatch(r"-?\d+\.0*", name) else name


def as_tuple(label: Label) -> tuple[str, ...]:
    return label if isinstance(label, tuple) else (label,) * bool(label)


def guess_problem_type(examples: Sequence[Example]) -> str:
    names = {name for example in examples for name in as_tuple(example.answer)}
    numeric = set(filter(_LIKE_A_NUMBER.fullmatch, names))
    ask = f"Set data.problem_type to {REGRESSION} or {SINGLE}"
    if 2 * len(numeric) > len(names):  # one stray cell must not turn amounts into classes
        if with_comma := sorted(filter(_WITH_COMMA.fullmatch, numeric)):
            raise UsageError(
                f"The label {with_comma[0]!r} may be one number or two. {ask}, or {option('label_separator')}."
            )
        if any(_NUMBER.fullmatch(name) and not _WHOLE.fullmatch(name) for name in numeric):
            return REGRESSION
    if any(isinstance(example.answer, tuple) for example in examples):
        return MULTIPLE
    if len(names) > max(_FEW_CLASSES, len(examples) / (10 if 2 * len(numeric) > len(names) else 2)):
        raise UsageError(
            f"There are {len(names):,} different labels, such as {min(names - {''})[:40]!r}, which may be amounts or "
            f"classes. {ask}, or check {option('label_column')}."
        )
    refuse_joined_labels(names, f", or data.problem_type to {SINGLE}")
    return SINGLE


def refuse_joined_labels(names: Collection[str], other_cure: str = "") -> None:
    for separator in ",;|":
        for name in sorted(name for name in names if separator in name):
            if all(part.strip() in names for part in name.split(separator)):
                raise UsageError(
                    f"The label {name!r} looks like several. "
                    f"Set {option('label_separator')} to {separator!r}{other_cure}."
                )


def is_indicator_list(labels: Iterable[Label]) -> bool:
    """Whether these are rows like [0, 1, 0], with an entry for each class, and not lists of class numbers."""
    rows = set(map(as_tuple, labels))
    return len({len(row) for row in rows}) == 1 and all(len(row) > 1 and {*row} <= {"0", "1"} for row in rows)


def collect_names(written: Iterable[str]) -> tuple[str, ...]:
    """In numeric or alphabetical order. Of one name's spellings, the commonest stands for all."""
    counts = collections.Counter(written)
    names: dict[str, str] = {}
    for name, count in counts.most_common():
        if (usual := names.setdefault(_key(name), name)) != name:
            logger.warning(
                "Labels %r read as %r: %d. To keep them apart, list both in data.labels.", name, usual, count
            )
    lone = [name for name in names.values() if counts[name] == 1]
    if lone and counts.total() > 10 * len(names):
        logger.warning("Labels that occur only once, and may be mistyped: %d, such as %s.", len(lone), lone[:5])
    numbered = all(map(_WHOLE.fullmatch, names))
    return tuple(sorted(names.values(), key=lambda name: (int(name) if numbered else 0, name.casefold())))


def check_for_missing(examples: Iterable[Example]) -> None:
    """R, pandas and spreadsheets write a word where a value is missing, but it may be a class too."""
    places = {name: example.place for example in reversed(list(examples)) for name in as_tuple(example.answer)}
    others = [name for name in places if not (_WHOLE.fullmatch(name) or name in ("true", "false"))]
    marks = [name for name in others if _MISSING.fullmatch(name) or (name == "None" and len(others) == 1)]
    if marks and len(marks) < len(places):
        raise UsageError(
            f"{places[marks[0]]} has the label {marks[0]!r}, which may mark a missing value. "
            "Take such rows out or, if it is a class, list every label in data.labels."
        )


class LabelNumbers:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._numbers = {_key(name): number for number, name in enumerate(names)}
        self._numbers |= {name: number for number, name in enumerate(names)}

    def __contains__(self, name: str) -> bool:
        return name in self._numbers or _key(name) in self._numbers

    def of(self, name: str, place: str) -> int:
        number = self._numbers.get(name, self._numbers.get(_key(name)))
        if number is None:
            listed = ", ".join(map(repr, self.names[:_MOST_LISTED])) + ", ..." * (len(self.names) > _MOST_LISTED)
            raise UsageError(
                f"{place} has the label {name[:80]!r}, which training has not seen; it knows {listed}. "
                "Correct it, or train on examples of it."
            )
        return number


def with_decimal_point(value: object, mark: str) -> object:
    """A number that was written with this decimal mark, and perhaps the other between thousands."""
    if isinstance(value, str) and (
        re.fullmatch(_GROUPED[mark], value.strip()) or re.fullmatch(rf"\s*[+-]?\d+[{mark}]\d+\s*", value)
    ):
        return value.replace("." if mark == "," else ",", "").replace(",", ".")
    return value


def refuse_unclear_points(rows: Iterable[Row]) -> Iterator[Row]:
    """Where decimals may follow a comma, 1.200 may be 1200. Any other number with a point shows that it is not."""
    unclear, has_points, has_commas = None, False, False
    for row in rows:
        if isinstance(label := row.values.get("label"), str):
            if re.fullmatch(_GROUPED[","], label.strip()) and "," not in label:
                unclear = unclear or f"{row.place} has the label {label.strip()!r}, whose point may mark thousands."
            else:
                has_points |= "." in label and bool(_NUMBER.fullmatch(label.strip()))
            has_commas |= row.format.startswith(SEMICOLONS) or bool(re.fullmatch(r"[+-]?[\d.]+,\d+", label.strip()))
        yield row
    if unclear and has_commas and not has_points:
        raise UsageError(f"{unclear} Set {option('decimal_mark')} to '.' or ','.")


def relevant_number(labels: LabelNumbers, given: str | None) -> int | None:
    """The output by which a model for pairs ranks. None if its labels' names do not tell."""
    names = [name.casefold() for name in labels.names]
    if given is not None:
        if given not in labels:
            raise UsageError(
                f"The model has no label {given!r}. Set {option('relevant_label')} to one of {labels.names[:9]}."
            )
        return labels.of(given, "")
    for number in range(len(names)) if len(names) <= 2 else ():
        if len(names) == 1 or (names[number] in _RELEVANT and _IRRELEVANT.fullmatch(names[1 - number])):
            return number
    return None


def class_weights(given: object, labels: LabelNumbers, balanced: np.ndarray) -> np.ndarray:
    """From "balanced", a weight for each label in order, or pairs of a label and its weight, which is otherwise 1."""
    if given == "balanced":
        return balanced.astype(np.float32)
    pairs = isinstance(given, tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in given)
    if not isinstance(given, tuple) or not (pairs or len(given) == len(labels.names)):
        raise UsageError(
            f"data.class_weights must be 'balanced', a dict by label, or one for each of {list(labels.names[:20])}."
        )
    weights = np.ones(len(labels.names), np.float32)
    for name, weight in given if pairs else zip(labels.names, given, strict=True):
        weights[labels.of(label_name(name, ""), "data.class_weights")] = real_number("A class weight", weight, 0)
    return weights


def decimal_in(name: str) -> float | None:
    """A decimal comma is read, unless it may separate thousands."""
    name = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", name.replace("\N{MINUS SIGN}", "-"))  # as in 1 200
    if "." in name and "," in name:
        name = str(with_decimal_point(name, max(".,", key=name.rfind)))
    if _WITH_COMMA.fullmatch(name) and not re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", name):
        name = name.replace(",", ".")
    return float(name) if _NUMBER.fullmatch(name) and abs(float(name)) <= np.finfo(np.float32).max.item() else None


def number_in(name: str, place: str) -> float:
    if (number := decimal_in(name)) is None:
        raise UsageError(
            f"{place} has {name[:80]!r} as its label, and regression needs a number such as 1234.5. "
            f"Set {option('decimal_mark')} or, if the labels are classes, data.problem_type to {SINGLE}."
        )
    return number


def list_in(text: str, typed: bool = True) -> object:
    """A list in a cell, as Python, JSON or NumPy writes it, or `typed` with no quotation marks. Other text stays."""
    if text.strip()[:1] + text.strip()[-1:] != "[]":
        return text
    inside = text.strip()[1:-1]
    if all(map(_NUMBER.fullmatch, inside.split())):
        return inside.split()
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    quoted = re.findall(_QUOTED, inside)
    with_commas = f"[{', '.join(quoted)}]" if not re.sub(_QUOTED, "", inside).strip() else text.strip()
    try:
        return ast.literal_eval(with_commas)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return inside.split(",") if typed and "," in inside else text


def _key(name: str) -> str:
    """Letter case, spacing and the way an accent is encoded do not make another label."""
    return " ".join(unicodedata.normalize("NFD", name).casefold().split())
