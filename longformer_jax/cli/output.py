"""Writes predictions and vectors in the format that the output's suffix names. A file appears only once it is whole."""

import csv
import itertools
import json
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import orjson
from tqdm import tqdm

from longformer_jax.files import JsonDict, replacing

_FORMULA = re.compile(r"[\t\r\n']|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_ROWS_IN_A_GROUP = 8192


def write_records(records: Iterable[JsonDict], output: Path | None, usual: str = ".jsonl") -> None:
    """`usual` is the format for a suffix that names none. Only a search writes a TREC run."""
    if output is None:
        for line in map(_line, records):
            tqdm.write(line, file=sys.stdout) if sys.stdout.isatty() else print(line)
        return
    with replacing(output.resolve()) as temporary:
        write = _WRITERS.get(output.suffix.lower(), _write_trec if usual == ".trec" else _write_lines)
        write(iter(records), temporary)


def _write_lines(records: Iterator[JsonDict], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{_line(record)}\n" for record in records)


def _write_trec(records: Iterator[JsonDict], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for record in records:
            query, document = (_trec_id(record[name]) for name in ("query_id", "id"))
            file.write(f"{query} Q0 {document} {record['rank']} {record['score']:.9g} longformer-jax\n")


def _trec_id(id: str) -> str:
    """A space would end the field, so it is written as in a URL. A % stays, as in the qrels, unless it misleads."""
    if not re.search(r"\s|%25", id + unquote(id)) and unquote(id).isprintable():
        return id
    return "".join(x if x.isprintable() and x not in " %" else quote(x, errors="surrogatepass") for x in id)


def _write_csv(records: Iterator[JsonDict], path: Path) -> None:
    """A dict gives a column for each key, and a list is one cell of JSON. Only text is in quotation marks."""
    columns, count = dict[str, None](), 0
    with tempfile.TemporaryFile(dir=path.parent) as held, path.open("w", encoding="utf-8", newline="") as file:
        for record in records:  # a later row may have more fields, so the header waits for the last
            cells: JsonDict = {}
            for name, value in record.items():
                is_split = isinstance(value, dict) and name != "id"
                cells |= {f"{name}.{key}": x for key, x in value.items()} if is_split else {name: value}
            pickle.dump({name: _cell(value) for name, value in cells.items()}, held)
            columns, count = columns | dict.fromkeys(cells), count + 1
        held.seek(0)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([map(_cell, columns)] * bool(count))
        writer.writerows(map(pickle.load(held).get, columns) for _ in range(count))


def _cell(value: object) -> str | float | None:
    """A spreadsheet would run a text that starts like a formula, unless an apostrophe comes first."""
    value = _plain(value) if hasattr(value, "tolist") else value
    if value is None or isinstance(value, int | float):
        return value
    text = _json(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if _FORMULA.match(text) else text


def _write_npy(records: Iterator[JsonDict], path: Path) -> dict[str, list[Any]]:
    """Gives the other fields by column, as the file has no place for them."""
    import numpy as np

    first = next(records)
    columns: dict[str, list[Any]] = {name: [] for name in first if name not in ("embedding", "passes")}
    header = {"descr": "<f4", "fortran_order": False, "shape": (0, len(first["embedding"]))}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)  # it leaves room for the first axis to grow
        for record in itertools.chain([first], records):
            file.write(record["embedding"].astype("<f4").tobytes())
            for name, column in columns.items():
                column.append(record[name])
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (len(columns["id"]), len(first["embedding"]))})
    return columns


def _write_parquet(records: Iterator[JsonDict], path: Path) -> None:
    """The ids' type is known only at the end, so the vectors wait on disk."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import parquet

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f"{path.name}.") as scratch:
        others, vectors = _write_npy(records, held := Path(scratch, "vectors.npy")), np.load(held, mmap_mode="r")
        given = others.pop("id")
        kinds = {type(x) for x in given if x is not None}
        is_plain = len(kinds) == 1 and not (
            kinds & {list, dict} or any(x.bit_length() > 63 for x in given if x and int in kinds)
        )
        ids = pa.array(given if is_plain else [None if x is None else str(x) for x in given])
        table = pa.table({"id": ids, **others})
        schema = table.schema.append(pa.field("embedding", pa.list_(pa.float32(), vectors.shape[1])))
        with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
            for rows in (slice(first, first + _ROWS_IN_A_GROUP) for first in range(0, len(ids), _ROWS_IN_A_GROUP)):
                lists = pa.FixedSizeListArray.from_arrays(np.ravel(vectors[rows]), vectors.shape[1])
                writer.write_table(pa.table([*table[rows].columns, lists], schema=schema))


def _line(record: JsonDict) -> str:
    """A vector at its end is written by orjson, which is far faster. It would not escape other text as we do."""
    name, vector = next(reversed(record.items()))
    if getattr(vector, "dtype", None) != "float32" or vector.ndim != 1:
        return _json(record)
    if b"null" in (numbers := orjson.dumps(vector.copy(), option=orjson.OPT_SERIALIZE_NUMPY)):  # for NaN
        return _json(record)
    return f"{_json(record | {name: None}).removesuffix('null}')}{numbers.decode()}}}"


def _json(value: object, ensure_ascii: bool = True) -> str:
    return _ENCODERS[ensure_ascii].encode(value)


def _plain(value: Any) -> object:
    """A float32 needs no more than nine digits. An id from Parquet may be a date or a decimal."""
    if not hasattr(value, "tolist"):
        return str(value)
    if value.dtype != "float32":
        return value.tolist()
    if value.ndim == 1:
        return [float(f"{number:.9g}") for number in value.tolist()]
    return list(map(_plain, value)) if value.ndim else float(f"{value:.9g}")


_ENCODERS = {x: json.JSONEncoder(default=_plain, allow_nan=False, ensure_ascii=x) for x in (False, True)}
_WRITERS: dict[str, Callable[[Iterator[JsonDict], Path], object]] = dict.fromkeys((".jsonl", ".json"), _write_lines)
_WRITERS |= {".csv": _write_csv, ".npy": _write_npy, ".parquet": _write_parquet}
