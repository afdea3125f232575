"""Turns a BART into an LED, or makes an LED longer."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from jax.typing import ArrayLike

from longformer_jax.devices import cards
from longformer_jax.errors import UsageError
from longformer_jax.layers.config import BandedConfig
from longformer_jax.models.dense_formula import DenseLayers
from longformer_jax.models.led.config import LEDConfig
from longformer_jax.models.led.model import LEDForConditionalGeneration
from longformer_jax.models.led.names import DECODER_POSITIONS, NAMES, POSITIONS
from longformer_jax.models.lengthen import TableLengthener, as_float32, global_copies
from longformer_jax.models.pretrained import Checkpoint, assemble
from longformer_jax.weights.folder import Arrays, Json, read_arrays
from longformer_jax.weights.tokenizer import Tokenizer

_RESERVED_ROWS = 2  # in each of BART's position tables; transformers' LED has none


class BartLengthener(TableLengthener):
    SHORT_TYPES = ("bart",)
    USUAL_LENGTH = 16384
    ATTENTION = "encoder.layers.{}.self_attn.longformer_self_attn"

    config: LEDConfig
    NEEDS_MASK_TOKEN = False  # bart-large-cnn lacks it

    @classmethod
    def as_long_config(cls, stored: Json, tokenizer: Tokenizer | None) -> tuple[LEDConfig, bool]:
        if stored["model_type"] != "bart":
            return LEDConfig.from_dict(stored), False
        if stored.get("scale_embedding") or "attention_window" in stored:
            problem = "scales its embeddings" if stored.get("scale_embedding") else "was made long by other code"
            raise UsageError(f"The model {problem}, so it is no plain BART and cannot be converted.")
        length = stored.get("max_position_embeddings", 1024)
        fields = {name: value for name, value in stored.items() if value is not None}
        fields |= {"max_encoder_position_embeddings": length, "max_decoder_position_embeddings": length}
        return LEDConfig.from_dict(fields | {"model_type": "led", "attention_window": LEDConfig.attention_window}), True

    @property
    def layers(self) -> BandedConfig:
        return self.config.encoder

    @property
    def _reserved(self) -> int:
        return _RESERVED_ROWS * self.is_short

    def resized(self, length: int, changes: Json) -> LEDConfig:
        return dataclasses.replace(self.config, max_encoder_position_embeddings=length, **changes)

    def read(self) -> tuple[Arrays, np.ndarray]:
        arrays = NAMES.canonical(read_arrays(self.source), tied=True)
        self.leave_out(dropped := list(filter(NAMES.is_head, arrays)), "an LED has no place for them")
        if dropped and not self.encoder_only:
            self.lost_head = " or ".join(self.stored.get("architectures") or ["another task"])
        self._arrays = {name: as_float32(x) for name, x in arrays.items() if name not in dropped}
        sizes = {POSITIONS: self.config.max_length, DECODER_POSITIONS: self.config.max_decoder_position_embeddings}
        for name, rows in sizes.items():
            self.require_shape(self._arrays, name, (self._reserved + rows, self.config.d_model))
        arrays = self._arrays | {name: self._arrays[name][self._reserved :] for name in sizes}
        return (global_copies(arrays) if self.is_short else {}) | arrays, arrays[POSITIONS]

    def checkpoint(self, config: LEDConfig, arrays: Arrays, rows: np.ndarray) -> Checkpoint:
        return Checkpoint(config, arrays | {POSITIONS: rows}, (LEDForConditionalGeneration.__name__,))

    def beyond_transformers(self, config: LEDConfig) -> list[str]:
        return config.encoder.beyond_transformers

    def outputs(
        self, long: Checkpoint, encoding: Mapping[str, list[int]]
    ) -> tuple[int, list[ArrayLike], list[ArrayLike]]:
        config = long.config
        count = self.sample_length(config.encoder, config.max_length, self.config.max_length)
        ids = np.array(encoding["input_ids"][:count])
        targets = np.r_[config.decoder_start_token_id, ids[::-1]][: config.max_decoder_position_embeddings]
        neutral = self.neutral(long, POSITIONS, 0, self._arrays[POSITIONS][self._reserved :][:count])
        model = assemble(LEDForConditionalGeneration, neutral, self.source.name, implementation="chunked")
        # A trained LED's global projections are its own, so no token is global.
        given = {"decoder_input_ids": targets[None], "global_indices": np.array([[0 if self.is_short else -1]])}
        with jax.default_matmul_precision("highest"):
            out = cards.jit(lambda model: model(ids[None], **given))(model)
        heads = (config.encoder_attention_heads, config.decoder_attention_heads)
        dense = _dense_forward(self._arrays, ids, targets, self._reserved, heads, config.activation_function)
        return len(ids), [out.encoder_last_hidden_state[0], out.logits[0]], list(dense)


def _dense_forward(
    arrays: Mapping[str, np.ndarray],
    ids: np.ndarray,
    targets: np.ndarray,
    first_position: int,
    heads: tuple[int, int],
    activation: str,
) -> tuple[np.ndarray, np.ndarray]:
    """The encoder's last hidden states and the decoder's logits. `heads` has the count of each."""
    net, words = DenseLayers(arrays, activation, 1e-5), arrays["shared.weight"]

    def embed(tokens: np.ndarray, side: str) -> np.ndarray:
        positions = arrays[f"{side}.embed_positions.weight"][first_position + np.arange(len(tokens))]
        return net.norm(words[tokens].astype(np.float64) + positions, f"{side}.layernorm_embedding")

    x, y = embed(ids, "encoder"), embed(targets, "decoder")
    for layer in net.each("encoder.layers", ".fc1.weight"):
        names = [f"{layer}.self_attn.longformer_self_attn.{name}" for name in ("query", "key", "value")]
        x += net.attend(x, x, [*names, f"{layer}.self_attn.output"], heads[0])
        x = net.norm(x, f"{layer}.self_attn_layer_norm")
        x = net.norm(x + net.feed_forward(x, f"{layer}.fc1", f"{layer}.fc2"), f"{layer}.final_layer_norm")
    for layer in net.each("decoder.layers", ".fc1.weight"):
        for part, causal in (("self_attn", True), ("encoder_attn", False)):
            names = [f"{layer}.{part}.{name}_proj" for name in ("q", "k", "v", "out")]
            y = net.norm(y + net.attend(y, y if causal else x, names, heads[1], causal), f"{layer}.{part}_layer_norm")
        y = net.norm(y + net.feed_forward(y, f"{layer}.fc1", f"{layer}.fc2"), f"{layer}.final_layer_norm")
    return x, y.astype(np.float32) @ words.T + arrays["final_logits_bias"]
