"""Streams the documents in a file, a folder or a hub dataset."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from longformer_jax.data import tables
from longformer_jax.data.examples import well_formed
from longformer_jax.data.locations import find_files, table_kind
from longformer_jax.data.text_files import read_text
from longformer_jax.errors import UsageError

logger = logging.getLogger(__name__)

Blocks = Iterator[str | None]  # a document's text in any number of blocks, then None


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
        return find_files(self.path)

    def read(self) -> Blocks:
        files = self.files()
        texts = [file for file in files if not table_kind(file)]
        if texts and (table := next(filter(table_kind, files), None)):
            raise UsageError(
                f"{self.path} holds both text ({texts[0].name}) and tables ({table.name}). Keep one kind there."
            )
        if texts and self.text_column != "text":
            raise UsageError(
                f"{self.path} is read as plain text, which has no columns. If it is a table, name it .csv or .jsonl."
            )
        columns = {"text": self.text_column}
        if not files:
            yield from self._documents(tables.Table(self.path, None, self.subset, self.split).rows(columns), self.path)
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
            yield from (well_formed(text or ""), None)
        if missing:
            logger.warning("%d of the %d rows in %s have no text, and are left out.", missing, count, origin)
