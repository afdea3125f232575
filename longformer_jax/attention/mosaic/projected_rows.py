"""The global queries' rows as an op of their own, for models that give those rows their own keys and values."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from longformer_jax.attention.call import Settings, Tokens
from longformer_jax.attention.mosaic import layout
from longformer_jax.attention.mosaic.backward import global_rows_backward
from longformer_jax.attention.mosaic.forward import global_rows


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend_rows(settings: Settings, rows: Array, key: Array, value: Array, tokens: Tokens) -> Array:
    """`rows` has a query for each of `tokens.global_indices`."""
    return _forward(settings, rows, key, value, tokens)[0]


def _forward(settings: Settings, rows: Array, key: Array, value: Array, tokens: Tokens) -> tuple[Array, Any]:
    out, shift = global_rows(settings, tokens, _side(settings, tokens, [rows]), key, value)
    out = out[:, : rows.shape[1]].astype(rows.dtype)
    return out, (rows, key, value, tokens, out, shift)


def _backward(settings: Settings, saved: Any, d_out: Array) -> tuple[Array, Array, Array, None]:
    rows, key, value, tokens, out, shift = saved
    queries = layout.with_vectors(_side(settings, tokens, [rows, d_out, out]), shift=shift.swapaxes(1, 2)[:, :, None])
    d_rows, d_key, d_value = global_rows_backward(settings, tokens, queries, key, value)
    return d_rows[:, : rows.shape[1]].astype(rows.dtype), d_key, d_value, None


def _side(settings: Settings, tokens: Tokens, matrices: list[Array]) -> layout.Side:
    spare = layout.count_steps(matrices[0].shape[1], 1) - matrices[0].shape[1]
    side = layout.global_queries(settings, tokens._replace(global_queries=tokens.global_indices), [])
    return side._replace(matrices=[jnp.pad(x, ((0, 0), (0, spare), (0, 0), (0, 0))) for x in matrices])


attend_rows.defvjp(_forward, _backward)
