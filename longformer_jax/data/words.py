"""Splits plain text into the words that a tagger tags."""

import re

import numpy as np

from longformer_jax.data.sequences import as_spans

# `\w` leaves out accents and vowel signs.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"
# The letters of Thai, Lao, Tibetan, Burmese, Khmer and its neighbours, Javanese, Yi, Japanese and Chinese.
_UNSPACED = (
    "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece\u0f40-\u0fbc\u1000-\u103f\u1050-\u108f\u1780-\u17d3\u1950-\u19c9"
    "\u1a20-\u1a7f\u1b00-\u1b4c\ua980-\ua9c0\ua000-\ua48c\u3005-\u3007\u3041-\u30fa\u30fc-\u312f\u31f0-\u31ff"
    "\uff66-\uff9f\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
)
_LETTER = rf"[^\W{_UNSPACED}]"

UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
# Close to how the CoNLL corpora split English: "don't" is "do" and "n't", and "well-known" is one word.
_CORPUS_WORD = (
    rf"{_LETTER}+(?=n['\u2019]t\b)|n['\u2019]t\b|(?<=\w)['\u2019](?:s|re|ve|ll|d|m)\b|"
    rf"(?:{_LETTER}|[{_MARKS}])+(?:(?:-|[.,](?=\d)){_LETTER}+)*|\S"
)
_CORPUS_WORDS = {True: re.compile(_CORPUS_WORD), False: re.compile(f"{UNSPACED_RUN.pattern}|{_CORPUS_WORD}")}
# As BERT's tokenizer splits it: each mark is a word.
_TOKENIZER_WORD = re.compile(rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])+|\S")


def corpus_words(text: str, by_character: bool) -> list[re.Match[str]]:
    """In a script without spaces, each character or else each whole run is one."""
    return list(_CORPUS_WORDS[by_character].finditer(text))


def words_of_tokens(text: str, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each word's first token and its span. Words that share a token are one, so without spaces each token is one."""
    offsets = np.r_[offsets, [[len(text), len(text) + 1]]]
    spans = as_spans(map(re.Match.span, _TOKENIZER_WORD.finditer(text)))
    firsts = np.searchsorted(offsets[:, 1], spans[:, 0], side="right")
    has_token = offsets[firsts, 0] < spans[:, 1]  # a tokenizer drops control characters
    spans, firsts = spans[has_token], firsts[has_token]
    is_new = offsets[firsts, 0] >= np.r_[0, spans[:, 1]][:-1]
    return firsts[is_new], np.c_[spans[is_new, 0], spans[np.roll(is_new, -1), 1]]


def are_characters(words: list[str]) -> bool:
    """Whether a corpus has scripts without spaces, and makes each of their characters a word."""
    return max((len(word) for word in words if UNSPACED_RUN.fullmatch(word)), default=0) == 1


def words_in_any_script(text: str) -> list[str]:
    """In lower case and without punctuation, for ROUGE."""
    return re.findall(rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])+|[{_UNSPACED}]", text.lower())
