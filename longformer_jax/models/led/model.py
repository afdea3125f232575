"""LED: BART with Longformer's attention in its encoder."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from longformer_jax.attention import checks
from longformer_jax.attention.checks import PerToken
from longformer_jax.attention.dropout import row_keys
from longformer_jax.devices import cards
from longformer_jax.devices.sharding import gathered, running_count
from longformer_jax.errors import UsageError, whole_number
from longformer_jax.layers import inputs
from longformer_jax.layers.dense import DType, layer_norm, look_up_tokens, named_dtype, new_table, vocabulary_logits
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.layers.self_attention import Context
from longformer_jax.models.led.config import LEDConfig
from longformer_jax.models.led.decoder import DecoderLayer, Memory
from longformer_jax.models.led.decoding import SpecialTokens, decode
from longformer_jax.models.led.names import NAMES
from longformer_jax.models.longformer.encoder import EncoderLayer, run_layers
from longformer_jax.models.pretrained import Pretrained
from longformer_jax.weights.generation import GenerationSettings
from longformer_jax.weights.tokenizer import IGNORE_INDEX

logger = logging.getLogger(__name__)


_ENCODER, _DECODER = range(2)  # their streams of dropout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LEDOutput:
    logits: Array  # [batch, target length, vocab_size], in float32
    encoder_last_hidden_state: Array


class Stack(nnx.Module):
    def __init__(self, config: LEDConfig, positions: int, layers: Sequence[nnx.Module], rngs: nnx.Rngs) -> None:
        self.dropout_rate = config.dropout
        self.position, self.norm = new_table(config.encoder, positions, rngs), layer_norm(config.encoder, rngs)
        self.layers: Any = nnx.List(layers)

    def embed(self, words: Array, dropout: DropoutKeys, mask: Array | None = None) -> Array:
        """Positions count from the first token that the `mask` has."""
        positions = dropout.positions if mask is None else jnp.maximum(0, running_count(inputs.has_begun(mask)) - 1)
        rows = gathered(self.position[...])[positions]
        return dropout.at(0).drop(self.norm(words + rows), self.dropout_rate)


class LEDForConditionalGeneration(Pretrained):
    """The Longformer encoder-decoder. The arguments are those of `LongformerModel`.

    Example:
        >>> import longformer_jax as lf
        >>> from flax import nnx
        >>> config = lf.LEDConfig(vocab_size=99, d_model=24, encoder_layers=1, decoder_layers=1, attention_window=4)
        >>> lf.LEDForConditionalGeneration(config, rngs=nnx.Rngs(0)).generate([[0, 7, 8, 2]], max_length=6).shape
        (1, 6)
    """

    CONFIG = LEDConfig
    NAMES = NAMES
    PER_TOKEN = ("shared", "final_logits_bias")

    config: LEDConfig

    def __init__(
        self,
        config: LEDConfig,
        *,
        rngs: nnx.Rngs,
        dtype: DType = None,
        implementation: str | None = None,
        remat: bool = False,
        residual_dtype: DType = None,
    ) -> None:
        dtype, encoder = inputs.compute_dtype(dtype, implementation), config.encoder
        self.config, self.dtype, self.remat = config, dtype, remat
        self.residual_dtype = named_dtype("residual_dtype", residual_dtype, ("float32", "bfloat16"))
        self.shared = new_table(encoder, config.vocab_size, rngs)
        layer = functools.partial(EncoderLayer, encoder, dtype=dtype, implementation=implementation, rngs=rngs)
        layer = functools.partial(layer, residual_dtype=residual_dtype, activation_dropout=config.activation_dropout)
        self.encoder = Stack(config, config.max_length, [layer(n) for n in range(config.encoder_layers)], rngs)
        layers = [DecoderLayer(config, dtype, rngs) for _ in range(config.decoder_layers)]
        self.decoder = Stack(config, config.max_decoder_position_embeddings, layers, rngs)
        self.final_logits_bias = nnx.Param(jnp.zeros(config.vocab_size, jnp.float32))

    def __call__(
        self,
        input_ids: PerToken | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        attention_mask: PerToken | None = None,
        global_attention_mask: PerToken | None = None,
        global_indices: PerToken | None = None,
        max_global_tokens: int | None = None,
        decoder_input_ids: PerToken | None = None,
        labels: PerToken | None = None,
        dropout_key: Array | None = None,
    ) -> LEDOutput:
        """Gives the `logits` of each target token, given those before it.

        Args:
            input_ids: `[batch, length]`. This and the next five are as in `LongformerModel`, but if you name no
                global token, the first real one is global.
            decoder_input_ids: `[batch, target length]`, from the start token on, and padded on the right.
            labels: In place of those, the tokens to predict, as the tokenizer gives them. -100 may pad them.
            dropout_key: One PRNG key, or one per row. Without it there is no dropout.
        """
        masks = (attention_mask, global_attention_mask, global_indices, max_global_tokens)
        words, context = self._read(input_ids, inputs_embeds, *masks)
        dropout = inputs.dropout_keys(dropout_key, len(words), context.positions)
        targets = self._decoder_inputs(decoder_input_ids, labels, len(words))
        encoded = self._encode(words, context, dropout.at(_ENCODER))
        return LEDOutput(self._teacher_forced(encoded, context, targets, dropout.at(_DECODER)), encoded)

    def encode(
        self,
        input_ids: PerToken | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        attention_mask: PerToken | None = None,
        global_attention_mask: PerToken | None = None,
        global_indices: PerToken | None = None,
        max_global_tokens: int | None = None,
        dropout_key: Array | None = None,
    ) -> Array:
        """Runs the encoder alone, and gives its `[batch, length, d_model]` states. The arguments are a call's."""
        masks = (attention_mask, global_attention_mask, global_indices, max_global_tokens)
        words, context = self._read(input_ids, inputs_embeds, *masks)
        return self._encode(
            words, context, inputs.dropout_keys(dropout_key, len(words), context.positions).at(_ENCODER)
        )

    def generate(
        self,
        input_ids: PerToken | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        attention_mask: PerToken | None = None,
        global_attention_mask: PerToken | None = None,
        global_indices: PerToken | None = None,
        max_global_tokens: int | None = None,
        decoder_input_ids: PerToken | None = None,
        num_return_sequences: int | None = None,
        key: Array | None = None,
        **settings: object,
    ) -> Array:
        """Decodes `[batch * num_return_sequences, max_length]` ids: the start token, the output, and padding.

        Each shape and each choice of settings is compiled once. A row for which the model gives NaN is all -1.

        Args:
            input_ids: This and the next five are as in a call.
            decoder_input_ids: `[batch, count]` tokens that the output goes on from, with no padding. The start token
                is put before them if they lack it. Under `jit` they must have it.
            num_return_sequences: The best few beams, or that many samples. An input's are adjacent.
            key: For sampling: one PRNG key, or one per row.
            **settings: In place of `config.generation`, by transformers' names: `max_length` or `max_new_tokens`,
                `min_length` or `min_new_tokens`, `num_beams`, `length_penalty`, `early_stopping`,
                `no_repeat_ngram_size`, `repetition_penalty`, `forced_bos_token_id`, `forced_eos_token_id`,
                `do_sample`, `temperature`, `top_k`, `top_p`, `bad_words_ids`, `suppress_tokens` and
                `begin_suppress_tokens`. None turns off any other that the model has.
        """
        masks = (attention_mask, global_attention_mask, global_indices, max_global_tokens)
        words, context = self._read(input_ids, inputs_embeds, *masks)
        prefix = self._prefix(decoder_input_ids, len(words))
        chosen = self.config.generation.changed(settings, prefix.shape[1])
        check_generation(self.config, chosen)
        if prefix.shape[1] >= chosen.length:
            raise UsageError(f"The prefix has {prefix.shape[1]} tokens, and max_length is {chosen.length}. Raise it.")
        usual = chosen.others.get("num_return_sequences", 1)
        count = whole_number("num_return_sequences", usual if num_return_sequences is None else num_return_sequences, 1)
        if count > chosen.num_beams and not chosen.do_sample:
            raise UsageError(f"num_return_sequences is {count}. Raise num_beams to that, or pass do_sample=True.")
        if chosen.do_sample and key is None:
            raise UsageError("Sampling needs a key. Pass key=jax.random.key(0), or do_sample=False.")
        keys = row_keys(key, len(words), "key") if chosen.do_sample else None
        return _generate(self, words, context, prefix, keys, chosen, count)

    def _read(
        self,
        input_ids: PerToken | None,
        embeds: ArrayLike | None,
        mask: PerToken | None,
        global_mask: PerToken | None,
        places: PerToken | None,
        most: int | None,
    ) -> tuple[Array, Context]:
        """The ids or the embeddings, checked."""
        if (input_ids is None) == (embeds is None):
            raise UsageError("Pass either input_ids or inputs_embeds.")
        if embeds is None:
            words = inputs.token_ids("input_ids", input_ids, self.config.vocab_size)
        else:
            words = inputs.vectors("inputs_embeds", embeds, self.config.d_model).astype(jnp.float32)
        inputs.check_length(words.shape[1], self.config.max_length)
        context = inputs.encoder_context(
            (words.shape[0], words.shape[1]),
            attention_mask=mask,
            global_attention_mask=global_mask,
            global_indices=places,
            max_global_tokens=most,
        )
        if global_mask is None and places is None:
            context = context._replace(global_indices=inputs.first_real(_real(context, words)))
        return words, context

    def _prefix(self, given: PerToken | None, batch: int) -> Array:
        start = jnp.full((batch, 1), self.config.decoder_start_token_id, jnp.int32)
        if given is None:
            return start
        ids, known = self._decoder_inputs(given, None, batch), checks.concrete(given)
        if known is not None and (known == self.config.pad_token_id).any():
            raise UsageError("decoder_input_ids holds padding. Give prefixes of one length in each call.")
        if known is not None and (known[:, 0] != self.config.decoder_start_token_id).all():
            return jnp.concatenate([start, ids], axis=1)
        return ids

    def _decoder_inputs(self, decoder_input_ids: PerToken | None, labels: PerToken | None, batch: int) -> Array:
        config = self.config
        if (decoder_input_ids is None) == (labels is None):
            raise UsageError("Pass either decoder_input_ids or labels. To have the model write, call generate.")
        if labels is None:
            ids = inputs.token_ids("decoder_input_ids", decoder_input_ids, config.vocab_size)
        else:
            padded = jax.tree.map(lambda x: x + (x == IGNORE_INDEX) * (config.pad_token_id - IGNORE_INDEX), labels)
            ids = inputs.token_ids("labels", padded, config.vocab_size)
            ids = jnp.roll(ids, 1, axis=1).at[:, 0].set(config.decoder_start_token_id)
        if len(ids) != batch:
            raise UsageError(f"The targets have {len(ids)} rows and input_ids has {batch}. Give one for each.")
        check_target_length(config, "The target's length", ids.shape[1])
        return ids

    def _encode(self, words: Array, context: Context, dropout: DropoutKeys) -> Array:
        if words.ndim == 2:
            words = look_up_tokens(self.shared[...], words, self.config.pad_token_id)
        hidden = self.encoder.embed(words, dropout, context.attention_mask).astype(self.residual_dtype)
        heads = self.config.encoder_attention_heads
        states, _ = run_layers(list(self.encoder.layers), hidden, context, dropout, head_count=heads, remat=self.remat)
        return states[-1]

    def _teacher_forced(self, encoded: Array, context: Context, targets: Array, dropout: DropoutKeys) -> Array:
        """The logits after each of `targets`, all at once."""
        dropout = dropout._replace(positions=jnp.arange(targets.shape[1], dtype=jnp.int32))
        visible, real = jnp.tri(targets.shape[1], dtype=bool)[None], _real(context, encoded)

        def apply(layer: DecoderLayer, hidden: Array, encoded: Array, dropout: DropoutKeys) -> Array:
            return layer(hidden, visible, layer.cross_attention.remember(encoded), real, dropout)[0]

        hidden = self.decoder.embed(look_up_tokens(self.shared[...], targets, self.config.pad_token_id), dropout)
        for number, layer in enumerate(self.decoder.layers, 1):
            hidden = (jax.checkpoint(apply) if self.remat else apply)(layer, hidden, encoded, dropout.at(number))
        return self._logits(hidden)

    def _decode(
        self,
        encoded: Array,
        context: Context,
        prefix: Array,
        settings: GenerationSettings,
        keys: Array | None,
        count: int = 1,
    ) -> Array:
        config, layers, real = self.config, self.decoder.layers, _real(context, encoded)
        sources = [layer.cross_attention.remember(encoded) for layer in layers]

        def step(caches: list[Memory], tokens: Array, position: Array) -> tuple[Array, list[Memory]]:
            dropout = DropoutKeys(None, position[None])
            visible = (jnp.arange(settings.length - 1) <= position)[None, None]
            hidden, written = self.decoder.embed(self.shared[...][tokens[:, None]], dropout), []
            for layer, source, cache in zip(layers, sources, caches, strict=True):
                hidden, cache = layer(hidden, visible, source, real, dropout, cache)
                written.append(cache)
            return self._logits(hidden)[:, 0], written

        heads, rows = config.decoder_attention_heads, len(encoded) * max(count, settings.num_beams)
        empty = jnp.zeros((rows, heads, settings.length - 1, config.d_model // heads), self.dtype)
        special = SpecialTokens(config.eos_token_id, config.pad_token_id)
        return decode(step, [Memory(empty, empty)] * len(layers), prefix, special, settings, keys, count)

    def _logits(self, hidden: Array) -> Array:
        return vocabulary_logits(hidden, self.shared[...], self.final_logits_bias[...], self.dtype)


def check_target_length(config: LEDConfig, name: str, length: int) -> None:
    if length > (limit := config.max_decoder_position_embeddings):
        raise UsageError(f"{name} is {length:,}, past the decoder's limit of {limit:,} tokens. Lower it.")


def check_generation(config: LEDConfig, settings: GenerationSettings) -> None:
    check_target_length(config, "max_length", settings.length)
    for name in settings.not_followed():
        raise UsageError(
            f"The model's generation settings have {name}={settings.others[name]!r:.60}, which decoding cannot follow. "
            "Take it out of generation_config.json."
        )
    if settings.min_length >= settings.length:
        message = "min_length is %d and max_length is %d, so every output will be cut off. Lower min_length."
        logger.warning(message, settings.min_length, settings.length)
    if settings.do_sample and settings.num_beams > 1:
        raise UsageError(f"Sampling takes one beam, and num_beams is {settings.num_beams}. Pass num_beams=1.")
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if (getattr(settings, name) or 0) >= config.vocab_size:
            raise UsageError(f"{name} ({getattr(settings, name)}) must be below vocab_size ({config.vocab_size}).")


def generate_with_logits(
    model: LEDForConditionalGeneration, batch: Mapping[str, PyTree], settings: GenerationSettings, keys: Array
) -> tuple[Array, Array | None]:
    """What `generate` gives and, if the batch has `labels`, their logits, from one pass of the encoder."""
    ids, context = model._read(batch["input_ids"], None, batch["attention_mask"], None, batch["global_indices"], None)
    quiet = DropoutKeys(None, context.positions)
    encoded, logits = model._encode(ids, context, quiet), None
    if "labels" in batch:
        logits = model._teacher_forced(encoded, context, model._decoder_inputs(None, batch["labels"], len(ids)), quiet)
    return model._decode(encoded, context, model._prefix(None, len(ids)), settings, keys), logits


@functools.partial(cards.jit, static_argnums=(5, 6))
def _generate(
    model: LEDForConditionalGeneration,
    words: Array,
    context: Context,
    prefix: Array,
    keys: Array | None,
    settings: GenerationSettings,
    count: int,
) -> Array:
    encoded = model._encode(words, context, DropoutKeys(None, context.positions))
    return model._decode(encoded, context, prefix, settings, keys, count)


def _real(context: Context, per_token: Array) -> Array:
    mask = context.attention_mask
    return jnp.ones(per_token.shape[:2], bool) if mask is None else mask.astype(bool)
