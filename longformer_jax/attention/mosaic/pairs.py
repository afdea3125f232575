"""What all the kernels compute for a tile of query-key pairs."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.call import LOG2_E, Settings
from longformer_jax.attention.dropout import keep_pairs
from longformer_jax.attention.mosaic import api
from longformer_jax.attention.mosaic.api import Ref


class Edge(NamedTuple):
    """Where the band lies in a tile: row r sees the columns from `r + first` to `r + last`, and below `end`."""

    crosses: Array  # false if it covers the whole tile
    first: Array
    last: Array
    end: Array


class Pairs(NamedTuple):
    """The own rows against one tile of the other side."""

    settings: Settings
    owns_queries: bool
    own: list[Ref]
    other: list[Ref]
    own_vectors: Mapping[str, Array]
    other_vectors: Mapping[str, Ref]
    edge: Edge

    @property
    def shape(self) -> tuple[int, int]:
        return self.own[0].shape[0], self.other[0].shape[0]

    def per_query(self, name: str, dtype: type = jnp.int32) -> Array:
        return self._spread(name, dtype, own=self.owns_queries)

    def per_key(self, name: str, dtype: type = jnp.int32) -> Array:
        return self._spread(name, dtype, own=not self.owns_queries)

    def masked(self, products: Array) -> tuple[Array, float]:
        """Scores that are -inf at the hidden pairs, and the positive factor that takes them to base 2.

        The factor is left to the caller, where it fuses with a subtraction into one instruction.
        """
        factor = self.settings.scale * LOG2_E
        if factor < jnp.finfo(jnp.float32).tiny:
            products, factor = products * factor, 1.0
        scores = lax.cond(self.edge.crosses, self._within_band, lambda scores: scores, products)
        if "segment" in self.own_vectors:
            scores = _hide(scores, unless=self.per_query("segment") == self.per_key("segment"))
        if "position" in self.own_vectors:
            scores = _hide(scores, unless=self.per_key("position") <= self.per_query("position"))
        return scores, factor

    def kept(self) -> Array | None:
        if "hash" not in self.own_vectors:
            return None
        hashes = (self.per_query("hash", jnp.uint32), self.per_key("hash", jnp.uint32))
        return keep_pairs(*hashes, self.settings.dropout_rate)

    def _within_band(self, scores: Array) -> Array:
        row, column = api.iota(self.shape, 0), api.iota(self.shape, 1)
        stop = jnp.minimum(row + (self.edge.last + 1), self.edge.end)
        return _hide(scores, unless=(row + self.edge.first <= column) & (column < stop))

    def _spread(self, name: str, dtype: type, *, own: bool) -> Array:
        words = self.own_vectors[name] if own else api.read_vector(self.other_vectors[name], 1)
        return api.spread(lax.bitcast_convert_type(words, dtype), self.shape, 0 if own else 1)


def _hide(scores: Array, *, unless: Array) -> Array:
    return jnp.where(unless, scores, jnp.float32(-jnp.inf))
