"""The error for a caller's mistake, and the checks that several layers share."""

import contextlib
import contextvars
import difflib
import errno
import math
import numbers
import os
import re
from collections.abc import Iterable, Iterator

_OPTION_PREFIX = contextvars.ContextVar("option_prefix", default="data.")


class UsageError(ValueError):
    """Bad input. The message names the cause and the cure; commands print it without a traceback."""


def option(key: str) -> str:
    """How the user sets this option of a task or its data: as a config key, a flag or an argument."""
    return _OPTION_PREFIX.get() + key


@contextlib.contextmanager
def spelling_options(prefix: str) -> Iterator[None]:
    before = _OPTION_PREFIX.set(prefix)
    try:
        yield
    finally:
        _OPTION_PREFIX.reset(before)


def whole_number(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def real_number(name: str, value: object, minimum: float, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not minimum <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        least = "" if minimum == -math.inf else f" of at least {minimum:g}"
        raise UsageError(f"{name} must be a number{least}{limit}, not {value!r}.")
    return float(value)


def one_of(name: str, value: object, choices: Iterable[object]) -> None:
    choices = tuple(choices)
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def printable(text: str) -> str:
    """Replaces control characters, which a terminal would obey instead of showing."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")


def is_disk_full(error: BaseException | None) -> bool:
    """Libraries in other languages give only the system's words, and may wrap them."""
    if error is None:
        return False
    words = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
    return any(phrase in str(error) for phrase in words) or is_disk_full(error.__cause__)


def is_out_of_memory(error: BaseException) -> bool:
    """XLA raises several types for it."""
    return (
        isinstance(error, MemoryError)
        or "out of memory" in str(error).lower()
        or ("RESOURCE_EXHAUSTED" in str(error) and "allocat" in str(error))
    )


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all."""
    known = sorted(known)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(known)}."
