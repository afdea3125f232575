"""Streams the rows of a table, or of a folder of documents, and says what was read."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from longformer_jax.data.examples import Tally
from longformer_jax.data.readers import files as text_files
from longformer_jax.data.readers.columns import Columns, find_columns, option_columns, plain, require_columns
from longformer_jax.data.readers.delimited import Records, is_table, read_delimited, read_spreadsheet
from longformer_jax.data.readers.files import NoDocumentError
from longformer_jax.data.readers.json_files import read_json_file
from longformer_jax.data.readers.locations import Dataset, table_kind
from longformer_jax.errors import UsageError, first_line, option
from longformer_jax.files import Json, JsonDict

Item = TypeVar("Item")

ID_NAMES = ("id", "_id")
_EXACT = ("", "JSON", "Parquet", "a hub dataset")  # where a line break does not depend on who saved the file
_ABOUT_A_FOLDER = re.compile("readme|licen[cs]e|copying|notice", re.IGNORECASE)
_MOST_NAMED = 5
_PARQUET_ROWS = 256  # at a time
_LIKE_AN_ID = re.compile(r"(.*[ _-]|doc|document|q|p|g?u{0,2})id", re.IGNORECASE)


class Row(NamedTuple):
    place: str  # such as "Line 7 of train.csv", to start a message with
    values: JsonDict  # by role; None where the row has none, and always text from cells under a header
    format: str = ""
    columns: Mapping[str, str] = {}  # by role
    written: Mapping[str, str] = {}  # the values whose line breaks were not newlines, as the file has them


def read_rows(data: Dataset, required: Columns, optional: Columns, tally: Tally, gaps: bool = False) -> Iterator[Row]:
    """With `gaps`, only a file's first record must have every required column."""
    formats: dict[str, None] = {}
    first, count = None, 0
    try:
        for row in _rows(data, required, optional, tally, gaps):
            first, formats[row.format], count = first or row, None, count + 1
            yield row
    except Exception:
        first = None
        raise
    finally:  # also when the caller has had enough
        if first is not None:
            columns = ", ".join(f"{role} from {name}" for role, name in first.columns.items())
            form = "text, one for each file" if [*formats] == ["text"] else f"{' and '.join(formats)} ({columns})"
            tally.tell_read(data.path, form, f"{count:,} row{'s' * (count > 1)}", first.values[next(iter(required))])


def select(
    records: Records,
    required: Columns,
    optional: Columns,
    origin: str,
    tally: Tally,
    form: str = "",
    gaps: bool = False,
    takes_first: bool = False,
) -> Iterator[Row]:
    @functools.lru_cache(maxsize=16)
    def find(names: tuple[str, ...]) -> tuple[dict[str, list[int]], dict[str, str]]:
        places = {role: find_columns(role, wanted, names) for role, wanted in {**optional, **required}.items()}
        for role, own in places.items():
            found = [names[at] for at in own]
            if len(own) > 1 and not (role == "choices" and own == option_columns(names)):
                if plain(found[0]) == plain(found[1]):
                    raise UsageError(f"{origin} has 2 columns named {plain(found[0])!r}. Rename all but one.")
                if not takes_first:
                    cure = f"Set {option(role + '_column')} to one" if role.isidentifier() else "Rename all but one"
                    raise UsageError(
                        f"{origin} has the columns {' and '.join(map(repr, found))} for the {role}. {cure}."
                    )
                del own[1:]
        if places.get("id") == [] and (alike := next(filter(_LIKE_AN_ID.fullmatch, names), None)):
            tally.say(
                f"{origin} has no column 'id', so its rows are numbered. To use {alike!r}, set {option('id_column')}."
            )
        return places, {role: ", ".join(repr(names[at]) for at in own) for role, own in places.items() if own}

    for count, (place, names, cells) in enumerate(records):
        places, columns = find(tuple(names))
        if not columns.keys() >= required.keys() and not (gaps and count):
            require_columns(required, names, place if count else origin)
        if sum(len(cell) for cell in cells if isinstance(cell, str)) > text_files.LONGEST_RECORD:
            raise UsageError(f"{text_files.too_long(place)} Split it.")
        values = {
            role: {names[at]: cells[at] for at in own} if len(own) > 1 else cells[own[0]] if own else None
            for role, own in places.items()
        }
        written = {} if form in _EXACT else {role: x for role, x in values.items() if isinstance(x, str) and "\r" in x}
        yield Row(
            place, values | {role: re.sub("\r\n?", "\n", x) for role, x in written.items()}, form, columns, written
        )


def numbered(records: Iterable[Json], unit: str, suffix: str = "", start: int = 1) -> Records:
    return ((f"{unit} {n}{suffix}", list(map(str, x)), list(x.values())) for n, x in enumerate(records, start))


def has_label_folders(data: Dataset, required: Columns) -> bool:
    """Whether it is a folder with a subfolder of documents for each label."""
    if required.keys() != {"text", "label"}:
        return False
    for file in (file for file in data.files() if "/" in data.name_of(file)):
        with contextlib.suppress(NoDocumentError):
            return _is_document(file, data, required)
    return False


def _rows(data: Dataset, required: Columns, optional: Columns, tally: Tally, gaps: bool) -> Iterator[Row]:
    def selected(origin: str, form: str, records: Records) -> Iterator[Row]:
        return select(records, required, optional, origin, tally, form, gaps, data.is_verified)

    def rows_in(file: Path) -> Iterator[Row]:
        if may_be_documents and _is_document(file, data, required):
            yield from selected(str(file), "text", _document(file, data, required))
        elif (kind := table_kind(file)) == "parquet":
            yield from selected(str(file), "Parquet", numbered(_parquet_rows(file), "Row", f" of {file}"))
        else:
            read = {"json": read_json_file, "spreadsheet": read_spreadsheet}.get(kind or "", read_delimited)
            yield from selected(str(file), *read(file, data, required))

    files, labelled = data.files(), has_label_folders(data, required)
    if not files:
        yield from selected(data.path, "a hub dataset", numbered(_hub_rows(data), "Row", f" of {data.path}"))
    if labelled:  # IMDB has reviews with no label
        kept = [file for file in files if "/" in (name := data.name_of(file)) and not name.startswith("unsup/")]
        tally.add("files that are in no label's folder, and are left out", len(files) - len(kept))
        files = kept
    may_be_documents = labelled or len(required) == 1
    yield from from_each(data, files, rows_in, tally, may_be_documents and is_mostly_prose(files, data))


def is_mostly_prose(files: Sequence[Path], data: Dataset) -> bool:
    kinds = [table_kind(file) for file in files if not _ABOUT_A_FOLDER.match(file.name)]
    return data.format != "table" and 2 * kinds.count(None) >= len(kinds)


def from_each(
    data: Dataset, files: Sequence[Path], read: Callable[[Path], Iterator[Item]], tally: Tally, may_skip: bool
) -> Iterator[Item]:
    """Says which of a folder's files are left out. A table without the columns is, only if it `may_skip`."""
    skipped, errors = data.left_out(), []
    for file in files:
        try:
            start = list(itertools.islice(items := read(file), 1))
        except NoDocumentError as error:
            errors.append(error)
            if len(errors) == len(files) or (table_kind(file) and not may_skip):
                raise errors[0] if len(errors) == len(files) else error from None
            skipped.append(file)
        else:
            yield from itertools.chain(start, items)
    if names := sorted(map(data.name_of, skipped)):
        listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
        tally.say(f"{data.path}: files that hold no document, and are skipped: {len(names):,} ({listed}).")


def _is_document(file: Path, data: Dataset, required: Columns) -> bool:
    if data.format is not None:
        return data.format == "text"
    names_a_column = data.header_line is not None or any(isinstance(names, str) for names in required.values())
    return not (table_kind(file) or names_a_column or is_table(file, data, required))


def _document(file: Path, data: Dataset, required: Columns) -> Records:
    blocks, size, name = [], 0, data.name_of(file)
    for block in text_files.read_text(file, data.encoding, newline=""):
        blocks.append(block)
        if (size := size + len(block)) > text_files.LONGEST_RECORD:
            break
    fields = {"id": name, "label": name.partition("/")[0]}
    columns = {role: names if isinstance(names, str) else names[0] for role, names in {"id": "id", **required}.items()}
    yield str(file), list(columns.values()), [fields.get(role, "".join(blocks)) for role in columns]


def _parquet_rows(path: Path) -> Iterator[JsonDict]:
    import datasets
    from pyarrow import ArrowException, parquet

    with path.open("rb") as file:
        try:
            if path.stat().st_size:
                table = parquet.ParquetFile(file)
                rows = (row for batch in table.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist())
                is_of_datasets = b"huggingface" in (table.schema_arrow.metadata or {})
                yield from _with_names(
                    rows, datasets.Features.from_arrow_schema(table.schema_arrow) if is_of_datasets else None
                )
        except (ArrowException, OSError) as error:
            raise UsageError(f"{path} cannot be read ({first_line(error)}). Fetch it again.") from None


def _hub_rows(data: Dataset) -> Iterator[JsonDict]:
    import datasets

    try:
        dataset = datasets.load_dataset(data.path, data.subset, split=data.split, streaming=True)
        yield from _with_names(dataset, dataset.features)
    except Exception as error:
        raise UsageError(
            f"{data.path} is not a file or folder here, and the Hugging Face hub did not give it as a dataset "
            f"({first_line(error)}). Check the name, {option('subset')}, data.split and the connection."
        ) from None


def _with_names(records: Iterable[JsonDict], features: Json | None) -> Iterator[JsonDict]:
    """A dataset stores a class as a number, and -1 where it is unknown."""
    features = {column: getattr(kind, "feature", kind) for column, kind in (features or {}).items()}
    classes = {column: dict(enumerate(kind.names)) for column, kind in features.items() if hasattr(kind, "names")}
    for record in records:
        for column, names in classes.items():
            value = record[column]
            record[column] = list(map(names.get, value)) if isinstance(value, list) else names.get(value)
        yield record
