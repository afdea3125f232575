"""Finds the wanted columns among a table's own."""

from collections.abc import Mapping, Sequence

from longformer_jax.errors import UsageError

_MOST_LISTED = 20


def find_column(name: str, found: Sequence[str], origin: str) -> int | None:
    """An exact match, or else one that differs only in letter case and in spaces at its ends."""
    exact = [number for number, column in enumerate(found) if column == name]
    alike = exact or [number for number, column in enumerate(found) if same_name(column, name)]
    if len(alike) > 1:
        raise UsageError(f"{origin} has {len(alike)} columns named {name!r}. Rename all but one.")
    return alike[0] if alike else None


def same_name(column: str, name: str) -> bool:
    return column.strip().casefold() == name.strip().casefold()


def require_columns(required: Mapping[str, str], found: Sequence[str], origin: str) -> None:
    """`required` maps a role, such as "text", to the name of its column."""
    for role, name in required.items():
        if not any(same_name(column, name) for column in found):
            listed = ", ".join(repr(column[:40]) for column in found[:_MOST_LISTED])
            more = ", ..." if len(found) > _MOST_LISTED else ""
            raise UsageError(f"{origin} has no column {name!r}, only [{listed}{more}]. Set data.{role}_column.")
