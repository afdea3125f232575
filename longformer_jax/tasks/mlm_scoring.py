"""Scores a masked LM, in bits per masked token."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm.auto import tqdm

from longformer_jax.attention import compiler
from longformer_jax.attention.sharding import BY_ROW, BY_TOKEN, SHARED, over_mesh, sequence_parts
from longformer_jax.attention.stretch import Stretch
from longformer_jax.data.documents import Corpus
from longformer_jax.data.masking import MASK_RATE, UNSCORED, Masker
from longformer_jax.data.token_cache import tokenize
from longformer_jax.errors import UsageError
from longformer_jax.models.inputs import look_up
from longformer_jax.models.loading import open_model
from longformer_jax.models.masked_lm import LMHead, LongformerForMaskedLM
from longformer_jax.tasks.predictor import USUAL_LENGTH
from longformer_jax.weights.source import Source
from longformer_jax.weights.tokenizer import check_tokenizer, open_tokenizer

_EVALUATION_TOKENS = 4096  # in one call
_RUNS_PER_STRETCH = 4  # a device computes about one run more than its share

# Apart, so that training does not search the logits for a maximum that it never reads.
Scores = tuple[jax.Array, jax.Array, jax.Array]


def score_folder(
    folder: str,
    corpus: Corpus,
    *,
    length: int | None = None,
    sequences: int | None = None,
    attend_across_documents: bool = True,
    **load_options: Any,
) -> dict[str, float]:
    model = open_model(LongformerForMaskedLM, Source(folder), {}, needs_head=True, **load_options)
    tokenizer = open_tokenizer(Source(folder))
    check_tokenizer(tokenizer, model.config.vocab_size, model.config.pad_token_id)
    masker = Masker(tokenizer, MASK_RATE, attend_across_documents)
    length = length or model.config.max_length or USUAL_LENGTH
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
        totals += np.asarray(predict_masked(model, batch, None)).sum(axis=1, dtype=np.float64)
    nats, right, count = totals.tolist()
    if not math.isfinite(nats):
        raise FloatingPointError("The model gives NaN or infinity on the evaluation text.")
    if not count:
        return {}
    return {"bits_per_masked_token": nats / count / math.log(2), "accuracy": right / count, "masked_tokens": int(count)}


@compiler.jit
def predict_masked(
    model: LongformerForMaskedLM, batch: Mapping[str, jax.Array], dropout_key: jax.Array | None
) -> Scores:
    """For each row: its summed loss, at how many slots the likeliest token is right, and how many are scored."""
    masks: dict[str, Any] = {name: batch[name] for name in ("attention_mask", "segment_ids") if name in batch}
    hidden = model.longformer(batch["input_ids"], dropout_key=dropout_key, **masks).last_hidden_state
    slots, head = (batch["positions"], batch["labels"]), (model.lm_head, model.longformer.embeddings.word[...])
    if sequence_parts(hidden) == 1:
        return _score_slots(head, hidden, *slots)
    return over_mesh(_score_own_slots, (hidden, slots, head), (BY_TOKEN, BY_ROW, SHARED), BY_ROW)


def _score_slots(head: tuple[LMHead, jax.Array], hidden: jax.Array, positions: jax.Array, labels: jax.Array) -> Scores:
    logits, scored = head[0](jax.vmap(look_up)(hidden, positions), head[1]), labels != UNSCORED
    # A gather's gradient would be one more array of the logits' size.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    losses = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(axis=-1)
    return _summed(jnp.where(scored, losses, 0)), _summed(logits.argmax(-1) == labels), _summed(scored)


def _summed(per_slot: jax.Array) -> jax.Array:
    return per_slot.sum(axis=1, dtype=jnp.float32)


def _score_own_slots(stretch: Stretch, hidden: jax.Array, slots: tuple[jax.Array, jax.Array], head: Any) -> Scores:
    """No hidden state leaves its device. The slots are in order, so each device can skip most runs of them."""
    runs, (positions, labels) = _RUNS_PER_STRETCH * stretch.parts, slots
    is_own = (positions >= stretch.start) & (positions < stretch.start + stretch.size)
    zeros = (jnp.zeros(len(hidden), jnp.float32),) * 3

    def in_runs(array: jax.Array, filler: int) -> jax.Array:
        padded = jnp.pad(
            jnp.where(is_own, array, filler), ((0, 0), (0, -array.shape[1] % runs)), constant_values=filler
        )
        return padded.reshape(len(array), runs, -1).swapaxes(0, 1)

    @jax.checkpoint
    def score_run(run: tuple[jax.Array, jax.Array]) -> Scores:
        return lax.cond((run[1] != UNSCORED).any(), lambda: _score_slots(head, hidden, *run), lambda: zeros)

    by_run = lax.map(score_run, (in_runs(positions - stretch.start, 0), in_runs(labels, UNSCORED)))
    return jax.tree.map(lambda scores: stretch.sum(scores.sum(axis=0)), by_run)
