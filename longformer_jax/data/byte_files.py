"""Reads a file of bytes, plain or compressed. The bytes are never decoded or changed."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from longformer_jax.errors import UsageError

_UNSUPPORTED = {
    "zstd": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
    "tar": rb".{257}ustar[\0 ]",
}


def read_bytes(path: Path) -> np.ndarray:
    """The contents as uint8. A plain file is mapped, not loaded."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Give the path of one file: plain, .gz or .zip.")
    with path.open("rb") as file:
        head = file.read(16)
    if not head:
        contents = np.zeros(0, np.uint8)
    elif unpack := _unpacker(path, head):
        try:
            contents = np.frombuffer(unpack(path), np.uint8)
        except UsageError:
            raise
        except (OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} cannot be unpacked ({error}). Fetch it again, or unpack it yourself.") from None
    else:
        contents = np.memmap(path, np.uint8, mode="r")
    if not len(contents):
        raise UsageError(f"{path} is empty. Give a file with text in it.")

    # Modelling an archive's bytes would give a figure that means nothing.
    packed_again = {suffix[1:]: magic for suffix, (magic, _) in _FORMATS.items()}
    for name, magic in (_UNSUPPORTED | packed_again).items():
        if re.match(magic, contents[:512].tobytes(), re.DOTALL):
            raise UsageError(f"{path} holds a {name} archive. Unpack it and give the file inside.")
    return contents


def _unpacker(path: Path, head: bytes) -> Callable[[Path], bytes] | None:
    for magic, unpack in _FORMATS.values():
        if re.match(magic, head):
            return unpack
    if path.suffix.lower() in _FORMATS:
        raise UsageError(f"{path} is not a {path.suffix} file. Fetch it again, or rename it if it is plain text.")
    return None


def _only_member(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|(^|/)\.DS_Store$", name)]
        if len(names) > 1:
            raise UsageError(
                f"{path} holds {len(names)} files ({', '.join(names[:3])}). Unpack it and give one of them."
            )
        return archive.read(names[0]) if names else b""


_FORMATS: dict[str, tuple[bytes, Callable[[Path], bytes]]] = {
    ".gz": (rb"\x1f\x8b\x08", lambda path: gzip.decompress(path.read_bytes())),
    ".zip": (rb"PK(\x03\x04|\x05\x06)", _only_member),
    ".bz2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", lambda path: bz2.decompress(path.read_bytes())),
    ".xz": (rb"\xfd7zXZ\x00", lambda path: lzma.decompress(path.read_bytes())),
}
