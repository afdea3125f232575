"""The op as the `attention_fn` of Flax's attention modules."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from longformer_jax.attention.band import Band
from longformer_jax.attention.op import banded_attention
from longformer_jax.errors import UsageError, suggestion

_SET_BY_THE_MODULE = ("query", "key", "value", "mask", "dropout_rate", "dropout_key", "return_lse")


def attention_fn(*, window: int | tuple[int, int], **options: object) -> Callable[..., Array]:
    """Makes `banded_attention` an `attention_fn` for `nnx.MultiHeadAttention` or Linen's.

    A token attends to the keys that are both in its band and allowed by the module's `mask`. A mask becomes a bias
    along the band, which the Mosaic kernels do not take, so for speed set `causal=True` and pass none. With
    `decode=True`, the window ends at the cache's newest token. Dropout is drawn for each row and head, whatever
    `broadcast_dropout` says. What it cannot honour, such as `sow_weights`, is an error.

    Args:
        window: As in `banded_attention`.
        **options: Its other options, such as `dilation`, `causal` and `score_mod`. Dropout is the module's.

    Example:
        >>> import longformer_jax as lf, numpy as np
        >>> from flax import nnx
        >>> attend = lf.attention_fn(window=16, causal=True)
        >>> layer = nnx.MultiHeadAttention(4, 32, attention_fn=attend, decode=False, rngs=nnx.Rngs(0))
        >>> layer(np.ones((1, 100, 32))).shape
        (1, 100, 32)
    """
    known = inspect.signature(banded_attention).parameters.keys() - _SET_BY_THE_MODULE
    for name in options.keys() - known:
        raise UsageError(f"attention_fn has no option {name}. {suggestion(name, known)}")

    # Linen passes only the arguments that are named here.
    def attend(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        broadcast_dropout: bool = True,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = None,
        is_causal: bool = False,
        qk_attn_weights_einsum: object = None,
        attn_weights_value_einsum: object = None,
        **others: object,
    ) -> Array:
        others |= {
            "qk_attn_weights_einsum": qk_attn_weights_einsum,
            "attn_weights_value_einsum": attn_weights_value_einsum,
        }
        for name in (name for name, given in others.items() if given is not None):
            raise UsageError(
                f"Banded attention cannot honour {'sow_weights' if name == 'module' else name}. Leave it out."
            )
        own: dict[str, Any] = options | {"window": window, "causal": bool(is_causal or options.get("causal"))}
        if not deterministic:
            own |= {"dropout_rate": dropout_rate, "dropout_key": dropout_rng}
        dtype, leading = dtype or jnp.result_type(query, key, value), query.shape[:-3]
        query, key, value = (jnp.asarray(x, dtype).reshape(-1, *x.shape[-3:]) for x in (query, key, value))
        if mask is not None or bias is not None:
            pairs = (*leading, query.shape[2], query.shape[1], key.shape[1])
            key, value, own["bias"] = _along_band(query, key, value, _rows(mask, pairs), _rows(bias, pairs), own)
        level = precision and jax.lax.Precision(precision).name.lower()
        with jax.default_matmul_precision(level) if level else contextlib.nullcontext():
            return banded_attention(query, key, value, **own).reshape(*leading, *query.shape[1:])

    return attend


def _rows(array: object, shape: tuple[int, ...]) -> Array | None:
    """As [batch, heads or 1, queries or 1, keys]."""
    if array is None:
        return None
    array = jnp.asarray(array)
    sizes = (1,) * (len(shape) - array.ndim) + array.shape
    if len(sizes) != len(shape) or any(size not in (1, full) for size, full in zip(sizes, shape, strict=True)):
        raise UsageError(f"A mask or bias of shape {array.shape} does not fit [batch, heads, queries, keys] = {shape}.")
    kept = (*sizes[-3:-1], shape[-1])
    return jnp.broadcast_to(array, (*shape[:-3], *kept)).reshape(-1, *kept)


def _along_band(
    query: Array, key: Array, value: Array, mask: Array | None, bias: Array | None, options: dict[str, Any]
) -> tuple[Array, Array, Array]:
    """The keys and values to use, and the dense mask and bias as a bias for each slot. It may change `options`."""
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    band = Band.parse(options["window"], options.get("dilation", 1), options["causal"], heads)
    is_decoding = queries < keys and mask is not None
    refused = ("global_indices", "bias", *(("attention_mask", "segment_ids") if is_decoding else ()))
    for name in (name for name in refused if options.get(name) is not None):
        raise UsageError(f"A module's mask or bias cannot be combined with {name}. Leave one of them out.")
    if is_decoding and queries > 1:
        raise UsageError("With a mask and more keys than queries, their places are unknown. Decode one at a time.")
    rows, places = jnp.arange(batch)[:, None], jnp.arange(keys - queries, keys)[None]
    if mask is not None and is_decoding:  # a cache is filled from its start, up to the query's own token
        places = jnp.where((mask != 0).any(axis=(1, 2)), jnp.arange(keys), 0).max(axis=1, keepdims=True)
        near = jnp.maximum(places + jnp.arange(-min(band.reach, keys - 1), 1), 0)
        key, value = key[rows, near], value[rows, near]
        if (score_mod := options.get("score_mod")) is not None:
            first = jnp.broadcast_to(places[:, 0] + 1 - near.shape[1], (batch,))  # the place of key 0 in the cache
            options["score_mod"] = lambda score, row, head, i, j: score_mod(
                score, row, head, first[row] + i, first[row] + j
            )
    strides = jnp.array(band.dilation if len(set(band.dilation)) > 1 else band.dilation[:1])
    j = places[:, None, :, None] + strides[:, None, None] * jnp.arange(-band.left, band.right + 1)

    def gathered(array: Array) -> Array:
        return jnp.take_along_axis(array, jnp.clip(j, 0, keys - 1), axis=3)

    allowed = (j >= 0) & (True if mask is None else gathered(mask) != 0)
    return key, value, jnp.where(allowed, jnp.float32(0) if bias is None else gathered(bias), -jnp.inf)
