"""Continued masked-language-model pretraining."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from longformer_jax.data.documents import Corpus
from longformer_jax.data.epochs import sequence_starts
from longformer_jax.data.locations import READING_OPTIONS, check_apart
from longformer_jax.data.masking import MASK_RATE, Masker
from longformer_jax.data.token_cache import tokenize
from longformer_jax.errors import UsageError, one_of, real_number, whole_number
from longformer_jax.files import write_json
from longformer_jax.models.encoder_config import LongformerConfig
from longformer_jax.models.loading import missing_head, read_checkpoint, weights_for
from longformer_jax.models.masked_lm import LongformerForMaskedLM
from longformer_jax.models.state import named_arrays, with_arrays
from longformer_jax.tasks.mlm_scoring import predict_masked, score
from longformer_jax.tasks.starting_model import (
    MODEL_KEYS,
    RECORD,
    long_enough,
    model_overrides,
    read_record,
    residual_dtype,
)
from longformer_jax.tasks.task import MODEL_FILES, Task
from longformer_jax.weights.lengthen import POSITION_METHODS
from longformer_jax.weights.source import Source
from longformer_jax.weights.tokenizer import check_tokenizer, open_tokenizer, save_tokenizer

logger = logging.getLogger(__name__)

_POSITIONS = "longformer.embeddings.position"
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 2**18


class MaskedLMTask(Task):
    defaults: ClassVar[Mapping[str, Any]] = {
        "model": MODEL_KEYS,
        "convert": {"max_length": None, "positions": "copy"},
        "positions_only": False,
        "residual_dtype": None,
        "data": {
            "text_column": "text",
            "document_separator": None,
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
        real_number("data.mask_rate", data.mask_rate, 0.001, below=1)
        self.corpus = Corpus.with_options(data, data.path, data.split)
        self.eval_corpus = data.eval_path and Corpus.with_options(data, data.eval_path, data.eval_split)
        check_apart(data.path, data.split, data.eval_path, data.eval_split)  # before the model's download

    def start(self, source: str | None) -> None:
        if source is None:
            raise UsageError("MLM pretraining continues from a model. Pass --config.init_from=ID_OR_FOLDER.")
        config, wanted = self.config, self.config.convert.max_length
        options = {"exactly": wanted is not None, "positions": config.convert.positions}
        with long_enough(source, LongformerConfig, config, wanted or self.length, **options) as opened:
            self.model_config, stored = read_checkpoint(LongformerForMaskedLM, opened, model_overrides(config))
            self.tokenizer = open_tokenizer(opened)
        model = nnx.eval_shape(lambda: LongformerForMaskedLM(self.model_config, rngs=nnx.Rngs(0)))
        self._weights = weights_for(model, stored, source)
        missing_head(model, self._weights, source, is_needed=config.positions_only)
        self._copies = _untrained_global_projections(self._weights)
        self._prepare()
        if self._digest == self._eval_digest:
            raise UsageError("data.eval_path holds the training text. Leave it out, and a part of that is held out.")

    def save_assets(self, assets: Path) -> None:
        save_tokenizer(self.tokenizer, assets / MODEL_FILES, self.model_config.max_length)
        write_json(assets / RECORD, {"model": self.model_config.to_dict(), "copied_parameters": self._copies})

    def resume(self, assets: Path) -> None:
        record = read_record(assets)
        self.model_config, self._copies = LongformerConfig.from_dict(record["model"]), record["copied_parameters"]
        self.tokenizer = open_tokenizer(Source(assets / MODEL_FILES))
        self._prepare()

    def build_model(
        self, stage: Any, *, rngs: nnx.Rngs, dtype: Any, implementation: str | None, remat: bool
    ) -> LongformerForMaskedLM:
        options = {"dtype": dtype, "implementation": implementation, "remat": remat}
        return LongformerForMaskedLM(
            self.model_config, rngs=rngs, residual_dtype=residual_dtype(self.config, dtype), **options
        )

    def load_weights(self, model: LongformerForMaskedLM, source: str) -> LongformerForMaskedLM:
        weights, self._weights = self._weights, {}
        return with_arrays(model, named_arrays(model) | weights)

    def batch(self, stage: Any, step: int) -> dict[str, np.ndarray]:
        seed, first = self.config.seed, stage.first_step
        starts = sequence_starts(len(self.train_ids), stage.length - 2, (seed, first), step - first, stage.batch_size)
        # The last entry keeps this stream apart from the epochs' orders, whose seeds are padded with zeros.
        return self.masker.training_batch(self.train_ids, starts, stage.length, (seed, step, 0, 1))

    def loss(
        self, model: LongformerForMaskedLM, batch: Mapping[str, jax.Array], dropout_key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        losses, _, scored = predict_masked(model, batch, dropout_key)
        return losses, scored

    def evaluate(self, model: LongformerForMaskedLM, final: bool) -> dict[str, float]:
        ids = self.eval_ids[: None if final else self.config.eval.max_tokens]
        masker = Masker(self.tokenizer, MASK_RATE, self.config.data.attend_across_documents)
        return score(model, masker, ids, self.length)

    def is_trainable(self, name: str) -> bool:
        # No token is global here, so those projections have no gradient, and weight decay would only shrink them.
        return name == _POSITIONS if self.config.positions_only else "_global." not in name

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
            if config.max_length is None or config.source_max_length is None:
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


def _untrained_global_projections(weights: Mapping[str, Any]) -> dict[str, str]:
    """From each parameter of a global projection that equals its local one, to the local one's."""
    copies: dict[str, str] = {}
    for projection in {name.rpartition(".")[0] for name in weights if "_global." in name}:
        pairs = {f"{projection}.{part}": f"{projection.removesuffix('_global')}.{part}" for part in ("kernel", "bias")}
        if all(np.array_equal(weights[own], weights[local]) for own, local in pairs.items()):
            copies |= pairs
    return dict(sorted(copies.items()))
