"""Finds the wanted columns among a table's own."""

from collections.abc import Mapping, Sequence

from longformer_jax.errors import UsageError

Names = str | tuple[str, ...]  # a column's name, or its usual names in order of preference
Columns = Mapping[str, Names]  # by role, such as "text"

_MOST_LISTED = 20


def find_column(names: Names, found: Sequence[str], origin: str) -> int | None:
    """An exact match, or else one that differs only in letter case and in spaces at its ends."""
    for name in _each(names):
        exact = [number for number, column in enumerate(found) if column == name]
        alike = exact or [number for number, column in enumerate(found) if same_name(column, name)]
        if len(alike) > 1:
            raise UsageError(f"{origin} has {len(alike)} columns named {name!r}. Rename all but one.")
        if alike:
            return alike[0]
    return None


def same_name(column: str, names: Names) -> bool:
    return any(column.strip().casefold() == name.strip().casefold() for name in _each(names))


def require_columns(required: Columns, found: Sequence[str], origin: str) -> None:
    for role, names in required.items():
        if not any(same_name(column, names) for column in found):
            wanted = " or ".join(map(repr, _each(names)))
            listed = ", ".join(repr(column[:40]) for column in found[:_MOST_LISTED])
            more = ", ..." if len(found) > _MOST_LISTED else ""
            raise UsageError(f"{origin} has no column {wanted}, only [{listed}{more}]. Set data.{role}_column.")


def _each(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names
