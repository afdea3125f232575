"""Turns a BART into an LED, or makes an LED longer."""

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
from longformer_jax.models.led import LEDForConditionalGeneration
from longformer_jax.models.led_config import LEDConfig
from longformer_jax.models.loading import assemble, read_checkpoint, read_config
from longformer_jax.weights import folder, led_names
from longformer_jax.weights.dense_forward import dense_bart_forward
from longformer_jax.weights.led_names import DECODER_POSITIONS, POSITIONS
from longformer_jax.weights.lengthen import global_copies
from longformer_jax.weights.source import Source

logger = logging.getLogger(__name__)

_RESERVED_ROWS = 2  # in each of BART's position tables; transformers' LED has none


class BartSource:
    """See `EncoderSource`."""

    usual_length, attention = 16384, led_names.ATTENTION

    def __init__(self, source: Source, tokenizer: Any) -> None:
        stored = read_config(source)
        self.source, self.is_short = source, stored["model_type"] == "bart"
        if self.is_short and (stored.get("scale_embedding") or "attention_window" in stored):
            problem = "scales its embeddings" if stored.get("scale_embedding") else "was made long by other code"
            raise UsageError(f"{source.name} {problem}, so it is no plain BART and cannot be converted.")
        self.config = as_led(stored) if self.is_short else LEDConfig.from_dict(stored)
        self.layers, self._reserved = self.config.encoder, _RESERVED_ROWS * self.is_short

    def resized(self, length: int, positions: str, changes: Mapping[str, Any]) -> LEDConfig:
        return dataclasses.replace(self.config, max_encoder_position_embeddings=length, **changes)

    def read(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        arrays = led_names.canonical(folder.read_arrays(self.source))
        if dropped := sorted(name for name in arrays if name.split(".")[0] not in led_names.PARTS):
            logger.warning("Leaving out what an LED has no place for: %s.", ", ".join(dropped))
        self._arrays = {name: conversion_check.as_float32(x) for name, x in arrays.items() if name not in dropped}
        sizes = {POSITIONS: self.config.max_length, DECODER_POSITIONS: self.config.max_decoder_position_embeddings}
        for name, rows in sizes.items():
            conversion_check.require_shape(
                self._arrays, name, (self._reserved + rows, self.config.d_model), self.source
            )
        arrays = self._arrays | {name: self._arrays[name][self._reserved :] for name in sizes}
        return (global_copies(arrays) if self.is_short else {}) | arrays, arrays[POSITIONS]

    def write(self, draft: Path, config: LEDConfig, arrays: dict[str, np.ndarray], rows: np.ndarray) -> str:
        kind = LEDForConditionalGeneration.__name__
        stored = led_names.with_prefix(arrays | {POSITIONS: rows})
        led_names.write_folder(draft, {"architectures": [kind], **config.to_dict()}, stored)
        return kind

    def outputs(
        self, draft: Path, encoding: Mapping[str, list[int]], neutral: conversion_check.Neutral
    ) -> tuple[int, list[Any], list[Any]]:
        config, arrays = read_checkpoint(LEDForConditionalGeneration, Source(draft), {})
        count = conversion_check.sample_length(config.encoder, config.max_length, self.config.max_length)
        ids = np.array(encoding["input_ids"][:count])
        targets = np.r_[config.decoder_start_token_id, ids[::-1]][: config.max_decoder_position_embeddings]
        config, arrays = neutral(config, arrays, POSITIONS, 0, self._arrays[POSITIONS][self._reserved :][:count])
        model = assemble(LEDForConditionalGeneration, config, arrays, self.source.name, implementation="chunked")
        # A trained LED's global projections are its own, so no token is global.
        given = {"decoder_input_ids": targets[None], "global_indices": np.array([[0 if self.is_short else -1]])}
        with jax.default_matmul_precision("highest"):
            out = compiler.jit(lambda model: model(ids[None], **given))(model)
        heads = (config.encoder_attention_heads, config.decoder_attention_heads)
        dense = dense_bart_forward(self._arrays, ids, targets, self._reserved, heads, config.activation_function)
        return len(ids), [out.encoder_last_hidden_state[0], out.logits[0]], list(dense)


def as_led(stored: Mapping[str, Any]) -> LEDConfig:
    """A BART's config as an LED's of the same length."""
    length = stored.get("max_position_embeddings", 1024)
    sizes = {"max_encoder_position_embeddings": length, "max_decoder_position_embeddings": length}
    given = {name: value for name, value in stored.items() if value is not None}
    return LEDConfig.from_dict(given | sizes | {"model_type": "led", "attention_window": LEDConfig.attention_window})
