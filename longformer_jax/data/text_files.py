"""Streams a text file, whatever its size."""

import functools
import io
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from longformer_jax.data.byte_files import open_bytes
from longformer_jax.errors import UsageError

logger = logging.getLogger(__name__)

BOM = "\N{BYTE ORDER MARK}"
LONGEST_RECORD = 50_000_000  # characters in a row of a table; a long novel has 3 million
_BLOCK = 2**20
_SAMPLE_BYTES = 2**20
_MOST_CHAOS = 0.2  # charset_normalizer's own limit for text that makes sense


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
                    raise UsageError(f"{path} has NUL bytes, so it is not text. If it is UTF-16, set data.encoding.")
                yield block if number else block.removeprefix(BOM)
                line += block.endswith("\n")
        except (LookupError, TypeError):
            raise UsageError(f"{encoding!r} is not an encoding. Use a name such as utf-8 or cp1252.") from None
        except UnicodeError as error:
            line += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise UsageError(
                f"{path} is not {encoding} text at line {line}. Set data.encoding, for example to cp1252."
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
