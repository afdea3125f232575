"""Opens a file, plain or compressed. Its bytes are never decoded or changed."""

import contextlib
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import filetype
import fsspec
import numpy as np

from longformer_jax.errors import UsageError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_ARCHIVES = (*COMPRESSIONS, ".tar", ".7z", ".rar", ".zst")
_ADDED_BY_MACOS = re.compile(r"^__MACOSX/|(^|/)\.DS_Store$")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    packing = _packing(path)
    if packing is None and path.suffix.lower() in COMPRESSIONS and path.stat().st_size:
        raise UsageError(f"{path} is not a {path.suffix} file. Fetch it again, or rename it if it is plain text.")
    try:
        if packing == ".zip":
            archive = fsspec.filesystem("zip", fo=str(path), skip_instance_cache=True)
            names = [name for name in archive.find("") if not _ADDED_BY_MACOS.search(name)]
            if len(names) != 1:
                raise UsageError(f"{path} holds {len(names)} files ({', '.join(names[:3])}). Give one file.")
            opened = archive.open(names[0])
        else:
            opened = fsspec.filesystem("file").open(str(path), compression=COMPRESSIONS.get(packing or ""))
        with opened as file:
            yield file
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} cannot be read ({error}). Fetch it again, or unpack it yourself.") from None


def read_bytes(path: Path) -> np.ndarray:
    """The contents as uint8. A plain file is mapped, not loaded."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Give the path of one file: plain, .gz or .zip.")
    with open_bytes(path) as file:
        is_mapped = path.stat().st_size and _packing(path) not in COMPRESSIONS
        contents = np.memmap(path, np.uint8, mode="r") if is_mapped else np.frombuffer(file.read(), np.uint8)
    if not len(contents):
        raise UsageError(f"{path} is empty. Give a file with text in it.")
    if packing := _packing(contents[:512].tobytes()):  # modelling its bytes would give a figure that means nothing
        raise UsageError(f"{path} holds a {packing} archive. Unpack it and give the file inside.")
    return contents


def _packing(file: Path | bytes) -> str | None:
    kind = filetype.archive_match(file)
    return f".{kind.extension}" if kind and f".{kind.extension}" in _ARCHIVES else None
