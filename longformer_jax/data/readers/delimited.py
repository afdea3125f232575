"""Reads cells under a header: CSV, TSV and spreadsheets, as people and scripts save them."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from longformer_jax.data.readers import files as text_files
from longformer_jax.data.readers.columns import Columns, find_columns, has_columns, plain, require_columns
from longformer_jax.data.readers.files import BOM, read_lines
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, first_line, option
from longformer_jax.files import JsonDict

Records = Iterator[
    tuple[str, Sequence[str], Sequence[object]]
]  # each with its place, its columns' names and its values

SEMICOLONS = "CSV with semicolons"
_ONE_COLUMN = "\x1f"  # a delimiter that no text has
_FORMATS = {",": "CSV", ";": SEMICOLONS, "\t": "TSV", "|": "CSV with |", _ONE_COLUMN: "one column"}
_BY_RARITY = f"\t;|,{_ONE_COLUMN}"  # inside a text
_LINES_SEARCHED = 50
_LONGEST_HEADER = 100_000
_COMMON_NAMES = {"other": ("id", "_id", "label", "title")}
_HEADER_WORDS = {"id", "label", "title", "text", "sentence", "question", "query", "context", "document", "summary"}


class _MalformedError(UsageError):
    pass


class _Line(NamedTuple):
    """One way to read a line near the top, which may be the header."""

    number: int  # 0 stands for a header that is not there
    cells: list[str]  # up to the last that is filled
    delimiter: str = _ONE_COLUMN
    spaced: bool = False  # a space follows each delimiter, as in a sentence or a file that was typed


def read_delimited(path: Path, data: Dataset, required: Columns) -> tuple[str, Records]:
    """The format's name, and the records."""
    if (header := _find_header(_top_lines(path, data), path, data, required)) is None:
        return "an empty file", iter(())

    def records(quoting: bool) -> Records:
        return _under(header, _split_rows(path, data, header, quoting), "Line", str(path))

    quoting = data.quoting
    # Many programs write tabs with no quoting, and then a quotation mark is only text.
    if quoting is None and (header.delimiter == "\t" or (header.delimiter == _ONE_COLUMN and ".tsv" in path.suffixes)):
        quoted, unquoted = (_count(records(x)) for x in (True, False))
        quoting = quoted is not None or unquoted is None
        if None not in (quoted, unquoted) and quoted != unquoted:
            doubt = f"{path} has {quoted} rows if a cell may be in quotation marks, and {unquoted} if those are text."
            if not data.is_verified:
                raise UsageError(f"{doubt} Set {option('quoting')} to true or false.")
    name = f"{_FORMATS[header.delimiter]}{' without quoting' * (quoting is False)}"
    name += " with no header" * (not header.number)
    return name + f" under line {header.number}" * (header.number > 1), records(quoting is not False)


def read_spreadsheet(path: Path, data: Dataset, required: Columns) -> tuple[str, Records]:
    import python_calamine as calamine

    try:
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            shown = [x.name for x in book.sheets_metadata if x.visible == calamine.SheetVisibleEnum.Visible]
            names = [x for x in book.sheet_names if x == data.subset] or shown
            sheets = {x: book.get_sheet_by_name(x).to_python(skip_empty_area=False) for x in names}
    except (calamine.CalamineError, OSError) as error:
        raise UsageError(f"{path} cannot be read ({first_line(error)}). Save it again.") from None
    grids = {name: [list(map(_cell_text, row)) for row in rows] for name, rows in sheets.items() if rows}
    fitting = [x for x in grids if any(has_columns(required, row) for row in grids[x][:_LINES_SEARCHED])] or list(grids)
    if len(fitting) > 1 or data.subset not in (None, *sheets):
        raise UsageError(f"{path} has the sheets {list(grids)}. Set {option('subset')} to one of them.")
    rows = list(enumerate(grids[fitting[0]] if fitting else [], 1))
    top = [_Line(number, _filled(cells)) for number, cells in rows[: (data.header_line or 0) + _LINES_SEARCHED]]
    if (header := _find_header(top, path, data, required)) is None:
        return "an empty file", iter(())
    titles = [line.cells for line in top[: max(0, header.number - 1)]]
    below = ((number, cells if any(cells) else []) for number, cells in rows[header.number :])
    return f"the sheet {fitting[0]!r}", _under(
        header, (x for x in below if _filled(x[1]) not in titles), "Row", str(path)
    )


def is_table(path: Path, data: Dataset, required: Columns) -> bool:
    """Whether a file whose suffix does not tell has columns. If not, it is prose."""
    lines = [line for line in _top_lines(path, data) if line.cells]
    tabbed = [len(line.cells) for line in lines if line.delimiter == "\t" and all(line.cells[1:])]
    if len(tabbed) > 1 and len({*tabbed}) == 1 and 2 * len(tabbed) > len({line.number for line in lines}):
        return True
    return any(line.cells == ["text"] for line in lines[:1]) or any(
        len(x.cells) > 1 and has_columns(required, x.cells) and (_known(x, required) == len(x.cells) or not x.spaced)
        for x in lines
    )


def _top_lines(path: Path, data: Dataset) -> list[_Line]:
    most = (data.header_line or 0) + _LINES_SEARCHED
    lines = [line[:_LONGEST_HEADER] for line in itertools.islice(read_lines(path, data.encoding), most)]
    found = []
    for start, line in enumerate(lines):
        for delimiter in _FORMATS:
            # A cell of the header may hold line breaks.
            record = itertools.takewhile(lambda x: len(x) < _LONGEST_HEADER // 10, lines[start + 1 : start + 4])
            if delimiter in line or '"' in line or delimiter == _ONE_COLUMN:
                cells = next(csv.reader([line, *record], delimiter=delimiter, skipinitialspace=True), [])
                spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                if len(cells) > 1 or delimiter == _ONE_COLUMN:
                    found.append(_Line(start + 1, _filled(cells), delimiter, spaced))
    return found


def _find_header(lines: list[_Line], path: Path, data: Dataset, required: Columns) -> _Line | None:
    """The line that names the required columns, which also shows the delimiter. What is above it must be a title."""
    if by_number := _numbered_header(lines, path, data, required):
        return by_number
    blank = {line.number for line in lines} - {line.number for line in lines if line.cells}
    candidates = [line for line in lines if line.cells and data.header_line in (None, line.number)]

    def is_wordy(line: _Line) -> bool:
        return any(len(cell.split()) > 3 for cell in line.cells)

    def likelihood(line: _Line) -> tuple[int, ...]:
        named = sum(bool(find_columns(role, names, line.cells)) for role, names in required.items())
        heads_a_table = len(line.cells) > 1 and not (line.spaced or is_wordy(line))
        return named, _known(line, required), heads_a_table, -line.number, len(line.cells)

    def is_rival(line: _Line) -> bool:
        known = _known(line, required)
        if len(line.cells) < 2 or (line.spaced and not best.spaced and known <= _known(best, required)):
            return False
        if has_columns(required, line.cells):
            return not (is_wordy(line) and known < _known(best, required))
        is_plain_header = 1 < len(best.cells) == _known(best, required)
        is_set_apart = best.number - 1 in blank and best.number + 1 not in blank and not known
        is_alike = best.delimiter in (line.delimiter, _ONE_COLUMN) and len(line.cells) >= len(best.cells)
        return is_alike and not (is_plain_header or is_set_apart)

    if not candidates:
        return None
    best = max(candidates, key=likelihood)
    if rival := next((line for line in candidates if line.number < best.number and is_rival(line)), None):
        require_columns(
            required, rival.cells, str(path), f", or {option('header_line')} if line {best.number} is the header"
        )
        raise UsageError(
            f"Line {rival.number} or {best.number} of {path} may be its header. Set {option('header_line')}."
        )
    require_columns(required, best.cells, str(path))
    return best


def _numbered_header(lines: list[_Line], path: Path, data: Dataset, required: Columns) -> _Line | None:
    """Where columns are given by their numbers from 1, those numbers as a header."""
    given = [names for names in required.values() if isinstance(names, str) and names.isdecimal()]
    if not (filled := [line for line in lines if line.cells]) or not (given or data.header_line == 0):
        return None
    top = [line for line in filled if line.number == (data.header_line or filled[0].number)]
    named = next((line for line in top if given and {*given} <= {*line.cells}), None)
    if named and data.header_line != 0:  # pandas calls its columns 0, 1 and so on
        counts = [list(map(str, range(first, first + len(named.cells) - (not named.cells[0])))) for first in (0, 1)]
        if (
            data.header_line
            or [*filter(None, named.cells)] in counts
            or not all(0 < int(x) <= len(named.cells) for x in given)
        ):
            return None
        raise UsageError(
            f"Line {named.number} of {path} may be a header with the column {given[0]!r}. "
            f"Set {option('header_line')} to {named.number}, or to 0 for no header."
        )
    wide = [line for line in top if len(line.cells) >= max(map(int, given), default=1)]
    if top and not wide and len(given) == len(required) and not data.header_line and len(filled) > len(top):
        raise UsageError(
            f"Line {top[0].number} of {path} has no column {max(given, key=int)}. If it is a title, take it out. "
            f"If a header follows, set {option('header_line')}."
        )
    if len(given) < len(required) or not wide or "0" in given:
        if data.header_line != 0:
            return None
        options = " and ".join(option(f"{role}_column") for role in required)
        raise UsageError(f"{path} has no header, so set {options} to the number of one of its columns, from 1.")
    first = min(wide, key=lambda line: _BY_RARITY.index(line.delimiter))
    looks_so = _HEADER_WORDS & set(map(plain, first.cells)) and not any(map(str.isdecimal, first.cells))
    is_header = data.header_line or (data.header_line is None and looks_so)
    return _Line(first.number if is_header else 0, [str(n + 1) for n in range(len(first.cells))], first.delimiter)


def _known(line: _Line, required: Columns) -> int:
    return len({at for role, x in {**_COMMON_NAMES, **required}.items() for at in find_columns(role, x, line.cells)})


def _under(header: _Line, rows: Iterable[tuple[int, list[str]]], unit: str, origin: str) -> Records:
    """Where files were joined, each has its header, and perhaps its own order of columns."""
    names, width, folded = header.cells, len(header.cells), sorted(map(str.casefold, header.cells))
    for number, cells in rows:
        filled = _filled(cells)
        may_repeat = width > 1 and header.number and filled and filled[-1].casefold() in folded
        if may_repeat and sorted(map(str.casefold, filled)) == folded:
            names = filled
        elif filled or (width == 1 and cells == [""]):  # an empty text is written as "", and a blank line has no cell
            if not len(filled) <= width <= len(cells):
                raise _MalformedError(
                    f"{unit} {number} of {origin} has {len(cells)} cells, and the header has {width}. Name every "
                    "column, and put a cell that holds the delimiter or a line break in double quotes."
                )
            yield f"{unit} {number} of {origin}", names, cells


def _split_rows(path: Path, data: Dataset, header: _Line, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with the line on which it starts."""
    first, size, titles = 0, 0, set()

    def lines() -> Iterator[str]:
        nonlocal first, size
        for number, line in enumerate(read_lines(path, data.encoding, newline=""), 1):
            if not size:
                is_joined, first, line = line.startswith(BOM), number, line.removeprefix(BOM)
                if number < header.number:
                    titles.add(line.strip())
                if line.strip() in titles or (is_joined and [line.strip('"\r\n')] == header.cells):
                    continue
            if (size := size + len(line)) > text_files.LONGEST_RECORD:
                too_long = text_files.too_long(f"The record at line {first} of {path}")
                raise _MalformedError(f"{too_long} Is a quotation mark left open?")
            yield line

    dialect: JsonDict = {"delimiter": header.delimiter, "skipinitialspace": header.spaced}
    reader = csv.reader(lines(), quotechar='"' if quoting else None, strict=True, **dialect)
    while True:
        usual_limit = csv.field_size_limit(2 * text_files.LONGEST_RECORD)  # the setting is the whole process's
        try:
            cells = next(reader, None)
        except csv.Error:
            raise _MalformedError(
                f"Line {first} of {path} has a quotation mark that is not closed at the end of its cell. "
                f'Inside a quoted cell, write each " twice, or set {option("quoting")} to false.'
            ) from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if first > header.number:
            yield first, cells
        size = 0


def _count(records: Records) -> int | None:
    try:
        return sum(1 for _ in records)
    except _MalformedError:
        return None


def _filled(cells: list[str]) -> list[str]:
    """A spreadsheet may end each line with empty cells."""
    return cells[: next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)]


def _cell_text(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
