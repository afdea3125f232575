"""What all three kernels compute for a tile of query-key pairs."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from longformer_jax.attention.backends.triton.memory import Ref, load
from longformer_jax.attention.backends.triton.tiling import padded_size
from longformer_jax.attention.backends.triton.walk import OwnTile, iota, walk_band
from longformer_jax.attention.call import HIDDEN, LOG2_E, PADDING, Settings
from longformer_jax.attention.dropout import keep_mask
from longformer_jax.attention.tiles import Tiling, divide

Carry = TypeVar("Carry")


class Pairs(NamedTuple):
    """A tile of pairs. It has queries along its rows, or keys if `transposed`."""

    settings: Settings
    refs: dict[str, Ref]
    i: Array  # query indices
    j: Array  # key indices
    stride: Array | int | None  # None for global keys, which have no slot
    mask: Array | None
    transposed: bool = False

    def per_query(self, vector: Array) -> Array:
        return vector[None, :] if self.transposed else vector[:, None]

    def per_key(self, vector: Array) -> Array:
        return vector[:, None] if self.transposed else vector[None, :]

    def dot(self, query_side: Array, key_side: Array) -> Array:
        rows, columns = (key_side, query_side) if self.transposed else (query_side, key_side)
        return matmul(self.settings, rows, columns, contract=1)

    def scores(self, query: Array, key: Array, with_slopes: bool = False) -> tuple[Array, Array | None]:
        """With the score function's slopes, if they are wanted and not 1."""
        settings, refs = self.settings, self.refs
        scores = self.dot(query, key) * (settings.scale * (1 if self._is_in_nats else LOG2_E))
        if "bias" in refs and self.stride is not None:
            rows = self.i if refs["bias"].shape[0] > 1 else jnp.zeros_like(self.i)
            scores += load(refs["bias"], self.per_query(rows), self.bias_columns()).astype(jnp.float32)

        masks = [] if self.mask is None else [self.mask]
        if "segments" in refs:
            own = load(refs["segments"], settings.query_start + self.i, outside=PADDING)
            theirs = load(refs["segments" if self.stride is None else "band_segments"], self.j, outside=HIDDEN)
            masks.append(self.per_query(own) == self.per_key(theirs))
        if self.stride is None and settings.band.causal:
            masks.append(self.per_key(self.key_places()) <= self.per_query(settings.query_start + self.i))
        slopes: list[Array] = []
        if settings.score_mod is not None:
            masks += [scores != -jnp.inf] * ("bias" in refs)
            program = settings.score_mod.program
            modified, *slopes = program.in_kernel(scores, self._terms(), with_slopes and not program.is_additive)
            scores = jnp.broadcast_to(modified, scores.shape)
        for mask in masks:
            scores = jnp.where(mask, scores, -jnp.inf)
        return scores, jnp.where(scores == -jnp.inf, 0, slopes[0]) if slopes else None

    def _terms(self) -> list[Array]:
        readers: dict[str, Callable[[Ref], Array]] = {
            "heads": lambda ref: ref[0],
            "queries": lambda ref: self.per_query(load(ref, self.i)),
            "keys": lambda ref: self.per_key(load(ref, self.j)),
        }
        return [
            read(ref)
            for kind, read in readers.items()
            for name, ref in self.refs.items()
            if name.startswith(f"{kind} ")
        ]

    @property
    def _is_in_nats(self) -> bool:
        return "bias" in self.refs or self.settings.score_mod is not None

    def key_places(self) -> Array:
        return load(self.refs["key_places"], self.j) if self.stride is None and "key_places" in self.refs else self.j

    def in_base_2(self, score_difference: Array) -> Array:
        """With a bias or a score function, scores change base only once the row's highest is subtracted.

        A mask of the lowest float would overflow, and one of -1e9 might round differently in each kernel.
        """
        return score_difference * LOG2_E if self._is_in_nats else score_difference

    def bias_columns(self) -> Array:
        """`slot + left`, which is out of bounds for a pair outside the band."""
        assert self.stride is not None
        # A query and its keys leave the same remainder, so each side is divided alone, not once per pair.
        query_steps = divide(self.settings.query_start + self.i, self.stride)
        return self.per_key(divide(self.j, self.stride)) - self.per_query(query_steps - self.settings.band.left)

    def kept(self) -> Array | None:
        if "dropout_seeds" not in self.refs:
            return None
        seeds, offset = self.refs["dropout_seeds"], self.refs["position_offset"][0]
        i, j = self.per_query(offset + self.settings.query_start + self.i), self.per_key(offset + self.key_places())
        return keep_mask(seeds[0], seeds[1], i, j, self.settings.dropout_rate)


def walk_keys(
    visit: Callable[[Pairs, Carry], Carry],
    carry: Carry,
    settings: Settings,
    refs: dict[str, Ref],
    queries: OwnTile,
    tiling: Tiling,
) -> Carry:
    """Visits every key tile of a query tile: the band's, then the global ones."""

    def visit_band(j: Array, in_band: Array | None, carry: Carry) -> Carry:
        return visit(Pairs(settings, refs, queries.rows, j, queries.stride, in_band), carry)

    carry = walk_band(
        visit_band,
        carry,
        queries,
        tiling,
        sides=(settings.band.left, settings.band.right),
        lengths=(refs["query"].shape[0], refs["key"].shape[0]),
        shift=settings.query_start,
    )
    if "global_indices" not in refs:
        return carry
    global_count = refs["global_indices"].shape[0]
    size = min(tiling.other, padded_size(global_count))

    def visit_globals(tile: Array, carry: Carry) -> Carry:
        j = load(refs["global_indices"], tile * size + iota(size), outside=-1)
        return visit(Pairs(settings, refs, queries.rows, j, None, None), carry)

    # The count must not look constant. Triton would unroll one pass and move the queries to registers, which spill.
    tiles = pl.cdiv(global_count, size)
    return lax.fori_loop(jnp.int32(0), jnp.minimum(tiles, tiles + pl.program_id(0)), visit_globals, carry)


def matmul(settings: Settings, left: Array, right: Array, contract: int = 0) -> Array:
    left = left.astype(right.dtype)
    if settings.interpret:  # see einsum_to_float32
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return lax.dot_general(
        left,
        right,
        (((1,), (contract,)), ((), ())),
        precision=settings.precision,
        preferred_element_type=jnp.float32,
    )
