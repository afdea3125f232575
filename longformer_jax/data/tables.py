"""Streams the rows of a table: CSV, TSV, JSON, Parquet or a hub dataset."""

import dataclasses
import glob
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longformer_jax.data import text_files
from longformer_jax.data.columns import Columns, find_column, require_columns
from longformer_jax.data.delimited import read_delimited
from longformer_jax.data.json_files import read_records
from longformer_jax.data.locations import find_files, table_kind
from longformer_jax.errors import UsageError, first_line


class Row(NamedTuple):
    place: str  # such as "Line 7 of train.csv", to start a message with
    values: dict[str, Any]  # by role; None where the row has none, and always text from a CSV or TSV file


@dataclasses.dataclass(frozen=True)
class Table:
    """A file, a folder of files or a hub dataset."""

    path: str
    encoding: str | None = None
    subset: str | None = None
    split: str = "train"

    def rows(self, required: Columns, optional: Columns | None = None) -> Iterator[Row]:
        files = find_files(self.path)
        if not files:
            yield from select(_numbered(_hub_rows(self), self.path), required, optional, self.path)
        for file in files:
            yield from read_file(file, required, self.encoding, optional)


def read_file(path: Path, required: Columns, encoding: str | None, optional: Columns | None = None) -> Iterator[Row]:
    kind = table_kind(path)
    if kind == "json":
        yield from select(read_records(path, encoding), required, optional, str(path))
    elif kind == "parquet":
        yield from select(_numbered(_parquet_rows(path), str(path)), required, optional, str(path))
    else:
        header, rows = read_delimited(path, encoding, required)
        places = {role: find_column(name, header, str(path)) for role, name in {**(optional or {}), **required}.items()}
        for line, cells in rows:
            yield Row(f"Line {line} of {path}", _pick(places, cells))


def select(
    records: Iterable[tuple[str, dict[str, Any]]], required: Columns, optional: Columns | None, origin: str
) -> Iterator[Row]:
    """The first record must have every required column. A later one may lack some."""
    columns = {**(optional or {}), **required}
    for count, (place, record) in enumerate(records):
        names = list(map(str, record))
        if count == 0:
            require_columns(required, names, origin)
        places = {role: find_column(name, names, place) for role, name in columns.items()}
        yield Row(place, _pick(places, list(record.values())))


def _pick(places: dict[str, int | None], cells: list[Any]) -> dict[str, Any]:
    return {role: None if at is None else cells[at] for role, at in places.items()}


def _numbered(records: Iterable[dict[str, Any]], origin: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, record in enumerate(records, 1):
        if sum(len(value) for value in record.values() if isinstance(value, str)) > (most := text_files.LONGEST_RECORD):
            raise UsageError(f"Row {number} of {origin} is longer than the limit of {most:,} characters. Split it.")
        yield f"Row {number} of {origin}", record


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import datasets

    try:
        if path.stat().st_size:
            # Unlike load_dataset, this sends no download count over the network.
            yield from _with_names(datasets.Dataset.from_parquet(glob.escape(str(path.absolute())), streaming=True))
    except Exception as error:  # datasets passes on the errors of many libraries
        raise UsageError(f"{path} cannot be read ({first_line(error)}). Fetch it again.") from None


def _hub_rows(table: Table) -> Iterator[dict[str, Any]]:
    import datasets

    try:
        yield from _with_names(datasets.load_dataset(table.path, table.subset, split=table.split, streaming=True))
    except Exception as error:
        raise UsageError(
            f"{table.path} is not a file or folder here, and the Hugging Face hub did not give it as a dataset "
            f"({first_line(error)}). Check the name, data.subset, data.split and the connection."
        ) from None


def _with_names(dataset: Any) -> Iterator[dict[str, Any]]:
    """A dataset stores a class as a number, and -1 where it is unknown."""
    features = {column: getattr(kind, "feature", kind) for column, kind in (dataset.features or {}).items()}
    classes = {column: dict(enumerate(kind.names)) for column, kind in features.items() if hasattr(kind, "names")}
    for record in dataset:
        for column, names in classes.items():
            value = record[column]
            record[column] = list(map(names.get, value)) if isinstance(value, list) else names.get(value)
        yield record
