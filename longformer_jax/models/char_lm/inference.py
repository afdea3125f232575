"""Scores and samples text with a character LM."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array
from tqdm.auto import tqdm

from longformer_jax.devices import cards
from longformer_jax.errors import UsageError
from longformer_jax.models.char_lm.model import Cache, CharLM

# Every text is read as if it followed a space, so that its first byte is scored too. enwik8 and text8 both have it.
_START = b" "
_STREAM_CHUNK = 2048
_SAMPLE_CHUNK = 32


def streaming_bits(model: CharLM, text: np.ndarray) -> np.ndarray:
    """Each byte's cost in bits, as one pass over the whole text would give it, in constant device memory."""
    inputs = _inputs(model, text)
    chunk = min(_STREAM_CHUNK, len(text))
    bits = np.empty(len(text), np.float32)
    cache = model.init_cache()
    for start in _progress(range(0, len(text), chunk), "Streaming"):
        part = slice(start, start + chunk)
        chunk_bits, cache = _bits(model, _padded(inputs[part], chunk), _padded(text[part], chunk), cache)
        bits[part] = np.asarray(chunk_bits)[: len(text) - start]
    return bits


def overlapping_bits(model: CharLM, text: np.ndarray, length: int, stride: int) -> np.ndarray:
    """Each byte's cost under the paper's protocol: sequences of `length`, of which the last `stride` are scored.

    The first sequence is scored whole, and the last ends where the text does.
    """
    inputs = _inputs(model, text)
    # Context beyond the receptive field cannot change a score, so leaving it out is exact.
    length = min(length, len(text), stride + sum(band.reach for band in model.config.bands))
    bits = np.empty(len(text), np.float32)
    scored = 0
    for stop in _progress(range(length, len(text) + stride, stride), "Overlapping sequences"):
        stop = min(stop, len(text))
        part = slice(stop - length, stop)
        bits[scored:stop] = np.asarray(_bits(model, inputs[part], text[part], None)[0])[scored - stop :]
        scored = stop
    return bits


def bits_per_character(bits: np.ndarray) -> float:
    if not np.isfinite(bits).all():
        raise FloatingPointError(f"The model gives NaN or infinity at byte {np.isfinite(bits).argmin():,} of the text.")
    return float(bits.mean(dtype=np.float64))


def sample(
    model: CharLM, prompt: bytes, length: int, *, temperature: float, top_k: int | None, seed: int
) -> Iterator[bytes]:
    """Continues `prompt`, a few bytes at a time. Temperature 0 takes the likeliest byte."""
    context = np.frombuffer(_START + prompt, np.uint8)
    _check_vocabulary(model, context)
    cache = model.init_cache()
    for start in range(0, len(context) - 1, _STREAM_CHUNK):
        part = context[:-1][start : start + _STREAM_CHUNK]
        _, cache = _bits(model, part, part, cache)
    state = (jnp.int32(context[-1]), cache)
    for start in range(0, length, _SAMPLE_CHUNK):
        state, drawn = _draw(model, state, jax.random.fold_in(jax.random.key(seed), start), temperature, top_k)
        if (np.asarray(drawn) < 0).any():
            raise FloatingPointError("The model gives NaN, so nothing can be drawn from it.")
        yield np.asarray(drawn, np.uint8)[: length - start].tobytes()


@functools.partial(cards.jit, donate_argnames="cache")
def _bits(model: CharLM, inputs: Array, targets: Array, cache: Cache | None) -> tuple[Array, Cache | None]:
    logits, cache = model(inputs[None], cache=cache)
    return optax.softmax_cross_entropy_with_integer_labels(logits[0], targets.astype(jnp.int32)) / math.log(2), cache


@functools.partial(cards.jit, static_argnames=("temperature", "top_k"), donate_argnames="state")
def _draw(
    model: CharLM, state: tuple[Array, Cache], key: Array, temperature: float, top_k: int | None
) -> tuple[tuple[Array, Cache], Array]:
    def draw_one(state: tuple[Array, Cache], key: Array) -> tuple[tuple[Array, Cache], Array]:
        logits, cache = model(state[0][None, None], cache=state[1])
        assert cache is not None
        logits = logits[0, 0, :256]
        best, candidates = lax.top_k(logits, 1 if temperature == 0 else min(top_k or len(logits), len(logits)))
        token = candidates[jax.random.categorical(key, (best - best[0]) / (temperature or 1))]
        return (token, cache), jnp.where(jnp.isnan(logits).any(), -1, token)

    return lax.scan(draw_one, state, jax.random.split(key, _SAMPLE_CHUNK))


def _inputs(model: CharLM, text: np.ndarray) -> np.ndarray:
    inputs = np.concatenate([np.frombuffer(_START, np.uint8), text])
    _check_vocabulary(model, inputs)
    return inputs[:-1]


def _check_vocabulary(model: CharLM, text: np.ndarray) -> None:
    if (highest := int(text.max())) >= model.config.vocab_size:
        raise UsageError(f"The text holds byte {highest}, but the model's vocab_size is {model.config.vocab_size}.")


def _padded(part: np.ndarray, size: int) -> np.ndarray:
    return np.pad(part, (0, size - len(part)))


def _progress(starts: range, description: str) -> Iterator[int]:
    return iter(tqdm(starts, desc=description, unit=" sequences", delay=5, leave=False, disable=None))
