"""Opens a file, plain or compressed, as bytes or as a stream of text."""

import contextlib
import functools
import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import chardet
import fsspec
import numpy as np

from longformer_jax.data.readers.locations import ARCHIVES, COMPRESSIONS
from longformer_jax.errors import UsageError, option

logger = logging.getLogger(__name__)

BOM = "\N{BYTE ORDER MARK}"
LONGEST_RECORD = 50_000_000  # characters in a row of a table; a long novel has 3 million

_ADDED_BY_MACOS = re.compile(r"^__MACOSX/|(^|/)\.DS_Store$")
# With more code pages to choose from, a short Western file is often taken for another's.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
_BLOCK = 2**20
_SAMPLE_BYTES = 2**20


class NoDocumentError(UsageError):
    """A file holds something else than what is asked of it. In a folder of documents, it is skipped."""


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    packing = COMPRESSIONS.get(path.suffix.lower())
    try:
        if packing == "zip":
            archive = fsspec.filesystem("zip", fo=str(path), skip_instance_cache=True)
            names = [name for name in archive.find("") if not _ADDED_BY_MACOS.search(name)]
            if len(names) != 1:
                raise UsageError(f"{path} holds {len(names)} files ({', '.join(names[:3])}). Give one file.")
            opened = archive.open(names[0])
        else:
            opened = fsspec.filesystem("file").open(str(path), compression=packing)
        with opened as file:
            yield file
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} cannot be read ({error}). Fetch it again, or unpack it yourself.") from None


def read_bytes(path: Path) -> np.ndarray:
    """The contents as uint8. A plain file is mapped, not loaded."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Give the path of one file: plain, .gz or .zip.")
    *inner, last = ["", "", *map(str.lower, path.suffixes)]
    if last in ARCHIVES or (last in COMPRESSIONS and inner[-1] in (*ARCHIVES, *COMPRESSIONS)):
        raise UsageError(f"{path} is an archive, whose bytes are not its text's. Unpack it and give the file inside.")
    with open_bytes(path) as file:
        is_mapped = path.stat().st_size and last not in COMPRESSIONS
        contents = np.memmap(path, np.uint8, mode="r") if is_mapped else np.frombuffer(file.read(), np.uint8)
    if not len(contents):
        raise UsageError(f"{path} is empty. Give a file with text in it.")
    return contents


def read_text(path: Path, encoding: str | None, newline: str | None = None, most: int = 0) -> Iterator[str]:
    """The lines, a long one in several blocks. `newline` is as for `open`."""
    line = 1
    with open_bytes(path) as file:
        if encoding is None:
            encoding = _encoding_of(path, file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES))  # whole characters
            file.seek(0)
        try:
            text = io.TextIOWrapper(file, encoding, newline=newline)
            for number, block in enumerate(iter(lambda: text.readline(most or _BLOCK), "")):
                if "\0" in block:
                    raise _not_text(path)
                yield block if number else block.removeprefix(BOM)
                line += block.endswith("\n")
        except (LookupError, TypeError):
            raise UsageError(f"{encoding!r} is not an encoding. Use a name such as utf-8 or cp1252.") from None
        except UnicodeError as error:
            if (
                isinstance(error, UnicodeDecodeError)
                and not error.encoding.startswith("utf-16")
                and b"\0" in error.object
            ):
                raise _not_text(path) from None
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
    found = chardet.detect(sample, max_bytes=2 * _SAMPLE_BYTES, include_encodings=_ENCODINGS, no_match_encoding=None)
    if (encoding := found["encoding"]) in (None, "ascii"):
        return "utf-8"  # whose error gives the line
    if not encoding.lower().startswith("utf"):
        logger.warning("%s is not UTF-8, so it is read as %s. If it is another, name its encoding.", path, encoding)
    return encoding


def _not_text(path: Path) -> NoDocumentError:
    return NoDocumentError(f"{path} has NUL bytes, so it is not text. If it is UTF-16, set {option('encoding')}.")
