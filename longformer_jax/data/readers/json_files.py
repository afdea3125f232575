"""Streams the records in a JSON file: one on each line, in a list, as pandas writes them, or nested as SQuAD's are."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longformer_jax.data.readers import files as text_files
from longformer_jax.data.readers.columns import Columns, has_columns
from longformer_jax.data.readers.delimited import Records
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, option
from longformer_jax.files import JsonDict

_VISIBLE = re.compile(rf"[^\s{text_files.BOM}]")
_WRAPPERS = ("data", "texts", "documents", "docs", "rows", "records", "items", "examples", "inputs")
_LONGEST_TOKEN = 32  # near the end of what has been read, a number or a word may only seem whole or wrong


class _Parser:
    """`json`'s own, on a moving buffer. ijson would refuse NaN and the largest ids."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._blocks, self._decode = (
            path,
            text_files.read_text(path, encoding),
            json.JSONDecoder().raw_decode,
        )
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next visible character, or "" at the end."""
        while not (match := _VISIBLE.search(self._text, self._at)) and self._read_more():
            pass
        self._advance(match.start() if match else len(self._text))
        return match[0] if match else ""

    def value(self, lazily: bool = True) -> Any:
        """A list that is too long to hold comes as an iterator, and ends the object that it is in."""
        start, line = self.peek(), self.line
        while True:
            try:
                (value, end), problem = self._decode(self._text, self._at), ""
            except json.JSONDecodeError as error:
                end, problem = len(self._text) if error.msg.startswith("Unterminated") else error.pos, error.msg
            except (ValueError, RecursionError):
                raise self._invalid("It is nested too deeply, or a number is too long") from None
            if end - self._at > text_files.LONGEST_RECORD:
                break
            if end + _LONGEST_TOKEN < len(self._text) or not self._read_more():
                self._advance(end)
                if problem:
                    raise self._invalid(problem, line if end == len(self._text) or line + 1 == self.line else None)
                return value
        too_long = UsageError(f"{text_files.too_long(f'The record at line {line} of {self._path}')} Split it.")
        if start == "[":
            return self.items() if lazily else list(self.items())
        if start != "{":
            raise too_long

        def rest() -> Iterator[Any]:
            if any(isinstance(self.value(lazily=False), list) for _ in keys):
                raise too_long
            yield from ()

        fields, keys = {}, self._members("}")
        for key in keys:
            fields[key] = self.value(lazily and self.peek() == "[")
            if isinstance(fields[key], Iterator):
                return {key: itertools.chain(fields.pop(key), rest())} | fields
        return fields

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self._members("]"))

    def _members(self, closing: str) -> Iterator[Any]:
        """Each key, with the parser at its value."""
        self._take("[{")
        mark = self._take(closing) if self.peek() == closing else ","
        while mark == ",":
            yield (self.value(), self._take(":"))[0] if closing == "}" else None
            mark = self._take(f",{closing}")

    def _take(self, marks: str) -> str:
        if not (mark := self.peek()) or mark not in marks:
            raise self._invalid(f"Expecting {' or '.join(marks)}")
        self._at += 1
        return mark

    def _advance(self, end: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, end), end

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        parts, size = [self._text[self._at :]], 0
        while size <= len(parts[0]) and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            size += len(block)
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _invalid(self, problem: str, line: int | None = None) -> UsageError:
        return UsageError(f"Line {line or self.line} of {self._path} is not valid JSON ({problem}). Repair it.")


def read_json_file(path: Path, data: Dataset, required: Columns) -> tuple[str, Records]:
    def records() -> Records:
        parser, is_first = _Parser(path, data.encoding), True
        while start := parser.peek():
            place, value = f"Line {parser.line} of {path}", parser.items() if start == "[" else parser.value()
            if isinstance(value, dict) and is_first and (_has_iterator(value) or not parser.peek()):
                value = _unwrapped(value, path, data.subset, required)
            if isinstance(value, list | Iterator):
                for number, item in enumerate(value, 1):
                    yield from _flattened(item, f"Record {number} of {path}", required, {})
            elif value != {}:
                yield from _flattened(value, place, required, {})
            is_first = False

    return "JSON", records()


def _unwrapped(whole: JsonDict, path: Path, key: str | None, required: Columns) -> Any:
    """The records in a file that is one object, or the object if it is itself a record."""
    values = list(whole.values())
    if key in whole:
        return _unwrapped(whole[key], path, None, required) if isinstance(whole[key], dict) else whole[key]
    if {"columns", "data"} <= whole.keys() <= {"columns", "data", "index"}:  # pandas' orient="split"
        return (dict(zip(whole["columns"], row, strict=False)) for row in whole["data"])
    if not has_columns(required, list(whole)):
        if values and all(isinstance(x, dict) and has_columns(required, list(x)) for x in values):  # keyed by id
            if whole.keys() & {"train", "test", "dev", "validation", "data"}:
                raise UsageError(f"{path} has records under {list(whole)[:9]}. Set {option('subset')} to one of them.")
            return [x if name == str(n) else {"id": name} | x for n, (name, x) in enumerate(whole.items())]
        lists = [name for name, x in whole.items() if isinstance(x, Iterator) or (isinstance(x, list) and x)]
        tables = [name for name in lists if isinstance(whole[name], Iterator) or isinstance(whole[name][0], dict)]
        if _nested_key(whole, required) or not (tables or (len(lists) == len(required) == 1 and lists[0] in _WRAPPERS)):
            return whole
        if len(tables) > 1:
            raise UsageError(f"{path} has records under {tables}. Set {option('subset')} to one of them.")
        return whole[(tables or lists)[0]]
    if all(isinstance(x, dict) and x.keys() == values[0].keys() for x in values):  # pandas' default
        return ({name: column[row] for name, column in whole.items()} for row in values[0])
    if all(isinstance(x, list) and len(x) == len(values[0]) for x in values) and ".json" in map(
        str.lower, path.suffixes
    ):
        if "tokens" in required and not all(isinstance(x, list) for x in values[0][:1] + values[-1][:1]):
            return whole
        if len(whole) == 1 < len(values[0]) and "tokens" not in required:
            raise UsageError(
                f"{path} may hold many texts, or one in parts. For many, set {option('subset')} to {min(whole)}."
            )
        return (dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True))
    return whole


def _has_iterator(record: JsonDict) -> bool:
    return any(isinstance(value, Iterator) for value in record.values())


def _nested_key(record: JsonDict, required: Columns) -> str | None:
    """Of the paragraphs or questions that are each a row, with this record's other fields."""
    if record.keys().isdisjoint(("paragraphs", "qas", "questions")):
        return None
    inner, is_whole = record.get("paragraphs"), has_columns(required, list(record))
    has_questions = isinstance(inner, list) and all(isinstance(x, dict) and "qas" in x for x in inner[:1])
    if isinstance(inner, Iterator) or (has_questions and (inner or not is_whole)):
        return "paragraphs"
    keys = ("qas",) if is_whole or "question" not in required else ("qas", "questions")
    return next((key for key in keys if isinstance(record.get(key), list | Iterator)), None)


def _flattened(record: Any, place: str, required: Columns, inherited: JsonDict) -> Records:
    if len(required) == 1 and (record is None or isinstance(record, str)):
        (names,) = required.values()
        record = {names if isinstance(names, str) else names[0]: record}
    if not isinstance(record, dict):
        raise text_files.NoDocumentError(f"{place} is not a JSON object. Give each record named fields.")
    record = inherited | record | ({"answers": []} if record.get("is_impossible") is True else {})
    if (key := _nested_key(record, required)) is None:
        if _has_iterator(record):
            raise UsageError(f"{text_files.too_long(place)} Split it.")
        yield place, list(record), list(record.values())
        return
    children, shared = record[key], {name: x for name, x in record.items() if name not in (key, "id", "_id")}
    for number, child in enumerate(children):
        if isinstance(child, str):  # RACE has a list for each of a question's fields
            lists = {x: shared[x] for x in ("options", "answers") if len(shared.get(x) or ()) == len(children)}
            child = {"question": child} | {x.replace("answers", "answer"): own[number] for x, own in lists.items()}
        part = f"{'Paragraph' if key == 'paragraphs' else 'Question'} {number + 1} in {place[0].lower()}{place[1:]}"
        yield from _flattened(child, part, required, shared)
