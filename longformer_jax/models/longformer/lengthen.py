"""Turns a short encoder into a Longformer with the same head, or makes a Longformer longer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from longformer_jax.devices import cards
from longformer_jax.errors import UsageError
from longformer_jax.models.dense_formula import DenseLayers, dense_activation
from longformer_jax.models.lengthen import TableLengthener, as_float32, global_copies, repeat_inner
from longformer_jax.models.longformer import encoder, sources
from longformer_jax.models.longformer.config import SHORT_MODEL_TYPES, LongformerConfig, is_short
from longformer_jax.models.longformer.names import DECODER, NAMES, POSITIONS, WORDS
from longformer_jax.models.pretrained import Checkpoint, assemble
from longformer_jax.weights.folder import Arrays, Json, Source, read_arrays
from longformer_jax.weights.sentence_modules import MODULES
from longformer_jax.weights.tokenizer import Tokenizer

_PRETRAINING_HEADS = ("lm_head", "cls", "discriminator_predictions")
_POOLING_HEADS = ("ForSequenceClassification", "ForMultipleChoice")
# Such heads are fine-tuned on short text, and the position rows past it do them harm. docs/converting.md has figures.
_WINDOWS = {"ForTokenClassification": 256, "ForQuestionAnswering": 384}
_EMBEDDERS_WINDOW = 128  # a wider one blurs the passages, and finds less with one vector too
_FEWEST_REPEATED_ROWS = 256
_TAGGERS_FIRST_ROW = 8  # of those that are repeated. The other heads leave room for a question.


class EncoderLengthener(TableLengthener):
    SHORT_TYPES = SHORT_MODEL_TYPES
    USUAL_LENGTH = 4096
    ATTENTION = "encoder.layer.{}.attention.self"

    config: LongformerConfig

    def __init__(self, source: Source, stored: Json, tokenizer: Tokenizer) -> None:
        super().__init__(source, stored, tokenizer)
        if self.config.max_length is None:
            raise UsageError(
                f"{source.name} has rotary positions, so it takes any length as it is. "
                "The converter cannot give it a second level either: set pooling_layers when you build the model."
            )
        self._length: int = self.config.max_length
        self._kind = sources.SOURCE_TYPES[stored["model_type"]] if self.is_short else sources.LONG
        self._is_embedder = source.file(MODULES) is not None and not sources.head_named(self._kind, stored)
        self._reserved = 0 if self._kind.counts_from_zero else self.config.first_position

    @classmethod
    def as_long_config(cls, stored: Json, tokenizer: Tokenizer | None) -> tuple[LongformerConfig, bool]:
        if is_short(stored):
            return sources.as_longformer(stored, tokenizer), True
        return LongformerConfig.from_dict(stored), False

    def resized(self, length: int, changes: Json) -> LongformerConfig:
        original, is_interpolated = self.config, self.positions == "interpolate"
        fields: dict[str, Any] = {"max_position_embeddings": original.first_position + length}
        dense_length = self._length if self.is_short else original.dense_length
        if self.is_short or length != self._length:
            fields |= {"source_max_length": 0 if is_interpolated else min(self._length, length), "moved_positions": 0}
            if dense_length and original.moved_positions:  # those rows no longer end the table
                dense_length = original.source_max_length
        if self.is_short:
            fields["global_tokens"] = "special"
            window = (
                _EMBEDDERS_WINDOW if self._is_embedder else _WINDOWS.get(sources.head_named(self._kind, self.stored))
            )
            if window and self.positions in (None, "inner") and window < self._length < length:
                fields["attention_window"] = window
        config = dataclasses.replace(original, **fields | dict(changes))
        if is_interpolated or config.attention_dilation != 1 or config.pooling_layers:
            dense_length = None
        return dataclasses.replace(config, dense_length=dense_length and min(dense_length, length))

    def read(self) -> tuple[Arrays, np.ndarray]:
        config = self.config
        arrays = sources.canonical_arrays(self._kind, config, read_arrays(self.source))
        arrays = self._arrays = {name: as_float32(x) for name, x in self._with_one_head(arrays).items()}
        self.require_shape(arrays, POSITIONS, (self._reserved + self._length, config.word_size))
        arrays = (global_copies(arrays) if self.is_short else {}) | arrays
        if sources.MPNET_BIAS in arrays:  # each layer gets a copy
            layers = map(self.ATTENTION.format, range(config.num_hidden_layers))
            arrays |= dict.fromkeys((f"{layer}.distance_bias" for layer in layers), arrays.pop(sources.MPNET_BIAS))
        return arrays, arrays[POSITIONS][self._reserved :]

    def _with_one_head(self, arrays: Arrays) -> Arrays:
        """A task's head where there is one that we can express, and otherwise the MLM head."""
        self._head, head = (not self.encoder_only and sources.task_head(self._kind, self.stored, arrays)) or ("", {})
        parts = {name: NAMES.part_of(name) for name in arrays if NAMES.is_head(name)}
        # BERT's and DistilBERT's MLM heads use the layers' activation, and Longformer's always uses GELU.
        is_gelu = self.config.hidden_act == "gelu" or not self._kind.pools
        if not (self._head or self.encoder_only) and is_gelu and "lm_head.bias" in arrays:
            self._head, parts = "ForMaskedLM", {name: part for name, part in parts.items() if part != "lm_head"}
        others = [name for name, part in parts.items() if part not in _PRETRAINING_HEADS]
        self.leave_out(parts.keys() - others, "only pretraining uses them")
        if self.encoder_only:
            self.leave_out(others, "the encoder alone was asked for")
        elif others and not head:
            self.lost_head = (
                " or ".join(self.stored.get("architectures") or ()) or "a class that config.json does not name"
            )
            self.leave_out(others, f"the head of {self.lost_head}, which a Longformer cannot express")
        else:
            self.leave_out(others, "the model's class does not use them")
        has_tanh_pooler = not head and self._kind.activation == "tanh"
        dropped = {*parts, *(() if has_tanh_pooler else (name for name in arrays if name.startswith("pooler.")))}
        return {name: x for name, x in arrays.items() if name not in dropped} | head

    def new_positions(
        self, config: LongformerConfig, rows: np.ndarray, method: str | None, seed: int
    ) -> tuple[LongformerConfig, np.ndarray]:
        method = method or ("inner" if self.is_short and (self._is_embedder or self._head != "ForMaskedLM") else "copy")
        # With fewer rows than the window has tokens, a token would see another at its own position.
        used = max(_FEWEST_REPEATED_ROWS, *config.per_layer("attention_window"))
        length = config.max_position_embeddings - config.first_position
        if method != "inner" or not self.is_short or not used < len(rows) < length:
            return super().new_positions(config, rows, method, seed)
        moved = len(rows) - used
        first = _TAGGERS_FIRST_ROW if self._head == "ForTokenClassification" else used // 16
        repeated = repeat_inner(rows[:used], length - moved, first)
        config = dataclasses.replace(config, source_max_length=used, moved_positions=moved)
        return config, np.concatenate([repeated, rows[used:]])

    def checkpoint(self, config: LongformerConfig, arrays: Arrays, rows: np.ndarray) -> Checkpoint:
        blank = np.zeros((config.first_position, rows.shape[1]), rows.dtype)
        table = np.concatenate([arrays[POSITIONS][: self._reserved] if self._reserved else blank, rows])
        if DECODER in arrays:
            config = dataclasses.replace(config, tie_word_embeddings=False)
        if self.is_short and self._head in _POOLING_HEADS:
            config = dataclasses.replace(config, classifier_activation=self._kind.activation)
        if self._head.endswith("Classification") and config.id2label is None:
            last = sources.HEAD_LAYERS[self._head][-1]
            config = dataclasses.replace(config, num_labels=len(arrays[f"{last}.bias"]))
        return Checkpoint(config, arrays | {POSITIONS: table}, (f"Longformer{self._head or 'Model'}",))

    def neutral(self, long: Checkpoint, positions: str, first: int, source_rows: np.ndarray) -> Checkpoint:
        """The source's position rows are then in their own places, where short input must not look for moved ones."""
        neutral = super().neutral(long, positions, first, source_rows)
        return neutral._replace(config=dataclasses.replace(neutral.config, dense_length=None))

    def as_source(self, long: Checkpoint) -> tuple[Checkpoint, int] | None:
        if not self.is_short or long.config.max_length <= self._length:
            return None
        neutral = self.neutral(long, POSITIONS, long.config.first_position, self._arrays[POSITIONS][self._reserved :])
        return neutral._replace(
            config=dataclasses.replace(neutral.config, attention_window=2 * self._length)
        ), self._length

    def outputs(
        self, long: Checkpoint, encoding: Mapping[str, list[int]]
    ) -> tuple[int, list[ArrayLike], list[ArrayLike]]:
        config, head = long.config, self._head
        count = self.sample_length(config, config.max_length, self._length)
        ids = np.array(encoding["input_ids"])
        real, types = ids != config.pad_token_id, np.array(encoding.get("token_type_ids", 0 * ids))
        ids, types = ids[real][:count], np.minimum(types[real][:count], config.type_vocab_size - 1)
        neutral = self.neutral(
            long, POSITIONS, config.first_position, self._arrays[POSITIONS][self._reserved :][:count]
        )
        if head != "ForMultipleChoice":
            neutral = neutral._replace(arrays={x: y for x, y in neutral.arrays.items() if not x.startswith("pooler.")})

        # No kernel: it is the weights that are in question, and the card's kernels may not have been checked.
        options: dict[str, Any] = {"implementation": "chunked", **({} if head else {"add_pooling_layer": False})}
        model = assemble(getattr(encoder, f"Longformer{head or 'Model'}"), neutral, self.source.name, **options)
        # A trained Longformer's global projections are its own, so no token is global.
        given = {"input_ids": ids, "token_type_ids": types, "global_indices": np.array([0 if self.is_short else -1])}
        given = {name: x[None, None] if head == "ForMultipleChoice" else x[None] for name, x in given.items()}
        with jax.default_matmul_precision("highest"):
            out = cards.jit(lambda model: model(**given, output_hidden_states=True))(model)
        ours = [out.hidden_states[-1][0]]
        if head == "ForQuestionAnswering":
            ours.append(np.stack([out.start_logits[0], out.end_logits[0]], axis=1))
        elif head:
            ours.append(out.logits[0])
        net = DenseLayers(self._arrays, config.hidden_act, config.layer_norm_eps)
        hidden = _dense_encoder(net, ids, types, self._reserved, config.num_attention_heads)
        return (
            len(ids),
            ours,
            [hidden, *([_dense_head(net, head, hidden, config.classifier_activation)] if head else [])],
        )


def _dense_encoder(net: DenseLayers, ids: np.ndarray, types: np.ndarray, first_position: int, heads: int) -> np.ndarray:
    """One unpadded text's last hidden states."""
    arrays, places = net.arrays, np.arange(len(ids))
    x = arrays[WORDS][ids].astype(np.float64) + arrays[sources.TOKEN_TYPES][types]
    x = net.norm(x + arrays[POSITIONS][first_position + places], "embeddings.LayerNorm")
    if "embeddings.projection.weight" in arrays:
        x = net.linear(x, "embeddings.projection")
    ahead = places - places[:, None]
    buckets = 16 * (ahead > 0) + np.digitize(np.abs(ahead), [*range(1, 9), 12, 16, 23, 32, 46, 64, 91])
    for layer in net.each("encoder.layer", ".intermediate.dense.weight"):
        names = [f"{layer}.attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense")]
        table = arrays.get(f"{layer}.attention.self.distance_bias", arrays.get(sources.MPNET_BIAS))
        attended = net.attend(x, x, names, heads, bias=0.0 if table is None else table.T[:, buckets])
        x = net.norm(x + attended, f"{layer}.attention.output.LayerNorm")
        x += net.feed_forward(x, f"{layer}.intermediate.dense", f"{layer}.output.dense")
        x = net.norm(x, f"{layer}.output.LayerNorm")
    return x


def _dense_head(net: DenseLayers, head: str, hidden: np.ndarray, activation: str) -> np.ndarray:
    if head == "ForMaskedLM":
        features = net.norm(dense_activation("gelu", net.linear(hidden, "lm_head.dense")), "lm_head.layer_norm")
        return features.astype(np.float32) @ net.arrays.get(DECODER, net.arrays[WORDS]).T + net.arrays["lm_head.bias"]
    *first, last = sources.HEAD_LAYERS[head]
    return net.linear(dense_activation(activation, net.linear(hidden[0], first[0])) if first else hidden, last)
