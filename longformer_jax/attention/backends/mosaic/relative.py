"""Transformer-XL's position term inside the kernels.

A tile's pairs span 127 distances, so its queries are multiplied with two neighbouring tiles of a table of them. Query
r finds key c at column `64 + c - r` of those 128, so each row of the product is shifted, through shared memory. The
table is -inf outside the band, which therefore needs no mask.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from longformer_jax.attention.backends.mosaic import api
from longformer_jax.attention.backends.mosaic.api import ROWS, Ref
from longformer_jax.attention.backends.mosaic.schedule import Reach
from longformer_jax.attention.backends.mosaic.tiling import RELATIVE_TILING
from longformer_jax.attention.call import Relative, Settings

PITCH = ROWS + 8  # of the buffer for the shift. At 64, all rows would start in the same bank.
MARGIN = RELATIVE_TILING.own // ROWS - 1  # tiles before a table's first and after its last, as threads are offset


class Table(NamedTuple):
    """Also its gradient. The position term of query q is `q . distances + offsets`."""

    distances: Ref  # [..., tiles, 64, head_dim]
    offsets: Ref  # [..., tiles, 64]

    def at(self, *indices: Array | int) -> "Table":
        return Table(self.distances.at[indices], self.offsets.at[indices])


def build_table(relative: Relative, settings: Settings, stride: int) -> Table:
    """For each lane of queries, with the slots lined up with the tiles of keys."""
    band, start = settings.band, settings.query_start
    reach = Reach.of((band.left, band.right), start, stride)
    offsets = (relative.distances * relative.shift[:, None]).sum(axis=2, dtype=jnp.float32)
    rows = (reach.tiles + 1 + 2 * MARGIN) * ROWS

    def lined_up(array: Array, filler: float) -> Array:
        fronts = [
            (MARGIN + 1 - reach.first) * ROWS + (residue + start) // stride - band.left for residue in range(stride)
        ]
        widths = [[(0, 0), (front, rows - front - band.slots), (0, 0)][: array.ndim] for front in fronts]
        lanes = jnp.concatenate([jnp.pad(array, own, constant_values=filler) for own in widths])
        return lanes.reshape(len(lanes), -1, ROWS, *array.shape[2:])

    return Table(lined_up(relative.distances, 0), lined_up(offsets, -jnp.inf))


def with_spare_tiles(table: Table) -> Table:
    """Up to a usual size, so that all windows to 512 share one compiled kernel. They are never read."""
    extra = 3 + 2 * MARGIN
    tiles = table.offsets.shape[1]
    spare = max(8, pl.next_power_of_2(max(1, tiles - extra))) + extra - tiles
    return Table._make(jnp.pad(x, [(0, spare * (axis == 1)) for axis in range(x.ndim)]) for x in table)


class Window(NamedTuple):
    """The two tiles of the table that a tile of pairs needs."""

    tiles: tuple[Table, Table]
    number: Array  # of the first, in the table
    buffer: Ref  # [64, PITCH], the thread's own
    owns_queries: bool

    def position_term(self, query: Ref) -> Array:
        earlier, later = api.multiply(
            *(
                api.Sum(api.spread(api.read_vector(offsets, 1), (ROWS, ROWS), 1), [(query, api.transposed(distances))])
                for distances, offsets in self.tiles
            )
        )
        places = _places(PITCH, 0, 1) if self.owns_queries else _places(1, 0, PITCH)
        api.scatter(self.buffer, places, jnp.where(places.wraps, earlier, later))
        return api.read_tile(self.buffer.at[:, :ROWS])

    def shift_back(self, d_scores: Array) -> list[tuple[Array, Ref]]:
        """Gives the factors of the position term's share in the queries' gradient."""
        self.buffer[:, :ROWS] = d_scores
        halves = self._halves(_places(PITCH, 0, 1))
        return [(half, tile.distances) for half, tile in zip(halves, self.tiles, strict=True)]

    def by_distance(self) -> list[Array]:
        """After `shift_back`, the gradient for each of the two tiles, with the distances as rows."""
        return self._halves(_places(0, PITCH, 1))

    def _halves(self, places: api.Places) -> list[Array]:
        both = api.gather(self.buffer, places)
        earlier = jnp.where(places.wraps, both, jnp.float32(0))
        earlier, both = (api.settled(x).astype(self.tiles[0].distances.dtype) for x in (earlier, both))
        return api.settled([earlier, both - earlier])  # exact, as each entry is in one half


class Sums(NamedTuple):
    """One thread's share of the table's gradient, in global memory. No other adds to it, so it repeats exactly."""

    table: Table

    def clear(self, tile: Array) -> None:
        self._write(tile, Table(api.full(self.table.distances.shape[1:], 0), api.full((ROWS,), 0)))

    def read(self, tile: Array) -> Table:
        return Table(api.read_tile(self.table.distances.at[tile]), api.read_vector(self.table.offsets.at[tile], 0))

    def add(self, tile: Array, so_far: Table, query: Ref, d_term: Array) -> None:
        d_offsets = so_far.offsets + d_term.astype(jnp.float32).sum(axis=1)
        (d_distances,) = api.multiply(api.Sum(so_far.distances, [(d_term, query)]))
        self._write(tile, Table(d_distances, d_offsets))

    def _write(self, tile: Array, values: Table) -> None:
        self.table.distances[tile], self.table.offsets[tile] = values


def _places(by_row: int, by_column: int, by_key: int) -> api.Places:
    """For a tile of queries and distances, either way round, whose element (x, y) belongs to key `(x + y) % 64`."""
    first, diagonal = api.first_columns(by_row + by_key, by_column + by_key), api.first_columns(1, 1)
    wraps = jnp.concatenate([diagonal >= ROWS - n for n in range(0, ROWS, 8)], axis=1)  # in the earlier distances
    return api.Places(first, 8 * (by_column + by_key), wraps, ROWS * by_key)
