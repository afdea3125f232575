"""The loop's steps: where their queries and keys lie in the whole arrays, and which pairs count.

A dilated head attends within each of its interleaved subsequences, so a block is a run of queries from one of them.
Steps gather from and scatter to the caller's own layout, so nothing is padded, transposed or regrouped as a whole.
Tiles have the axes [rows, heads, blocks, ...]; a block's keys are its window, then the global keys.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.call import HIDDEN, PADDING, Operands, Settings, Tokens
from longformer_jax.attention.dropout import pair_mask
from longformer_jax.attention.score_mod.tracing import Terms
from longformer_jax.devices.cards import target_device
from longformer_jax.errors import UsageError

# A CPU wants a step's scores in its cache. An accelerator wants enough work to hide the launches.
_SCORES_PER_STEP_ON_CPU = 700_000
_SCORES_PER_STEP_ON_ACCELERATOR = 2**25
_FULL_BLOCK = 256


@dataclasses.dataclass(frozen=True)
class Plan:
    """The loop over the heads that share one dilation."""

    heads: tuple[int, ...]
    dilation: int
    block: int  # queries in a block
    lead: int  # keys in a block's window before its first query
    window: int  # keys in a block's window
    step_shape: tuple[int, int, int]  # rows, heads and consecutive blocks in a step
    grid: tuple[int, int, int, int]  # steps along rows, heads, subsequences and blocks
    slides: bool = True  # false for full attention, where every block's window is all the keys

    @property
    def steps(self) -> int:
        return math.prod(self.grid)


def make_plans(settings: Settings, operands: Operands, global_count: int, heads_first: bool = False) -> list[Plan]:
    """With `heads_first`, a step takes many heads, which share its mask. Otherwise many blocks, which share keys."""
    batch, queries = operands.query.shape[:2]
    keys = operands.key.shape[1]
    band = settings.band
    budget = _SCORES_PER_STEP_ON_CPU if target_device().is_cpu else _SCORES_PER_STEP_ON_ACCELERATOR
    plans = []
    for dilation, heads in band.heads_by_dilation().items():
        length = math.ceil(queries / dilation)
        block = _block_size(length, math.ceil(keys / dilation), band.slots)
        if settings.tilings is not None:
            block = settings.tilings.forward.own
        is_full = block < length and dilation == 1 and min(band.left, band.right) >= keys - 1 and operands.bias is None
        if is_full and settings.tilings is None:
            block = max(block, min(length, max(_FULL_BLOCK, budget // keys)))
        blocks = math.ceil(length / block)
        # No block needs a window that reaches past the ends of the keys.
        lead = min(band.left, (blocks - 1) * block + math.ceil(settings.query_start / dilation))
        trail = min(band.right, max(0, math.ceil((keys - settings.query_start) / dilation) - block))
        lead, window = (0, keys) if is_full else (lead, lead + block + trail)

        room = max(1, budget // (block * (window + global_count)))
        runs = blocks if is_full else math.ceil(blocks / max(1, room // (len(heads) if heads_first else 1)))
        step_blocks = math.ceil(blocks / runs)
        step_heads = _largest_divisor(len(heads), room // step_blocks)
        step_rows = _largest_divisor(batch, room // (step_blocks * step_heads))
        grid = (batch // step_rows, len(heads) // step_heads, min(dilation, queries), runs)
        plans.append(
            Plan(heads, dilation, block, lead, window, (step_rows, step_heads, step_blocks), grid, not is_full)
        )
    return plans


def _block_size(queries: int, keys: int, slots: int) -> int:
    """A block computes `block + slots - 1` keys for `slots` useful ones, but small matmuls are slow."""
    block = 32 if slots <= 65 else 64 if slots <= 257 else 128
    dense_is_cheaper = keys <= min(block + slots, 1024)
    return queries if queries <= block or dense_is_cheaper else block


def _largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, max(1, min(number, limit)) + 1) if number % size == 0)


class FlatBias(NamedTuple):
    """The bias with its queries and slots on one axis, where a query's values for a block's keys are one run.

    A run starts one element earlier for each later query in the block, and overhangs into the neighbours' values.
    """

    values: Array
    front: int  # padding before the first query's values
    shape: tuple[int, ...]


def flatten_bias(bias: Array, plan: Plan, queries: int, global_count: int) -> FlatBias:
    batch, heads, length, slots = bias.shape
    front = plan.block if length == 1 else 0
    # Only a block that the sequence cuts short has runs that overhang the end; otherwise nothing is copied.
    back = global_count + (plan.block if length == 1 or queries % (plan.block * plan.dilation) else 0)
    if length * slots + front + back >= 2**31:
        raise UsageError(f"One head's bias has {length:,} x {slots:,} values, over 2**31. Use rotary positions.")
    return FlatBias(_pad_axis(bias.reshape(batch, heads, -1), 2, front, back), front, bias.shape)


class Step:
    def __init__(
        self,
        index: Array | int,
        plan: Plan,
        settings: Settings,
        operands: Operands,
        tokens: Tokens,
        bias: FlatBias | None,
    ) -> None:
        self.plan, self.settings, self.tokens, self.bias = plan, settings, tokens, bias
        self.group = operands.group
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
        if not plan.slides:
            self.window = jnp.arange(plan.window).reshape(1, 1, 1, -1)
        self.j = self.places = self.window
        self.global_j = None
        if tokens.global_indices is not None:
            self.global_j = tokens.global_indices[self.rows[..., 0]]
            self.j = self.places = self._side_by_side(self.window, self.global_j)
            if tokens.key_places is not None:
                self.places = self._side_by_side(self.window, _gather(tokens.key_places, self.rows, self.global_j))

    def read(self, array: Array, positions: Array) -> Array:
        """Reads [batch, length, heads, head_dim]. A position outside it gives some other token, to be masked."""
        return _gather(array, self.rows, positions, self.heads)

    def read_keys(self, array: Array) -> Array:
        return _gather(array, self.rows, self.j, self._key_heads)

    @property
    def _key_heads(self) -> Array:
        return self.heads // self.group if self.group > 1 else self.heads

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
        array = _scatter_add(array, span, self.rows, positions, self._key_heads, unique=self.group == 1)
        if self.global_j is not None:
            positions = jnp.where(self.global_j < 0, -1 - jnp.arange(self.global_j.shape[3]), self.global_j)
            global_part = tile[..., self.plan.window :, :].sum(2, keepdims=True)
            array = _scatter_add(array, global_part, self.rows, positions, self._key_heads, unique=self.group == 1)
        return array

    def band_term(self) -> Array:
        """What the band adds to the scores: the bias or 0 inside it, and -inf outside."""
        flat = self.bias
        if not self.plan.slides:
            return jnp.zeros((), jnp.float32)
        if flat is None:
            return jnp.where(self._in_band(), jnp.float32(0), -jnp.inf)
        rows, heads, i = self._bias_indices(flat.shape)
        band_starts = flat.front + jnp.minimum(i, self.queries - 1) * flat.shape[3]
        starts = band_starts + self._first_slot - jnp.arange(self.plan.block)
        values = _read_runs(flat.values, (rows, heads, starts), self.j.shape[3]).astype(jnp.float32)
        is_global = jnp.arange(self.j.shape[3]) >= self.plan.window
        return jnp.where(self._in_band(), jnp.where(is_global, 0, values), -jnp.inf)

    def add_to_bias(self, d_bias: Array, d_scores: Array) -> Array:
        slots, first = d_bias.shape[3], self._first_slot
        *outer, block, columns = d_scores.shape
        overhang = max(0, block - 1 - first + slots - columns)
        flat = _pad_axis(d_scores.reshape(-1), 0, first, overhang)
        row_starts = jnp.arange(d_scores.size // columns).reshape(*outer, block) * columns
        column = jnp.arange(block)[:, None] + jnp.arange(slots) - first
        banded = _read_runs(flat, (row_starts + jnp.arange(block),), slots)
        banded = jnp.where((column >= 0) & (column < self.plan.window), banded, 0)
        shared = [
            axis for size, axes in zip(d_bias.shape, ((0,), (1,), (2, 3)), strict=False) if size == 1 for axis in axes
        ]
        return _scatter_add(d_bias, banded.sum(shared, keepdims=True), *self._bias_indices(d_bias.shape))

    def _in_band(self) -> Array:
        """[queries, keys], the same for every block. The global keys count as inside."""
        band, column = self.settings.band, jnp.arange(self.j.shape[3])
        slot = column - self.plan.lead - jnp.arange(self.plan.block)[:, None]
        return ((-band.left <= slot) & (slot <= band.right)) | (column >= self.plan.window)

    def visible(self) -> Array:
        """Whether a query may see a key, apart from the band. Its query axis has size 1 where that is enough."""
        band, tokens = self.settings.band, self.tokens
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
            visible &= self.places[..., None, :] <= self.settings.query_start + self.i[..., None]
        return visible

    def is_padding(self) -> Array | bool:
        return self.tokens.segments is not None and self._query_segments(self.tokens.segments) == PADDING

    def kept_pairs(self) -> Array | None:
        if self.tokens.dropout_seeds is None:
            return None
        seeds = self.tokens.dropout_seeds[self.rows[..., 0, 0], self.heads[..., 0, 0]]
        i, j = self.settings.query_start + self.i[..., None], self.places[..., None, :]
        return pair_mask(seeds, self.tokens.position_offset, i, j, self.settings.dropout_rate)

    def terms(self) -> Terms:
        """They broadcast to the scores."""
        return self.tokens.terms.map(
            **{
                kind: lambda x, kind=kind: jnp.expand_dims(
                    _gather(x, *self._term_places(kind, x)), -2 if kind == "keys" else -1
                )
                for kind in Terms._fields[:3]
            }
        )

    def add_to_terms(self, totals: Terms, tiles: Terms) -> Terms:
        """A term that is no float has None."""

        def added(kind: str, total: Array, tile: Array) -> Array:
            if kind == "tables":
                return total + tile
            return _scatter_add(
                total, tile.squeeze(-2 if kind == "keys" else -1), *self._term_places(kind, total), unique=False
            )

        return Terms._make(
            tuple(None if total is None else added(kind, total, tile) for total, tile in zip(*own, strict=True))
            for kind, *own in zip(Terms._fields, totals, tiles, strict=True)
        )

    def _term_places(self, kind: str, term: Array) -> tuple[Array, Array, Array]:
        shared = jnp.zeros((1, 1, 1, 1), jnp.int32)
        return (
            self.rows,
            {"queries": self.i, "keys": self.j}.get(kind, shared),
            self.heads if term.shape[2] > 1 else shared,
        )

    def _query_segments(self, segments: Array) -> Array:
        return _gather(segments, self.rows, self.settings.query_start + self.i)[..., None]

    def _side_by_side(self, window_part: Array, global_part: Array) -> Array:
        rows, _, blocks = self.plan.step_shape
        return jnp.concatenate(
            [jnp.broadcast_to(x, (rows, 1, blocks, x.shape[3])) for x in (window_part, global_part)], 3
        )

    def _bias_indices(self, shape: tuple[int, ...]) -> list[Array]:
        shared = jnp.zeros((1, 1, 1, 1), jnp.int32)
        own = (self.rows, self.heads, self.i)
        return [shared if size == 1 else index for index, size in zip(own, shape[:3], strict=True)]

    @property
    def _first_slot(self) -> int:
        """The bias column that pairs a block's first query with its first key."""
        return self.settings.band.left - self.plan.lead


def _read_runs(array: Array, indices: tuple[Array, ...], size: int) -> Array:
    """For each position in `indices`, `size` elements along the last axis. XLA vectorises this; a skewed view, not."""
    starts = jnp.stack(jnp.broadcast_arrays(*indices), axis=-1)
    axes = tuple(range(array.ndim))
    numbers = lax.GatherDimensionNumbers((starts.ndim - 1,), collapsed_slice_dims=axes[:-1], start_index_map=axes)
    return lax.gather(array, starts, numbers, (*(1,) * (array.ndim - 1), size), mode="clip")


def _gather(array: Array, *indices: Array) -> Array:
    clipped = tuple(jnp.clip(index, 0, size - 1) for index, size in zip(indices, array.shape, strict=False))
    return array.at[clipped].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _scatter_add(array: Array, update: Array, *indices: Array, unique: bool = True) -> Array:
    return array.at[indices].add(update, mode="drop", unique_indices=unique, wrap_negative_indices=False)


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
