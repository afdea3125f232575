"""Finds the wanted columns among a table's own."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Self

from longformer_jax.data.readers.files import NoDocumentError
from longformer_jax.errors import option

Names = str | tuple[str, ...]  # a column's name, or its usual names
Columns = Mapping[str, Names]  # by role, such as "text". A role of several words has no option.

_MOST_LISTED = 20
_OPTION = re.compile(r"((?:ending|option|choice|candidate|answer|sol|op)[ _.-]?)(\d\d?|[a-z])|()([a-z])")


class Preferring(tuple[str, ...]):
    """Names of which the others count only in a table that has none of the `first`."""

    first: tuple[str, ...]

    def __new__(cls, first: tuple[str, ...], others: tuple[str, ...] = ()) -> Self:
        names = super().__new__(cls, dict.fromkeys((*first, *others)))
        names.first = getattr(first, "first", first)
        return names


def plain(name: str) -> str:
    """Letter case and spacing do not matter in a name, and a space may stand for a `_` or `-` between words."""
    return " ".join(re.sub(r"(?<=[^\W_])[_-](?=[^\W_])", " ", name).casefold().split())


def find_columns(role: str, names: Names, found: Sequence[str]) -> list[int]:
    """Those that may hold this role, the likeliest first."""
    if isinstance(names, Preferring) and (first := find_columns(role, names.first, found)):
        return first
    places = []
    for name in (names,) if isinstance(names, str) else names:
        exact = [number for number, column in enumerate(found) if column == name]
        places += exact or [number for number, column in enumerate(found) if plain(column) == plain(name)]
    return list(dict.fromkeys(places)) or (
        option_columns(found) if role == "choices" and isinstance(names, tuple) else []
    )


def option_columns(found: Sequence[str]) -> list[int]:
    """A series with one column for each choice, such as ending0, ending1 or A, B, C."""
    series: dict[str, dict[str, int]] = {}
    for number, column in enumerate(found):
        if match := _OPTION.fullmatch(plain(column)):
            series.setdefault(match[1] or "", {})[match[2] or match[4]] = number
    whole = [
        [own[str(mark)] for mark in marks]
        for own in series.values()
        for marks in (range(len(own)), range(1, len(own) + 1), string.ascii_lowercase[: len(own)])
        if len(own) > 1 and own.keys() == set(map(str, marks))
    ]
    return whole[0] if len(whole) == 1 else []


def has_columns(required: Columns, found: Sequence[str]) -> bool:
    return all(find_columns(role, names, found) for role, names in required.items())


def require_columns(required: Columns, found: Sequence[str], origin: str, other_cure: str = "") -> None:
    for role, names in required.items():
        if not find_columns(role, names, found):
            wanted = repr(names) if isinstance(names, str) else " or ".join(map(repr, names))
            listed = ", ".join(repr(column[:40]) for column in found[:_MOST_LISTED])
            more = ", ..." if len(found) > _MOST_LISTED else ""
            cure = f"Set {option(role + '_column')}" if role.isidentifier() else f"Give that name to the {role}"
            raise NoDocumentError(f"{origin} has no column {wanted}, only [{listed}{more}]. {cure}{other_cure}.")
