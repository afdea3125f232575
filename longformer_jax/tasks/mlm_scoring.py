"""Scores a masked LM, in bits per masked token."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm.auto import tqdm

from longformer_jax.data.documents import Corpus
from longformer_jax.data.masking import MASK_RATE, UNSCORED, Masker
from longformer_jax.data.token_cache import tokenize
from longformer_jax.errors import UsageError
from longformer_jax.models.masked_lm import LongformerForMaskedLM
from longformer_jax.weights.source import Source
from longformer_jax.weights.tokenizer import check_tokenizer, open_tokenizer

_EVALUATION_TOKENS = 4096  # in one call
_LENGTH_WITHOUT_A_LIMIT = 4096


def score_folder(
    folder: str,
    corpus: Corpus,
    *,
    length: int | None = None,
    sequences: int | None = None,
    attend_across_documents: bool = True,
    **load_options: Any,
) -> dict[str, float]:
    model = LongformerForMaskedLM._open(Source(folder), {}, needs_head=True, **load_options)
    tokenizer = open_tokenizer(Source(folder))
    check_tokenizer(tokenizer, model.config.vocab_size, model.config.pad_token_id)
    masker = Masker(tokenizer, MASK_RATE, attend_across_documents)
    length = length or model.config.max_length or _LENGTH_WITHOUT_A_LIMIT
    ids = tokenize(corpus, tokenizer).ids[: sequences and sequences * (length - 2)]
    if not (results := score(model, masker, ids, length)):
        raise UsageError(f"None of the {len(ids)} tokens in {corpus.path} is masked. Give more text.")
    return {"length": length, "tokens": len(ids), **results}


def score(model: LongformerForMaskedLM, masker: Masker, ids: np.ndarray, length: int) -> dict[str, float]:
    """Reads all of `ids` in sequences of `length`, under the fixed masks. Empty if they mask nothing."""
    length = min(length, len(ids) + 2)
    starts = range(0, len(ids), length - 2)
    rows = min(len(starts), max(1, _EVALUATION_TOKENS // length))
    totals = np.zeros(3)
    for first in tqdm(range(0, len(starts), rows), desc="Evaluating", disable=None, leave=False):
        # Rows past the end of the text are empty, which keeps the shape.
        batch = masker.evaluation_batch(ids, [(first + row) * (length - 2) for row in range(rows)], length)
        totals += [np.sum(part, dtype=np.float64) for part in jax.device_get(predict_masked(model, batch, None))]
    nats, right, count = totals.tolist()
    if not count:
        return {}
    return {"bits_per_masked_token": nats / count / math.log(2), "accuracy": right / count, "masked_tokens": int(count)}


@jax.jit
def predict_masked(
    model: LongformerForMaskedLM, batch: Mapping[str, jax.Array], dropout_key: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each slot: its loss, whether the likeliest token is right, and whether it is scored."""
    masks = {name: batch[name] for name in ("attention_mask", "segment_ids") if name in batch}
    logits = model(batch["input_ids"], logit_positions=batch["positions"], dropout_key=dropout_key, **masks).logits
    labels, scored = jnp.maximum(batch["labels"], 0), batch["labels"] != UNSCORED
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses * scored, scored & (logits.argmax(-1) == labels), scored
