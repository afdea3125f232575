"""Reads a multiple-choice question's candidates, and finds the one that its label names."""

import string
from collections.abc import Iterable

from longformer_jax.data.examples import is_missing, text_in
from longformer_jax.data.labels import list_in
from longformer_jax.data.readers.columns import plain
from longformer_jax.data.readers.tables import Row
from longformer_jax.errors import UsageError, option


def read_choices(row: Row) -> tuple[tuple[str, ...], list[str]]:
    """The texts and, if they have any, their names: those of their columns, or ARC's labels."""
    value, names = row.values["choices"], []
    if isinstance(value, str):
        value = list_in(value, typed=False)
    if isinstance(value, list) and value and all(isinstance(x, dict) and {"label", "text"} <= x.keys() for x in value):
        value = {x["label"]: x["text"] for x in value}
    elif isinstance(value, dict) and isinstance(value.get("text"), list):
        value = dict(zip(value.get("label") or string.ascii_uppercase, value["text"], strict=False))
    if isinstance(value, dict):
        names, value = list(map(str, value)), list(value.values())
        while value and (is_missing(value[-1]) or value[-1] == ""):  # this question has fewer than the others
            value.pop()
    if not isinstance(value, list | tuple) or not value:
        raise UsageError(f"{row.place} has no list as its choices. Give one, or set {option('choices_column')}.")
    texts = tuple(str(x) if isinstance(x, int | float) else text_in(x, row.place, "choices") for x in value)
    return texts, names[: len(texts)]


def how_labels_count(rows: Iterable[Row]) -> tuple[bool, int | None]:
    """Whether some label is a number that is no choice's text, and whether they start at 0 or 1, if a row shows it."""
    are_numbers = False
    for row in rows:
        choices, names = read_choices(row)
        label = str(row.values["label"]).strip().removesuffix(".0")
        if not label.isdecimal():
            break
        if label not in (*map(str.strip, choices), *names):
            if label in ("0", str(len(choices))):
                return True, int(label != "0")
            are_numbers = True
    return are_numbers, None


def right_choice(row: Row, kind: str | None, first: int | None, are_numbers: bool) -> int:
    """Without `kind`, every reading that fits must agree, unless the file has shown that its labels `are_numbers`."""
    (choices, names), label = read_choices(row), row.values["label"]
    written, texts = str(label).strip(), [choice.strip() for choice in choices]
    counting = kind if kind in ("index", "number") else "number" if first == 1 else "index"
    letters = names if all(len(x) == 1 for x in names) and names else string.ascii_uppercase[: len(texts)]
    readings = {
        "text": [n for n, text in enumerate(texts) if text == written]
        or [n for n, text in enumerate(texts) if text.lower() == written.lower()],
        counting: [
            n
            for n in range(len(texts))
            if written.removesuffix(".0") == str(n + (counting == "number")) and written not in names
        ],
        "letter": [n for n, letter in enumerate(letters) if written == letter],
    }
    found = {name: own[0] for name, own in readings.items() if own and kind in (None, name)}
    if are_numbers and counting in found:
        return found[counting]
    if not found and kind in (None, "letter"):  # such as "b", "(B)" or "option_2"
        key = plain(written).strip("().")
        matches = [number for own in (names, letters) for number, name in enumerate(own) if plain(name) == key]
        found = {"letter": matches[0]} if matches else {}
    if label is None or not found:
        raise UsageError(
            f"{row.place} has the label {written[:60]!r}, which is none of its {len(choices)} choices. Give the right "
            f"choice's text, its letter, or its {counting} from {int(counting == 'number')}; "
            f"or set {option('label_kind')}."
        )
    if len({texts[number] for number in found.values()}) > 1:
        one, other, *_ = found
        raise UsageError(
            f"{row.place} has the label {written!r}, one choice's {one} and another's {other}. "
            f"Set {option('label_kind')} to one of those words."
        )
    return next(iter(found.values()))
