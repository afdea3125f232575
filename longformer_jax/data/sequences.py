"""Turns texts into a model's input: tokens, special tokens, windows, and rows that are padded or packed."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from longformer_jax.data.word_cache import Encoded, WordCache, reads_words_apart
from longformer_jax.errors import UsageError, option
from longformer_jax.weights.tokenizer import Tokenizer

_USUAL_OVERLAP = 512
_CHARACTERS_PER_TOKEN = 32  # more than nearly any text has
_CHARACTERS_AT_ONCE = 2**17  # a tokenizer takes 200 bytes for each
_FEWEST_CACHED_CHARACTERS = 2**14  # for fewer, going through the cache of words costs more than it saves
# Where a text can be cut without changing its tokens: before a lone space between words or, failing that, before a
# lone newline.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S(?=[ \n]\S)", re.DOTALL))


class Extent(NamedTuple):
    """The characters of a text that a sequence holds."""

    start: int
    end: int


class Piece(NamedTuple):
    """One sequence, without its special tokens."""

    first: np.ndarray
    second: np.ndarray | None = None
    anchors: Any = None  # how the task finds its tokens in the document
    extents: tuple[Extent, ...] = ()  # of the document, and of its pair
    weight: int = 1  # among an example's passes


class Place(NamedTuple):
    """Where a sequence lies in a batch."""

    row: int
    slot: int  # its number in the row
    start: int
    end: int


class TextEncoder:
    """The tokenizer's own ids, except that a literal "<mask>" or "</s>" is text. A token that the user added is not."""

    def __init__(self, tokenizer: Tokenizer, splits_added: bool = False) -> None:
        """With `splits_added`, the special tokens that the user added are text too."""
        self._tokenizer, self._backend = tokenizer, None
        self.words: WordCache | None = None
        names = {getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "cls", "sep", "pad", "mask", "unk")}
        self._names = {str(name) for name in names - {None}} | {*(tokenizer.all_special_tokens if splits_added else ())}
        self._control = sorted(set(map(tokenizer.convert_tokens_to_ids, self._names)) - {tokenizer.unk_token_id})
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            # A byte-level post-processor trims a space off each offset, even one that the text does not have.
            rules = json.loads(backend.to_str()) | dict.fromkeys(("post_processor", "truncation", "padding"))
            for token in rules["added_tokens"]:
                token["special"] = token["content"] in self._names or (splits_added and token["special"])
            self._backend = type(backend).from_str(json.dumps(rules))
            self._backend.encode_special_tokens = True
            self.words = WordCache(self._with_offsets) if reads_words_apart(rules) else None

    def ids(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._backend is not None:
            return [self._harmless(x.ids) for x in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        return [self._harmless(encode(x, split_special_tokens=any(name in x for name in self._names))) for x in texts]

    def many(self, texts: list[str], with_offsets: bool) -> list[tuple[np.ndarray, np.ndarray | None]]:
        """On all cores, for texts of up to `_CHARACTERS_AT_ONCE`."""
        if self.words is not None and sum(map(len, texts)) >= _FEWEST_CACHED_CHARACTERS:
            return list(self.words.encode(texts))
        return list(self._with_offsets(texts)) if with_offsets else [(ids, None) for ids in self.ids(texts)]

    def _with_offsets(self, texts: list[str]) -> list[Encoded]:
        assert self._backend is not None
        return [self._arrays(x) for x in self._backend.encode_batch(texts, add_special_tokens=False)]

    def ids_and_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """A token's offsets may take in the space before it."""
        assert self._backend is not None
        cuts = [0]
        while len(text) - cuts[-1] > _CHARACTERS_AT_ONCE:
            cuts.append(cut_between_tokens(text, cuts[-1], cuts[-1] + _CHARACTERS_AT_ONCE))
        parts = (text[start:end] for start, end in itertools.pairwise([*cuts, len(text)]))
        ids, offsets = zip(
            *(self._arrays(self._backend.encode(x, add_special_tokens=False)) for x in parts), strict=True
        )
        return np.concatenate(ids), np.concatenate([start + own for start, own in zip(cuts, offsets, strict=True)])

    def _arrays(self, encoded: Encoding) -> tuple[np.ndarray, np.ndarray]:
        return self._harmless(encoded.ids), as_spans(encoded.offsets)

    def _harmless(self, ids: list[int]) -> np.ndarray:
        """A SentencePiece vocabulary matches control tokens all the same."""
        array = np.array(ids, np.int32)
        if not set(ids).isdisjoint(self._control):
            array[np.isin(array, self._control)] = self._tokenizer.unk_token_id
        return array


def as_spans(pairs: Iterable[tuple[int, int]]) -> np.ndarray:
    """As [pairs, 2]. `np.array` takes three times as long."""
    return np.fromiter(itertools.chain.from_iterable(pairs), np.int32).reshape(-1, 2)


def cut_between_tokens(text: str, start: int, limit: int) -> int:
    """As late as it can. Text that has no space or newline there is cut at the limit."""
    return next((match.end() for cut in _CUTS if (match := cut.match(text, start, limit))), limit)


def _stretched(types: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """A sample's token types, for a part of a sequence that may be longer."""
    return types if len(types) == len(ids) else np.full(len(ids), types[0])


def window_starts(size: int, room: int, overlap: int | None) -> list[int]:
    """Windows of `room` tokens that cover `size`. The last one may be shorter."""
    overlap = min(_USUAL_OVERLAP, room // 4) if overlap is None else overlap
    if size > room and overlap >= room:
        raise UsageError(f"{option('overlap')} is {overlap}, and a window has room for {room} tokens. Lower it.")
    return [0] if size <= room else list(range(0, size - overlap, room - overlap))


class _Template(NamedTuple):
    specials: list[np.ndarray]  # before, between and after the texts
    types: list[np.ndarray]  # of those, and of the texts in between

    @classmethod
    def of(cls, tokenizer: Tokenizer, pair: bool) -> "_Template":
        sample = tokenizer("a", "b" if pair else None, return_token_type_ids=True)
        owners, ids = sample.sequence_ids(), np.array(sample["input_ids"], np.int32)
        texts = [[at for at, owner in enumerate(owners) if owner == number] for number in range(1 + pair)]
        cuts = [cut for text in texts for cut in (text[0], text[-1] + 1)]
        return cls(np.split(ids, cuts)[::2], np.split(np.array(sample["token_type_ids"], np.int32), cuts))


class Layout:
    """Where a tokenizer puts one text or a pair among its special tokens, as its own `sequence_ids` tell.

    `global_rule` is the model's. It is given a sequence's bounds and its texts', and gives the global positions. With
    one type of token, the model gets no `token_type_ids`.
    """

    def __init__(
        self, tokenizer: Tokenizer, type_vocab_size: int, global_rule: Callable[[tuple[int, ...]], list[int]]
    ) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise UsageError("The tokenizer gives no offsets. Save one with a tokenizer.json into the model's folder.")
        self.tokenizer, self.encoder = tokenizer, TextEncoder(tokenizer)
        self._global_rule = functools.lru_cache(maxsize=4096)(global_rule)
        self._single, self._pair = (_Template.of(tokenizer, pair) for pair in (False, True))
        self._typed = 0 < np.concatenate(self._pair.types).max() < type_vocab_size
        self.special_count, self.pair_special_count = (sum(map(len, x.specials)) for x in (self._single, self._pair))
        self.first_start = len(self._single.specials[0])
        # Questions on one document come one after another.
        self._encode = functools.lru_cache(maxsize=8)(self.encoder.ids_and_offsets)
        self._ahead: dict[str, tuple[np.ndarray, np.ndarray | None]] = {}

    def tokenize_ahead(self, texts: Iterable[str], with_offsets: bool, length: int | None = None) -> None:
        """Of texts that are about to be asked for, in place of the last such. With `length`, they will be cut to it."""
        most = _CHARACTERS_AT_ONCE if length is None else min(_CHARACTERS_AT_ONCE, _CHARACTERS_PER_TOKEN * length)
        own = [text for text in dict.fromkeys(texts) if len(text) <= most]
        self._ahead = dict(zip(own, self.encoder.many(own, with_offsets), strict=True))

    def tokens_and_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        found = self._ahead.get(text)
        return self._encode(text) if found is None or found[1] is None else (found[0], found[1])

    def leading_tokens(self, text: str, most: int) -> tuple[np.ndarray, bool]:
        """Up to `most` tokens, and whether the text has more."""
        ids = (self._ahead.get(text) or self._encode(text[: _CHARACTERS_PER_TOKEN * (most + 8)]))[0]
        if len(ids) < 2 * most and len(text) > _CHARACTERS_PER_TOKEN * (most + 8):
            ids = self.tokens_and_offsets(text)[0]
        return (ids[:most].copy(), True) if len(ids) > most else (ids, False)

    def truncated(self, text: str, most: int, side: str) -> tuple[np.ndarray, bool]:
        """Likewise, but cut on this side."""
        if side == "right":
            return self.leading_tokens(text, most)
        ids = (self._ahead.get(text) or self._encode(text))[0]
        return ids[max(0, len(ids) - most) :].copy(), len(ids) > most

    def truncated_pair(self, texts: tuple[str, str], room: int, side: str) -> tuple[Piece, bool]:
        """As the tokenizer's "longest_first" does. A token that is left over goes to the longer text, or the second."""
        (first, first_cut), (second, second_cut) = (self.truncated(text, room, side) for text in texts)
        sizes = len(first) + first_cut, len(second) + second_cut
        if first_cut and second_cut and room % 2:
            sizes = len(self._encode(texts[0])[0]), len(self._encode(texts[1])[0])
        kept = min(len(first), max(room - len(second), (room + (sizes[0] > sizes[1])) // 2))
        parts = [(first, kept), (second, min(len(second), room - kept))]
        first, second = (ids[:count] if side == "right" else ids[len(ids) - count :] for ids, count in parts)
        return Piece(first, second), sum(sizes) > room

    def length(self, piece: Piece) -> int:
        if piece.second is None:
            return self.special_count + len(piece.first)
        return self.pair_special_count + len(piece.first) + len(piece.second)

    def second_start(self, piece: Piece) -> int:
        return self.first_start + len(piece.first) + len(self._pair.specials[1])

    def global_positions(self, piece: Piece) -> list[int]:
        first_end = self.first_start + len(piece.first)
        second = first_end if piece.second is None else self.second_start(piece)
        second_end = second if piece.second is None else second + len(piece.second)
        return self._global_rule((0, self.first_start, first_end, second, second_end, self.length(piece)))

    def places(self, rows: Sequence[Sequence[Piece]]) -> Iterator[tuple[Piece, Place]]:
        """Of sequences that lie end to end in these rows."""
        for row, pieces in enumerate(rows):
            end = 0
            for slot, piece in enumerate(pieces):
                yield piece, Place(row, slot, end, end := end + self.length(piece))

    def pad(self, pieces: Sequence[Piece], length: int, global_count: int) -> dict[str, np.ndarray]:
        """The model's arguments for one sequence in each row, with `global_count` global positions."""
        batch = self.pack([[piece] for piece in pieces], length, 1, global_count)
        unused = {"document_starts", "document_ends", *["global_indices"] * (not global_count)}
        unused |= {"token_type_ids"} if all(piece.second is None for piece in pieces) else set()
        return {name: array for name, array in batch.items() if name not in unused}

    def pack(
        self, rows: Sequence[Sequence[Piece]], length: int, documents: int, global_count: int
    ) -> dict[str, np.ndarray]:
        """Likewise for up to `documents` in each row. With a `global_count` of 0, no token is global."""
        input_ids = np.full((len(rows), length), self.tokenizer.pad_token_id, np.int32)
        types, mask = np.zeros_like(input_ids), np.zeros(input_ids.shape, bool)
        starts, ends = np.full((2, len(rows), documents), length, np.int32)
        marked: list[list[int]] = [[] for _ in rows]
        for piece, (row, slot, start, end) in self.places(rows):
            specials, own_types = self._single if piece.second is None else self._pair
            parts = [specials[0], piece.first, specials[1]]
            if piece.second is not None:
                parts += [piece.second, specials[2]]
                types[row, start:end] = np.concatenate(list(map(_stretched, own_types, parts)))
            input_ids[row, start:end], mask[row, start:end] = np.concatenate(parts), True
            starts[row, slot], ends[row, slot] = start, end
            marked[row] += [start + at for at in self.global_positions(piece)] if global_count else ()
        global_indices = np.array([own + [-1] * (global_count - len(own)) for own in marked], np.int32)
        return (
            {"input_ids": input_ids, "attention_mask": mask}
            | ({"token_type_ids": types} if self._typed else {})
            | {"global_indices": global_indices, "document_starts": starts, "document_ends": ends}
        )
