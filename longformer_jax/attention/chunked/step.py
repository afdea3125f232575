"""One loop step: where its queries and keys lie in the whole arrays, and which pairs count.

Steps gather from and scatter to the caller's own layout, so nothing is padded, transposed or regrouped as a whole.
Tiles have the axes [rows, heads, blocks, ...]; a block's keys are its window, then the global keys.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.call import HIDDEN, PADDING, Operands, Settings, Tokens
from longformer_jax.attention.chunked.plan import Plan
from longformer_jax.attention.dropout import pair_mask


class Step:
    def __init__(self, index: Array | int, plan: Plan, settings: Settings, operands: Operands, tokens: Tokens) -> None:
        self.plan, self.settings, self.tokens = plan, settings, tokens
        self.queries, self.keys = operands.query.shape[1], operands.key.shape[1]
        rows, heads, blocks = plan.step_shape
        row_group, head_group, residue, run = jnp.unravel_index(index, plan.grid)

        self.rows = (row_group * rows + jnp.arange(rows)).reshape(-1, 1, 1, 1)
        self.heads = jnp.array(plan.heads).reshape(-1, heads)[head_group].reshape(1, -1, 1, 1)
        block_starts = ((run * blocks + jnp.arange(blocks)) * plan.block).reshape(1, 1, -1, 1)
        self.i = residue + plan.dilation * (block_starts + jnp.arange(plan.block))
        self.window = (
            settings.query_start + residue + plan.dilation * (block_starts - plan.lead + jnp.arange(plan.window))
        )
        self.j = self.window
        self.global_j = None
        if tokens.global_indices is not None:
            self.global_j = tokens.global_indices[self.rows[..., 0]]
            self.j = self._side_by_side(self.window, self.global_j)

    def read(self, array: Array, positions: Array) -> Array:
        """Reads [batch, length, heads, head_dim]. A position outside it gives some other token, to be masked."""
        return _gather(array, self.rows, positions, self.heads)

    def read_statistic(self, array: Array, outside: float) -> Array:
        return jnp.where(self.i < self.queries, _gather(array, self.rows, self.heads, self.i), outside)[..., None]

    def write_queries(self, array: Array, tile: Array) -> Array:
        return array.at[self.rows, self.i, self.heads].set(tile.astype(array.dtype), mode="drop", unique_indices=True)

    def write_statistic(self, array: Array, tile: Array) -> Array:
        return array.at[self.rows, self.heads, self.i].set(tile[..., 0], mode="drop", unique_indices=True)

    def add_to_keys(self, array: Array, tile: Array) -> Array:
        """Overlaps are summed first: a scatter to distinct places needs no atomics, so it is deterministic."""
        span = _overlap_add(tile[..., : self.plan.window, :], self.plan.block)
        positions = self.window[:, :, :1, :1] + self.plan.dilation * jnp.arange(span.shape[3])
        array = _scatter_add(array, span, self.rows, positions, self.heads)
        if self.global_j is not None:
            positions = jnp.where(self.global_j < 0, -1 - jnp.arange(self.global_j.shape[3]), self.global_j)
            global_part = tile[..., self.plan.window :, :].sum(2, keepdims=True)
            array = _scatter_add(array, global_part, self.rows, positions, self.heads)
        return array

    def read_bias(self, bias: Array) -> Array:
        return self._skew(_gather(bias, *self._bias_indices(bias)).astype(jnp.float32))

    def add_to_bias(self, d_bias: Array, d_scores: Array) -> Array:
        indices = self._bias_indices(d_bias)
        banded = jax.ShapeDtypeStruct(
            (*jnp.broadcast_shapes(*(x.shape for x in indices)), d_bias.shape[3]), jnp.float32
        )
        unskew = jax.linear_transpose(lambda rows: jnp.broadcast_to(self._skew(rows), d_scores.shape), banded)
        return _scatter_add(d_bias, *unskew(d_scores), *indices)

    def masks(self) -> list[Array]:
        """Terms of 0 or -inf for the scores. They are kept apart because each is far smaller than their sum."""
        plan, band, tokens = self.plan, self.settings.band, self.tokens
        column = jnp.arange(self.j.shape[3])
        slot = column - plan.lead - jnp.arange(plan.block)[:, None]
        in_band = ((-band.left <= slot) & (slot <= band.right)) | (column >= plan.window)

        visible = ((self.j >= 0) & (self.j < self.keys))[..., None, :]
        if tokens.band_segments is not None and tokens.segments is not None:
            segments = _gather(tokens.band_segments, self.rows, self.window)
            if self.global_j is not None:
                segments = self._side_by_side(segments, _gather(tokens.segments, self.rows, self.global_j))
            if self.settings.packed:
                visible &= self._query_segments(tokens.segments) == segments[..., None, :]
            else:
                visible &= segments[..., None, :] != HIDDEN
        if band.causal and self.global_j is not None:
            visible &= self.j[..., None, :] <= self.settings.query_start + self.i[..., None]
        return [jnp.where(mask, jnp.float32(0), -jnp.inf) for mask in (in_band, visible)]

    def is_padding(self) -> Array | bool:
        return self.tokens.segments is not None and self._query_segments(self.tokens.segments) == PADDING

    def kept_pairs(self) -> Array | None:
        if self.tokens.dropout_seeds is None:
            return None
        seeds = self.tokens.dropout_seeds[self.rows[..., 0, 0], self.heads[..., 0, 0]]
        i, j = self.settings.query_start + self.i[..., None], self.j[..., None, :]
        return pair_mask(seeds, self.tokens.position_offset, i, j, self.settings.dropout_rate)

    def _query_segments(self, segments: Array) -> Array:
        return _gather(segments, self.rows, self.settings.query_start + self.i)[..., None]

    def _side_by_side(self, window_part: Array, global_part: Array) -> Array:
        rows, _, blocks = self.plan.step_shape
        return jnp.concatenate(
            [jnp.broadcast_to(x, (rows, 1, blocks, x.shape[3])) for x in (window_part, global_part)], 3
        )

    def _bias_indices(self, bias: Array) -> list[Array]:
        shared = jnp.zeros((1, 1, 1, 1), jnp.int32)
        own = (self.rows, self.heads, self.i)
        return [shared if size == 1 else index for index, size in zip(own, bias.shape[:3], strict=True)]

    def _skew(self, banded: Array) -> Array:
        """From [queries, slots] to [queries, keys]: reading padded rows with a shorter stride shifts each by one."""
        block, window = self.plan.block, self.plan.window
        *outer, _, slots = banded.shape
        stride = slots + block - 1
        padded = _pad_axis(jnp.broadcast_to(banded, (*outer, block, slots)), -1, 0, block)
        skewed = lax.slice_in_dim(padded.reshape(*outer, -1), 0, block * stride, axis=-1).reshape(*outer, block, stride)
        first = self.settings.band.left - self.plan.lead
        return _pad_axis(lax.slice_in_dim(skewed, first, first + window, axis=-1), -1, 0, self.j.shape[3] - window)


def _gather(array: Array, *indices: Array) -> Array:
    clipped = tuple(jnp.clip(index, 0, size - 1) for index, size in zip(indices, array.shape, strict=False))
    return array.at[clipped].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter_add(array: Array, update: Array, *indices: Array) -> Array:
    return array.at[indices].add(update, mode="drop", unique_indices=True, wrap_negative_indices=False)


def _pad_axis(array: Array, axis: int, before: int, after: int) -> Array:
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (before, after, 0)
    return lax.pad(array, jnp.zeros((), array.dtype), widths)


def _overlap_add(windows: Array, block: int) -> Array:
    """Sums [rows, heads, blocks, window, head_dim], whose windows start `block` apart, into one long window."""
    rows, heads, blocks, window, head_dim = windows.shape
    pieces = math.ceil(window / block)
    if blocks <= pieces:
        parts = [_pad_axis(windows[:, :, n], 2, n * block, (blocks - 1 - n) * block) for n in range(blocks)]
    else:
        cut = _pad_axis(windows, 3, 0, pieces * block - window).reshape(rows, heads, blocks, pieces, block, head_dim)
        parts = [_pad_axis(cut[:, :, :, n], 2, n, pieces - 1 - n) for n in range(pieces)]
    return sum(parts[1:], parts[0]).reshape(rows, heads, 1, -1, head_dim)
