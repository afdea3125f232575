"""Reads CSV and TSV files as spreadsheets and scripts save them."""

import csv
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

from longformer_jax.data import text_files
from longformer_jax.data.columns import Columns, require_columns, same_name
from longformer_jax.data.text_files import read_lines
from longformer_jax.errors import UsageError

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that no text has
_LINES_SEARCHED_FOR_HEADER = 50
_LONGEST_HEADER = 100_000


class _MalformedError(UsageError):
    pass


@dataclasses.dataclass(frozen=True)
class _Format:
    header_line: int
    header: list[str]
    delimiter: str
    spaced: bool  # whether a space follows each delimiter, as in a file that was typed
    quoted: bool = True


def read_delimited(
    path: Path, encoding: str | None, required: Columns
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header, and each row that is not blank with the line on which it starts."""
    form = _find_header(path, encoding, required)
    if form is None:
        return [], iter(())
    # Many programs write tabs with no quoting, and then a quotation mark is only text.
    if form.delimiter == "\t" and not _fits(path, encoding, form):
        unquoted = dataclasses.replace(form, quoted=False)
        form = unquoted if _fits(path, encoding, unquoted) else form
    return form.header, _rows(path, encoding, form)


def _find_header(path: Path, encoding: str | None, required: Columns) -> _Format | None:
    """The first line that names the required columns, which also shows the delimiter. What is above it is a title."""
    lines = itertools.islice(enumerate(read_lines(path, encoding), 1), _LINES_SEARCHED_FOR_HEADER)
    candidates = []
    for number, line in lines:
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line[:_LONGEST_HEADER].rstrip("\n")], delimiter=delimiter, skipinitialspace=True), []
            )
            if any(cell.strip() for cell in cells):
                spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                candidates.append(_Format(number, cells, delimiter if len(cells) > 1 else _ONE_COLUMN, spaced))

    def likelihood(form: _Format) -> tuple[int, bool, int, int]:
        named = sum(any(same_name(cell, name) for cell in form.header) for name in required.values())
        filled = sum(bool(cell.strip()) for cell in form.header)
        # Where no line names a column, the first with several cells is the one to list in the error.
        return named, not named and filled > 1, -form.header_line, filled

    best = max(candidates, key=likelihood, default=None)
    if best is not None:
        require_columns(required, best.header, str(path))
    return best


def _fits(path: Path, encoding: str | None, form: _Format) -> bool:
    try:
        for _ in _rows(path, encoding, form):
            pass
    except _MalformedError:
        return False
    return True


def _rows(path: Path, encoding: str | None, form: _Format) -> Iterator[tuple[int, list[str]]]:
    # A spreadsheet may end each line with empty cells.
    width = 1 + max(number for number, cell in enumerate(form.header) if cell.strip())
    for line, cells in _records(path, encoding, form):
        is_empty_text = width == 1 and cells == [""]  # written as "", where a blank line has no cell
        is_blank = not any(cell.strip() for cell in cells) and not is_empty_text
        if is_blank or (width > 1 and cells == form.header):  # as in joined files
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise _MalformedError(
                f"Line {line} of {path} has {len(cells)} cells, and the header has {width}. "
                f"Put a cell that holds {form.delimiter!r} or a line break in double quotes."
            )
        yield line, cells


def _records(path: Path, encoding: str | None, form: _Format) -> Iterator[tuple[int, list[str]]]:
    first_line, size = form.header_line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in itertools.islice(read_lines(path, encoding), form.header_line, None):
            size += len(line)
            if size > text_files.LONGEST_RECORD:
                raise _MalformedError(f"{text_files.too_long(first_line, path)} Is a quotation mark left open?")
            yield line

    reader = csv.reader(
        lines(),
        delimiter=form.delimiter,
        quotechar='"' if form.quoted else None,
        skipinitialspace=form.spaced,
        strict=True,
    )
    while True:
        usual_limit = csv.field_size_limit(2 * text_files.LONGEST_RECORD)  # the setting is the whole process's
        try:
            cells = next(reader, None)
        except csv.Error:
            raise _MalformedError(
                f"Line {first_line} of {path} has a quotation mark that is not closed at the end of its cell. "
                'Inside a quoted cell, write each " twice.'
            ) from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        yield first_line, cells
        first_line, size = form.header_line + reader.line_num + 1, 0
