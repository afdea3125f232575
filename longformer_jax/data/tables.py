"""Streams the rows of a table: CSV, TSV, JSON Lines, Parquet or a hub dataset."""

import glob
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from longformer_jax.data.columns import find_column, require_columns
from longformer_jax.data.delimited import read_delimited
from longformer_jax.data.text_files import OPENERS, read_lines
from longformer_jax.errors import UsageError, first_line

KINDS = {
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".jsonl", ".jsonlines", ".ndjson", ".json"), "json"),
    ".parquet": "parquet",
}


class Row(NamedTuple):
    place: str  # such as "Line 7 of train.csv", to start a message with
    values: dict[str, Any]  # by role; None where the row has none, and always text from a CSV or TSV file


def suffix_of(path: Path) -> str:
    """The one that names the format, past a compression's suffix or a shard's number."""
    suffixes = (suffix.lower() for suffix in reversed(path.suffixes))
    return next((suffix for suffix in suffixes if suffix not in OPENERS and not suffix[1:].isdigit()), "")


def read_file(path: Path, columns: Mapping[str, str], encoding: str | None) -> Iterator[Row]:
    """`columns` maps a role, such as "text", to the name of its column."""
    kind = KINDS[suffix_of(path)]
    if kind == "delimited":
        header, rows = read_delimited(path, encoding, columns)
        places = {role: find_column(name, header, str(path)) for role, name in columns.items()}
        for line, cells in rows:
            yield Row(f"Line {line} of {path}", {role: cells[at] for role, at in places.items() if at is not None})
    elif kind == "json":
        yield from _select(_json_objects(path, encoding), columns, "Line", str(path))
    else:
        yield from _select(enumerate(_parquet_rows(path), 1), columns, "Row", str(path))


def read_hub(name: str, subset: str | None, split: str, columns: Mapping[str, str]) -> Iterator[Row]:
    return _select(enumerate(_hub_rows(name, subset, split), 1), columns, "Row", name)


def _select(
    records: Iterable[tuple[int, dict[str, Any]]], columns: Mapping[str, str], unit: str, origin: str
) -> Iterator[Row]:
    """The first record must have every column. A later one may lack some."""
    for count, (number, record) in enumerate(records):
        names, cells, place = list(record), list(record.values()), f"{unit} {number} of {origin}"
        if count == 0:
            require_columns(columns, names, origin)
        places = {role: find_column(name, names, place) for role, name in columns.items()}
        yield Row(place, {role: None if at is None else cells[at] for role, at in places.items()})


def _json_objects(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """datasets would refuse a file in which any other column changes its type, and would name no line."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        try:
            record = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UsageError(f"Line {number} of {path} is not a JSON object. Write one object on each line.")
        if record:
            yield number, record


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import datasets

    try:
        if path.stat().st_size:
            # Unlike load_dataset, this sends no download count over the network.
            yield from datasets.Dataset.from_parquet(glob.escape(str(path.absolute())), streaming=True)
    except Exception as error:  # datasets passes on the errors of many libraries
        raise UsageError(f"{path} cannot be read ({first_line(error)}). Fetch it again.") from None


def _hub_rows(name: str, subset: str | None, split: str) -> Iterator[dict[str, Any]]:
    import datasets

    try:
        yield from datasets.load_dataset(name, subset, split=split, streaming=True)
    except Exception as error:
        raise UsageError(
            f"{name} is not a file or folder here, and the Hugging Face hub did not give it as a dataset "
            f"({first_line(error)}). Check the name, data.subset, data.split and the connection."
        ) from None
