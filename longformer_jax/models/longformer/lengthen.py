"""Turns a RoBERTa, XLM-R, CamemBERT or BERT into a Longformer, or makes a Longformer longer."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from longformer_jax.devices import cards
from longformer_jax.errors import UsageError
from longformer_jax.models.dense_formula import DenseLayers, dense_activation
from longformer_jax.models.lengthen import Lengthener, Neutral, as_float32, global_copies
from longformer_jax.models.longformer.config import SHORT_MODEL_TYPES, LongformerConfig, is_short
from longformer_jax.models.longformer.encoder import LongformerForMaskedLM, LongformerModel
from longformer_jax.models.longformer.names import DECODER, NAMES, POSITIONS
from longformer_jax.models.pretrained import Checkpoint, assemble
from longformer_jax.weights.folder import Arrays, Json, Source, read_arrays
from longformer_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class EncoderLengthener(Lengthener):
    SHORT_TYPES = SHORT_MODEL_TYPES
    USUAL_LENGTH = 4096
    ATTENTION = "encoder.layer.{}.attention.self"

    def __init__(self, source: Source, stored: Json, tokenizer: Tokenizer) -> None:
        super().__init__(source, stored, tokenizer)
        if self.config.max_length is None:
            raise UsageError(
                f"{source.name} has rotary positions, so it takes any length as it is. "
                "The converter cannot give it a second level either: set pooling_layers when you build the model."
            )
        self._length, self._is_bert = self.config.max_length, stored["model_type"] == "bert"
        self._reserved = 0 if self._is_bert else self.config.first_position

    @classmethod
    def as_long_config(cls, stored: Json, tokenizer: Tokenizer | None) -> tuple[LongformerConfig, bool]:
        if is_short(stored):
            return _as_longformer(stored, tokenizer), True
        return LongformerConfig.from_dict(stored), False

    def resized(self, length: int, positions: str, changes: Json) -> LongformerConfig:
        kept: int | None = 0 if positions == "interpolate" else min(self._length, length)
        if length == self._length and not self.is_short:
            kept = self.config.source_max_length  # no row is new
        rows = self.config.first_position + length
        return dataclasses.replace(self.config, max_position_embeddings=rows, source_max_length=kept, **changes)

    def read(self) -> tuple[Arrays, np.ndarray]:
        config = self.config
        arrays = NAMES.canonical(read_arrays(self.source), config.tie_word_embeddings)
        # BERT's head uses hidden_act, and Longformer's always uses GELU.
        kept = () if self._is_bert and config.hidden_act != "gelu" else ("lm_head",)
        if dropped := sorted(name for name in arrays if NAMES.is_head(name) and NAMES.part_of(name) not in kept):
            logger.warning("Leaving out what a Longformer MLM has no place for: %s.", ", ".join(dropped))
        arrays = self._arrays = {name: as_float32(x) for name, x in arrays.items() if name not in dropped}
        self.require_shape(arrays, POSITIONS, (self._reserved + self._length, config.hidden_size))
        return (global_copies(arrays) if self.is_short else {}) | arrays, arrays[POSITIONS][self._reserved :]

    def checkpoint(self, config: LongformerConfig, arrays: Arrays, rows: np.ndarray) -> Checkpoint:
        blank = np.zeros((config.first_position, rows.shape[1]), rows.dtype)
        table = np.concatenate([arrays[POSITIONS][: self._reserved] if self._reserved else blank, rows])
        if DECODER in arrays:
            config = dataclasses.replace(config, tie_word_embeddings=False)
        kind = LongformerForMaskedLM if "lm_head.bias" in arrays else LongformerModel
        return Checkpoint(config, arrays | {POSITIONS: table}, (kind.__name__,))

    def outputs(
        self, long: Checkpoint, encoding: Mapping[str, list[int]], neutral: Neutral
    ) -> tuple[int, list[Any], list[Any]]:
        config, arrays = long.config, {name: x for name, x in long.arrays.items() if NAMES.part_of(name) != "pooler"}
        count = self.sample_length(config, config.max_length, self._length)
        ids = np.array(encoding["input_ids"])
        real, types = ids != config.pad_token_id, np.array(encoding.get("token_type_ids", 0 * ids))
        ids, types = ids[real][:count], np.minimum(types[real][:count], config.type_vocab_size - 1)
        source_rows = self._arrays[POSITIONS][self._reserved :][:count]
        config, arrays = neutral(config, arrays, POSITIONS, config.first_position, source_rows)

        # No kernel: it is the weights that are in question, and the card's kernels may not have been checked.
        has_head = "lm_head.bias" in arrays
        options: dict[str, Any] = {} if has_head else {"add_pooling_layer": False}
        kind: Any = LongformerForMaskedLM if has_head else LongformerModel
        model = assemble(kind, Checkpoint(config, arrays), self.source.name, implementation="chunked", **options)
        with jax.default_matmul_precision("highest"):
            out = cards.jit(lambda model: model(ids[None], token_type_ids=types[None], output_hidden_states=True))(
                model
            )
        sizes = {"heads": config.num_attention_heads, "activation": config.hidden_act, "eps": config.layer_norm_eps}
        dense = _dense_forward(self._arrays, ids, types, first_position=self._reserved, **sizes)
        return len(ids), [out.hidden_states[-1][0], *([out.logits[0]] if has_head else [])], list(dense[: 1 + has_head])


def _as_longformer(stored: Json, tokenizer: Tokenizer | None) -> LongformerConfig:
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


def _dense_forward(
    arrays: Mapping[str, np.ndarray],
    ids: np.ndarray,
    types: np.ndarray,
    *,
    first_position: int,
    heads: int,
    activation: str,
    eps: float,
) -> tuple[np.ndarray, np.ndarray | None]:
    """One unpadded text's last hidden states, and its logits if there is an MLM head."""
    net, words = DenseLayers(arrays, activation, eps), arrays["embeddings.word_embeddings.weight"]
    x = words[ids].astype(np.float64) + arrays["embeddings.token_type_embeddings.weight"][types]
    x += arrays["embeddings.position_embeddings.weight"][first_position + np.arange(len(ids))]
    x = net.norm(x, "embeddings.LayerNorm")
    for layer in net.each("encoder.layer", ".intermediate.dense.weight"):
        names = [f"{layer}.attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense")]
        x = net.norm(x + net.attend(x, x, names, heads), f"{layer}.attention.output.LayerNorm")
        x += net.feed_forward(x, f"{layer}.intermediate.dense", f"{layer}.output.dense")
        x = net.norm(x, f"{layer}.output.LayerNorm")
    if "lm_head.bias" not in arrays:
        return x, None
    features = net.norm(dense_activation("gelu", net.linear(x, "lm_head.dense")), "lm_head.layer_norm").astype(
        np.float32
    )
    return x, features @ arrays.get("lm_head.decoder.weight", words).T + arrays["lm_head.bias"]
