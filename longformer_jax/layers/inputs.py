"""Checks a model's inputs. JAX does not raise on a bad index."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from longformer_jax.attention import backends, checks
from longformer_jax.attention.call import has_stray_values
from longformer_jax.attention.checks import PerToken
from longformer_jax.attention.dropout import row_keys
from longformer_jax.devices.sharding import running_count
from longformer_jax.errors import UsageError, whole_number
from longformer_jax.layers.config import MOST_GLOBAL_TEXT_TOKENS, EncoderConfig
from longformer_jax.layers.dense import DType, named_dtype
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.layers.self_attention import Context


def compute_dtype(dtype: DType, implementation: str | None) -> np.dtype:
    """Checks the options that every model takes."""
    backends.check_name(implementation)
    return named_dtype("dtype", dtype, checks.DTYPES)


def indices(name: str, array: Any, size: int | None, cure: str, shape: tuple[int, ...] | None = None) -> Array:
    """Integers of shape [batch, length], from 0 to below `size`. With `shape`, one row may stand for all."""
    try:
        values = checks.concrete(array)
        ids = jnp.asarray(array if values is None else values)
    except (ValueError, TypeError):
        raise UsageError(f"{name} must be rows of integers, all of one length. Tokenize and pad first.") from None
    if ids.ndim != 2 or ids.size == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UsageError(f"{name} must be integers of shape [batch, length], not {ids.dtype} of shape {ids.shape}.")
    if shape is not None and ids.shape not in (shape, (1, shape[1])):
        raise UsageError(f"{name} must have shape [batch, length] = {shape}, not {ids.shape}.")
    size = 2**31 if size is None else size
    if values is not None and (stray := values[(values < 0) | (values >= size)]).size:
        raise UsageError(f"{name} holds {stray[0]}, but ids run from 0 to {size - 1}. {cure}")
    return ids.astype(jnp.int32)


def token_ids(name: str, array: Any, vocab_size: int) -> Array:
    return indices(name, array, vocab_size, "Use the model's own tokenizer, or call resize_token_embeddings.")


def check_length(length: int, limit: int | None) -> None:
    if limit is not None and length > limit:
        raise UsageError(
            f"The input has {length:,} tokens, and the model takes {limit:,}. "
            "Cut it, or extend the model with convert_roberta.py --max_length."
        )


def vectors(name: str, array: Any, size: int) -> Array:
    array = jnp.asarray(array)
    if array.ndim != 3 or array.shape[2] != size or not array.size or not jnp.issubdtype(array.dtype, jnp.floating):
        raise UsageError(
            f"{name} must be floats of shape [batch, length, {size}], not {array.dtype} of shape {array.shape}."
        )
    return array


def encoder_context(
    shape: tuple[int, int],
    *,
    attention_mask: PerToken | None = None,
    segment_ids: PerToken | None = None,
    position_ids: PerToken | None = None,
    global_attention_mask: PerToken | None = None,
    global_indices: PerToken | None = None,
    max_global_tokens: int | None = None,
) -> Context:
    mask = checks.attention_mask(attention_mask, shape)
    if global_attention_mask is None:
        places = checks.global_indices(global_indices, shape)
    elif global_indices is None:
        places = _global_places(global_attention_mask, attention_mask, max_global_tokens, shape)
    else:
        raise UsageError("Pass global_attention_mask or global_indices, not both.")
    if position_ids is not None:
        position_ids = indices("position_ids", position_ids, None, "Count positions from 0.", shape)
    positions = jnp.arange(shape[1], dtype=jnp.int32)
    return Context(positions, mask, checks.segment_ids(segment_ids, shape), None, places, position_ids)


def special_indices(
    config: EncoderConfig,
    input_ids: PerToken | None,
    inputs_embeds: ArrayLike | None,
    attention_mask: PerToken | None,
    with_shorter_text: bool = False,
) -> Array:
    """The global tokens that `global_tokens="special"` stands for: each row's ends, and what separates a pair."""
    ids = None if input_ids is None else token_ids("input_ids", input_ids, config.vocab_size)
    shape = (vectors("inputs_embeds", inputs_embeds, config.word_size) if ids is None else ids).shape[:2]
    mask, places = checks.attention_mask(attention_mask, (shape[0], shape[1])), jnp.arange(shape[1])
    real = jnp.ones(shape, bool) if mask is None else mask != 0
    if mask is None and ids is not None:
        real = ids != config.pad_token_id

    def first(marks: Array) -> Array:
        return jnp.where(marks, places, shape[1]).min(axis=1, keepdims=True)

    start, end = first(real), jnp.where(real, places, -1).max(axis=1, keepdims=True)
    parts = [start, end]
    if input_ids is not None and ids is not None and config.sep_token_id is not None:
        separates, known = real & (ids == config.sep_token_id), checks.concrete(input_ids)
        middle = first(separates)
        another = jnp.where(separates & (places == middle + 1), places, -1).max(axis=1, keepdims=True)  # RoBERTa's
        parts, second = [*parts, middle, another], jnp.maximum(middle, another) + 1
        may_be_pair = known is None or (known == config.sep_token_id).sum(axis=1).max() > 1
        if with_shorter_text and may_be_pair:
            sizes, steps = (middle - start - 1, end - second), jnp.arange(MOST_GLOBAL_TEXT_TOKENS)
            text = jnp.where(sizes[0] <= sizes[1], start + 1, second) + steps
            parts.append(jnp.where(steps < jnp.minimum(*sizes), text, -1))
    indices = jnp.concatenate(parts, axis=1)
    return jnp.where(indices < shape[1], indices, -1).astype(jnp.int32)


def first_real(attention_mask: PerToken | None) -> Array:
    """Each row's first position that is not padding, as [batch, 1]."""
    return (jnp.asarray(attention_mask) != 0).argmax(axis=1, keepdims=True).astype(jnp.int32)


def first_states(hidden: Array, attention_mask: PerToken | None) -> Array:
    """Those of each row's first real token, as [batch, 1, hidden]. A sum, unlike a gather, suits a split sequence."""
    if attention_mask is None:
        return hidden[:, :1]
    is_first = jnp.arange(hidden.shape[1]) == first_real(attention_mask)
    return hidden.sum(axis=1, keepdims=True, where=is_first[..., None])


def dropout_keys(dropout_key: Array | None, batch: int, positions: Array) -> DropoutKeys:
    return DropoutKeys(None if dropout_key is None else row_keys(dropout_key, batch), positions)


def _global_places(
    global_mask: PerToken, attention_mask: PerToken | None, global_count: int | None, shape: tuple[int, int]
) -> Array | None:
    marks = checks.global_attention_mask(global_mask, shape)
    is_global = marks != 0
    if attention_mask is not None:
        is_global &= jnp.asarray(attention_mask) != 0
    if global_count is not None:
        global_count = whole_number("max_global_tokens", global_count, 1)

    known = checks.concrete(global_mask)
    real = True if attention_mask is None else checks.concrete(attention_mask)
    if known is not None:
        counts = np.logical_and(known, True if real is None else real).sum(axis=1)
        if global_count is None:
            global_count = int(counts.max())
        elif real is not None and counts.max() > global_count:
            raise UsageError(
                f"Row {counts.argmax()} has {counts.max()} global tokens, "
                f"and max_global_tokens is {global_count}. Raise it."
            )
    elif global_count is None:
        raise UsageError(
            "Under jit the number of global tokens must be known. Pass max_global_tokens, or global_indices."
        )
    if not global_count:
        return None
    numbers = jnp.where(is_global, running_count(is_global) - 1, global_count)
    places = jax.vmap(lambda own: jnp.full(global_count, -1).at[own].add(1 + jnp.arange(shape[1]), mode="drop"))(
        numbers
    )
    # An index out of range makes the row NaN.
    is_bad = (is_global.sum(axis=1) > global_count) | has_stray_values(marks)
    return jnp.where(is_bad[:, None], shape[1], places).astype(jnp.int32)
