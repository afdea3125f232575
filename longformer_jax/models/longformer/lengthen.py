"""Turns a short encoder into a Longformer with the same head, or makes a Longformer longer."""

import dataclasses

import jax
import numpy as np

from longformer_jax.devices import cards
from longformer_jax.errors import UsageError
from longformer_jax.files import Json, JsonDict
from longformer_jax.models.dense_formula import DenseLayers, dense_activation
from longformer_jax.models.lengthen import Compared, Encoding, Original, Plan, Request, as_float32, left_out
from longformer_jax.models.longformer import encoder, sources
from longformer_jax.models.longformer.config import SHORT_MODEL_TYPES, LongformerConfig, is_short
from longformer_jax.models.longformer.names import DECODER, NAMES, POSITIONS, WORDS
from longformer_jax.models.longformer.restarts import restarts_for
from longformer_jax.models.position_table import TableLengthener, lengthen_positions, repeat_inner
from longformer_jax.models.pretrained import Checkpoint, assemble
from longformer_jax.weights.folder import Source, read_arrays
from longformer_jax.weights.sentence_modules import MODULES
from longformer_jax.weights.tokenizer import Tokenizer

_PRETRAINING_HEADS = ("lm_head", "cls", "discriminator_predictions")
_POOLING_HEADS = ("ForSequenceClassification", "ForMultipleChoice")
_FEWEST_REPEATED_ROWS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoder(Original[LongformerConfig]):
    head: str  # the end of its class's name
    recipe: sources.Recipe
    activation: str  # of its pooler or sequence classifier
    tokenizer: Tokenizer


class EncoderLengthener(TableLengthener[LongformerConfig, Encoder]):
    SHORT_TYPES = SHORT_MODEL_TYPES
    POSITIONS = POSITIONS
    ATTENTION = "encoder.layer.{}.attention.self"

    def as_long_config(self, stored: Json, tokenizer: Tokenizer | None) -> tuple[LongformerConfig, bool]:
        if is_short(stored):
            return sources.as_longformer(stored, tokenizer), True
        return LongformerConfig.from_dict(stored), False

    def layers(self, config: LongformerConfig) -> LongformerConfig:
        return config

    def check(self, name: str, config: LongformerConfig, request: Request) -> None:
        if config.max_length is None:
            raise UsageError(
                f"{name} has rotary positions, so it takes any length as it is. "
                "The converter cannot give it a second level either: set pooling_layers when you build the model."
            )
        super().check(name, config, request)

    def read(self, source: Source, stored: Json, tokenizer: Tokenizer, encoder_only: bool) -> Encoder:
        """With a task's head where there is one that we can express, and otherwise the MLM head."""
        config, short = self.as_long_config(stored, tokenizer)
        kind = sources.SOURCE_TYPES[stored["model_type"]] if short else sources.LONG
        arrays = sources.canonical_arrays(kind, config, read_arrays(source))
        head, own = (not encoder_only and sources.task_head(kind, stored, arrays)) or ("Model", {})
        parts = {name: NAMES.part_of(name) for name in arrays if NAMES.is_head(name)}
        # BERT's and DistilBERT's MLM heads use the layers' activation, and Longformer's always uses GELU.
        if not (own or encoder_only) and (config.hidden_act == "gelu" or not kind.pools) and "lm_head.bias" in arrays:
            head, parts = "ForMaskedLM", {name: part for name, part in parts.items() if part != "lm_head"}
        others, lost = [name for name, part in parts.items() if part not in _PRETRAINING_HEADS], None
        reason = "the encoder alone was asked for" if encoder_only else "the model's class does not use them"
        if others and not (own or encoder_only):
            lost = " or ".join(stored.get("architectures") or ()) or "a class that config.json does not name"
            reason = f"the head of {lost}, which a Longformer cannot express"
        has_tanh_pooler = not own and kind.activation == "tanh"
        dropped = {*parts, *(() if has_tanh_pooler else (name for name in arrays if name.startswith("pooler.")))}
        is_embedder = source.file(MODULES) is not None and not sources.head_named(kind, stored)
        original = Encoder(
            name=source.name,
            config=config,
            is_short=short,
            arrays={x: as_float32(y) for x, y in (arrays | own).items() if x in own or x not in dropped},
            architectures=(f"Longformer{head}",),
            left_out=left_out(parts.keys() - others, "only pretraining uses them") + left_out(others, reason),
            lost_head=lost,
            reserved=0 if kind.counts_from_zero else config.first_position,
            head=head,
            recipe=sources.EMBEDDER if is_embedder else sources.RECIPES[head],
            activation=kind.activation,
            tokenizer=tokenizer,
        )
        rows = config.max_position_embeddings - config.first_position
        original.require_shape(POSITIONS, (original.reserved + rows, config.word_size))
        return original

    def plan(self, original: Encoder, request: Request) -> Plan[LongformerConfig]:
        own, recipe, rows = original.config, original.recipe, len(self.position_rows(original))
        length, changes = self.length_and_changes(original, request)
        method = request.positions or (recipe.positions if original.is_short else "copy")
        fields: JsonDict = {"max_position_embeddings": own.first_position + length}
        dense_length = rows if original.is_short else own.dense_length
        if original.is_short or length != rows:
            fields |= {"source_max_length": 0 if method == "interpolate" else min(rows, length), "moved_positions": 0}
            if dense_length and own.moved_positions:  # those rows no longer end the table
                dense_length = own.source_max_length
        if own.restarts and (request.positions or own.restarts.end > length):
            fields["restarts"] = None
        repeats_inner = original.is_short and method == "inner" and rows < length
        if repeats_inner and recipe.window and recipe.window < rows:
            fields["attention_window"] = recipe.window
        config = dataclasses.replace(own, **fields | _head_fields(original) | dict(changes))
        is_the_papers = original.is_short and recipe.global_tokens == config.global_tokens == "none"
        if is_the_papers or method == "interpolate" or config.attention_dilation != 1 or config.pooling_layers:
            dense_length = None
        # With fewer rows than the window has tokens, a token would see another at its own position.
        if repeats_inner and (used := max(_FEWEST_REPEATED_ROWS, *config.per_layer("attention_window"))) < rows:
            config = dataclasses.replace(config, source_max_length=used, moved_positions=rows - used)
        if repeats_inner:
            used = rows - config.moved_positions
            first = (config.moved_positions and recipe.first_row) or used // 16
            rules = getattr(original.tokenizer, "backend_tokenizer", None)
            config = dataclasses.replace(config, restarts=restarts_for(rules, first, used - 1))
        return Plan(
            dataclasses.replace(config, dense_length=dense_length and min(dense_length, length)), method, request.seed
        )

    def apply(self, original: Encoder, plan: Plan[LongformerConfig]) -> Checkpoint:
        config, rows, arrays = plan.config, self.position_rows(original), self.with_new_attention(original, plan.config)
        length = config.max_position_embeddings - config.first_position
        if original.is_short and config.moved_positions:
            used = len(rows) - config.moved_positions
            repeated = repeat_inner(
                rows[:used], length - config.moved_positions, original.recipe.first_row or used // 16
            )
            rows = np.concatenate([repeated, rows[used:]])
        else:
            rows = lengthen_positions(rows, length, plan.positions, config.initializer_range, plan.seed)
        blank = np.zeros((config.first_position - original.reserved, rows.shape[1]), rows.dtype)
        arrays[POSITIONS] = np.concatenate([arrays[POSITIONS][: original.reserved], blank, rows])
        if sources.MPNET_BIAS in arrays:  # each layer gets a copy
            layers = map(self.ATTENTION.format, range(config.num_hidden_layers))
            arrays |= dict.fromkeys((f"{layer}.distance_bias" for layer in layers), arrays.pop(sources.MPNET_BIAS))
        return Checkpoint(config, arrays, original.architectures)

    def neutral(self, original: Encoder, plan: Plan, long: Checkpoint, length: int) -> Checkpoint:
        """The original's position rows are then in their own places, where short input must not look for moved ones."""
        neutral = super().neutral(original, plan, long, length)
        return neutral._replace(config=dataclasses.replace(neutral.config, dense_length=None, restarts=None))

    def as_original(self, original: Encoder, plan: Plan, long: Checkpoint) -> tuple[Checkpoint, int] | None:
        if not original.is_short or long.config.max_length <= (length := len(self.position_rows(original))):
            return None
        neutral = self.neutral(original, plan, long, length)
        return neutral._replace(config=dataclasses.replace(neutral.config, attention_window=2 * length)), length

    def outputs(self, original: Encoder, plan: Plan, long: Checkpoint, encoding: Encoding) -> Compared:
        config, head, count = long.config, original.head, self.sample_length(original, long.config)
        ids = np.array(encoding["input_ids"])
        real, types = ids != config.pad_token_id, np.array(encoding.get("token_type_ids", 0 * ids))
        ids, types = ids[real][:count], np.minimum(types[real][:count], config.type_vocab_size - 1)
        neutral = self.neutral(original, plan, long, count)
        if head != "ForMultipleChoice":
            neutral = neutral._replace(arrays={x: y for x, y in neutral.arrays.items() if not x.startswith("pooler.")})

        # No kernel: it is the weights that are in question, and the card's kernels may not have been checked.
        options = {"implementation": "chunked", **({"add_pooling_layer": False} if head == "Model" else {})}
        model = assemble(getattr(encoder, f"Longformer{head}"), neutral, original.name, options)
        # A trained Longformer's global projections are its own, so no token is global.
        given = {
            "input_ids": ids,
            "token_type_ids": types,
            "global_indices": np.array([0 if original.is_short else -1]),
        }
        given = {name: x[None, None] if head == "ForMultipleChoice" else x[None] for name, x in given.items()}
        with jax.default_matmul_precision("highest"):
            out = cards.jit(lambda model: model(**given, output_hidden_states=True))(model)
        net = DenseLayers(original.arrays, config.hidden_act, config.layer_norm_eps)
        ours = out.hidden_states[-1][0]
        hidden = _dense_encoder(net, ids, types, original.reserved, config.num_attention_heads)
        if head == "Model":
            return len(ids), [ours], [hidden]
        logits = np.stack([out.start_logits, out.end_logits], axis=2) if head == "ForQuestionAnswering" else out.logits
        return len(ids), [ours, logits[0]], [hidden, _dense_head(net, head, hidden, config.classifier_activation)]


def _head_fields(original: Encoder) -> JsonDict:
    fields: JsonDict = {"global_tokens": original.recipe.global_tokens} if original.is_short else {}
    if DECODER in original.arrays:
        fields["tie_word_embeddings"] = False
    if original.is_short and original.head in _POOLING_HEADS:
        fields["classifier_activation"] = original.activation
    if original.head.endswith("Classification") and original.config.id2label is None:
        fields["num_labels"] = len(original.arrays[f"{original.recipe.layers[-1]}.bias"])
    return fields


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
    *first, last = sources.RECIPES[head].layers
    return net.linear(dense_activation(activation, net.linear(hidden[0], first[0])) if first else hidden, last)
