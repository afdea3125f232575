"""Divides a tokenised text into passages, and finds its sentences."""

import re

import numpy as np

_LONGEST_CONTEXT = 300  # characters on each side
_SENTENCE_END = re.compile(r"""[.!?\u2026]["'\u201d\u2019)\]]*(?=\s)|[\u3002\uff01\uff1f]|\S(?=[ \t]*\n[ \t]*\n)""")


def sentence_around(text: str, start: int, end: int) -> str:
    """All that a span touches."""
    first, last = max(0, start - _LONGEST_CONTEXT), end + _LONGEST_CONTEXT
    ends = [match.end() for match in _SENTENCE_END.finditer(text, first, last)]
    before, after = (x for x in ends if x <= start), (x for x in ends if x >= end)
    return text[max(before, default=first) : min(after, default=last)].strip()


def passage_starts(text: str, offsets: np.ndarray, most: int) -> list[int]:
    """Each passage's first token, and then the number of tokens.

    Unless the text is shorter, each has from `most // 2` to `most`. It ends with a sentence, or else a word.
    """
    ends = offsets[:, 1]
    ends_a_word = [not (text[max(0, end - 1) : end + 1].isalnum()) for end in ends.tolist()]
    is_whole = np.append(ends[1:] > ends[:-1], True)  # several tokens may share one character
    merit = is_whole * (
        1 + np.array(ends_a_word, int) + 2 * np.isin(ends, [x.end() for x in _SENTENCE_END.finditer(text)])
    )
    starts = [0]
    while (left := len(ends) - starts[-1]) > most:
        size = min(most, left - most // 2)  # so that the last is no scrap
        choices = merit[starts[-1] + most // 2 - 1 : starts[-1] + size]
        starts.append(starts[-1] + size - int(np.argmax(choices[::-1])))
    return [*starts, len(ends)]
