"""LED: BART with Longformer's attention in its encoder."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from longformer_jax.attention import compiler
from longformer_jax.attention.dropout import row_keys
from longformer_jax.attention.sharding import gathered
from longformer_jax.errors import UsageError
from longformer_jax.models import inputs
from longformer_jax.models.decoder_layer import DecoderLayer, Memory
from longformer_jax.models.decoding import SpecialTokens, decode
from longformer_jax.models.dropout import Noise
from longformer_jax.models.embeddings import look_up_tokens, new_table
from longformer_jax.models.encoder_layer import EncoderLayer, layer_norm, run_layers
from longformer_jax.models.generation_settings import GenerationSettings
from longformer_jax.models.inputs import PerToken
from longformer_jax.models.led_config import LEDConfig
from longformer_jax.models.linear import vocabulary_logits
from longformer_jax.models.loading import checked_arrays
from longformer_jax.models.pretrained import Pretrained
from longformer_jax.models.self_attention import Context
from longformer_jax.weights import led_names

logger = logging.getLogger(__name__)

UNSCORED = -100  # in labels, as in transformers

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

    def embed(self, words: Array, noise: Noise) -> Array:
        """Unlike Longformer's, LED's positions count padding too."""
        return noise.at(0).drop(self.norm(words + gathered(self.position[...])[noise.positions]), self.dropout_rate)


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
    NAMES: ClassVar[Any] = led_names

    def __init__(
        self,
        config: LEDConfig,
        *,
        rngs: nnx.Rngs,
        dtype: Any = None,
        implementation: str | None = None,
        remat: bool = False,
        residual_dtype: Any = None,
    ) -> None:
        dtype, encoder = inputs.compute_dtype(dtype, implementation), config.encoder
        self.config, self.dtype, self.remat = config, dtype, remat
        self.shared = new_table(encoder, config.vocab_size, rngs)
        options: dict[str, Any] = {
            "dtype": dtype,
            "implementation": implementation,
            "activation_dropout": config.activation_dropout,
        }
        layer: Any = functools.partial(EncoderLayer, encoder, rngs=rngs, residual_dtype=residual_dtype, **options)
        self.encoder = Stack(config, config.max_length, [layer(n) for n in range(config.encoder_layers)], rngs)
        layers = [DecoderLayer(config, dtype, rngs) for _ in range(config.decoder_layers)]
        self.decoder = Stack(config, config.max_decoder_position_embeddings, layers, rngs)
        self.final_logits_bias = nnx.Param(jnp.zeros(config.vocab_size, jnp.float32))

    def __call__(
        self,
        input_ids: PerToken,
        *,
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
            input_ids: `[batch, length]`. This and the next four are as in `LongformerModel`, but if you name no
                global token, the first real one is global.
            decoder_input_ids: `[batch, target length]`, from the start token on, and padded on the right.
            labels: In place of those, the tokens to predict, as the tokenizer gives them. -100 may pad them.
            dropout_key: One PRNG key, or one per row. Without it there is no dropout.
        """
        ids, context = self._read(input_ids, attention_mask, global_attention_mask, global_indices, max_global_tokens)
        noise = inputs.noise(dropout_key, len(ids), context.positions)
        targets = self._decoder_inputs(decoder_input_ids, labels, len(ids))
        encoded = self._encode(ids, context, noise.at(_ENCODER))
        return LEDOutput(self._teach(encoded, context, targets, noise.at(_DECODER)), encoded)

    def generate(
        self,
        input_ids: PerToken,
        *,
        attention_mask: PerToken | None = None,
        global_attention_mask: PerToken | None = None,
        global_indices: PerToken | None = None,
        max_global_tokens: int | None = None,
        key: Array | None = None,
        **settings: Any,
    ) -> Array:
        """Decodes `[batch, max_length]` ids: the start token, the output, and padding.

        Each shape and each choice of settings is compiled once. A row for which the model gives NaN is all -1.

        Args:
            input_ids: This and the next four are as in a call.
            key: For sampling: one PRNG key, or one per row.
            **settings: In place of `config.generation`, by transformers' names: `max_length` or `max_new_tokens`,
                `min_length` or `min_new_tokens`, `num_beams`, `length_penalty`, `early_stopping`,
                `no_repeat_ngram_size`, `repetition_penalty`, `forced_bos_token_id`, `forced_eos_token_id`,
                `do_sample`, `temperature`, `top_k` and `top_p`.
        """
        chosen = self.config.generation.changed(settings)
        check_generation(self.config, chosen)
        ids, context = self._read(input_ids, attention_mask, global_attention_mask, global_indices, max_global_tokens)
        if chosen.do_sample and key is None:
            raise UsageError("Sampling needs a key. Pass key=jax.random.key(0), or do_sample=False.")
        return _generate(self, ids, context, row_keys(key, len(ids), "key") if chosen.do_sample else None, chosen)

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Writes config.json, generation_config.json and model.safetensors, as transformers lays them out."""
        led_names.write_folder(Path(path).expanduser(), self.stored_config(), led_names.to_stored(checked_arrays(self)))

    def _read(
        self, input_ids: Any, mask: Any, global_mask: Any, places: Any, slots: int | None
    ) -> tuple[Array, Context]:
        ids = inputs.token_ids("input_ids", input_ids, self.config.vocab_size)
        inputs.check_length(ids.shape[1], self.config.max_length)
        given = {"global_attention_mask": global_mask, "global_indices": places, "max_global_tokens": slots}
        context = inputs.encoder_context((ids.shape[0], ids.shape[1]), attention_mask=mask, **given)
        if global_mask is None and places is None:
            context = context._replace(
                global_indices=_real(context, ids).argmax(axis=1, keepdims=True).astype(jnp.int32)
            )
        return ids, context

    def _decoder_inputs(self, decoder_input_ids: Any, labels: Any, batch: int) -> Array:
        config = self.config
        if (decoder_input_ids is None) == (labels is None):
            raise UsageError("Pass either decoder_input_ids or labels. To have the model write, call generate.")
        if labels is None:
            ids = inputs.token_ids("decoder_input_ids", decoder_input_ids, config.vocab_size)
        else:
            padded = jax.tree.map(lambda x: x + (x == UNSCORED) * (config.pad_token_id - UNSCORED), labels)
            ids = inputs.token_ids("labels", padded, config.vocab_size)
            ids = jnp.roll(ids, 1, axis=1).at[:, 0].set(config.decoder_start_token_id)
        if len(ids) != batch:
            raise UsageError(f"The targets have {len(ids)} rows and input_ids has {batch}. Give one for each.")
        check_target_length(config, "The target's length", ids.shape[1])
        return ids

    def _encode(self, ids: Array, context: Context, noise: Noise) -> Array:
        hidden = self.encoder.embed(look_up_tokens(self.shared[...], ids, self.config.pad_token_id), noise)
        return run_layers(self.encoder.layers, hidden, context, noise, self.remat)[-1]

    def _teach(self, encoded: Array, context: Context, targets: Array, noise: Noise) -> Array:
        """The logits after each of `targets`, all at once."""
        noise = noise._replace(positions=jnp.arange(targets.shape[1], dtype=jnp.int32))
        visible, real = jnp.tri(targets.shape[1], dtype=bool)[None], _real(context, encoded)

        def apply(layer: DecoderLayer, hidden: Array, encoded: Array, noise: Noise) -> Array:
            return layer(hidden, visible, layer.cross_attention.remember(encoded), real, noise)[0]

        hidden = self.decoder.embed(look_up_tokens(self.shared[...], targets, self.config.pad_token_id), noise)
        for number, layer in enumerate(self.decoder.layers, 1):
            hidden = (jax.checkpoint(apply) if self.remat else apply)(layer, hidden, encoded, noise.at(number))
        return self._logits(hidden)

    def _write(self, encoded: Array, context: Context, settings: GenerationSettings, keys: Array | None) -> Array:
        config, layers, real = self.config, self.decoder.layers, _real(context, encoded)
        sources = [layer.cross_attention.remember(encoded) for layer in layers]

        def step(caches: list[Memory], tokens: Array, position: Array) -> tuple[Array, list[Memory]]:
            noise, visible = Noise(None, position[None]), (jnp.arange(settings.length - 1) <= position)[None, None]
            hidden, written = self.decoder.embed(self.shared[...][tokens[:, None]], noise), []
            for layer, source, cache in zip(layers, sources, caches, strict=True):
                hidden, cache = layer(hidden, visible, source, real, noise, cache)
                written.append(cache)
            return self._logits(hidden)[:, 0], written

        heads, rows = config.decoder_attention_heads, len(encoded) * settings.num_beams
        empty = jnp.zeros((rows, heads, settings.length - 1, config.d_model // heads), self.dtype)
        special = SpecialTokens(config.decoder_start_token_id, config.eos_token_id, config.pad_token_id)
        return decode(step, [Memory(empty, empty)] * len(layers), len(encoded), special, settings, keys)

    def _logits(self, hidden: Array) -> Array:
        return vocabulary_logits(hidden, self.shared[...], self.final_logits_bias[...], self.dtype)


def check_target_length(config: LEDConfig, name: str, length: int) -> None:
    if length > (limit := config.max_decoder_position_embeddings):
        raise UsageError(f"{name} is {length:,}, past the decoder's limit of {limit:,} tokens. Lower it.")


def check_generation(config: LEDConfig, settings: GenerationSettings) -> None:
    check_target_length(config, "max_length", settings.length)
    if settings.min_length >= settings.length:
        message = "min_length is %d and max_length is %d, so every output will be cut off. Lower min_length."
        logger.warning(message, settings.min_length, settings.length)
    if settings.do_sample and settings.num_beams > 1:
        raise UsageError(f"Sampling takes one beam, and num_beams is {settings.num_beams}. Pass num_beams=1.")
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if (getattr(settings, name) or 0) >= config.vocab_size:
            raise UsageError(f"{name} ({getattr(settings, name)}) must be below vocab_size ({config.vocab_size}).")


def write_and_teach(
    model: LEDForConditionalGeneration, batch: Mapping[str, Any], settings: GenerationSettings, keys: Array
) -> tuple[Array, Array | None]:
    """What `generate` gives and, if the batch has `labels`, their logits, from one pass of the encoder."""
    ids, context = model._read(batch["input_ids"], batch["attention_mask"], None, batch["global_indices"], None)
    quiet = Noise(None, context.positions)
    encoded, logits = model._encode(ids, context, quiet), None
    if "labels" in batch:
        logits = model._teach(encoded, context, model._decoder_inputs(None, batch["labels"], len(ids)), quiet)
    return model._write(encoded, context, settings, keys), logits


@functools.partial(compiler.jit, static_argnums=4)
def _generate(
    model: LEDForConditionalGeneration, ids: Array, context: Context, keys: Array | None, settings: GenerationSettings
) -> Array:
    return model._write(model._encode(ids, context, Noise(None, context.positions)), context, settings, keys)


def _real(context: Context, per_token: Array) -> Array:
    mask = context.attention_mask
    return jnp.ones(per_token.shape[:2], bool) if mask is None else mask.astype(bool)
