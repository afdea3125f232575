"""Turns a BART into an LED, or makes an LED longer."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from longformer_jax.devices import cards
from longformer_jax.errors import UsageError
from longformer_jax.files import Json
from longformer_jax.models.dense_formula import DenseLayers
from longformer_jax.models.led.config import LEDConfig
from longformer_jax.models.led.model import LEDForConditionalGeneration
from longformer_jax.models.led.names import DECODER_POSITIONS, NAMES, POSITIONS
from longformer_jax.models.lengthen import Compared, Encoding, Original, Plan, Request, as_float32, left_out
from longformer_jax.models.longformer.config import LongformerConfig
from longformer_jax.models.position_table import TableLengthener, lengthen_positions
from longformer_jax.models.pretrained import Checkpoint, assemble
from longformer_jax.weights.folder import Source, read_arrays
from longformer_jax.weights.tokenizer import Tokenizer

_RESERVED_ROWS = 2  # in each of BART's position tables; transformers' LED has none


class BartLengthener(TableLengthener[LEDConfig, Original[LEDConfig]]):
    SHORT_TYPES = ("bart",)
    NEEDS_MASK_TOKEN = False  # bart-large-cnn lacks it
    USUAL_LENGTH = 16384
    POSITIONS = POSITIONS
    ATTENTION = "encoder.layers.{}.self_attn.longformer_self_attn"

    def as_long_config(self, stored: Json, tokenizer: Tokenizer | None) -> tuple[LEDConfig, bool]:
        if stored["model_type"] != "bart":
            return LEDConfig.from_dict(stored), False
        if stored.get("scale_embedding") or "attention_window" in stored:
            problem = "scales its embeddings" if stored.get("scale_embedding") else "was made long by other code"
            raise UsageError(f"The model {problem}, so it is no plain BART and cannot be converted.")
        length = stored.get("max_position_embeddings", 1024)
        fields = {name: value for name, value in stored.items() if value is not None}
        fields |= {"max_encoder_position_embeddings": length, "max_decoder_position_embeddings": length}
        return LEDConfig.from_dict(fields | {"model_type": "led", "attention_window": LEDConfig.attention_window}), True

    def layers(self, config: LEDConfig) -> LongformerConfig:
        return config.encoder

    def read(self, source: Source, stored: Json, tokenizer: Tokenizer, encoder_only: bool) -> Original[LEDConfig]:
        (config, is_short), arrays = self.as_long_config(stored, None), NAMES.canonical(read_arrays(source), tied=True)
        dropped = list(filter(NAMES.is_head, arrays))
        head = " or ".join(stored.get("architectures") or ["another task"])
        original = Original(
            name=source.name,
            config=config,
            is_short=is_short,
            arrays={name: as_float32(x) for name, x in arrays.items() if name not in dropped},
            architectures=(LEDForConditionalGeneration.__name__,),
            left_out=left_out(dropped, "an LED has no place for them"),
            lost_head=head if dropped and not encoder_only else None,
            reserved=_RESERVED_ROWS * is_short,
        )
        for name, rows in {
            POSITIONS: config.max_length,
            DECODER_POSITIONS: config.max_decoder_position_embeddings,
        }.items():
            original.require_shape(name, (original.reserved + rows, config.d_model))
        return original

    def plan(self, original: Original[LEDConfig], request: Request) -> Plan[LEDConfig]:
        length, changes = self.length_and_changes(original, request)
        config = dataclasses.replace(original.config, max_encoder_position_embeddings=length, **changes)
        return Plan(config, request.positions or "copy", request.seed)

    def apply(self, original: Original[LEDConfig], plan: Plan[LEDConfig]) -> Checkpoint:
        config, arrays = plan.config, self.with_new_attention(original, plan.config)
        rows = lengthen_positions(
            self.position_rows(original), config.max_length, plan.positions, config.init_std, plan.seed
        )
        tables = {POSITIONS: rows, DECODER_POSITIONS: arrays[DECODER_POSITIONS][original.reserved :]}
        return Checkpoint(config, arrays | tables, original.architectures)

    def outputs(self, original: Original[LEDConfig], plan: Plan, long: Checkpoint, encoding: Encoding) -> Compared:
        config, count = long.config, self.sample_length(original, long.config)
        ids = np.array(encoding["input_ids"][:count])
        targets = np.r_[config.decoder_start_token_id, ids[::-1]][: config.max_decoder_position_embeddings]
        neutral = self.neutral(original, plan, long, count)
        model = assemble(LEDForConditionalGeneration, neutral, original.name, {"implementation": "chunked"})
        # A trained LED's global projections are its own, so no token is global.
        given = {"decoder_input_ids": targets[None], "global_indices": np.array([[0 if original.is_short else -1]])}
        with jax.default_matmul_precision("highest"):
            out = cards.jit(lambda model: model(ids[None], **given))(model)
        heads = (config.encoder_attention_heads, config.decoder_attention_heads)
        dense = _dense_forward(original.arrays, ids, targets, original.reserved, heads, config.activation_function)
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
