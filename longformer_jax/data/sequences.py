"""Turns texts into a model's input: tokens, special tokens, windows, global positions and padding."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from longformer_jax.errors import UsageError

Globals = Literal["none", "first token", "first text", "second text"]

_USUAL_OVERLAP = 512
_CHARACTERS_PER_TOKEN = 32  # more than nearly any text has


class Piece(NamedTuple):
    """One sequence, without its special tokens."""

    first: np.ndarray
    second: np.ndarray | None = None
    anchors: Any = None  # how the task finds its tokens in the document


def encode_as_text(tokenizer: Any, texts: Sequence[str], **options: Any) -> Any:
    """A literal "<mask>" or "</s>" in a document is text. `input_ids` holds an array for each."""
    encoded = tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False, **options)
    control = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}

    def harmless(ids: list[int]) -> list[int]:  # a SentencePiece vocabulary matches them all the same
        return ids if control.isdisjoint(ids) else [tokenizer.unk_token_id if x in control else x for x in ids]

    encoded["input_ids"] = [np.array(harmless(ids), np.int32) for ids in encoded["input_ids"]]
    return encoded


def window_starts(size: int, room: int, overlap: int | None) -> list[int]:
    """Windows of `room` tokens that cover `size`. The last one may be shorter."""
    overlap = min(_USUAL_OVERLAP, room // 4) if overlap is None else overlap
    if size > room and overlap >= room:
        raise UsageError(f"data.overlap is {overlap}, and a window has room for {room} tokens. Lower it.")
    return [0] if size <= room else list(range(0, size - overlap, room - overlap))


class Layout:
    """Where a tokenizer puts one text or a pair among its special tokens, as its own `sequence_ids` tell."""

    def __init__(self, tokenizer: Any, pair: bool, global_tokens: Globals, type_vocab_size: int) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise UsageError("The tokenizer gives no offsets. Save one with a tokenizer.json into the model's folder.")
        self.tokenizer, self.global_tokens = tokenizer, global_tokens
        sample = tokenizer("a", "b" if pair else None, return_token_type_ids=True)
        owners, ids = sample.sequence_ids(), np.array(sample["input_ids"], np.int32)
        texts = [[at for at, owner in enumerate(owners) if owner == number] for number in range(1 + pair)]
        cuts = [cut for text in texts for cut in (text[0], text[-1] + 1)]
        self._specials = np.split(ids, cuts)[::2]  # before, between and after the texts
        self._types = np.split(np.array(sample["token_type_ids"], np.int32), cuts)
        self._typed = 0 < max(sample["token_type_ids"]) < type_vocab_size
        self.special_count = sum(map(len, self._specials))
        self.first_start = len(self._specials[0])
        # Questions on one document come one after another.
        self.tokens_and_offsets = functools.lru_cache(maxsize=8)(self._tokens_and_offsets)

    def leading_tokens(self, text: str, most: int) -> tuple[np.ndarray, bool]:
        """Up to `most` tokens, and whether the text has more."""
        ids = self.tokens_and_offsets(text[: _CHARACTERS_PER_TOKEN * (most + 8)])[0]
        if len(ids) < 2 * most and len(text) > _CHARACTERS_PER_TOKEN * (most + 8):
            ids = self.tokens_and_offsets(text)[0]
        return (ids[:most].copy(), True) if len(ids) > most else (ids, False)

    def length(self, piece: Piece) -> int:
        return self.special_count + len(piece.first) + (0 if piece.second is None else len(piece.second))

    def second_start(self, piece: Piece) -> int:
        return self.first_start + len(piece.first) + len(self._specials[1])

    def global_positions(self, piece: Piece) -> range:
        """They take in the special tokens on their outer side, as transformers' defaults do."""
        if self.global_tokens == "first text":
            return range(self.first_start + len(piece.first))
        if self.global_tokens == "second text":
            return range(self.second_start(piece), self.length(piece))
        return range(self.global_tokens == "first token")

    def pad(self, pieces: Sequence[Piece], length: int, slots: int) -> dict[str, np.ndarray]:
        """The model's arguments, with `slots` global positions in each row."""
        input_ids = np.full((len(pieces), length), self.tokenizer.pad_token_id, np.int32)
        types, mask = np.zeros_like(input_ids), np.zeros(input_ids.shape, bool)
        global_indices = np.full((len(pieces), slots), -1, np.int32)
        for row, piece in enumerate(pieces):
            parts = [self._specials[0], piece.first, self._specials[1]]
            parts += [] if piece.second is None else [piece.second, self._specials[2]]
            size, positions = self.length(piece), self.global_positions(piece)
            input_ids[row, :size], mask[row, :size] = np.concatenate(parts), True
            types[row, :size] = np.concatenate(list(map(np.resize, self._types, map(len, parts))))
            global_indices[row, : len(positions)] = positions
        return (
            {"input_ids": input_ids, "attention_mask": mask}
            | ({"token_type_ids": types} if self._typed else {})
            | ({"global_indices": global_indices} if slots else {})
        )

    def _tokens_and_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        encoded = encode_as_text(self.tokenizer, [text], return_offsets_mapping=True)
        return encoded["input_ids"][0], np.array(encoded["offset_mapping"][0], np.int32).reshape(-1, 2)
