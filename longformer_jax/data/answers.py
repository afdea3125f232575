"""Finds a question's answers in its context, and scores an answer as SQuAD or TriviaQA does."""

import collections
import itertools
import numbers
import re
import string
from collections.abc import Mapping
from typing import NamedTuple

from longformer_jax.data.examples import Tally, is_missing, text_in
from longformer_jax.errors import UsageError, option

_MOST_SPANS = 64  # as in the authors' TriviaQA code
_NEAR = 3  # characters by which an offset may be off, where the answer occurs elsewhere too
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PUNCTUATION_AS_SPACE = str.maketrans(dict.fromkeys(string.punctuation + "\u2018\u2019\u00b4", " "))


class Answers(NamedTuple):
    texts: tuple[str, ...]  # empty if the question has no answer
    spans: tuple[tuple[int, int], ...]  # offsets in the context, with the end excluded


def read_answers(value: object, context: str, place: str, tally: Tally, cell: str | None = None) -> Answers:
    """`cell` is the context as its file has it, where offsets may count a line break as two characters."""
    texts, spans = [], []
    for written, start in _texts_and_starts(value, place):
        if text := (written := text_in(written, place, "answers")).strip():
            texts.append(text)
            if start is None:
                spans += _mentions(text, context)
            else:
                start += len(written) - len(written.lstrip())
                if cell is not None and context.startswith(text, shifted := start - cell.count("\r\n", 0, start)):
                    start = shifted
                found = _locate(text, start, context, place, tally)
                spans.append((found, found + len(text)))
    tally.add("questions whose answer is nowhere in the context, which cannot be trained on", bool(texts and not spans))
    return Answers(tuple(texts), tuple(dict.fromkeys(spans))[:_MOST_SPANS])


def score_answer(answer: str, answers: tuple[str, ...]) -> tuple[bool, float]:
    """Exact match and word F1, each against the closest of `answers`."""
    words, truths = _words(answer), list(filter(None, map(_words, answers))) or [[]]
    return words in truths, max(_f1(words, truth) for truth in truths)


def score_against_aliases(answer: str, aliases: tuple[str, ...]) -> tuple[bool, float]:
    """TriviaQA's script differs from SQuAD's: punctuation parts words, and an empty answer has no F1."""
    words, truths = _words(answer, _PUNCTUATION_AS_SPACE), [_words(x, _PUNCTUATION_AS_SPACE) for x in aliases]
    return words in truths, max(_f1(words, truth) for truth in truths) if words else 0.0


def _texts_and_starts(value: object, place: str) -> list[tuple[object, int | None]]:
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # the hub's form: a list for each field
        starts = value.get("answer_start") or [None] * len(value["text"])
        if not isinstance(starts, list) or len(starts) != len(value["text"]):
            raise UsageError(f"{place} must have one answer_start for each answer's text, or none at all.")
        value = [{"text": text, "answer_start": start} for text, start in zip(value["text"], starts, strict=True)]
    if is_missing(value):
        raise UsageError(f"{place} has no answers. Give them, or an empty list if the context holds none.")
    if isinstance(value, str) and re.match(r"""\s*(\[\s*(\]\s*$|["'{])|\{\s*["'])""", value):
        raise UsageError(f"{place} has its answers written as code inside a text. Save the table as JSON Lines.")
    pairs = []
    for answer in value if isinstance(value, list) else [value]:
        text, start = (answer.get("text"), answer.get("answer_start")) if isinstance(answer, dict) else (answer, None)
        if text is None:
            raise UsageError(
                f"{place} has an answer with no text. Give it under 'text', or set {option('answers_column')}."
            )
        start = None if is_missing(start) else start
        if isinstance(start, str | float) and re.fullmatch(r"-?\d{1,15}(\.0)?", str(start)):
            start = int(float(start))
        if start is not None and not isinstance(start, numbers.Integral):
            raise UsageError(f"{place} has {start!r} as an answer_start. Give the answer's offset in characters.")
        pairs.append((text, None if start is None or int(start) < 0 else int(start)))
    return pairs


def _locate(text: str, stated: int, context: str, place: str, tally: Tally) -> int:
    if context.startswith(text, stated):
        return stated
    places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)]
    candidates = [start for start in places if abs(start - stated) <= _NEAR] or places
    if len(candidates) != 1:
        elsewhere = f"at {len(places)} other offsets" if places else "nowhere in the context"
        raise UsageError(
            f"{place} has the answer {text[:60]!r} at offset {stated}, but it is {elsewhere}. "
            "Correct answer_start, or leave it out so that every mention counts."
        )
    tally.add("answers that were not at their stated offset, and were moved to their text")
    return candidates[0]


def _mentions(text: str, context: str) -> list[tuple[int, int]]:
    """As whole words, in any letter case. A script without spaces needs no word boundary."""
    letter = r"[0-9A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u06ff]"
    before, after = (bool(re.match(letter, character)) for character in (text[0], text[-1]))
    pattern = f"(?<!{letter})" * before + r"\s+".join(map(re.escape, text.split())) + f"(?!{letter})" * after
    return [match.span() for match in itertools.islice(re.finditer(pattern, context, re.IGNORECASE), _MOST_SPANS)]


def _words(text: str, punctuation: Mapping[int, str | int | None] = _NO_PUNCTUATION) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(punctuation)).split()


def _f1(words: list[str], truth: list[str]) -> float:
    shared = (collections.Counter(words) & collections.Counter(truth)).total()
    return 2 * shared / (len(words) + len(truth)) if words or truth else 1.0
