"""Tokenises each distinct word once, which for BERT's tokenizer is several times as fast as reading every text."""

import collections
import itertools
import threading
from collections.abc import Callable

import numpy as np

from longformer_jax.files import Json

_MOST_WORDS = 500_000
_WORDS_IN_A_PART = 512  # the tokenizer shares out the parts among the cores

Encoded = tuple[np.ndarray, np.ndarray]  # ids, and their offsets


def reads_words_apart(rules: Json) -> bool:
    """Whether, by its tokenizer.json, nothing on one side of a space can change the tokens on the other."""
    steps = [(rules.get(name) or {}).get("type") for name in ("normalizer", "pre_tokenizer", "model")]
    added = [token for token in rules["added_tokens"] if not token["special"]]
    spans_spaces = any(x["lstrip"] or x["rstrip"] or x["content"].split() != [x["content"]] for x in added)
    return steps[0] in (None, "BertNormalizer") and steps[1:] == ["BertPreTokenizer", "WordPiece"] and not spans_spaces


class WordCache:
    def __init__(self, encode: Callable[[list[str]], list[Encoded]]) -> None:
        self._encode, self._one_at_a_time = encode, threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._numbers = collections.defaultdict[str, int](itertools.count().__next__)
        self._sizes, self._firsts = np.zeros(0, int), np.zeros(1, int)  # each word's characters, and its first token
        self._ids, self._offsets = np.zeros(0, np.int32), np.zeros((0, 2), np.int32)

    def encode(self, texts: list[str]) -> list[Encoded]:
        if not texts:
            return []
        words = " ".join(texts).split(" ")
        with self._one_at_a_time:
            if len(self._numbers) > _MOST_WORDS:
                self.clear()
            known = len(self._numbers)
            try:
                numbers = np.fromiter(map(self._numbers.__getitem__, words), int, len(words))
                self._learn([*itertools.islice(reversed(self._numbers), len(self._numbers) - known)][::-1])
            except BaseException:  # such as Ctrl-C, which would leave words without their tokens
                self.clear()
                raise
            counts, starts = np.diff(self._firsts)[numbers], _starts(self._sizes[numbers])
            ends = counts.cumsum()
            tokens = np.arange(ends[-1]) + (self._firsts[numbers] - ends + counts).repeat(counts)
            ids, offsets = self._ids.take(tokens), self._offsets.take(tokens, axis=0)
        firsts = np.r_[np.searchsorted(starts, _starts(np.array([len(text) for text in texts]))), len(words)]
        offsets += (starts - starts[firsts[:-1]].repeat(np.diff(firsts))).astype(np.int32).repeat(counts)[:, None]
        bounds = np.r_[0, ends][firsts]
        return [(ids[a:b], offsets[a:b]) for a, b in itertools.pairwise(bounds.tolist())]

    def _learn(self, new: list[str]) -> None:
        parts = [new[first : first + _WORDS_IN_A_PART] for first in range(0, len(new), _WORDS_IN_A_PART)]
        found = [(self._sizes, np.diff(self._firsts), self._ids, self._offsets)]
        for part, (ids, offsets) in zip(parts, self._encode([" ".join(part) for part in parts]), strict=True):
            starts = _starts(sizes := np.fromiter(map(len, part), int, len(part)))
            owners = np.searchsorted(starts, offsets[:, 0], side="right") - 1
            found.append(
                (sizes, np.bincount(owners, minlength=len(part)), ids, offsets - starts[owners, None].astype(np.int32))
            )
        self._sizes, counts, self._ids, self._offsets = map(np.concatenate, zip(*found, strict=True))
        self._firsts = np.r_[0, counts.cumsum()]


def _starts(sizes: np.ndarray) -> np.ndarray:
    """Of texts that are joined by spaces."""
    return (sizes + 1).cumsum() - sizes - 1
