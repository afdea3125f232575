"""Streams the documents in a file, a folder or a hub dataset."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from longformer_jax.data.examples import Tally, text_in
from longformer_jax.data.readers.files import NoDocumentError, read_text
from longformer_jax.data.readers.locations import Dataset, table_kind
from longformer_jax.data.readers.tables import Row, from_each, is_mostly_prose, read_rows
from longformer_jax.errors import UsageError, option
from longformer_jax.settings import setting

Blocks = Iterator[str | None]  # a document's text in any number of blocks, then None


@dataclasses.dataclass(frozen=True)
class Corpus(Dataset):
    text_column: str = setting("text", "A column's name, or its number from 1.", 1)
    document_separator: str | None = setting(None, "Splits a text file. It may be spelled with a backslash.", 1)
    split_special_tokens: bool | None = setting(None, "Whether a special token that you added is read as text.")

    def read(self) -> Blocks:
        files, tally = self.files(), Tally()
        texts = [file for file in files if self.format == "text" or not (self.format or table_kind(file))]
        for table in (file for file in files if texts and not self.format and table_kind(file)):
            with contextlib.suppress(NoDocumentError):
                if not is_mostly_prose(files, self) or next(self._rows_of(table), None):
                    raise UsageError(
                        f"{self.path} holds both text ({texts[0].name}) and tables ({table.name}). Keep one kind there."
                    )
        if texts and self.text_column != "text":
            raise UsageError(
                f"{self.path} is read as plain text, which has no columns. Set {option('format')} to table."
            )
        if texts:
            yield from from_each(self, files, self._blocks_of, tally, may_skip=True)
            tally.say(f"Read {self.path} as text: {len(texts):,} file{'s' * (len(texts) > 1)}.", logging.INFO)
            return
        for row in read_rows(self, {"text": self.text_column}, {}, tally, gaps=True):
            text = text_in(row.values["text"], row.place, "text")
            tally.add("rows that have no text, and are left out", not text)
            yield from (text, None)
        tally.report(self.path)

    def _rows_of(self, table: Path) -> Iterator[Row]:
        return read_rows(dataclasses.replace(self, path=str(table)), {"text": self.text_column}, {}, Tally(quiet=True))

    def _blocks_of(self, file: Path) -> Blocks:
        if not self.format and table_kind(file):
            raise NoDocumentError(f"{file} has no column {self.text_column!r}.")
        yield from self._separated(read_text(file, self.encoding))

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
