"""Finds files, and writes them so that a crash leaves either the old one or the whole new one."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from longformer_jax.errors import UsageError

JsonDict = dict[str, Any]  # a stored config, a row of a file, or a line of metrics
Json = Mapping[str, Any]  # one that is only read

MODEL_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|task)\.json|"
    r"(modules|sentence_[\w-]+_config|config_sentence_transformers)\.json|(vocab|merges)\.txt|"
    r"(sentencepiece\.bpe|spiece|tokenizer)\.model|(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|"
    r"modeling_longformer_jax\.py|model\.onnx(\.data)?|"
    r"\.DS_Store|\d+_(Pooling|Dense|Normalize)(/(config\.json|model\.safetensors|pytorch_model\.bin))?"
)
# Of a model, an adapter or a work directory.
_READ_FROM_A_MODEL = re.compile(
    rf"((model|base|adapter)/)?({MODEL_FILE.pattern}|adapter_(config\.json|model\.\w+))|metrics\.jsonl|model\.json|"
    r"model|base|adapter|(checkpoints|best|assets)(/.*)?",
    re.IGNORECASE,
)


def check_output(output: Path, data: Iterable[str | None], models: Iterable[str | Path | None]) -> None:
    """That writing it neither replaces an input nor adds to one. The inputs may be files, folders or hub ids."""
    real = output.resolve()
    for name, is_data in (*((x, True) for x in data), *((x, False) for x in models)):
        if name is None or not (root := Path(name).expanduser()).exists():
            continue
        places = [
            part.relative_to(root) / real.relative_to(same)
            for part in (root, *filter(Path.is_symlink, root.rglob("*")))
            for same in (real, *real.parents)
            if same == part.resolve() or (same.exists() and part.exists() and same.samefile(part))
        ]
        if is_data and places:
            raise UsageError(f"{output} is the data in {name}, or would become a part of it. Write somewhere else.")
        if any(_READ_FROM_A_MODEL.fullmatch(path.as_posix()) for path in places):
            raise UsageError(f"{output} is a part of the model in {name}. Write somewhere else.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path, which takes the place of `path` and its permissions if the block succeeds.

    A link is replaced, as in a model's folder it may lead to another model's file. Resolve a path that the user named.
    """
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        temporary.touch(0o600 if path.exists() else 0o666)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        _copy_permissions(path, temporary)
        temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Gives an empty folder, which takes the place of `path` and all that it holds if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", suffix=".partial", dir=path.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        _copy_permissions(path, new)
        if path.exists():
            path.rename(old)
        new.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(scratch)


def _copy_permissions(old: Path, new: Path) -> None:
    if old.exists():
        with contextlib.suppress(OSError, AttributeError):  # only root may give a file away, and Windows has no owners
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)
        shutil.copymode(old, new)


def remove_drafts(folder: Path, pattern: str) -> None:
    """What kills left of tries to write the files of that name. No other process may be writing them."""
    for draft in folder.glob(f".{pattern}.*.partial"):
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


@contextlib.contextmanager
def filling_cache(path: Path) -> Iterator[None]:
    """One process at a time makes this entry. The others wait, and should then look for it again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        remove_drafts(path.parent, path.name)
        yield


def could_be_on_hub(name: str) -> bool:
    """False for what can only be meant as a path, so that a mistyped one is not sent to the hub."""
    if Path(name).expanduser().exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII):
        return False
    return "/" not in name or not Path(name).parent.is_dir()


def shipped_configs() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in folder.glob("*.py")}


def cache_folder() -> Path:
    return Path(os.environ.get("LONGFORMER_JAX_CACHE") or platformdirs.user_cache_dir("longformer-jax"))


def write_json(path: Path, contents: JsonDict) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(contents, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> JsonDict:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Repair it or restore it from a copy.") from None
    if not isinstance(contents, dict):
        raise UsageError(f"{path} must hold a JSON object. Repair it or restore it from a copy.")
    return contents


def check_format_version(path: Path, contents: JsonDict, newest: int) -> None:
    version = contents.get("format_version")
    if not isinstance(version, int) or version > newest:
        raise UsageError(
            f"{path} has format version {version}; this release reads up to {newest}. Upgrade longformer-jax."
        )
