"""Reads the records in a JSON file: one on each line, in a list, as pandas writes them, or nested as SQuAD's are."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from longformer_jax.data.readers import files as text_files
from longformer_jax.data.readers.columns import Columns, has_columns
from longformer_jax.data.readers.delimited import Records
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, option
from longformer_jax.files import JsonDict

_VISIBLE = re.compile(rf"[^\s{text_files.BOM}]")
_DECODER = json.JSONDecoder()
_WRAPPERS = ("data", "texts", "documents", "docs", "rows", "records", "items", "examples", "inputs")
_LONGEST_VALUE = 10**9  # characters. A file that is one value is held whole, in several times that memory.


def read_json_file(path: Path, data: Dataset, required: Columns) -> tuple[str, Records]:
    def records() -> Records:
        top = list(itertools.islice(values := _values(path, data.encoding), 2))
        for line, value in itertools.chain(top, values):
            if isinstance(value, dict) and len(top) == 1:
                value = _unwrapped(value, path, data.subset, required)
            if isinstance(value, list):
                for number, item in enumerate(value, 1):
                    yield from _flattened(item, f"Record {number} of {path}", required, {})
            elif value != {}:
                yield from _flattened(value, f"Line {line} of {path}", required, {})

    return "JSON", records()


def _values(path: Path, encoding: str | None) -> Iterator[tuple[int, object]]:
    """Each with its line. They are streamed if the first has a line to itself. pyarrow would round the largest ids."""

    def too_long(number: int) -> UsageError:
        return UsageError(f"{text_files.too_long(f'The record at line {number} of {path}')} Split it.")

    lines = enumerate(text_files.read_text(path, encoding, most=text_files.LONGEST_RECORD + 1), 1)
    number, first = next(((n, line) for n, line in lines if _VISIBLE.search(line)), (1, ""))
    try:
        values = list(_decoded(first, number, path))
    except UsageError:
        if len(first) > text_files.LONGEST_RECORD and ".json" not in map(str.lower, path.suffixes):
            raise too_long(number) from None
        parts, size = [first], len(first)
        for _, part in lines:
            parts.append(part)
            if (size := size + len(part)) > _LONGEST_VALUE:
                raise UsageError(
                    f"{path} has over {_LONGEST_VALUE:,} characters, and no whole record on line {number}. "
                    "Save it as JSON Lines."
                ) from None
        values = list(_decoded("".join(parts), number, path))
    yield from values
    for number, line in lines:
        if len(line) > text_files.LONGEST_RECORD:
            raise too_long(number)
        yield from _decoded(line, number, path)


def _decoded(text: str, line: int, path: Path) -> Iterator[tuple[int, object]]:
    first, start, end = line, 0, 0
    while visible := _VISIBLE.search(text, end):
        line, start = line + text.count("\n", start, visible.start()), visible.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = first + text.count("\n", 0, error.pos)  # a record that is cut off shows only on the next line
            problem = f"Line {line if at == line + 1 else at} of {path} is not valid JSON ({error.msg})"
            raise UsageError(f"{problem}. Repair it.") from None
        except (ValueError, RecursionError):
            raise UsageError(
                f"Line {line} of {path} is nested too deeply, or has too long a number. Repair it."
            ) from None
        yield line, value


def _unwrapped(whole: JsonDict, path: Path, key: str | None, required: Columns) -> object:
    """The records in a file that is one object, or the object if it is itself a record."""
    values = list(whole.values())
    if key in whole:
        return _unwrapped(whole[key], path, None, required) if isinstance(whole[key], dict) else whole[key]
    if {"columns", "data"} <= whole.keys() <= {"columns", "data", "index"}:  # pandas' orient="split"
        return [dict(zip(whole["columns"], row, strict=False)) for row in whole["data"]]
    if not has_columns(required, list(whole)):
        if values and all(isinstance(x, dict) and has_columns(required, list(x)) for x in values):  # keyed by id
            if whole.keys() & {"train", "test", "dev", "validation", "data"}:
                raise UsageError(f"{path} has records under {list(whole)[:9]}. Set {option('subset')} to one of them.")
            return [x if name == str(n) else {"id": name} | x for n, (name, x) in enumerate(whole.items())]
        lists = [name for name, x in whole.items() if isinstance(x, list) and x]
        tables = [name for name in lists if isinstance(whole[name][0], dict)]
        if _nested_key(whole, required) or not (tables or (len(lists) == len(required) == 1 and lists[0] in _WRAPPERS)):
            return whole
        if len(tables) > 1:
            raise UsageError(f"{path} has records under {tables}. Set {option('subset')} to one of them.")
        return whole[(tables or lists)[0]]
    if all(isinstance(x, dict) and x.keys() == values[0].keys() for x in values):  # pandas' default
        return [{name: column[row] for name, column in whole.items()} for row in values[0]]
    if all(isinstance(x, list) and len(x) == len(values[0]) for x in values) and ".json" in map(
        str.lower, path.suffixes
    ):
        if "tokens" in required and not all(isinstance(x, list) for x in values[0][:1] + values[-1][:1]):
            return whole
        if len(whole) == 1 < len(values[0]) and "tokens" not in required:
            raise UsageError(
                f"{path} may hold many texts, or one in parts. For many, set {option('subset')} to {min(whole)}."
            )
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    return whole


def _nested_key(record: JsonDict, required: Columns) -> str | None:
    """Of the paragraphs or questions that are each a row, with this record's other fields."""
    if record.keys().isdisjoint(("paragraphs", "qas", "questions")):
        return None
    inner, is_whole = record.get("paragraphs"), has_columns(required, list(record))
    has_questions = isinstance(inner, list) and all(isinstance(x, dict) and "qas" in x for x in inner[:1])
    if has_questions and (inner or not is_whole):
        return "paragraphs"
    keys = ("qas",) if is_whole or "question" not in required else ("qas", "questions")
    return next((key for key in keys if isinstance(record.get(key), list)), None)


def _flattened(record: object, place: str, required: Columns, inherited: JsonDict) -> Records:
    if len(required) == 1 and (record is None or isinstance(record, str)):
        (names,) = required.values()
        record = {names if isinstance(names, str) else names[0]: record}
    if not isinstance(record, dict):
        raise text_files.NoDocumentError(f"{place} is not a JSON object. Give each record named fields.")
    fields: JsonDict = inherited | record | ({"answers": []} if record.get("is_impossible") is True else {})
    if (key := _nested_key(fields, required)) is None:
        yield place, list(fields), list(fields.values())
        return
    children, shared = fields[key], {name: x for name, x in fields.items() if name not in (key, "id", "_id")}
    for number, child in enumerate(children):
        if isinstance(child, str):  # RACE has a list for each of a question's fields
            lists = {x: shared[x] for x in ("options", "answers") if len(shared.get(x) or ()) == len(children)}
            child = {"question": child} | {x.replace("answers", "answer"): own[number] for x, own in lists.items()}
        part = f"{'Paragraph' if key == 'paragraphs' else 'Question'} {number + 1} in {place[0].lower()}{place[1:]}"
        yield from _flattened(child, part, required, shared)
