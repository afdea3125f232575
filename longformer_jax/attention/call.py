"""One attention call, in the form that every back end takes, and the kinds of call that a kernel is tried on."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from longformer_jax.attention.band import Band
from longformer_jax.attention.score_mod.tracing import PairFunction, Terms
from longformer_jax.attention.tiles import Tilings
from longformer_jax.devices.sharding import BY_ROW, BY_TOKEN, SHARED, SequenceShard, sequence_parts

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
    score_mod: PairFunction | None = None  # its terms come with the tokens
    with_lse: bool = False


class Attended(NamedTuple):
    out: Float[Array, "batch queries heads head_dim"]
    lse: Float[Array, "batch queries heads"] | None = None  # without a sink, and so -inf for a query with no key


class Relative(NamedTuple):
    """Transformer-XL's position term, `scale * (query + shift) . distances[slot]`. It acts as a bias would."""

    distances: Float[Array, "heads slots head_dim"]
    shift: Float[Array, "heads head_dim"]


class Operands(NamedTuple):
    """The differentiable inputs, and also their gradients."""

    query: Float[Array, "batch queries heads head_dim"]
    key: Float[Array, "batch keys key_heads head_dim"]
    value: Float[Array, "batch keys key_heads head_dim"]
    bias: Float[Array, "#batch #heads #queries slots"] | None = None
    relative: Relative | None = None
    # The global queries' outputs, where they are computed apart, in the order of `Tokens.global_indices`.
    global_out: Float[Array, "batch globals heads head_dim"] | None = None
    global_lse: Float[Array, "batch globals heads"] | None = None  # the op writes these in, so no back end gets them

    @property
    def group(self) -> int:
        """How many of the query's heads share one of the key's."""
        return self.query.shape[2] // self.key.shape[2]

    @classmethod
    def layouts(cls) -> Self:
        return cls._make((BY_TOKEN, BY_TOKEN, BY_TOKEN, "r.t", SHARED, BY_ROW, BY_ROW))


class TokenArrays(NamedTuple):
    """The other run-time inputs, as the caller gave them. None means that the feature is off."""

    attention_mask: Array | None
    segment_ids: Array | None
    global_indices: Array | None
    dropout_seeds: Array | None
    position_offset: Array
    terms: Terms = Terms()

    @classmethod
    def named(cls, arrays: Mapping[str, Array]) -> "TokenArrays":
        """Of a whole sequence, from those that a call has."""
        return cls._make((*map(arrays.get, cls._fields[:4]), jnp.int32(0), Terms()))

    @classmethod
    def layouts(cls) -> Self:
        return cls._make((BY_TOKEN, BY_TOKEN, BY_ROW, BY_ROW, SHARED, Terms.layouts()))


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
    terms: Terms = Terms()

    def with_global_queries(self, first: Array | int, queries: int) -> "Tokens":
        """`first` is the index of query 0 in the whole sequence."""
        if self.global_indices is None:
            return self
        own = self.global_indices - first
        return self._replace(global_queries=jnp.where((own >= 0) & (own < queries), own, -1))


def describe_tokens(shard: SequenceShard, batch: int, arrays: TokenArrays) -> Tokens:
    """The segments are the shard's own. The global indices and the offset count from the whole sequence's start."""
    attention_mask, segment_ids, global_indices, dropout_seeds, offset, terms = arrays
    if attention_mask is None and segment_ids is None and global_indices is None and shard.parts == 1:
        return Tokens(None, None, None, dropout_seeds, offset, terms=terms)

    segments = jnp.zeros((batch, shard.size), jnp.int32) if segment_ids is None else segment_ids.astype(jnp.int32)
    if attention_mask is not None:
        segments = jnp.where(attention_mask.astype(bool), segments, PADDING)
    if shard.length % shard.parts:
        segments = jnp.where(shard.positions() < shard.length, segments, PADDING)
    hidden, validity = segments == PADDING, None
    if global_indices is not None:
        validity = nan_if_out_of_range(global_indices, shard.length)
        indices = jnp.sort(global_indices.astype(jnp.int32), axis=1)
        indices = jnp.where(indices == jnp.pad(indices[:, :-1], ((0, 0), (1, 0)), constant_values=-1), -1, indices)
        is_real = shard.read_rows((~hidden).astype(jnp.int32), indices) > 0
        global_indices = jnp.where(is_real, indices, -1)
        hidden = shard.write_rows(hidden, global_indices, is_real)
    band_segments = jnp.where(hidden, HIDDEN, segments)
    return Tokens(segments, band_segments, global_indices, dropout_seeds, offset, validity=validity, terms=terms)


class CallKind(NamedTuple):
    """Calls of one kind take the same paths through a kernel."""

    backend: str
    dtype: str
    head_dim: int
    features: tuple[str, ...] = ()  # in alphabetical order

    @classmethod
    def parse(cls, name: str) -> "CallKind":
        backend, dtype, head_dim, *features = name.split("-")
        return cls(backend, dtype, int(head_dim), tuple(features))

    @property
    def name(self) -> str:
        return "-".join((self.backend, self.dtype, str(self.head_dim), *self.features))

    @property
    def scores(self) -> str:
        """The feature that names its score function, if it has one."""
        return next((name for name in self.features if name.startswith("scores_")), "")

    def __str__(self) -> str:
        return ", ".join((self.dtype, f"head size {self.head_dim}", *self.features)).replace("_", " ")


def features_of(settings: Settings, operands: Operands, arrays: TokenArrays) -> tuple[str, ...]:
    band, keys, is_split = settings.band, operands.key.shape[1], sequence_parts(operands.query) > 1
    global_count = 0 if arrays.global_indices is None else arrays.global_indices.shape[1]
    has_rows = settings.global_rows and not is_split
    features = {
        "bias": operands.bias is not None,
        "causal": band.causal,
        "dilation": max(band.dilation) > 1,
        "dropout": arrays.dropout_seeds is not None,
        "full": band.left >= keys - 1 >= 64,
        "global_keys": global_count > 0 and not has_rows,
        "globals": global_count > 0 and has_rows,
        "grouped": operands.group > 1,
        "lse": settings.with_lse,
        "many_globals": global_count > 64,  # more than one tile of them
        "offset": settings.query_start > 0 or is_split,  # the queries are not the first keys
        "padding": arrays.attention_mask is not None or arrays.segment_ids is not None or is_split,
        "precise": settings.precision not in (None, "default", "bfloat16"),
        "relative": operands.relative is not None,
        f"scores_{settings.score_mod and settings.score_mod.program.digest}": settings.score_mod is not None,
        "several_globals": 8 < global_count <= 64,
        "short": keys < 64,  # than any tile
        # Whether the band or the sequence ends inside a tile. A table of distances holds the band's ends.
        "uneven": any(n % 64 for n in (keys, *(() if operands.relative else (band.left, band.right)))),
    }
    return tuple(name for name, is_on in features.items() if is_on)


def nan_if_out_of_range(indices: Int[Array, "batch globals"], length: int) -> Float[Array, " batch"]:
    return jnp.where(((indices < -1) | (indices >= length)).any(axis=1), jnp.float32(jnp.nan), jnp.float32(1))


def times_validity(array: Array, validity: Float[Array, " batch"] | None) -> Array:
    return array if validity is None else array * validity.astype(array.dtype).reshape(-1, *(1,) * (array.ndim - 1))


def has_stray_values(mask: Array) -> Bool[Array, " batch"]:
    return ((mask != 0) & (mask != 1)).any(axis=1)


@jax.custom_jvp
def nan_in_rows(array: Array, chosen: Bool[Array, " batch"]) -> Array:
    """Written in place, so the usual case of no such row moves no memory."""
    rows = jnp.arange(len(array))
    return array.at[jnp.where(chosen, rows, len(array) + rows)].set(jnp.nan, mode="drop", unique_indices=True)


nan_in_rows.defjvp(lambda arguments, tangents: (nan_in_rows(*arguments), tangents[0]))
