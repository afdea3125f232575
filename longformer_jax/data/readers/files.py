"""Opens a file, plain or compressed, as bytes or as a stream of text."""

import contextlib
import functools
import io
import logging
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import charset_normalizer
import filetype
import fsspec
import numpy as np

from longformer_jax.errors import UsageError, option

logger = logging.getLogger(__name__)

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}
_ARCHIVES = (*COMPRESSIONS, ".tar", ".7z", ".rar", ".zst")
_ADDED_BY_MACOS = re.compile(r"^__MACOSX/|(^|/)\.DS_Store$")


BOM = "\N{BYTE ORDER MARK}"
LONGEST_RECORD = 50_000_000  # characters in a row of a table; a long novel has 3 million
_BLOCK = 2**20
_SAMPLE_BYTES = 2**20
_MOST_CHAOS = 0.2  # charset_normalizer's own limit for text that makes sense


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


def read_text(path: Path, encoding: str | None, newline: str | None = None, most: int = 0) -> Iterator[str]:
    """The lines, a long one in several blocks. `newline` is as for `open`."""
    line = 1
    with open_bytes(path) as file:
        if encoding is None:
            encoding = _encoding_of(path, file.read(_SAMPLE_BYTES))
            file.seek(0)
        try:
            text = io.TextIOWrapper(file, encoding, newline=newline)
            for number, block in enumerate(iter(lambda: text.readline(most or _BLOCK), "")):
                if "\0" in block:
                    raise UsageError(
                        f"{path} has NUL bytes, so it is not text. If it is UTF-16, set {option('encoding')}."
                    )
                yield block if number else block.removeprefix(BOM)
                line += block.endswith("\n")
        except (LookupError, TypeError):
            raise UsageError(f"{encoding!r} is not an encoding. Use a name such as utf-8 or cp1252.") from None
        except UnicodeError as error:
            line += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise UsageError(
                f"{path} is not {encoding} text at line {line}. Set {option('encoding')}, for example to cp1252."
            ) from None


def read_lines(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    for number, line in enumerate(read_text(path, encoding, newline, LONGEST_RECORD + 1), 1):
        if len(line) > LONGEST_RECORD:
            raise UsageError(f"{too_long(f'The record at line {number} of {path}')} Split it.")
        yield line


def too_long(place: str) -> str:
    return f"{place} is longer than the limit of {LONGEST_RECORD:,} characters."


@functools.lru_cache(maxsize=1)  # a file is read several times in a row
def _encoding_of(path: Path, sample: bytes) -> str:
    """Valid Unicode is taken however odd its text, so the library's limit applies to Windows-1252 alone."""
    if len(sample) == _SAMPLE_BYTES:  # it must not end inside a character
        sample = sample[: next((end for end in range(len(sample), 0, -4) if sample[end - 2 : end].isascii()), 0)]
    readings = charset_normalizer.from_bytes(
        sample, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], threshold=math.inf, preemptive_behaviour=False
    )
    best = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if best is None:
        return "utf-8"  # whose error gives the line
    if best.encoding == "cp1252":
        if best.chaos >= _MOST_CHAOS or not sample.decode(errors="ignore").isascii():  # or it is damaged UTF-8
            return "utf-8"
        word = next((word[:40] for word in str(best).split() if not word.isascii()), "")
        logger.warning("%s is not UTF-8, so it is read as Windows-1252. If %r is wrong, name its encoding.", path, word)
    return best.encoding.replace("_", "-")
