"""Continued masked-language-model pretraining, and scoring in bits per masked token."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from longformer_jax.data.batching import sequence_starts
from longformer_jax.data.masking import MASK_RATE, Masker
from longformer_jax.data.readers.documents import Corpus
from longformer_jax.data.readers.locations import READING_OPTIONS, check_apart
from longformer_jax.data.token_cache import tokenize
from longformer_jax.devices import cards
from longformer_jax.devices.sharding import BY_ROW, BY_TOKEN, SHARED, SequenceShard, over_mesh, sequence_parts
from longformer_jax.errors import UsageError, one_of, real_number, whole_number
from longformer_jax.files import write_json
from longformer_jax.layers.dense import DType, look_up
from longformer_jax.models.heads import ForMaskedLM, LMHead
from longformer_jax.models.lengthen import POSITION_METHODS
from longformer_jax.models.pretrained import (
    Params,
    missing_head,
    named_arrays,
    weights_for,
    with_arrays,
    with_copies,
)
from longformer_jax.tasks.predictor import USUAL_LENGTH
from longformer_jax.tasks.starting_model import (
    MODEL_KEYS,
    RECORD,
    model_class,
    open_starting_model,
    read_record,
    residual_dtype,
)
from longformer_jax.tasks.task import MODEL_FILES, Batch, DeviceBatch, Stage, Task
from longformer_jax.weights.folder import Arrays, Source
from longformer_jax.weights.tokenizer import IGNORE_INDEX, Tokenizer, check_tokenizer, open_tokenizer, save_tokenizer

logger = logging.getLogger(__name__)


_POSITIONS = ".embeddings.position"
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 2**18


_EVALUATION_TOKENS = 4096  # in one call
_RUNS_PER_SHARD = 4  # a device computes about one run more than its share

# Apart, so that training does not search the logits for a maximum that it never reads.
Scores = tuple[jax.Array, jax.Array, jax.Array]


class MaskedLMTask(Task[ForMaskedLM]):
    """Continues a model's masked-language-model pretraining. It shares `FineTuningTask`'s keys for the model and files.

    Keys:
        convert.max_length: For a model that is converted on the way. None is the longest `stages.length`, or the
            source's length if that is more.
        convert.positions: copy, inner, interpolate or random, as for the converter.
        positions_only: Trains only the position rows that the converter added. After `interpolate`, that is all.
        data.document_separator: Splits a text file. A newline, tab or form feed may be spelled with a backslash.
        data.split_special_tokens: Whether a special token that you added is read as text. None is False in a new run,
            and the run's own on resuming.
        data.attend_across_documents: False keeps attention inside each document.
        data.mask_rate: In training. Evaluation always takes 0.15.
        eval.max_tokens: How much is scored before the end. At the end, all is.
    """

    NAME = "mlm"
    defaults: ClassVar[Mapping[str, Any]] = {
        "model": MODEL_KEYS,
        "convert": {"max_length": None, "positions": "copy"},
        "positions_only": False,
        "residual_dtype": None,
        "data": {
            "text_column": "text",
            "document_separator": None,
            "split_special_tokens": None,
            **dict.fromkeys(READING_OPTIONS),
            "split": "train",
            "eval_split": "validation",
            "attend_across_documents": True,
            "mask_rate": MASK_RATE,
        },
        "eval": {"max_tokens": None},
    }
    free_keys = ("eval.max_tokens", "residual_dtype", "data.format", "data.header_line", "data.quoting")

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        data = config.data
        if data.path is None:
            raise UsageError("There is no text to train on. Pass --config.data.path=FILE, a folder or a hub dataset.")
        whole_number("stages.length", int(np.min(config.stages.length)), 3)
        self.length = int(np.max(config.stages.length))
        if config.convert.max_length is not None:
            whole_number("convert.max_length", config.convert.max_length, self.length)
        if config.eval.max_tokens is not None:
            whole_number("eval.max_tokens", config.eval.max_tokens, 1)
        one_of("convert.positions", config.convert.positions, POSITION_METHODS)
        one_of("positions_only", config.positions_only, (True, False))
        one_of("data.attend_across_documents", data.attend_across_documents, (True, False))
        one_of("data.split_special_tokens", data.split_special_tokens, (None, True, False))
        real_number("data.mask_rate", data.mask_rate, 0.001, below=1)
        self.corpus = Corpus.with_options(data, data.path, data.split)
        self._copies: dict[str, str] = {}
        self.eval_corpus = data.eval_path and Corpus.with_options(data, data.eval_path, data.eval_split)
        check_apart(data.path, data.split, data.eval_path, data.eval_split)  # before the model's download

    def start(self, source: str | None) -> None:
        if source is None:
            raise UsageError("MLM pretraining continues from a model. Pass --config.init_from=ID_OR_FOLDER.")
        config, wanted = self.config, self.config.convert.max_length
        options = {"exactly": wanted is not None, "positions": config.convert.positions}
        checkpoint, self.tokenizer = open_starting_model(source, "masked_lm", config, wanted or self.length, **options)
        self.model_config = checkpoint.config
        model = nnx.eval_shape(lambda: model_class(self.model_config, "masked_lm")(self.model_config, rngs=nnx.Rngs(0)))
        self._weights = weights_for(model, checkpoint.arrays, source)
        missing_head(model, self._weights, source, is_needed=config.positions_only or config.lora.rank is not None)
        self._copies = _untrained_global_projections(self._weights)
        self._prepare()
        if self._digest == self._eval_digest:
            raise UsageError("data.eval_path holds the training text. Leave it out, and a part of that is held out.")

    def save_assets(self, assets: Path) -> None:
        save_tokenizer(self.tokenizer, assets / MODEL_FILES, self.model_config.max_length)
        write_json(assets / RECORD, {"model": self.model_config.to_dict(), "copied_parameters": self._copies})

    def resume(self, assets: Path) -> None:
        self.model_config, record = read_record(assets)
        self.corpus = dataclasses.replace(self.corpus, is_verified=True)
        self.eval_corpus = self.eval_corpus and dataclasses.replace(self.eval_corpus, is_verified=True)
        self._copies = record["copied_parameters"]
        self.tokenizer = open_tokenizer(Source(assets / MODEL_FILES))
        self._prepare()

    def build_model(
        self, stage: Stage, *, rngs: nnx.Rngs, dtype: DType, implementation: str | None, remat: bool
    ) -> ForMaskedLM:
        options = {"dtype": dtype, "implementation": implementation, "remat": remat}
        return model_class(self.model_config, "masked_lm")(
            self.model_config, rngs=rngs, residual_dtype=residual_dtype(self.config, dtype), **options
        )

    def _stored_weights(self, model: ForMaskedLM, source: str) -> Arrays:
        weights, self._weights = self._weights, {}
        return weights

    def batch(self, stage: Stage, step: int) -> Batch:
        seed, first = self.config.seed, stage.first_step
        starts = sequence_starts(len(self.train_ids), stage.length - 2, (seed, first), step - first, stage.batch_size)
        # The last entry keeps this stream apart from the epochs' orders, whose seeds are padded with zeros.
        return self.masker.training_batch(self.train_ids, starts, stage.length, (seed, step, 0, 1))

    def loss(self, model: ForMaskedLM, batch: DeviceBatch, dropout_key: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self._has_global_tokens and self._copies:  # a copy learns with its original, and needs no optimizer state
            model = with_arrays(model, with_copies(named_arrays(model), self._copies))
        losses, _, scored = predict_masked(model, batch, dropout_key)
        return losses, scored

    def evaluate(self, model: ForMaskedLM, final: bool) -> dict[str, float]:
        ids = self.eval_ids[: None if final else self.config.eval.max_tokens]
        masker = Masker(self.tokenizer, MASK_RATE, self.config.data.attend_across_documents)
        return score(model, masker, ids, self.length)

    def is_trainable(self, name: str) -> bool:
        if self.config.positions_only:
            return name.endswith(_POSITIONS)
        # Where no token is global, those projections have no gradient, and weight decay would only shrink them.
        return name not in self._copies if self._has_global_tokens else "_global." not in name

    @property
    def _has_global_tokens(self) -> bool:
        return self.model_config.global_tokens != "none"

    def trainable_mask(self, name: str) -> np.ndarray | None:
        config = self.model_config
        if not self.config.positions_only or config.source_max_length is None:
            return None
        return np.arange(config.max_position_embeddings)[:, None] >= config.first_position + config.source_max_length

    def copied_parameters(self) -> Mapping[str, str]:
        return self._copies

    def fingerprint(self) -> str:
        return self._digest

    def eval_fingerprint(self) -> str:
        return self._eval_digest

    def _prepare(self) -> None:
        config, data = self.model_config, self.config.data
        check_tokenizer(self.tokenizer, config.vocab_size, config.pad_token_id)
        if self.config.positions_only:
            if config.max_length is None or getattr(config, "source_max_length", None) is None:
                raise UsageError(
                    "positions_only trains the rows that the converter added, and init_from records none. "
                    "Start from the short model, or from the converter's output."
                )
            if config.source_max_length >= self.length:
                raise UsageError(
                    f"positions_only has nothing to train: the first {config.source_max_length:,} positions are the "
                    "source model's. Raise --config.stages.length."
                )
        self.masker = Masker(self.tokenizer, data.mask_rate, data.attend_across_documents)
        ids, self._digest = tokenize(self.corpus, self.tokenizer)
        if self.eval_corpus is None:
            held_out = min(math.ceil(_HELD_OUT_SHARE * len(ids)), _MOST_HELD_OUT)
            self.train_ids, self.eval_ids = ids[:-held_out], ids[-held_out:]
            self._eval_digest = "held out"
        else:
            self.train_ids, (self.eval_ids, self._eval_digest) = ids, tokenize(self.eval_corpus, self.tokenizer)
        if len(self.train_ids) < self.length - 2:
            raise UsageError(
                f"{data.path} has {len(self.train_ids):,} tokens to train on, too few for one sequence of "
                f"{self.length:,}. Give more text, or lower --config.stages.length."
            )
        if self.eval_corpus is None:
            logger.info("With no data.eval_path, the last %s tokens are held out.", f"{len(self.eval_ids):,}")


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
    corpus: Corpus,
    *,
    length: int | None = None,
    sequences: int | None = None,
    attend_across_documents: bool = True,
) -> dict[str, float]:
    check_tokenizer(tokenizer, model.config.vocab_size, model.config.pad_token_id)
    masker = Masker(tokenizer, MASK_RATE, attend_across_documents)
    length = length or model.config.max_length or USUAL_LENGTH
    ids = tokenize(corpus, tokenizer).ids[: sequences and sequences * (length - 2)]
    if not (results := score(model, masker, ids, length)):
        raise UsageError(f"None of the {len(ids)} tokens in {corpus.path} is masked. Give more text.")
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
    masks: dict[str, Any] = {name: batch[name] for name in ("attention_mask", "segment_ids") if name in batch}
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
