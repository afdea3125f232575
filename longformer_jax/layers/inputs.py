"""Checks a model's inputs. JAX does not raise on a bad index."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from longformer_jax.attention import backends, checks
from longformer_jax.attention.call import has_stray_values
from longformer_jax.attention.checks import PerToken
from longformer_jax.attention.dropout import row_keys
from longformer_jax.devices.sharding import running_count
from longformer_jax.errors import UsageError, whole_number
from longformer_jax.layers.config import EncoderConfig
from longformer_jax.layers.dense import DType, named_dtype
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.layers.plan import Documents, Globals, InputPlan, Reach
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
    documents: Documents | None = None,
    plan: InputPlan | None = None,
) -> Context:
    mask = checks.attention_mask(attention_mask, shape)
    if global_attention_mask is None:
        places = checks.global_indices(global_indices, shape)
    elif global_indices is None:
        places = _global_places(global_attention_mask, attention_mask, max_global_tokens, shape)
    else:
        raise UsageError("Pass global_attention_mask or global_indices, not both.")
    offsets = None if documents is None else documents.offsets(shape[1])
    if position_ids is not None:
        position_ids = indices("position_ids", position_ids, None, "Count positions from 0.", shape)
    positions = jnp.arange(shape[1], dtype=jnp.int32)
    reach, is_dense = _reach(plan or InputPlan(), shape[1], attention_mask, documents)
    segments = checks.segment_ids(segment_ids, shape) if documents is None else documents.owners(shape[1])
    return Context(
        positions,
        mask,
        segments,
        None,
        places,
        offsets if position_ids is None else position_ids,
        reach,
        is_dense,
        offsets,
    )


def _reach(
    plan: InputPlan, length: int, mask: PerToken | None, documents: Documents | None
) -> tuple[Reach, Array | None]:
    """With which tokens get full attention, if only some do or that is not known until the program runs."""
    known = None if mask is None else checks.concrete(mask)
    if documents is not None:
        shortest, longest = documents.lengths.shortest, documents.lengths.longest or length
        sizes = documents.per_token(documents.ends - documents.starts, length)
    elif mask is not None and plan.dense_length:
        real = jnp.asarray(mask) != 0 if known is None else known != 0
        sizes = (length - real.argmax(axis=1) - real[:, ::-1].argmax(axis=1))[:, None]
        shortest, longest = (0, length) if known is None else (int(sizes.min()), int(sizes.max()))
    else:
        shortest = longest = length
    bound = None if documents is None else longest
    if not plan.dense_length or not plan.is_dense(shortest):
        return Reach(bound), None
    return Reach(bound, plan.dense_length), None if plan.is_dense(longest) else jnp.asarray(plan.is_dense(sizes))


def planned_globals(
    config: EncoderConfig,
    input_ids: PerToken | None,
    inputs_embeds: ArrayLike | None,
    attention_mask: PerToken | None,
    named: Globals = "none",
) -> Array:
    """The global tokens of a call that names none. `named` are those of a head, which may read a pair."""
    plan, ids = config.input_plan, None if input_ids is None else token_ids("input_ids", input_ids, config.vocab_size)
    shape = (vectors("inputs_embeds", inputs_embeds, config.word_size) if ids is None else ids).shape[:2]
    mask = checks.attention_mask(attention_mask, (shape[0], shape[1]))
    real: Any = jnp.ones(shape, bool) if mask is None else mask != 0
    if mask is None and ids is not None and plan.special_are_global:
        real = ids != plan.pad_token_id
    may_be_pair = named != "none" and input_ids is not None and plan.sep_token_id is not None
    if may_be_pair and input_ids is not None and (known := checks.concrete(input_ids)) is not None:
        may_be_pair = bool((known == plan.sep_token_id).sum(axis=1).max() > 1)
    return plan.global_indices(ids, real, named, may_be_pair)


def first_real(attention_mask: PerToken | None) -> Array:
    """Each row's first position that is not padding, as [batch, 1]."""
    return (jnp.asarray(attention_mask) != 0).argmax(axis=1, keepdims=True).astype(jnp.int32)


def has_begun(attention_mask: Array) -> Array:
    """False at the padding on the left."""
    return running_count(attention_mask != 0) > 0


def first_states(hidden: Array, texts: PerToken | Documents | None) -> Array:
    """Those of each text's first token, as [batch, texts in a row, hidden]. `texts` is a mask, or packed documents."""
    if texts is None:
        return hidden[:, :1]
    if isinstance(texts, Documents):
        return weighted_sums(hidden, jnp.arange(hidden.shape[1]) == texts.starts[..., None])
    # A sum, unlike a gather, suits a split sequence.
    return hidden.sum(axis=1, keepdims=True, where=(jnp.arange(hidden.shape[1]) == first_real(texts))[..., None])


def weighted_sums(hidden: Float[Array, "batch length hidden"], weights: Array) -> Float[Array, "batch texts hidden"]:
    """`weights` is [batch, texts, length]."""
    return jnp.einsum("btl,blh->bth", weights.astype(hidden.dtype), hidden, precision="highest")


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
