"""Streams the documents in a file, a folder or a hub dataset."""

import dataclasses
import glob
import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from longformer_jax.data.text_files import OPENERS, read_text
from longformer_jax.errors import UsageError, first_line
from longformer_jax.files import could_be_on_hub

logger = logging.getLogger(__name__)

Blocks = Iterator[str | None]  # a document's text in any number of blocks, then None

_TABLE_KINDS = dict.fromkeys((".jsonl", ".jsonlines", ".ndjson", ".json"), "json") | {".parquet": "parquet"}
# Read as text, these would train on their markup or their packing.
_REFUSED = (".csv", ".tsv", ".arrow", ".xlsx", ".xls", ".pdf", ".docx", ".zip", ".tar", ".tgz", ".zst", ".7z")


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Where documents are, and how to read them."""

    path: str
    text_column: str = "text"
    document_separator: str | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str = "train"

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if value is not None and not (isinstance(value, str) and value):
                raise UsageError(f"data.{name} must be a piece of text, not {value!r}.")

    def files(self) -> list[Path]:
        """Empty for a hub dataset."""
        path = Path(self.path).expanduser()
        if path.is_file():
            return [path]
        if path.is_dir():
            if files := list(_visible_files(path, set())):
                return files
            raise UsageError(f"{path} holds no files. Give a folder with text, JSON Lines or Parquet files.")
        if could_be_on_hub(self.path) and path.suffix.lower() not in (*_TABLE_KINDS, *_REFUSED, *OPENERS, ".txt"):
            return []
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Give a file, a folder or the name of a dataset on the hub.")

    def read(self) -> Blocks:
        files = self.files()
        kinds = [_kind(file) for file in files]
        if "text" in kinds and set(kinds) != {"text"}:
            text, table = files[kinds.index("text")], next(x for x in files if _kind(x) != "text")
            raise UsageError(
                f"{self.path} holds both text ({text.name}) and tables ({table.name}). Keep one kind there."
            )
        if "text" in kinds and self.text_column != "text":
            raise UsageError(
                f"{self.path} is read as plain text, which has no columns. If it is a table, name it .jsonl."
            )
        if not files:
            yield from self._rows(self.path, None)
        for file, kind in zip(files, kinds, strict=True):
            yield from (
                self._separated(read_text(file, self.encoding)) if kind == "text" else self._rows(str(file), kind)
            )

    def _separated(self, blocks: Iterable[str]) -> Blocks:
        separator, held = self.document_separator, ""
        if separator is None:
            yield from blocks
        else:
            # A shell passes these as two characters.
            separator = separator.replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\f", "\f")
            for block in blocks:
                *ended, rest = (held + block).split(separator)
                for text in ended:
                    yield from (text, None)
                safe = max(0, len(rest) - len(separator) + 1)
                held = rest[safe:]  # the separator may go on in the next block
                yield rest[:safe]
        yield from (held, None)

    def _rows(self, name: str, kind: str | None) -> Blocks:
        missing, number = 0, 0
        for number, row in enumerate(self._table(name, kind), 1):
            column = self._column(row)
            if column is None and number == 1:
                raise UsageError(f"{name} has no column {self.text_column!r}, only {list(row)}. Set data.text_column.")
            text = None if column is None else row[column]
            if text is not None and not isinstance(text, str):
                raise UsageError(
                    f"Row {number} of {name} has a {type(text).__name__} under {self.text_column!r}, not text. "
                    "Set data.text_column."
                )
            missing += text is None
            yield from ((text or "").encode(errors="replace").decode(), None)  # JSON may hold half a surrogate pair
        if missing:
            logger.warning("%d of the %d rows in %s have no text, and are left out.", missing, number, name)

    def _column(self, row: dict[str, Any]) -> str | None:
        if self.text_column in row:
            return self.text_column
        alike = [column for column in row if column.strip().lower() == self.text_column.lower()]
        return alike[0] if len(alike) == 1 else None

    def _table(self, name: str, kind: str | None) -> Iterator[dict[str, Any]]:
        if kind == "json":
            yield from _json_rows(Path(name), self.encoding)
            return
        import datasets

        try:
            if kind is None:
                yield from datasets.load_dataset(name, self.subset, split=self.split, streaming=True)
            elif Path(name).stat().st_size:
                # Unlike load_dataset, this sends no download count over the network.
                yield from datasets.Dataset.from_parquet(glob.escape(str(Path(name).absolute())), streaming=True)
        except Exception as error:  # datasets passes on the errors of many libraries
            if kind is None:
                raise UsageError(
                    f"{name} is not a file or folder here, and the Hugging Face hub did not give it as a dataset "
                    f"({first_line(error)}). Check the name, data.subset, data.split and the connection."
                ) from None
            raise UsageError(f"{name} cannot be read ({first_line(error)}). Fetch it again.") from None


def _json_rows(path: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    """datasets would refuse a file in which any other column changes its type, and would name no line."""
    number, held = 0, ""
    for block in itertools.chain(read_text(path, encoding), ["\n"]):
        *lines, held = (held + block).split("\n")
        for line in lines:
            number += 1
            try:
                row = json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise UsageError(f"Line {number} of {path} is not a JSON object. Write one object on each line.")
            if row:
                yield row


def _visible_files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """In order of name. A linked folder is followed once."""
    visited.add(folder.resolve())
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if not path.is_dir():
            if not path.is_file():
                raise UsageError(f"{path} is a broken link or not a regular file. Take it out of the folder.")
            yield path
        elif path.resolve() not in visited:
            yield from _visible_files(path, visited)


def _kind(path: Path) -> str:
    # Past a compression's suffix or a shard's number.
    suffixes = (suffix.lower() for suffix in reversed(path.suffixes))
    suffix = next((suffix for suffix in suffixes if suffix not in OPENERS and not suffix[1:].isdigit()), "")
    if suffix in _REFUSED:
        raise UsageError(f"{path} is a {suffix} file. Give the documents as text, JSON Lines or Parquet.")
    return _TABLE_KINDS.get(suffix, "text")
