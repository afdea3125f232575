"""Streams the sentences of a CoNLL file: a word on each line, with its tags beside it."""

import collections
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from longformer_jax.data.entities import check_one_tag, marks_entities, usual_spellings
from longformer_jax.data.examples import Tally
from longformer_jax.data.readers import files as text_files
from longformer_jax.data.readers.columns import Names, find_columns, plain
from longformer_jax.data.readers.files import BOM, read_lines
from longformer_jax.data.readers.locations import Dataset, table_kind
from longformer_jax.errors import UsageError, option, whole_number

_NEW_DOCUMENT = "-DOCSTART-"
_DOCUMENT_COMMENTS = ("# newdoc", "#begin document")
_LINES_SAMPLED = 5000
_HEADS = {
    "tokens": ("token", "tokens", "word", "words", "form", "text"),
    "tags": ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags"),
}
_OTHER_HEADS = {"id", "sentence", "sentence_id", "pos"}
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


def is_conll(path: Path, data: Dataset, must_be: bool) -> bool:
    """If not, it is a table of texts or, unless it `must_be` one or the other, prose."""
    if data.format or (table_kind(path) and ".tsv" not in map(str.lower, path.suffixes)):
        return data.format == "conll"
    sample = _sample(_raw_lines(path, data, Tally()))
    if not (rows := _usual_rows(sample)):
        return True
    if not sample[-1].tabbed and 2 * sum(line.tabbed for line in sample) < len(sample):  # spaces, or one column
        if any([plain(x.strip('"')) for x in line.cells] in (["text"], ["sentence"]) for line in sample[:1]):
            return False
        is_even = len(rows) >= 0.9 * len(sample) and (len(rows[0]) == 1 or len(rows) > 4)
        return must_be or is_even or bool(len(rows) > 1 and _layers(rows[-4:], 2)) or bool(_header(path, data))
    rows = _usual_rows([line for line in sample if line.tabbed and len(line.cells) > 1]) or rows
    top = {plain(cell.strip('"')) for cell in rows[0]}
    has_texts = any(2 * sum(" " in x for x in column) > len(column) for column in zip(*rows[1:], strict=True))
    names_texts = top & {"text", "sentence"} and not top & {"o", *_HEADS["tags"]} and not _layers(rows, 2)
    return bool(top & {"word", "token"}) or not (has_texts or names_texts)


def has_document_marks(path: Path, data: Dataset) -> bool:
    return any(line.cells[:1] == [_NEW_DOCUMENT] for line in _raw_lines(path, data, Tally()))


def find_format(
    files: list[Path], data: Dataset, words: Names | int | None, tags: Names | int | None, tagged: bool
) -> Format:
    """Works out the columns that are not given from the header or the first lines."""
    path, sample = files[0], _sample(line for file in files for line in _lines(file, data, Tally()))
    header = _header(path, data)
    for file in files[1:]:
        if header and (other := _header(file, data)) and other.cells != header.cells:
            raise UsageError(f"{path} and {file} have different headers. Give every file the same columns.")
    if not (rows := _usual_rows(sample)):
        return Format(1, None, 1, False)
    words, tags = _column("tokens", words, header, path), _column("tags", tags, header, path) if tagged else None
    width = len(rows[0])
    numbered = width > 1 + tagged and all(row[0].isdecimal() or _PART_OF_A_WORD.fullmatch(row[0]) for row in rows)
    rows = [row for row in rows if not (numbered and _PART_OF_A_WORD.fullmatch(row[0]))] or rows
    first, found = words or 1 + numbered, f"{path} has {width} columns, as in {[x[:20] for x in rows[0][:12]]}"
    others, layers = width - first, _layers(rows, first + 1)
    if words is None and width > 1 and _layers(rows, 1)[:1] == [first] and len({row[first - 1] for row in rows}) > 1:
        raise UsageError(f"{found}, with tags where the words should be. Set {option('tokens_column')}, from 1.")
    if words is None and others > 1 and not (layers or numbered or sample[0].tabbed):
        raise UsageError(
            f"{found}. For CoNLL, set {option('tokens_column')}. For prose, set {option('format')} to text."
        )
    if tagged and tags is None:
        if others > 1 and not layers:
            raise UsageError(
                f"{found}, and none holds entity tags. Set {option('tags_column')} to the tags' number, from 1."
            )
        # CoNLL-2003 has its entities last, after its chunks. Of nested layers, the last is nearly empty.
        tags = first + 1 if len(layers) in (0, others) else layers[-1]
    return Format(first, tags, width, numbered)


def read_sentences(path: Path, data: Dataset, form: Format, tally: Tally) -> Iterator[Sentence]:
    held: list[Line] = []
    document, size = 0, 0
    for line in itertools.chain(_lines(path, data, tally), [Line(0, [])]):
        if not line.cells or line.cells[0] == _NEW_DOCUMENT:
            if held:
                words, tags = ([x.cells[at - 1] for x in held] if at else [] for at in (form.words, form.tags))
                yield Sentence(held[0].number, document, words, tags)
            held, size, document = [], 0, document + bool(line.cells)
        elif not (form.numbered and _PART_OF_A_WORD.fullmatch(line.cells[0])):
            _check(line, form, path)
            held.append(line)
            if (size := size + len(line.cells[form.words - 1]) + 1) > text_files.LONGEST_RECORD:
                too_long = text_files.too_long(f"The record at line {held[0].number} of {path}")
                raise UsageError(f"{too_long} Put a blank line after each sentence.")


def _check(line: Line, form: Format, path: Path) -> None:
    for what, role, column in (("word", "tokens", form.words), ("tag", "tags", form.tags)):
        if column is not None and not any(line.cells[column - 1 : column]):
            raise UsageError(
                f"Line {line.number} of {path} has no {what} in column {column}. "
                f"Complete it, or set {option(role + '_column')}."
            )
    if form.tags:
        check_one_tag(line.cells[form.tags - 1], f"Line {line.number} of {path}")
    if not line.tabbed and len(line.cells) != form.width:
        raise UsageError(
            f"Line {line.number} of {path} has {len(line.cells)} columns, and most have {form.width}. "
            "CoNLL has one word on each line; if a word holds a space, put tabs between the columns."
        )


def _column(role: str, given: Names | int | None, header: Line | None, path: Path) -> int | None:
    if isinstance(given, int):
        return whole_number(f"For a CoNLL file, {option(role + '_column')}", given, 1)
    names = given if isinstance(given, str) else (*(given or ()), *_HEADS[role])
    places = find_columns(role, names, [cell.strip('"') for cell in header.cells] if header else [])
    if isinstance(given, str) and not places:
        raise UsageError(f"{path} is read as CoNLL, with no column {given!r}. Give its number, or {option('format')}.")
    return places[0] + 1 if len(places) == 1 or (places and role == "tokens") else None


def _layers(rows: list[list[str]], first: int) -> list[int]:
    """The columns that hold entity tags, from `first` on."""
    columns = enumerate(map(set, zip(*rows, strict=True)), 1)
    return [n for n, tags in columns if n >= first and all(map(marks_entities, usual_spellings(tags).values()))]


def _sample(lines: Iterator[Line]) -> list[Line]:
    return list(itertools.islice((x for x in lines if x.cells and x.cells[0] != _NEW_DOCUMENT), _LINES_SAMPLED))


def _usual_rows(sample: list[Line]) -> list[list[str]]:
    widths = collections.Counter(len(line.cells) for line in sample)
    width = max(widths, key=lambda width: widths[width], default=0)
    return [line.cells for line in sample if len(line.cells) == width]


def _header(path: Path, data: Dataset) -> Line | None:
    """It names the words' column and another. Any line above it is a title, so it has no entity tag."""
    for line in itertools.islice(_sample(_raw_lines(path, data, Tally())), (data.header_line or 0) + 5):
        names = {plain(cell.strip('"')) for cell in line.cells}
        if data.header_line:
            if line.number == data.header_line:
                return line
        elif names & {*_HEADS["tokens"]} and names & {*_HEADS["tags"], *_OTHER_HEADS}:
            return line
        elif len(line.cells) > 1 and (line.tabbed or any(map(marks_entities, line.cells[1:]))):
            break
    return None


def _lines(path: Path, data: Dataset, tally: Tally) -> Iterator[Line]:
    """Those under the header. If its names are in quotation marks, so are the words."""
    header = _header(path, data) or Line(0, [""])
    for line in _raw_lines(path, data, tally):
        if line.cells == header.cells or (line.number < header.number and line.cells != [_NEW_DOCUMENT]):
            yield Line(line.number, [])
        elif any(cell.startswith('"') for cell in header.cells):
            yield line._replace(
                cells=[x[1:-1].replace('""', '"') if re.fullmatch('".+"', x) else x for x in line.cells]
            )
        else:
            yield line


def _raw_lines(path: Path, data: Dataset, tally: Tally) -> Iterator[Line]:
    top = [line.strip() for line in itertools.islice(read_lines(path, data.encoding), _LINES_SAMPLED)]
    with_tabs, between = any("\t" in line for line in top), True
    for number, line in enumerate(read_lines(path, data.encoding), 1):
        line = line.removeprefix(BOM).removesuffix("\n")
        if not line.strip():
            tally.add("sentence breaks that held a tab or a space", bool(line))
            between = True
            yield Line(number, [])
        elif line.startswith(_DOCUMENT_COMMENTS):
            yield Line(number, [_NEW_DOCUMENT])
        elif not (line.startswith("#end document") or (between and _is_comment(line, with_tabs))):
            tabbed = with_tabs and "\t" in line
            between = between and number == 1 and with_tabs  # comments may follow a header
            cells = re.split("\t" if tabbed else " +", line.strip(" ").rstrip("\t "))
            yield Line(number, [cell.strip(" ") for cell in cells], tabbed)


def _is_comment(line: str, with_tabs: bool) -> bool:
    """A hashtag, or # itself, may also be a word."""
    return line.startswith("# ") and "\t" not in line and (with_tabs or " = " in line)
