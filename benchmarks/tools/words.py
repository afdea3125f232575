"""Finds a tagger's words in their text."""


def word_starts(text: str, words: list[str]) -> list[int]:
    starts, end = [], 0
    for word in words:
        starts.append(text.index(word, end))
        end = starts[-1] + len(word)
    return starts
