"""One attention call, in the form that every back end takes."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from longformer_jax.attention.band import Band
from longformer_jax.attention.rows import nan_if_out_of_range
from longformer_jax.attention.sharding import BY_ROW, BY_TOKEN, SHARED
from longformer_jax.attention.stretch import Stretch
from longformer_jax.attention.tiles import Tilings

# Two ids that no document uses. They differ, so that one comparison of segments also masks padding.
PADDING = np.iinfo(np.int32).min
HIDDEN = PADDING + 1

# Stands in for the maximum of a row with no key, where -inf would give NaN.
LOWEST_SCORE = float(np.finfo(np.float32).min)

# The kernels keep scores in base 2, because exp2 is one instruction.
LOG2_E = math.log2(math.e)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What is known at compile time."""

    band: Band
    scale: float
    dropout_rate: float = 0.0
    query_start: int = 0  # query i is the token at key index query_start + i
    packed: bool = False  # whether a row may hold several segments
    global_rows: bool = True  # false gives global keys only: a global query sees its band, or takes `global_out`
    precision: str | None = None  # captured at the call, since the backward pass is traced after its context ends
    interpret: bool = False
    tilings: Tilings | None = None  # in place of the kernels' own choice, for tuning and tests


class Relative(NamedTuple):
    """Transformer-XL's position term, `scale * (query + shift) . distances[slot]`. It acts as a bias would."""

    distances: Float[Array, "heads slots head_dim"]
    shift: Float[Array, "heads head_dim"]


class Operands(NamedTuple):
    """The differentiable inputs, and also their gradients."""

    query: Float[Array, "batch queries heads head_dim"]
    key: Float[Array, "batch keys heads head_dim"]
    value: Float[Array, "batch keys heads head_dim"]
    bias: Float[Array, "#batch #heads #queries slots"] | None = None
    relative: Relative | None = None
    # The global queries' outputs, where they are computed apart, in the order of `Tokens.global_indices`.
    global_out: Float[Array, "batch globals heads head_dim"] | None = None

    @classmethod
    def layouts(cls) -> Any:
        return cls._make((BY_TOKEN, BY_TOKEN, BY_TOKEN, "r.t", SHARED, BY_ROW))


class TokenArrays(NamedTuple):
    """The other run-time inputs, as the caller gave them. None means that the feature is off."""

    attention_mask: Array | None
    segment_ids: Array | None
    global_indices: Array | None
    dropout_seeds: Array | None
    position_offset: Array

    @classmethod
    def layouts(cls) -> Any:
        return cls._make((BY_TOKEN, BY_TOKEN, BY_ROW, BY_ROW, SHARED))


class Tokens(NamedTuple):
    """`TokenArrays`, prepared for the back ends."""

    segments: Int[Array, "batch keys"] | None  # PADDING at padding
    band_segments: Int[Array, "batch keys"] | None  # HIDDEN at padding and at globals, which are counted apart
    global_indices: Int[Array, "batch globals"] | None  # distinct real tokens, or -1
    dropout_seeds: UInt32[Array, "batch heads 2"] | None
    position_offset: Int[Array, ""]  # the absolute position of key 0, for dropout
    # For causality and dropout, where a global key is a copy from another device: the index that it would have here.
    key_places: Int[Array, "batch keys"] | None = None
    global_queries: Int[Array, "batch globals"] | None = None  # `global_indices` counted in the queries, or -1
    # 1, or NaN for a row with a global index out of range: a traced index cannot raise, and must not be ignored.
    validity: Float[Array, " batch"] | None = None

    def with_global_queries(self, first: Array | int, queries: int) -> "Tokens":
        """`first` is the index of query 0 in the whole sequence."""
        if self.global_indices is None:
            return self
        own = self.global_indices - first
        return self._replace(global_queries=jnp.where((own >= 0) & (own < queries), own, -1))


def describe_tokens(stretch: Stretch, batch: int, arrays: TokenArrays) -> Tokens:
    """The segments are the stretch's own. The global indices and the offset count from the whole sequence's start."""
    attention_mask, segment_ids, global_indices, dropout_seeds, offset = arrays
    if attention_mask is None and segment_ids is None and global_indices is None and stretch.parts == 1:
        return Tokens(None, None, None, dropout_seeds, offset)

    segments = jnp.zeros((batch, stretch.size), jnp.int32) if segment_ids is None else segment_ids.astype(jnp.int32)
    if attention_mask is not None:
        segments = jnp.where(attention_mask.astype(bool), segments, PADDING)
    if stretch.length % stretch.parts:
        segments = jnp.where(stretch.positions() < stretch.length, segments, PADDING)
    hidden, validity = segments == PADDING, None
    if global_indices is not None:
        validity = nan_if_out_of_range(global_indices, stretch.length)
        indices = jnp.sort(global_indices.astype(jnp.int32), axis=1)
        indices = jnp.where(indices == jnp.pad(indices[:, :-1], ((0, 0), (1, 0)), constant_values=-1), -1, indices)
        is_real = stretch.read_rows((~hidden).astype(jnp.int32), indices) > 0
        global_indices = jnp.where(is_real, indices, -1)
        hidden = stretch.write_rows(hidden, global_indices, is_real)
    band_segments = jnp.where(hidden, HIDDEN, segments)
    return Tokens(segments, band_segments, global_indices, dropout_seeds, offset, validity=validity)
