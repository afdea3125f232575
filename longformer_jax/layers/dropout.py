"""Dropout for a model's layers. A mask depends on the row's key, the site and the absolute position alone."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from longformer_jax.attention.dropout import draw_seeds, keep_mask


class DropoutKeys(NamedTuple):
    keys: Array | None  # one per row; None turns dropout off
    positions: Array
    drawn: PyTree = None  # by site and then by count, seeds that `for_layers` has drawn already
    own: PyTree = None  # those of this site

    def at(self, site: int) -> "DropoutKeys":
        """Independent dropout for a numbered part of the module that holds this one."""
        if self.keys is None:
            return self
        return DropoutKeys(_fold_in(self.keys, site), self.positions, None, self.drawn and self.drawn[site])

    def for_layers(self, first: int, count: int, *, sites: int, heads: int) -> list["DropoutKeys"]:
        """`at` each of `count` sites from `first` on, with the seeds of their own `sites` drawn in one step.

        Drawn one by one, XLA joins them into a kernel of thousands of operations, which takes a minute to compile.
        """
        if self.keys is None:
            return [self] * count
        keys, seeds = _draw_for_layers(self.keys, first, count, sites, heads)
        return [DropoutKeys(own, self.positions, drawn) for own, drawn in zip(keys, seeds, strict=True)]

    def seeds(self, count: int) -> Array | None:
        if self.own is not None and count in self.own:
            return self.own[count]
        return None if self.keys is None else draw_seeds(self.keys, count)

    def drop(self, x: Float[Array, "batch length features"], rate: float) -> Float[Array, "batch length features"]:
        if rate == 0 or (seeds := self.seeds(1)) is None:
            return x
        return _drop(x, seeds, self.positions, rate)


@functools.partial(jax.jit, static_argnums=3)
def _drop(x: Array, seeds: Array, positions: Array, rate: float) -> Array:
    kept = keep_mask(seeds[..., :1], seeds[..., 1:], positions[:, None], jnp.arange(x.shape[-1]), rate)
    return jnp.where(kept, x / (1 - rate), 0)


@jax.jit
def _fold_in(keys: Array, site: Array | int) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, site)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _draw_for_layers(keys: Array, first: int, count: int, sites: int, heads: int) -> tuple[list[Array], list[PyTree]]:
    by_layer = jax.vmap(_fold_in, (None, 0))(keys, first + jnp.arange(count))
    by_site = jax.vmap(jax.vmap(_fold_in, (None, 0)), (0, None))(by_layer, jnp.arange(sites))
    # Without the barriers, XLA draws each slice on its own after all, or compiles its users once for each layer.
    tables = lax.optimization_barrier(
        {size: jax.vmap(jax.vmap(functools.partial(draw_seeds, count=size)))(by_site) for size in {1, heads}}
    )

    def of_site(number: int) -> dict[int, Array]:
        index = lax.optimization_barrier(jnp.uint32(number))
        return {size: lax.dynamic_index_in_dim(lax.collapse(x, 0, 2), index, 0, False) for size, x in tables.items()}

    return list(by_layer), [[of_site(n * sites + site) for site in range(sites)] for n in range(count)]
