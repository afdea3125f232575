"""What all the kernels compute for a tile of query-key pairs."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from longformer_jax.attention.backends.mosaic import api
from longformer_jax.attention.backends.mosaic.api import ROWS, Ref
from longformer_jax.attention.backends.mosaic.layout import Lanes
from longformer_jax.attention.backends.mosaic.relative import Window
from longformer_jax.attention.backends.mosaic.schedule import Edge
from longformer_jax.attention.call import HIDDEN, LOG2_E
from longformer_jax.attention.dropout import keep_pairs
from longformer_jax.attention.score_mod.program import Program


class Pairs(NamedTuple):
    """A thread's own rows against one tile of the other side, both in shared memory."""

    owns_queries: bool
    own: Lanes
    other: Lanes
    columns: int = ROWS  # fewer in a tile with only a few global tokens
    is_global: bool = False  # whether either side is gathered global tokens
    is_opening: bool = False  # whether it is known to be the first
    edge: Edge | None = None
    carry: Array | None = None
    window: Window | None = None
    scale: float = 1.0
    score_mod: Program | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return ROWS, self.columns

    def per_query(self, name: str, number: int = 0) -> Array:
        return self._spread(name, number, own=self.owns_queries)

    def per_key(self, name: str) -> Array:
        return self._spread(name, 0, own=not self.owns_queries)

    def factors(self, matrix: int) -> list[tuple[Ref, Ref]]:
        """For the dot products of the two sides' rows."""
        other = self.other.matrices[matrix]
        return [
            (self.own.matrices[matrix], api.transposed(other if self.columns == ROWS else other.at[: self.columns]))
        ]

    def products(self, start: Array | None = None) -> api.Sum:
        """For `scores`. Most hidden pairs start at -inf."""
        if self.window is not None:
            term = self.window.position_term((self.own if self.owns_queries else self.other).matrices[0])
            start = term if start is None else start + term
        start = api.full(self.shape, 0) if start is None else start
        if self.edge is not None:
            start = self._within_band(start, self.edge)
        if self.is_global:
            start = self._within_segment(start)
            if "positions" in self.own.vectors:
                start = _hide(start, unless=self.per_key("positions") <= self.per_query("positions"))
        return api.Sum(start if self.owns_queries else self._masked_if_mixed(start), self.factors(0))

    @property
    def to_base_2(self) -> float:
        """The factor on `scores`, which the callers fuse with a subtraction."""
        return LOG2_E * (self.scale if self.score_mod is None else 1)

    def scores(self, products: Array, with_slopes: bool = False) -> tuple[Array, Array | None]:
        """They are -inf at all hidden pairs. With the score function's slopes, if they are wanted and not 1."""
        products = self.masked(products)
        if self.score_mod is None:
            return products, None
        with_slopes &= not self.score_mod.is_additive
        scores, *slopes = map(self._as_tile, self.score_mod.in_kernel(products, self._terms(), with_slopes, self.scale))
        if self.edge or self.is_global or self.window or "segments" in self.own.vectors:
            scores = _hide(scores, unless=products != -jnp.inf)  # a cap would have made them finite
        if slopes and not self.score_mod.soft_cap:  # another function may give NaN at a hidden pair
            return scores, jnp.where(scores != -jnp.inf, slopes[0], jnp.float32(0))
        return scores, slopes[0] if slopes else None

    def _terms(self) -> list[Array]:
        names = sorted({*self.own.vectors, *self.other.vectors})
        readers = {"heads": lambda name: self.own.vectors[name][0, 0], "queries": self.per_query, "keys": self.per_key}
        return [read(name) for kind, read in readers.items() for name in names if name.startswith(kind)]

    def _as_tile(self, values: ArrayLike) -> Array:
        return jnp.asarray(values) if jnp.shape(values) else api.full(self.shape, 0) + values

    def masked(self, scores: Array) -> Array:
        """Queries take their segments after the matmul, since a tile of zeros to start from is then free."""
        return self._masked_if_mixed(scores) if self.owns_queries else scores

    def _masked_if_mixed(self, scores: Array) -> Array:
        if self.is_global or "segments" not in self.own.vectors:
            return scores
        own_low, own_high, low, high = self._segment_ranges()
        return lax.cond((own_low == high) & (own_high == low), lambda scores: scores, self._within_segment, scores)

    def are_all_hidden(self) -> Array:
        """Whether the two tiles have no segment in common, as when one is all padding."""
        own_low, own_high, low, high = self._segment_ranges()
        return (own_high < low) | (high < own_low) | (high == HIDDEN)

    def kept(self, dropout_rate: float) -> Array | None:
        if "hashes" not in self.own.vectors:
            return None
        return keep_pairs(self.per_query("hashes"), self.per_key("hashes"), dropout_rate)

    def rounded(self, tile: Array) -> Array:
        """As the left factor of a matmul with one of the other side's matrices."""
        tile = api.settled(tile)  # or a selection is made after the rounding, which takes twice the instructions
        if self.columns < ROWS:
            tile = jnp.concatenate([tile, api.full((ROWS, ROWS - self.columns), 0)], axis=1)
        return tile.astype(self.own.matrices[0].dtype)

    def _within_band(self, tile: Array, edge: Edge) -> Array:
        lead = api.first_columns(1, -1)
        lead = lead if self.carry is None else lead + self.carry
        parts = []
        for n in range(0, ROWS, 8):
            part = tile[:, n : n + 8]
            part = part if edge.low is None else _hide(part, unless=lead <= n - edge.low)
            parts.append(part if edge.high is None else _hide(part, unless=lead >= n - edge.high))
        return jnp.concatenate(parts, axis=1)

    def _within_segment(self, tile: Array) -> Array:
        return _hide(tile, unless=self.per_query("segments") == self.per_key("segments"))

    def _segment_ranges(self) -> list[Array]:
        return [side.vectors["segments"][1, end] for side in (self.own, self.other) for end in (0, 1)]

    def _spread(self, name: str, number: int, *, own: bool) -> Array:
        if own:
            return api.spread(api.read_vector(self.own.vectors[name].at[number], 0), self.shape, 0)
        return api.spread(api.read_vector(self.other.vectors[name].at[number, : self.columns], 1), self.shape, 1)


def _hide(scores: Array, *, unless: Array) -> Array:
    return jnp.where(unless, scores, jnp.float32(-jnp.inf))
