"""Streams the objects in a JSON file: one on each line, all in one list, or nested as SQuAD has them."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from longformer_jax.data import text_files
from longformer_jax.data.text_files import read_lines, read_text
from longformer_jax.errors import UsageError, first_line

Records = Iterator[tuple[str, dict[str, Any]]]  # each with its place, such as "Line 7 of train.jsonl"

_LIST = re.compile(r"\s*\[\s*\{")
_SQUAD = re.compile(r'\s*\{[^\[]*"data"\s*:\s*\[\s*\{.*"paragraphs"', re.DOTALL)


def read_records(path: Path, encoding: str | None) -> Records:
    with contextlib.closing(read_text(path, encoding)) as blocks:
        start = next(blocks)
    if _SQUAD.match(start):
        return _questions(_items(path, encoding, "data.item", "Article"))
    return _items(path, encoding, "item", "Record") if _LIST.match(start) else _lines(path, encoding)


def _lines(path: Path, encoding: str | None) -> Records:
    """datasets would refuse a file in which any other column changes its type, and would name no line."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        try:
            record = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UsageError(f"Line {number} of {path} is not a JSON object. Write one object on each line.")
        if record:
            yield f"Line {number} of {path}", record


def _items(path: Path, encoding: str | None, prefix: str, unit: str) -> Records:
    parsed = ijson.sendable_list()
    parser, number, size = ijson.items_coro(parsed, prefix, use_float=True), 0, 0
    try:
        for block in read_text(path, encoding):
            if block:  # the parser takes an empty one for the end
                parser.send(block.encode())
            size = 0 if parsed else size + len(block)
            if size > text_files.LONGEST_RECORD:
                raise UsageError(
                    f"{unit} {number + 1} of {path} is longer than the limit of {text_files.LONGEST_RECORD:,} "
                    "characters. Split it."
                )
            while parsed:
                number, record = number + 1, parsed.pop(0)
                if not isinstance(record, dict):
                    raise UsageError(f"{unit} {number} of {path} is not a JSON object. Give each one named fields.")
                yield f"{unit} {number} of {path}", record
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        raise UsageError(
            f"{path} is not valid JSON after {unit.lower()} {number + len(parsed)} ({first_line(error)}). Repair it."
        ) from None
    finally:
        with contextlib.suppress(ijson.JSONError):  # a reader that stops early leaves the text unfinished
            parser.close()


def _questions(articles: Records) -> Records:
    for place, article in articles:
        number = 0
        for paragraph in _objects(article, "paragraphs", place):
            for question in _objects(paragraph, "qas", place):
                number += 1
                record = {"context": paragraph.get("context"), **question}
                if question.get("is_impossible") is True:
                    record["answers"] = []
                yield f"Question {number} in {place[0].lower()}{place[1:]}", record


def _objects(parent: dict[str, Any], key: str, place: str) -> list[dict[str, Any]]:
    children = parent.get(key)
    if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
        raise UsageError(f"{place} has no list of objects under {key!r}. Lay the file out as SQuAD's.")
    return children
