"""Streams a text file, plain or compressed, whatever its size."""

import bz2
import codecs
import functools
import gzip
import io
import logging
import lzma
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from longformer_jax.errors import UsageError

logger = logging.getLogger(__name__)

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK_BYTES = 2**20
LONGEST_RECORD = 50_000_000  # characters in a row of a table; a long novel has 3 million


def read_text(path: Path, encoding: str | None) -> Generator[str]:
    """The text in blocks, with every line ending as a newline. Without `encoding`, it is guessed."""
    line = 1
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            block = file.read(_BLOCK_BYTES)
            encoding = encoding or next((name for mark, name in _MARKS if block.startswith(mark)), None)
            encoding = encoding or _guess_encoding(path, block)
            decoder = io.IncrementalNewlineDecoder(_decoder(encoding), translate=True)
            text = decoder.decode(block).removeprefix("\N{BYTE ORDER MARK}")
            while True:
                if "\0" in text:
                    raise UsageError(f"{path} has NUL bytes, so it is not text. If it is UTF-16, set data.encoding.")
                yield text
                if not block:
                    return
                line += text.count("\n")
                block = file.read(_BLOCK_BYTES)
                text = decoder.decode(block, final=not block)
    except UnicodeError as error:
        line += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
        raise UsageError(
            f"{path} is not {encoding} text at line {line}. If it is text, set data.encoding, for example to cp1252."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Fetch it again, or unpack it yourself.") from None


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each line with its newline, which the last may lack."""
    number, held, size = 1, [], 0
    for block in read_text(path, encoding):
        *ended, rest = block.split("\n")
        for piece in [*(f"{line}\n" for line in ended), rest]:
            held.append(piece)
            size += len(piece)
            if size > LONGEST_RECORD:
                raise UsageError(f"{too_long(number, path)} Write one record on each line, and split such a document.")
            if piece.endswith("\n"):
                yield "".join(held)
                number, held, size = number + 1, [], 0
    if size:
        yield "".join(held)


def too_long(line: int, path: Path) -> str:
    return f"The record at line {line} of {path} is longer than the limit of {LONGEST_RECORD:,} characters."


@functools.lru_cache(maxsize=1)  # a file is read several times in a row
def _guess_encoding(path: Path, start: bytes) -> str:
    """Windows-1252 only where nothing is valid UTF-8, so that a damaged UTF-8 file is refused."""
    whole = start[:-3] if len(start) == _BLOCK_BYTES else start  # the block may end inside a character
    if whole.isascii() or not start.decode(errors="ignore").isascii():
        return "utf-8"
    odd = [word for word in whole.split() if not word.isascii()]
    if not charset_normalizer.from_bytes(start, cp_isolation=["cp1252"]).best():
        return "utf-8"
    sample = odd[0][:40].decode("cp1252")
    logger.warning("%s is not UTF-8, so it is read as Windows-1252. If %r is wrong, name its encoding.", path, sample)
    return "cp1252"


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # also refuses the codecs that are not for text
    except (LookupError, TypeError):
        raise UsageError(f"{encoding!r} is not an encoding. Use a name such as utf-8 or cp1252.") from None
    return codecs.getincrementaldecoder(encoding)()
