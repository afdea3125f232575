"""Turns texts into a model's input: tokens, special tokens, windows, global positions and padding."""

import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from longformer_jax.errors import UsageError, option
from longformer_jax.weights.tokenizer import Tokenizer

Globals = Literal["none", "first token", "first text", "second text"]

_USUAL_OVERLAP = 512
_CHARACTERS_PER_TOKEN = 32  # more than nearly any text has
_CHARACTERS_AT_ONCE = 2**17  # a tokenizer takes 200 bytes for each
# Where a text can be cut without changing its tokens: before a lone space between words or, failing that, before a
# lone newline.
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S(?=[ \n]\S)", re.DOTALL))


class Piece(NamedTuple):
    """One sequence, without its special tokens."""

    first: np.ndarray
    second: np.ndarray | None = None
    anchors: Any = None  # how the task finds its tokens in the document


class TextEncoder:
    """The tokenizer's own ids, except that a literal "<mask>" or "</s>" is text. A token that the user added is not."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._backend = tokenizer, None
        names = {getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "cls", "sep", "pad", "mask", "unk")}
        self._names = {str(name) for name in names - {None}}
        self._control = sorted(set(map(tokenizer.convert_tokens_to_ids, self._names)) - {tokenizer.unk_token_id})
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            # A byte-level post-processor trims a space off each offset, even one that the text does not have.
            rules = json.loads(backend.to_str()) | dict.fromkeys(("post_processor", "truncation", "padding"))
            for token in rules["added_tokens"]:
                token["special"] = token["content"] in self._names
            self._backend = type(backend).from_str(json.dumps(rules))
            self._backend.encode_special_tokens = True

    def ids(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._backend is not None:
            return [self._harmless(x.ids) for x in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        return [self._harmless(encode(x, split_special_tokens=any(name in x for name in self._names))) for x in texts]

    def ids_and_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """A token's offsets may take in the space before it."""
        assert self._backend is not None
        cuts, ids, offsets = [0], [], []
        while len(text) - cuts[-1] > _CHARACTERS_AT_ONCE:
            cuts.append(cut_between_tokens(text, cuts[-1], cuts[-1] + _CHARACTERS_AT_ONCE))
        for start, end in itertools.pairwise([*cuts, len(text)]):
            encoded = self._backend.encode(text[start:end], add_special_tokens=False)
            ids.append(self._harmless(encoded.ids))
            offsets.append(start + np.array(encoded.offsets, np.int32).reshape(-1, 2))
        return np.concatenate(ids), np.concatenate(offsets)

    def _harmless(self, ids: list[int]) -> np.ndarray:
        """A SentencePiece vocabulary matches control tokens all the same."""
        array = np.array(ids, np.int32)
        if not set(ids).isdisjoint(self._control):
            array[np.isin(array, self._control)] = self._tokenizer.unk_token_id
        return array


def cut_between_tokens(text: str, start: int, limit: int) -> int:
    """As late as it can. Text that has no space or newline there is cut at the limit."""
    return next((match.end() for cut in _CUTS if (match := cut.match(text, start, limit))), limit)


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

    With `special_are_global`, so are those tokens, besides `global_tokens`. A task that names no text of a pair then
    also gets up to `most_of_shorter_text` tokens of the shorter one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        global_tokens: Globals,
        type_vocab_size: int,
        special_are_global: bool = False,
        most_of_shorter_text: int = 0,
    ) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise UsageError("The tokenizer gives no offsets. Save one with a tokenizer.json into the model's folder.")
        self.tokenizer, self.encoder, self.global_tokens = tokenizer, TextEncoder(tokenizer), global_tokens
        self._special_are_global, self._most_of_shorter_text = special_are_global, most_of_shorter_text
        self._single, self._pair = (_Template.of(tokenizer, pair) for pair in (False, True))
        self._typed = 0 < np.concatenate(self._pair.types).max() < type_vocab_size
        self.special_count, self.pair_special_count = (sum(map(len, x.specials)) for x in (self._single, self._pair))
        self.first_start = len(self._single.specials[0])
        # Questions on one document come one after another.
        self.tokens_and_offsets = functools.lru_cache(maxsize=8)(self.encoder.ids_and_offsets)

    def leading_tokens(self, text: str, most: int) -> tuple[np.ndarray, bool]:
        """Up to `most` tokens, and whether the text has more."""
        ids = self.tokens_and_offsets(text[: _CHARACTERS_PER_TOKEN * (most + 8)])[0]
        if len(ids) < 2 * most and len(text) > _CHARACTERS_PER_TOKEN * (most + 8):
            ids = self.tokens_and_offsets(text)[0]
        return (ids[:most].copy(), True) if len(ids) > most else (ids, False)

    def length(self, piece: Piece) -> int:
        if piece.second is None:
            return self.special_count + len(piece.first)
        return self.pair_special_count + len(piece.first) + len(piece.second)

    def second_start(self, piece: Piece) -> int:
        return self.first_start + len(piece.first) + len(self._pair.specials[1])

    def global_positions(self, piece: Piece) -> list[int]:
        """A text takes in the special tokens on its outer side, as in transformers' defaults."""
        first, length = range(self.first_start, self.first_start + len(piece.first)), self.length(piece)
        second = (
            range(0) if piece.second is None else range(start := self.second_start(piece), start + len(piece.second))
        )
        named = {"first text": range(first.stop), "second text": range(second.start, length)}
        positions = set(named.get(self.global_tokens, range(self.global_tokens == "first token")))
        if self._special_are_global:
            positions |= {
                *range(first.start),
                *range(first.stop, second.start),
                *range(second.stop or first.stop, length),
            }
            if self.global_tokens not in named:
                positions |= set(min(first, second, key=len)[: self._most_of_shorter_text])
        return sorted(positions)

    def pad(self, pieces: Sequence[Piece], length: int, global_count: int) -> dict[str, np.ndarray]:
        """The model's arguments, with `global_count` global positions in each row."""
        input_ids = np.full((len(pieces), length), self.tokenizer.pad_token_id, np.int32)
        types, mask = np.zeros_like(input_ids), np.zeros(input_ids.shape, bool)
        global_indices = np.full((len(pieces), global_count), -1, np.int32)
        for row, piece in enumerate(pieces):
            specials, own_types = self._single if piece.second is None else self._pair
            parts = [specials[0], piece.first, specials[1]]
            parts += [] if piece.second is None else [piece.second, specials[2]]
            size, positions = self.length(piece), self.global_positions(piece)
            input_ids[row, :size], mask[row, :size] = np.concatenate(parts), True
            types[row, :size] = np.concatenate(list(map(np.resize, own_types, map(len, parts))))
            global_indices[row, : len(positions)] = positions
        return (
            {"input_ids": input_ids, "attention_mask": mask}
            | ({"token_type_ids": types} if self._typed and pieces[0].second is not None else {})
            | ({"global_indices": global_indices} if global_count else {})
        )
