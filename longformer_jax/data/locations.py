"""What a data path names: a file, a folder of files, or a dataset on the hub."""

import re
from collections.abc import Iterator
from pathlib import Path

from longformer_jax.data.text_files import OPENERS
from longformer_jax.errors import UsageError
from longformer_jax.files import could_be_on_hub

TABLE_KINDS = {
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".jsonl", ".jsonlines", ".ndjson", ".json"), "json"),
    ".parquet": "parquet",
}
# Read as text, these would train on their markup or their packing.
_REFUSED = (".arrow", ".xlsx", ".xls", ".pdf", ".docx", ".zip", ".tar", ".tgz", ".zst", ".7z")


def find_files(name: str) -> list[Path]:
    """Empty for a hub dataset."""
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        if files := list(_visible_files(path, set())):
            return files
        raise UsageError(f"{path} holds no files. Give a folder with text, CSV, JSON Lines or Parquet files.")
    if could_be_on_hub(name) and path.suffix.lower() not in (*TABLE_KINDS, *_REFUSED, *OPENERS, ".txt", ".conll"):
        return []
    problem = "is not a regular file" if path.exists() else "does not exist"
    raise UsageError(f"{path} {problem}. Give a file, a folder or the name of a dataset on the hub.")


def table_kind(path: Path) -> str | None:
    """By the suffix that names the format, past a compression's suffix or a shard's number. None for other text."""
    suffixes = (suffix.lower() for suffix in reversed(path.suffixes))
    suffix = next((suffix for suffix in suffixes if suffix not in OPENERS and not suffix[1:].isdigit()), "")
    if suffix in _REFUSED:
        raise UsageError(f"{path} is a {suffix} file. Give the documents as text, CSV, JSON Lines or Parquet.")
    return TABLE_KINDS.get(suffix)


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


def check_one_split(path: str) -> None:
    """A downloaded data set's folder would otherwise put its test set into training."""
    names = [file.relative_to(Path(path).expanduser()).as_posix() for file in find_files(path)]
    held_out = [
        name for name in names if re.search(r"(?<![a-z])(dev|val|valid|validation|test[ab]?)(?![a-z])", name.lower())
    ]
    if held_out and (
        training := [
            name for name in names if re.search(r"train(ing)?(?![a-z])", name.lower()) and name not in held_out
        ]
    ):
        raise UsageError(f"{path} holds both {training[0]} and {held_out[0]}. Give each split its own path.")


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
