"""Turns a RoBERTa, XLM-R, CamemBERT or BERT into a Longformer, or makes a Longformer longer."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from longformer_jax.attention import compiler
from longformer_jax.errors import UsageError
from longformer_jax.models import conversion_check
from longformer_jax.models.encoder import LongformerModel
from longformer_jax.models.encoder_config import LongformerConfig, is_short
from longformer_jax.models.loading import assemble, read_checkpoint, read_config
from longformer_jax.models.masked_lm import LongformerForMaskedLM
from longformer_jax.weights import folder, names
from longformer_jax.weights.dense_forward import dense_forward
from longformer_jax.weights.lengthen import global_copies
from longformer_jax.weights.source import Source

logger = logging.getLogger(__name__)


class EncoderSource:
    """What `convert` needs to know of a family.

    Attributes:
        config: The source's, as a long model's of its own length.
        layers: The config of its banded layers.
        attention: The canonical name of a numbered layer's attention.
    """

    usual_length, attention = 4096, "encoder.layer.{}.attention.self"

    def __init__(self, source: Source, tokenizer: Any) -> None:
        stored = read_config(source)
        self.source, self.is_short, self._is_bert = source, is_short(stored), stored["model_type"] == "bert"
        self.config = as_longformer(stored, tokenizer) if self.is_short else LongformerConfig.from_dict(stored)
        if self.config.max_length is None:
            raise UsageError(
                f"{source.name} has rotary positions, so it takes any length as it is. "
                "The converter cannot give it a second level either: set pooling_layers when you build the model."
            )
        self.layers, self._length = self.config, self.config.max_length
        self._reserved = 0 if self._is_bert else self.config.first_position

    def resized(self, length: int, positions: str, changes: Mapping[str, Any]) -> LongformerConfig:
        kept: int | None = 0 if positions == "interpolate" else min(self._length, length)
        if length == self._length and not self.is_short:
            kept = self.config.source_max_length  # no row is new
        rows = self.config.first_position + length
        return dataclasses.replace(self.config, max_position_embeddings=rows, source_max_length=kept, **changes)

    def read(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The encoder, pooler and MLM head, with global projections; and the position rows that are not reserved."""
        config = self.config
        arrays = names.canonical(folder.read_arrays(self.source), config.tie_word_embeddings)
        kept = {*names.ENCODER_PARTS, "pooler", "lm_head"}
        if self._is_bert and config.hidden_act != "gelu":
            kept.remove("lm_head")  # BERT's head uses hidden_act, and Longformer's always uses GELU
        if dropped := sorted(name for name in arrays if names.part_of(name) not in kept):
            logger.warning("Leaving out what a Longformer MLM has no place for: %s.", ", ".join(dropped))
        arrays = self._arrays = {
            name: conversion_check.as_float32(x) for name, x in arrays.items() if name not in dropped
        }
        shape = (self._reserved + self._length, config.hidden_size)
        conversion_check.require_shape(arrays, names.POSITIONS, shape, self.source)
        return (global_copies(arrays) if self.is_short else {}) | arrays, arrays[names.POSITIONS][self._reserved :]

    def write(self, draft: Path, config: LongformerConfig, arrays: dict[str, np.ndarray], rows: np.ndarray) -> str:
        """Gives the class's name."""
        table = arrays[names.POSITIONS]
        front = (
            table[: self._reserved] if self._reserved else np.zeros((config.first_position, rows.shape[1]), rows.dtype)
        )
        if names.DECODER in arrays:
            config = dataclasses.replace(config, tie_word_embeddings=False)
        kind = "LongformerForMaskedLM" if "lm_head.bias" in arrays else "LongformerModel"
        stored = names.with_prefix(arrays | {names.POSITIONS: np.concatenate([front, rows])})
        folder.write_folder(draft, {"architectures": [kind], **config.to_dict()}, stored)
        return kind

    def outputs(
        self, draft: Path, encoding: Mapping[str, list[int]], neutral: conversion_check.Neutral
    ) -> tuple[int, list[Any], list[Any]]:
        """The length of a sample, the outputs on it of the model in `draft`, and those of the source."""
        config, arrays = read_checkpoint(LongformerModel, Source(draft), {})
        arrays = {name: array for name, array in arrays.items() if names.part_of(name) != "pooler"}
        count = conversion_check.sample_length(config, config.max_length or 0, self._length)
        ids = np.array(encoding["input_ids"])
        real, types = ids != config.pad_token_id, np.array(encoding.get("token_type_ids", 0 * ids))
        ids, types = ids[real][:count], np.minimum(types[real][:count], config.type_vocab_size - 1)
        source_rows = self._arrays[names.POSITIONS][self._reserved :][:count]
        config, arrays = neutral(config, arrays, names.POSITIONS, config.first_position, source_rows)

        # No kernel: it is the weights that are in question, and the card's kernels may not have been checked.
        has_head = "lm_head.bias" in arrays
        options: dict[str, Any] = {} if has_head else {"add_pooling_layer": False}
        kind: Any = LongformerForMaskedLM if has_head else LongformerModel
        model = assemble(kind, config, arrays, self.source.name, implementation="chunked", **options)
        with jax.default_matmul_precision("highest"):
            out = compiler.jit(lambda model: model(ids[None], token_type_ids=types[None], output_hidden_states=True))(
                model
            )
        sizes = {"heads": config.num_attention_heads, "activation": config.hidden_act, "eps": config.layer_norm_eps}
        dense = dense_forward(self._arrays, ids, types, first_position=self._reserved, **sizes)
        return len(ids), [out.hidden_states[-1][0], *([out.logits[0]] if has_head else [])], list(dense[: 1 + has_head])


def as_longformer(stored: Mapping[str, Any], tokenizer: Any) -> LongformerConfig:
    """A short model's config as a Longformer's of the same length. Its length does not depend on the tokenizer."""
    if (positions := stored.get("position_embedding_type") or "absolute") != "absolute":
        raise UsageError(f"The model has {positions!r} positions. Only a learned table of positions can be extended.")
    first, separator, padding = (getattr(tokenizer, f"{name}_token_id", None) for name in ("cls", "sep", "pad"))
    special = {"bos_token_id": first, "eos_token_id": separator, "sep_token_id": separator}
    fields = special | {name: value for name, value in stored.items() if value is not None}
    if stored["model_type"] == "bert":
        # BERT never reads its pad_token_id, so it may be wrong. A Longformer skips that token when it counts positions.
        pad: Any = fields.get("pad_token_id", 0) if padding is None else padding
        fields |= {"pad_token_id": pad, "max_position_embeddings": fields.get("max_position_embeddings", 512) + pad + 1}
    elif stored["model_type"] == "roberta":
        fields.setdefault("vocab_size", 50265)
    return LongformerConfig.from_dict(fields | {"model_type": "longformer"})
