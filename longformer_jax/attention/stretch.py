"""The part of the sequence that one device holds, and what it exchanges with the others."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from longformer_jax.attention import rows

SEQUENCE = "sequence"  # the mesh axis


class Stretch(NamedTuple):
    """With one part it is the whole sequence, and nothing is exchanged. Arrays are [batch, size, ...]."""

    length: int  # of the whole sequence
    parts: int = 1

    @property
    def size(self) -> int:
        """The last stretches may reach past the sequence's end."""
        return -(-self.length // self.parts)

    @property
    def start(self) -> Array | int:
        return 0 if self.parts == 1 else lax.axis_index(SEQUENCE) * self.size

    def positions(self) -> Int[Array, " size"]:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    def sum(self, array: Array) -> Array:
        return array if self.parts == 1 else lax.psum(array, SEQUENCE)

    def max(self, array: Array) -> Array:
        return array if self.parts == 1 else lax.pmax(array, SEQUENCE)

    def cumulative_sum(self, array: Int[Array, "batch size"]) -> Int[Array, "batch size"]:
        sums = jnp.cumsum(array, axis=1)
        if self.parts == 1:
            return sums
        totals = lax.all_gather(sums[:, -1], SEQUENCE, axis=1)
        return sums + totals.sum(axis=1, keepdims=True, where=jnp.arange(self.parts) < lax.axis_index(SEQUENCE))

    def read_rows(self, array: Array, positions: Int[Array, "batch globals"]) -> Array:
        """Every device gets them all. A position outside the sequence gives zeros."""
        return self.sum(rows.read_rows(array, positions - self.start))

    def write_rows(self, array: Array, positions: Int[Array, "batch globals"], values: Array) -> Array:
        return rows.write_rows(array, positions - self.start, values)

    def with_halo(self, array: Array, before: int, after: int) -> Array:
        """Adds the neighbours' tokens on both sides, and zeros where the sequence has no more stretches."""

        def passed(piece: Array, hops: int) -> Array:
            pairs = [(part, part + hops) for part in range(self.parts) if 0 <= part + hops < self.parts]
            return lax.ppermute(piece, SEQUENCE, pairs)

        left = [passed(array[:, -count:], hops) for hops, count in enumerate(range(before, 0, -self.size), 1)]
        right = [passed(array[:, :count], -hops) for hops, count in enumerate(range(after, 0, -self.size), 1)]
        return jnp.concatenate([*reversed(left), array, *right], axis=1)
