"""Cuts a stream of tokens into masked sequences.

As in RoBERTa, a share of the tokens is chosen, and 80/10/10 of those are masked, replaced at random, and kept.
"""

import math
from collections.abc import Sequence

import numpy as np

from longformer_jax.errors import UsageError
from longformer_jax.weights.tokenizer import IGNORE_INDEX, Tokenizer

Batch = dict[str, np.ndarray]

MASK_RATE = 0.15
_EVALUATION_KEY = 0


class Masker:
    """A batch has `input_ids`, the chosen `positions`, their `labels`, and the masks that it needs."""

    def __init__(self, tokenizer: Tokenizer, rate: float, attend_across_documents: bool) -> None:
        for name in ("cls", "sep", "pad", "mask"):
            if getattr(tokenizer, f"{name}_token_id") is None:
                raise UsageError(f"The tokenizer has no {name} token, which masked language modelling needs.")
        self.first, self.separator = tokenizer.cls_token_id, tokenizer.sep_token_id
        self.padding, self.mask = tokenizer.pad_token_id, tokenizer.mask_token_id
        self.special = np.array(sorted(tokenizer.all_special_ids))
        self.ordinary = np.setdiff1d(np.arange(len(tokenizer)), self.special)
        self.rate, self.attend_across_documents = rate, attend_across_documents

    def training_batch(self, stream: np.ndarray, starts: Sequence[int], length: int, seed: Sequence[int]) -> Batch:
        """Every row has the same share of its tokens chosen, so that no logit is computed in vain."""
        ids = self._rows(stream, starts, length)
        random = np.random.default_rng(seed)
        lottery, action, replacement = random.random((3, *ids.shape))
        eligible = ~np.isin(ids, self.special)
        counts = np.floor(self.rate * eligible.sum(1, keepdims=True) + random.random((len(ids), 1)))
        chosen = np.where(eligible, lottery, 2).argsort(1).argsort(1) < counts
        return self._batch(ids, chosen, action, replacement, math.ceil(self.rate * (length - 2)))

    def evaluation_batch(self, stream: np.ndarray, starts: Sequence[int], length: int) -> Batch:
        """A token's fate depends on its place in the stream alone: any model, at any length, gets the same masks."""
        ids = self._rows(stream, starts, length)
        # Philox gives four numbers for each value of its counter, and its output is fixed for good.
        raw = [np.random.Philox(key=_EVALUATION_KEY, counter=start).random_raw((length, 4)) for start in starts]
        lottery, action, replacement, _ = np.moveaxis((np.array(raw) >> 11) / 2**53, 2, 0)
        chosen = ~np.isin(ids, self.special) & (lottery < self.rate)
        # Room that nearly every row fits in, so that one shape is compiled.
        usual = math.ceil(self.rate * length + 5 * math.sqrt(self.rate * length))
        batch = self._batch(ids, chosen, action, replacement, min(length, max(usual, chosen.sum(1).max())))
        return batch | {"attention_mask": ids != self.padding}

    def _rows(self, stream: np.ndarray, starts: Sequence[int], length: int) -> np.ndarray:
        ids = np.full((len(starts), length), self.padding, np.int32)
        for row, start in zip(ids, starts, strict=True):
            tokens = stream[start : start + length - 2]
            row[: len(tokens) + 2] = np.concatenate([[self.first], tokens, [self.separator]])
        return ids

    def _batch(
        self, ids: np.ndarray, chosen: np.ndarray, action: np.ndarray, replacement: np.ndarray, count: int
    ) -> Batch:
        random_ids = self.ordinary[(replacement * len(self.ordinary)).astype(int)]
        corrupted = np.select([action < 0.8, action < 0.9], [self.mask, random_ids], ids)
        positions = np.argsort(~chosen, axis=1, kind="stable")[:, :count]
        batch = {
            "input_ids": np.where(chosen, corrupted, ids),
            "positions": positions,
            "labels": np.take_along_axis(np.where(chosen, ids, IGNORE_INDEX), positions, axis=1),
        }
        if not self.attend_across_documents:
            ends = ids == self.separator
            batch["segment_ids"] = np.cumsum(ends, axis=1) - ends  # a separator belongs to the document that it ends
        return {name: array.astype(np.int32) for name, array in batch.items()}
