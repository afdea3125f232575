"""The examples of an end task, and dividing them into training and validation."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import logging
import math
import numbers
import re
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from longformer_jax.errors import UsageError, option

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Example:
    place: str  # such as "Line 7 of train.csv", to start a message with
    id: Any
    document: str
    answer: Any = None  # in the task's own form; None when it was not asked for
    question: str = ""
    choices: tuple[str, ...] = ()
    words: tuple[str, ...] | None = None  # if the document came in words
    aliases: tuple[str, ...] = ()  # TriviaQA's right answers, whether or not the document has them
    written: str | None = None  # the document as its file has it, if the line breaks there are not newlines
    pair: str | None = None  # a second text
    title: str = ""  # which an embedder reads before the document

    def as_written(self, start: int, end: int) -> tuple[int, int, str]:
        """A span of the document: its offsets and its text in the user's own copy."""
        if self.written is None:
            return start, end, self.document[start:end]
        start, end = (at + int(np.searchsorted(self._crlf_offsets, at)) for at in (start, end))
        return start, end, self.written[start:end]

    @functools.cached_property
    def _crlf_offsets(self) -> np.ndarray:
        return np.array([match.start() - n for n, match in enumerate(re.finditer("\r\n", self.written or ""))], int)


class Tally:
    """Counts what was repaired or cut, to say it once."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self.counts: collections.Counter[str] = collections.Counter()
        self._said: set[str] = set()

    def say(self, message: str, level: int = logging.WARNING) -> None:
        """At once, but not again when the data is read a second time."""
        if message not in self._said and not self._quiet:
            self._said.add(message)
            logger.log(level, "%s", message)

    def tell_read(self, origin: str, form: str, count: str, first: object) -> None:
        start = first[:60] if isinstance(first, str) else str(first)[:60]
        self.say(f"Read {origin} as {form}: {count}, starting with {start!r}.", logging.INFO)

    def add(self, what: str, count: int = 1) -> None:
        self.counts[what] += count

    def report(self, origin: str, leaving_out: Container[str] = ()) -> None:
        for what, count in self.counts.items():
            if count and what not in leaving_out:
                logger.warning("%s: %s: %s.", origin, what, f"{count:,}")
        self.counts.clear()


def text_in(value: object, place: str, role: str) -> str:
    """Null is an empty cell. A list of sentences is joined, and so is a list of those, as paragraphs."""
    if is_missing(value):
        return ""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(value).removesuffix(".0")
    if isinstance(value, dict) and value.keys() == {"title", "sentences"}:  # HotpotQA, as the hub has it
        value = list(zip(value["title"], value["sentences"], strict=False))
    return well_formed(_joined(value, place, role))


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _joined(value: object, place: str, role: str) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple | np.ndarray):
        raise UsageError(
            f"{place} has {value!r:.40} in its {role}, not text. Correct it, or set {option(role + '_column')}."
        )
    parts = [text for part in value if part is not None and (text := _joined(part, place, role))]
    if not all(part is None or isinstance(part, str) for part in value):
        return "\n\n".join(parts)
    spaced = (x if x[0].isspace() or before[-1].isspace() else f" {x}" for before, x in itertools.pairwise(parts))
    return "".join([*parts[:1], *spaced])


def well_formed(text: str) -> str:
    """JSON may hold half a surrogate pair."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def split_off(
    examples: Sequence[Example], share: float, seed: int, stratum: Callable[[Example], str]
) -> tuple[list[Example], list[Example]]:
    """Training and validation. A document's examples stay together, and each stratum gives its share."""
    keys = [_document_key(example) for example in examples]
    strata = {key: stratum(example) for key, example in zip(keys, examples, strict=True)}
    if len(strata) < 2:
        raise UsageError("The data has one document, so none is left for validation. Give more, or data.eval_path.")
    documents = list(strata)
    shuffled = (documents[number] for number in np.random.default_rng(seed).permutation(len(documents)))
    ordered = sorted(shuffled, key=strata.__getitem__)
    count = min(max(1, round(share * len(ordered))), len(ordered) - 1)
    held_out = {ordered[int((number + 0.5) * len(ordered) / count)] for number in range(count)}
    return (
        [example for key, example in zip(keys, examples, strict=True) if key not in held_out],
        [example for key, example in zip(keys, examples, strict=True) if key in held_out],
    )


def warn_if_shared(training: Iterable[Example], validation: Sequence[Example]) -> None:
    known = {_document_key(example) for example in training}
    if shared := [example for example in validation if _document_key(example) in known]:
        logger.warning(
            "%d of the %d validation examples share their document with the training data, which flatters the "
            "scores. The first: %s.",
            len(shared),
            len(validation),
            shared[0].place,
        )


def digest(examples: Iterable[Example]) -> str:
    hashed = hashlib.sha256()
    for example in examples:
        hashed.update(ascii((example.document, example.question, example.choices, example.answer)).encode())
        hashed.update(b"" if example.pair is None else ascii(example.pair).encode())
    return hashed.hexdigest()


def _document_key(example: Example) -> bytes:
    """Copies may differ in spacing and letter case."""
    text = " ".join(example.document.casefold().split()) or example.question
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
