"""Launches a kernel over (tile, head, row), and moves tiles in and out of global memory.

The hardware does not check bounds, so every tile access goes through `load` or `store`, which mask it by the
reference's own shape. That also covers lengths that are no multiple of a tile, and head sizes that are no power of 2.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from longformer_jax.attention.backends.triton.tiling import padded_size
from longformer_jax.attention.backends.triton.walk import iota
from longformer_jax.attention.call import Operands, Settings, Tokens
from longformer_jax.attention.tiles import Tiling, divide

Ref = Any  # Pallas has no public type for a kernel's references


class View(NamedTuple):
    """An array, and the part of it that belongs to one program's row and head."""

    array: Array | jax.ShapeDtypeStruct
    spec: pl.BlockSpec


def view(array: Array | jax.ShapeDtypeStruct | None, *, head_axis: int | None, group: int = 1) -> View | None:
    """Selects the program's row on axis 0 and its head on `head_axis`. An axis of size 1 is shared by all."""
    if array is None:
        return None
    shape = array.shape

    def select(_: Array, head: Array, row: Array) -> tuple[Array, ...]:
        chosen = {0: row, head_axis: divide(head, group) if group > 1 else head}
        return tuple(chosen[axis] if axis in chosen and size > 1 else jnp.int32(0) for axis, size in enumerate(shape))

    return View(
        array, pl.BlockSpec(tuple(None if axis in (0, head_axis) else n for axis, n in enumerate(shape)), select)
    )


def input_views(operands: Operands, tokens: Tokens) -> dict[str, View | None]:
    offset = None if tokens.dropout_seeds is None else tokens.position_offset.reshape(1, 1)
    terms = {
        f"{kind} {number}": view(term.swapaxes(1, 2), head_axis=1)
        for kind, own in tokens.terms._asdict().items()
        for number, term in enumerate(own)
    }
    return terms | {
        "query": view(operands.query, head_axis=2),
        "key": view(operands.key, head_axis=2, group=operands.group),
        "value": view(operands.value, head_axis=2, group=operands.group),
        "bias": view(operands.bias, head_axis=1),
        "segments": view(tokens.segments, head_axis=None),
        "band_segments": view(tokens.band_segments, head_axis=None),
        "global_indices": view(tokens.global_indices, head_axis=None),
        "key_places": view(tokens.key_places, head_axis=None),
        "dropout_seeds": view(tokens.dropout_seeds, head_axis=1),
        "position_offset": view(offset, head_axis=None),
    }


def launch(
    kernel: Callable[[dict[str, Ref]], None],
    inputs: dict[str, View | None],
    outputs: dict[str, View | None],
    *,
    name: str,
    tiles: int,
    tiling: Tiling,
    settings: Settings,
) -> dict[str, Array]:
    """Runs `kernel` on the references by name."""
    ins = {label: item for label, item in inputs.items() if item is not None}
    outs = {label: item for label, item in outputs.items() if item is not None}

    def body(*refs: Ref) -> None:
        kernel(dict(zip([*ins, *outs], refs, strict=True)))

    batch, _, heads, _ = ins["query"].array.shape
    results = pl.pallas_call(
        body,
        name=name,
        grid=(tiles, heads, batch),
        in_specs=[item.spec for item in ins.values()],
        out_specs=[item.spec for item in outs.values()],
        out_shape=[jax.ShapeDtypeStruct(item.array.shape, item.array.dtype) for item in outs.values()],
        compiler_params=pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=settings.interpret,
    )(*(item.array for item in ins.values()))
    return dict(zip(outs, results, strict=True))


def load(ref: Ref, *indices: Array, outside: float = 0) -> Array:
    return pltriton.load(ref.at[indices], mask=_in_bounds(ref, indices), other=jnp.asarray(outside, ref.dtype))


def store(ref: Ref, values: Array, *indices: Array) -> None:
    """Triton stores 16 bytes at a time only if the last index is a plain range."""
    pltriton.store(ref.at[indices], values.astype(ref.dtype), mask=_in_bounds(ref, indices))


def load_rows(ref: Ref, rows: Array) -> Array:
    return load(ref, rows[:, None], iota(padded_size(ref.shape[1]))[None, :])


def store_rows(ref: Ref, values: Array, rows: Array) -> None:
    store(ref, values, rows[:, None], iota(padded_size(ref.shape[1]))[None, :])


def _in_bounds(ref: Ref, indices: tuple[Array, ...]) -> Array:
    inside = [(index >= 0) & (index < size) for index, size in zip(indices, ref.shape, strict=True)]
    return functools.reduce(operator.and_, inside)
