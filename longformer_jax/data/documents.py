"""Streams the documents in a file, a folder or a hub dataset."""

import dataclasses
import glob
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from longformer_jax.data.text_files import OPENERS, read_text
from longformer_jax.errors import UsageError, first_line
from longformer_jax.files import could_be_on_hub

logger = logging.getLogger(__name__)

Blocks = Iterator[str | None]  # a document's text in any number of blocks, then None

_TABLE_KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}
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
            inside = (file for file in path.rglob("*") if file.is_file())
            if files := sorted(x for x in inside if not any(part[0] == "." for part in x.relative_to(path).parts)):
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
            text = row[self._column(row, name)]
            if text is not None and not isinstance(text, str):
                raise UsageError(
                    f"Row {number} of {name} has a {type(text).__name__} under {self.text_column!r}, not text. "
                    "Set data.text_column."
                )
            missing += text is None
            yield from (text or "", None)
        if missing:
            logger.warning("%d of the %d rows in %s have no text, and are left out.", missing, number, name)

    def _column(self, row: dict[str, Any], name: str) -> str:
        if self.text_column in row:
            return self.text_column
        alike = [column for column in row if column.strip().lower() == self.text_column.lower()]
        if len(alike) != 1:
            raise UsageError(f"{name} has no column {self.text_column!r}, only {list(row)}. Set data.text_column.")
        return alike[0]

    def _table(self, name: str, kind: str | None) -> Iterator[dict[str, Any]]:
        import datasets

        options: dict[str, Any] = {"encoding": self.encoding} if kind == "json" and self.encoding else {}
        try:
            if kind is None:
                yield from datasets.load_dataset(name, self.subset, split=self.split, streaming=True)
            elif Path(name).stat().st_size:
                # Unlike load_dataset, these send no download count over the network.
                reader = datasets.Dataset.from_json if kind == "json" else datasets.Dataset.from_parquet
                yield from reader(glob.escape(str(Path(name).absolute())), streaming=True, **options)
        except Exception as error:  # datasets passes on the errors of many libraries
            if kind is None:
                raise UsageError(
                    f"{name} is not a file or folder here, and the Hugging Face hub did not give it as a dataset "
                    f"({first_line(error)}). Check the name, data.subset, data.split and the connection."
                ) from None
            cure = "Each line must be one JSON object, in UTF-8 unless data.encoding is set."
            raise UsageError(
                f"{name} cannot be read ({first_line(error)}). {cure if kind == 'json' else 'Fetch it again.'}"
            ) from None


def _kind(path: Path) -> str:
    suffix = Path(path.stem if path.suffix.lower() in OPENERS else path.name).suffix.lower()
    if suffix in _REFUSED:
        raise UsageError(f"{path} is a {suffix} file. Give the documents as text, JSON Lines or Parquet.")
    return _TABLE_KINDS.get(suffix, "text")
