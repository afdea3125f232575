"""Streams the sentences of a CoNLL file: a word on each line, with its tags beside it."""

import collections
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from longformer_jax.data import text_files
from longformer_jax.data.entities import OUTSIDE, marks_entities
from longformer_jax.data.examples import Tally
from longformer_jax.data.locations import table_kind
from longformer_jax.data.text_files import read_lines
from longformer_jax.errors import UsageError

_NEW_DOCUMENT = "-DOCSTART-"
_DOCUMENT_COMMENTS = ("# newdoc", "#begin document")
_LINES_SAMPLED = 5000
_WORD_HEADS, _TAG_HEADS = (
    {"token", "tokens", "word", "words", "text"},
    {"tag", "tags", "label", "labels", "ner", "ner_tags"},
)
_PART_OF_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U numbers a contraction's line and an empty node's so


class Format(NamedTuple):
    words: int  # a column, from 1
    tags: int | None
    width: int
    numbered: bool  # whether the first column counts a sentence's words


class Sentence(NamedTuple):
    line: int
    document: int  # how many marks of a new document come before it
    words: list[str]
    tags: list[str]


class Line(NamedTuple):
    number: int
    cells: list[str]  # empty between sentences
    tabbed: bool = True


def is_conll(path: Path, encoding: str | None) -> bool:
    """A .tsv file is too, unless its header shows a table of texts."""
    if table_kind(path) and ".tsv" not in map(str.lower, path.suffixes):
        return False
    lines = [line.split("\t") for line in itertools.islice(read_lines(path, encoding), _LINES_SAMPLED)]
    header = [cell.strip().lower() for cell in next(iter(lines), [])]
    if "text" not in header:
        return True
    texts = [cells[header.index("text")] for cells in lines[1:] if len(cells) == len(header)]
    are_words = 2 * sum(" " in text.strip() for text in texts) <= len(texts)
    return are_words and not {*_TAG_HEADS, OUTSIDE.lower()}.isdisjoint(header)


def has_document_marks(path: Path, encoding: str | None) -> bool:
    return any(line.cells[:1] == [_NEW_DOCUMENT] for line in _lines(path, encoding, Tally()))


def find_format(
    files: list[Path], encoding: str | None, words: int | None, tags: int | None, tagged: bool, tally: Tally
) -> Format:
    """Works out the columns that are not given from the first lines."""
    lines = (line for file in files for line in _lines(file, encoding, Tally()))
    sample = list(itertools.islice((x for x in lines if x.cells and x.cells[0] != _NEW_DOCUMENT), _LINES_SAMPLED))
    if not sample:
        return Format(1, None, 1, False)
    width = collections.Counter(len(line.cells) for line in sample).most_common(1)[0][0]
    rows = [line.cells for line in sample if len(line.cells) == width]
    numbered = width > 1 + tagged and all(row[0].isdecimal() or _PART_OF_A_WORD.fullmatch(row[0]) for row in rows)
    rows = [row for row in rows if not (numbered and _PART_OF_A_WORD.fullmatch(row[0]))] or rows
    first, found = words or 1 + numbered, f"{files[0]} has {width} columns, as in {[x[:20] for x in rows[0][:12]]}"
    others = range(first + 1, width + 1)
    layers = [column for column in others if all(marks_entities(row[column - 1]) for row in rows)]
    if words is None and len(others) > 1 and not (layers or numbered or sample[0].tabbed):
        raise UsageError(f"{found}. For CoNLL, set data.tokens_column. Plain text goes in a table, under 'text'.")
    if tagged and tags is None:
        if len(others) > 1 and not layers:
            raise UsageError(f"{found}, and none holds entity tags. Set data.tags_column to the tags' number, from 1.")
        # CoNLL-2003 has its entities last, after its chunks. Of nested layers, the last is nearly empty.
        tags = first + 1 if len(layers) in (0, len(others)) else layers[-1]
        if len(others) > 1:
            chosen = f"The words are read from column {first} and the tags from column {tags}"
            tally.say(f"{found}. {chosen}; the setting tags_column changes that.")
    return Format(first, tags if tagged else None, width, numbered)


def read_sentences(path: Path, encoding: str | None, form: Format, tally: Tally) -> Iterator[Sentence]:
    held: list[Line] = []
    document, size = 0, 0
    for line in itertools.chain(_lines(path, encoding, tally), [Line(0, [])]):
        if not line.cells or line.cells[0] == _NEW_DOCUMENT:
            if held:
                words, tags = ([x.cells[at - 1] for x in held] if at else [] for at in (form.words, form.tags))
                yield Sentence(held[0].number, document, words, tags)
            held, size, document = [], 0, document + bool(line.cells)
        elif not (form.numbered and _PART_OF_A_WORD.fullmatch(line.cells[0])):
            _check(line, form, path)
            held.append(line)
            if (size := size + len(line.cells[form.words - 1]) + 1) > text_files.LONGEST_RECORD:
                raise UsageError(f"{text_files.too_long(held[0].number, path)} Put a blank line after each sentence.")


def _check(line: Line, form: Format, path: Path) -> None:
    for what, role, column in (("word", "tokens", form.words), ("tag", "tags", form.tags)):
        if column is not None and not any(line.cells[column - 1 : column]):
            raise UsageError(
                f"Line {line.number} of {path} has no {what} in column {column}. "
                f"Complete it, or set data.{role}_column."
            )
    if not line.tabbed and len(line.cells) != form.width:
        raise UsageError(
            f"Line {line.number} of {path} has {len(line.cells)} columns, and most have {form.width}. "
            "CoNLL has one word on each line; if a word holds a space, put tabs between the columns."
        )


def _lines(path: Path, encoding: str | None, tally: Tally) -> Iterator[Line]:
    with_tabs = any("\t" in line.strip() for line in itertools.islice(read_lines(path, encoding), _LINES_SAMPLED))
    between, first = True, True
    for number, line in enumerate(read_lines(path, encoding), 1):
        line = line.removesuffix("\n")
        if not line.strip():
            tally.add("sentence breaks that held a tab or a space", bool(line))
            between = True
            yield Line(number, [])
        elif line.startswith(_DOCUMENT_COMMENTS):
            yield Line(number, [_NEW_DOCUMENT])
        elif not (line.startswith("#end document") or (between and _is_comment(line, with_tabs))):
            tabbed = with_tabs and "\t" in line
            cells = [cell.strip(" ") for cell in re.split("\t" if tabbed else " +", line.strip(" ").rstrip("\t "))]
            if not (first and _WORD_HEADS & (heads := set(map(str.lower, cells))) and _TAG_HEADS & heads):
                between = False
                yield Line(number, cells, tabbed)
            first = False


def _is_comment(line: str, with_tabs: bool) -> bool:
    """A hashtag, or # itself, may also be a word."""
    return line.startswith("# ") and "\t" not in line and (with_tabs or " = " in line)
