"""Continued masked-language-model pretraining, and scoring in bits per masked token."""

import dataclasses
import logging
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree
from tqdm.auto import tqdm

from longformer_jax.data.batching import sequence_starts
from longformer_jax.data.masking import MASK_RATE, Masker
from longformer_jax.data.readers.documents import Corpus
from longformer_jax.data.readers.locations import check_apart
from longformer_jax.data.token_cache import tokenize
from longformer_jax.devices import cards
from longformer_jax.devices.sharding import BY_ROW, BY_TOKEN, SHARED, SequenceShard, over_mesh, sequence_parts
from longformer_jax.errors import UsageError, whole_number
from longformer_jax.layers.dense import look_up
from longformer_jax.models.heads import ForMaskedLM, LMHead
from longformer_jax.models.lengthen import PositionMethod
from longformer_jax.models.pretrained import (
    Params,
    missing_head,
    named_arrays,
    weights_for,
    with_arrays,
    with_copies,
)
from longformer_jax.settings import Setting
from longformer_jax.tasks.from_pretrained import DATA_KEYS, ENCODER_KEYS, PretrainedTask, Splits
from longformer_jax.tasks.settings import USUAL_LENGTH
from longformer_jax.tasks.starting_model import StartingModel, open_starting_model
from longformer_jax.tasks.task import Batch, DeviceBatch, Stage
from longformer_jax.weights.folder import Source
from longformer_jax.weights.tokenizer import IGNORE_INDEX, Tokenizer, check_tokenizer

logger = logging.getLogger(__name__)


_POSITIONS = ".embeddings.position"
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 2**18


_EVALUATION_TOKENS = 4096  # in one call
_RUNS_PER_SHARD = 4  # a device computes about one run more than its share

# Apart, so that training does not search the logits for a maximum that it never reads.
Scores = tuple[jax.Array, jax.Array, jax.Array]


class MaskedLMTask(PretrainedTask[ForMaskedLM, np.ndarray]):
    """Continues a model's masked-language-model pretraining."""

    NAME = "mlm"
    KEYS: ClassVar = {
        **ENCODER_KEYS,
        **DATA_KEYS,
        **Corpus.config_keys(),
        "convert.max_length": Setting(
            None, "Of a model that is converted on the way; by default what it needs.", int, 1
        ),
        "convert.positions": Setting("copy", "As for the converter.", PositionMethod),
        "positions_only": Setting(False, "Trains only the position rows that the converter added."),
        "data.attend_across_documents": Setting(True, "False keeps attention inside each document."),
        "data.mask_rate": Setting(MASK_RATE, "In training. Evaluation always takes 0.15.", least=0.001, below=1),
        "eval.max_tokens": Setting(None, "How much is scored before the end. At the end, all is.", int, 1),
    }
    SHORTEST = 3
    head = "masked_lm"
    free_keys = (*PretrainedTask.free_keys, "eval.max_tokens")

    length: int

    def read_data(self, stored: Source | None) -> None:
        data, is_resumed = self.config.data, stored is not None
        check_apart(data.path, data.split, data.eval_path, data.eval_split)
        self._corpus = Corpus.with_options(data, data.path, data.split, is_resumed)
        self._eval_corpus = data.eval_path and Corpus.with_options(data, data.eval_path, data.eval_split, is_resumed)

    def open_model(self, source: str) -> StartingModel:
        run, wanted = self.config, self.config.convert.max_length
        length = self.length if wanted is None else whole_number("convert.max_length", wanted, self.length)
        start = open_starting_model(
            source, self.head, run, length, exactly=bool(wanted), positions=run.convert.positions
        )
        model = self.model_class(start.config).abstract(start.config)
        weights = weights_for(model, start.arrays, source)
        missing_head(model, weights, source, is_needed=run.positions_only or run.lora.rank is not None)
        copies = _untrained_global_projections(weights)
        return dataclasses.replace(start, arrays=model.NAMES.from_ours(weights), copies=copies)

    def prepare(self, start: StartingModel) -> None:
        data = self.config.data
        if self.config.positions_only:
            if start.config.max_length is None or (old := getattr(start.config, "source_max_length", None)) is None:
                raise UsageError(
                    "positions_only trains the rows that the converter added, and init_from records none. "
                    "Start from the short model, or from the converter's output."
                )
            if old >= self.length:
                raise UsageError(
                    f"positions_only has nothing to train: the first {old:,} positions are the source model's. "
                    "Raise --config.stages.length."
                )
        self.masker = Masker(start.tokenizer, data.mask_rate, data.attend_across_documents)
        ids, digest = tokenize(self._corpus, start.tokenizer)
        if self._eval_corpus is None:
            held_out = min(math.ceil(_HELD_OUT_SHARE * len(ids)), _MOST_HELD_OUT)
            self.data = Splits(ids[:-held_out], ids[-held_out:], digest, "held out")
        else:
            others = tokenize(self._eval_corpus, start.tokenizer)
            self.data = Splits(ids, others.ids, digest, others.digest)
        if len(self.data.training) < self.length - 2:
            raise UsageError(
                f"{data.path} has {len(self.data.training):,} tokens to train on, too few for one sequence of "
                f"{self.length:,}. Give more text, or lower --config.stages.length."
            )
        if digest == self.data.eval_fingerprint and not start.is_resumed:
            raise UsageError("data.eval_path holds the training text. Leave it out, and a part of that is held out.")
        if self._eval_corpus is None:
            logger.info("With no data.eval_path, the last %s tokens are held out.", f"{len(self.data.validation):,}")

    def batch(self, stage: Stage, step: int) -> Batch:
        seed, first = self.config.seed, stage.first_step
        starts = sequence_starts(
            len(self.data.training), stage.length - 2, (seed, first), step - first, stage.batch_size
        )
        # The last entry keeps this stream apart from the epochs' orders, whose seeds are padded with zeros.
        return self.masker.training_batch(self.data.training, starts, stage.length, (seed, step, 0, 1))

    def loss(self, model: ForMaskedLM, batch: DeviceBatch, dropout_key: jax.Array) -> tuple[jax.Array, jax.Array]:
        if (
            self._has_global_tokens and self.starting_model.copies
        ):  # a copy learns with its original, and needs no optimizer state
            model = with_arrays(model, with_copies(named_arrays(model), self.starting_model.copies))
        losses, _, scored = predict_masked(model, batch, dropout_key)
        return losses, scored

    def evaluate(self, model: ForMaskedLM, final: bool) -> dict[str, float]:
        ids = self.data.validation[: None if final else self.config.eval.max_tokens]
        masker = Masker(self.starting_model.tokenizer, MASK_RATE, self.config.data.attend_across_documents)
        return score(model, masker, ids, self.length)

    def is_trainable(self, name: str) -> bool:
        if self.config.positions_only:
            return name.endswith(_POSITIONS)
        # Where no token is global, those projections have no gradient, and weight decay would only shrink them.
        return name not in self.starting_model.copies if self._has_global_tokens else "_global." not in name

    @property
    def _has_global_tokens(self) -> bool:
        return self.starting_model.config.global_tokens != "none"

    def trainable_mask(self, name: str) -> np.ndarray | None:
        config = self.starting_model.config
        if not self.config.positions_only or config.source_max_length is None:
            return None
        return np.arange(config.max_position_embeddings)[:, None] >= config.first_position + config.source_max_length


def _untrained_global_projections(weights: Params) -> dict[str, str]:
    """From each parameter of a global projection that equals its local one, to the local one's."""
    copies: dict[str, str] = {}
    for projection in {name.rpartition(".")[0] for name in weights if "_global." in name}:
        pairs = {f"{projection}.{part}": f"{projection.removesuffix('_global')}.{part}" for part in ("kernel", "bias")}
        if all(np.array_equal(weights[own], weights[local]) for own, local in pairs.items()):
            copies |= pairs
    return dict(sorted(copies.items()))


def score_corpus(
    model: ForMaskedLM,
    tokenizer: Tokenizer,
    corpus: Corpus | np.ndarray,
    length: int | None,
    sequences: int | None,
    across: bool,
) -> dict[str, float]:
    check_tokenizer(tokenizer, model.config.vocab_size, model.config.pad_token_id)
    masker = Masker(tokenizer, MASK_RATE, across)
    length = length or model.config.max_length or USUAL_LENGTH
    ids = tokenize(corpus, tokenizer).ids if isinstance(corpus, Corpus) else corpus
    ids = ids[: sequences and sequences * (length - 2)]
    if not (results := score(model, masker, ids, length)):
        raise UsageError(f"None of the {len(ids)} tokens of that text is masked. Give more text.")
    return {"length": length, "tokens": len(ids), **results}


def score(model: ForMaskedLM, masker: Masker, ids: np.ndarray, length: int) -> dict[str, float]:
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


@cards.jit
def predict_masked(model: ForMaskedLM, batch: DeviceBatch, dropout_key: jax.Array | None) -> Scores:
    """For each row: its summed loss, how many masked tokens it gets right, and how many there are."""
    masks: dict[str, PyTree] = {name: batch[name] for name in ("attention_mask", "segment_ids") if name in batch}
    if sequence_parts(batch["input_ids"]) == 1:
        out = model(batch["input_ids"], logit_positions=batch["positions"], dropout_key=dropout_key, **masks)
        return _score_logits(out.logits, batch["labels"])
    hidden = model.backbone(batch["input_ids"], dropout_key=dropout_key, **masks).last_hidden_state
    masked, head = (batch["positions"], batch["labels"]), (model.lm_head, model.backbone.word_embeddings)
    return over_mesh(_score_own_masked, (hidden, masked, head), (BY_TOKEN, BY_ROW, SHARED), BY_ROW)


def _score_masked(head: tuple[LMHead, jax.Array], hidden: jax.Array, positions: jax.Array, labels: jax.Array) -> Scores:
    return _score_logits(head[0](jax.vmap(look_up)(hidden, positions), head[1]), labels)


def _score_logits(logits: jax.Array, labels: jax.Array) -> Scores:
    scored = labels != IGNORE_INDEX
    # A gather's gradient would be one more array of the logits' size.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    losses = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(axis=-1)
    return _summed(jnp.where(scored, losses, 0)), _summed(logits.argmax(-1) == labels), _summed(scored)


def _summed(per_token: jax.Array) -> jax.Array:
    return per_token.sum(axis=1, dtype=jnp.float32)


def _score_own_masked(
    shard: SequenceShard, hidden: jax.Array, masked: tuple[jax.Array, jax.Array], head: tuple[LMHead, jax.Array]
) -> Scores:
    """No hidden state leaves its device. The masked positions are in order, so each device skips most runs of them."""
    runs, (positions, labels) = _RUNS_PER_SHARD * shard.parts, masked
    is_own = (positions >= shard.start) & (positions < shard.start + shard.size)
    zeros = (jnp.zeros(len(hidden), jnp.float32),) * 3

    def in_runs(array: jax.Array, filler: int) -> jax.Array:
        padded = jnp.pad(
            jnp.where(is_own, array, filler), ((0, 0), (0, -array.shape[1] % runs)), constant_values=filler
        )
        return padded.reshape(len(array), runs, -1).swapaxes(0, 1)

    @jax.checkpoint
    def score_run(run: tuple[jax.Array, jax.Array]) -> Scores:
        return lax.cond((run[1] != IGNORE_INDEX).any(), lambda: _score_masked(head, hidden, *run), lambda: zeros)

    by_run = lax.map(score_run, (in_runs(positions - shard.start, 0), in_runs(labels, IGNORE_INDEX)))
    return jax.tree.map(lambda scores: shard.sum(scores.sum(axis=0)), by_run)
