"""What a data path names: a file, a folder of files, or a dataset on the hub."""

import dataclasses
import mimetypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from longformer_jax.errors import UsageError
from longformer_jax.files import Json, could_be_on_hub
from longformer_jax.settings import Checked, setting

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
ARCHIVES = (".tar", ".tgz", ".7z", ".rar", ".zst")
TABLE_KINDS = {
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".jsonl", ".jsonlines", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "spreadsheet"),
    ".parquet": "parquet",
}
# Read as text, these would train on their markup or their packing.
_REFUSED = (".arrow", ".pdf", ".doc", ".docx", ".pptx", ".odt", ".epub", ".zip", *ARCHIVES)


@dataclasses.dataclass(frozen=True)
class Dataset(Checked):
    """Where data is, and the options that settle how to read it.

    What `is_verified` belongs to a resumed run, whose fingerprint tells whether it is read as before. A doubt about it
    is therefore settled by the first reading.
    """

    path: str
    encoding: str | None = setting(None, "Of the files; by default UTF-8, or what a file shows.", 1)
    subset: str | None = setting(
        None, "Of a hub dataset; or a workbook's sheet, or the key of a JSON file's records.", 1
    )
    split: str = "train"
    format: Literal["table", "text", "conll"] | None = setting(None, "Where a file's suffix does not tell.")
    header_line: int | None = setting(None, "Of a table, from 1. 0 is no header.", 0)
    quoting: Literal[True, False] | None = setting(None, "Whether a cell may be in quotation marks.")
    is_verified: bool = False

    @classmethod
    def with_options(cls, options: Json, path: str, split: str, is_verified: bool = False) -> Self:
        """`options` may hold other things too, and None keeps a default."""
        return cls(path).updated({**options, "path": path, "split": split, "is_verified": is_verified})

    def files(self) -> list[Path]:
        """Empty for a hub dataset."""
        return find_files(self.path)

    def left_out(self) -> list[Path]:
        """What a folder holds besides, such as images."""
        root = Path(self.path).expanduser()
        return [file for file in _visible_files(root, set()) if not _may_be_data(file)] if root.is_dir() else []

    def name_of(self, file: Path) -> str:
        """A byte that is not UTF-8 is written as its code."""
        root = Path(self.path).expanduser()
        name = file.name if file == root else file.relative_to(root).as_posix()
        return os.fsencode(name).decode(errors="backslashreplace")


def find_files(name: str) -> list[Path]:
    if not name:
        raise UsageError("The data's path is empty. Give a file, a folder or the name of a dataset on the hub.")
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        held = list(_visible_files(path, set()))
        if files := list(filter(_may_be_data, held)):
            return files
        what = f"only files like {held[0].name}" if held else "no files"
        raise UsageError(f"{path} holds {what}. Give a folder with text, CSV, JSON Lines or Parquet files.")
    if could_be_on_hub(name) and path.suffix.lower() not in (*TABLE_KINDS, *_REFUSED, *COMPRESSIONS, ".txt", ".conll"):
        return []
    problem = "is not a regular file" if path.exists() else "does not exist"
    raise UsageError(f"{path} {problem}. Give a file, a folder or the name of a dataset on the hub.")


def table_kind(path: Path) -> str | None:
    """None for other text."""
    if (suffix := _format_suffix(path)) in _REFUSED:
        raise UsageError(f"{path} is a {suffix} file. Give the documents as text, CSV, JSON Lines or Parquet.")
    return TABLE_KINDS.get(suffix)


def _format_suffix(path: Path) -> str:
    """Past a compression's suffix or a shard's number."""
    suffixes = (suffix.lower() for suffix in reversed(path.suffixes))
    return next((x for x in suffixes if x not in COMPRESSIONS and not x[1:].isdigit()), path.suffix.lower())


def _may_be_data(path: Path) -> bool:
    suffix = _format_suffix(path)
    is_media = mimetypes.types_map.get(suffix, "").startswith(("image/", "audio/"))
    return path.is_file() and not (is_media or suffix in _REFUSED)


def check_apart(path: str, split: str, eval_path: str | None, eval_split: str) -> None:
    """That the training and validation data exist, and are not the same."""
    files = {file.resolve() for file in find_files(path)}
    eval_files = [] if eval_path is None else find_files(eval_path)
    if shared := [file for file in eval_files if file.resolve() in files]:
        raise UsageError(f"{shared[0]} is in both data.path and data.eval_path. Keep them apart.")
    if (path, split) == (eval_path, eval_split):
        raise UsageError("data.split and data.eval_split are the same. Keep them apart.")
    if (files and split != "train") or (eval_files and eval_split != "validation"):
        raise UsageError("Only a hub dataset has splits. Give each split's own file or folder as its path.")


def check_one_split(data: Dataset, has_label_folders: bool) -> None:
    """A downloaded data set's folder would otherwise put its test set into training."""
    names = [data.name_of(file) for file in data.files()]
    names = [name.rpartition("/")[0] for name in names] if has_label_folders else names
    held_out = [x for x in names if re.search(r"(?<![a-z])(dev|val|valid|validation|test[ab]?)(?![a-z])", x.lower())]
    training = sorted({name for name in names if re.search(r"train(ing)?(?![a-z])", name.lower())} - {*held_out})
    if held_out and training:
        raise UsageError(f"{data.path} holds both {training[0]} and {held_out[0]}. Give each split its own path.")


def _visible_files(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """In order of name, without what Windows and Office leave behind. A linked folder is followed once."""
    visited.add(folder.resolve())
    for path in sorted(x for x in folder.iterdir() if not re.match(r"\.|~\$|Thumbs\.db$|desktop\.ini$", x.name)):
        if not path.is_dir():
            if not path.exists() and _format_suffix(path) in TABLE_KINDS:  # a shard that was not fetched
                raise UsageError(f"{path} is a broken link. Mend it, or take it out of the folder.")
            yield path
        elif path.resolve() not in visited:
            yield from _visible_files(path, visited)
