"""The examples of an end task, and dividing them into training and validation."""

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from longformer_jax.errors import UsageError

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


class Tally:
    """Counts what was repaired or cut, to say it once."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        """At once, but not again when the data is read a second time."""
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s", message)

    def add(self, what: str, count: int = 1) -> None:
        self.counts[what] += count

    def report(self, origin: str, leaving_out: Container[str] = ()) -> None:
        for what, count in self.counts.items():
            if count and what not in leaving_out:
                logger.warning("%s: %s: %s.", origin, what, f"{count:,}")
        self.counts.clear()


def text_in(value: Any, place: str, role: str) -> str:
    if not isinstance(value, str):
        found = "nothing" if value is None else f"a {type(value).__name__}"
        raise UsageError(f"{place} has {found} as its {role}, not text. Correct it, or set data.{role}_column.")
    return well_formed(value)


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
    return hashed.hexdigest()


def _document_key(example: Example) -> bytes:
    """Copies may differ in spacing and letter case."""
    text = " ".join(example.document.casefold().split()) or example.question
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
