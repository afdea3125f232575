"""Streams the documents in a file, a folder or a hub dataset."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from longformer_jax.data import tables
from longformer_jax.data.text_files import OPENERS, read_text
from longformer_jax.errors import UsageError
from longformer_jax.files import could_be_on_hub

logger = logging.getLogger(__name__)

Blocks = Iterator[str | None]  # a document's text in any number of blocks, then None

# Read as text, these would train on their markup or their packing.
_REFUSED = (".arrow", ".xlsx", ".xls", ".pdf", ".docx", ".zip", ".tar", ".tgz", ".zst", ".7z")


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
            raise UsageError(f"{path} holds no files. Give a folder with text, CSV, JSON Lines or Parquet files.")
        if could_be_on_hub(self.path) and path.suffix.lower() not in (*tables.KINDS, *_REFUSED, *OPENERS, ".txt"):
            return []
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Give a file, a folder or the name of a dataset on the hub.")

    def read(self) -> Blocks:
        files = self.files()
        texts = [file for file in files if not _is_table(file)]
        if texts and (table := next(filter(_is_table, files), None)):
            raise UsageError(
                f"{self.path} holds both text ({texts[0].name}) and tables ({table.name}). Keep one kind there."
            )
        if texts and self.text_column != "text":
            raise UsageError(
                f"{self.path} is read as plain text, which has no columns. If it is a table, name it .csv or .jsonl."
            )
        columns = {"text": self.text_column}
        if not files:
            yield from self._documents(tables.read_hub(self.path, self.subset, self.split, columns), self.path)
        for file in files:
            if texts:
                yield from self._separated(read_text(file, self.encoding))
            else:
                yield from self._documents(tables.read_file(file, columns, self.encoding), str(file))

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

    def _documents(self, rows: Iterable[tables.Row], origin: str) -> Blocks:
        missing, count = 0, 0
        for place, values in rows:
            text = values["text"]
            if text is not None and not isinstance(text, str):
                raise UsageError(
                    f"{place} has a {type(text).__name__} under {self.text_column!r}, not text. Set data.text_column."
                )
            missing, count = missing + (not text), count + 1
            yield from ((text or "").encode(errors="replace").decode(), None)  # JSON may hold half a surrogate pair
        if missing:
            logger.warning("%d of the %d rows in %s have no text, and are left out.", missing, count, origin)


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


def _is_table(path: Path) -> bool:
    suffix = tables.suffix_of(path)
    if suffix in _REFUSED:
        raise UsageError(f"{path} is a {suffix} file. Give the documents as text, CSV, JSON Lines or Parquet.")
    return suffix in tables.KINDS
