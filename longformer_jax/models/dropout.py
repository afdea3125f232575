"""Dropout for a model's layers. A mask depends on the row's key, the site and the absolute position alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from longformer_jax.attention.dropout import draw_seeds, keep_mask


class Noise(NamedTuple):
    keys: Array | None  # one per row; None turns dropout off
    positions: Array

    def at(self, site: int) -> "Noise":
        """Independent noise for a numbered part of the module that holds this one."""
        if self.keys is None:
            return self
        return self._replace(keys=jax.vmap(jax.random.fold_in, (0, None))(self.keys, site))

    def seeds(self, count: int) -> Array | None:
        return None if self.keys is None else draw_seeds(self.keys, count)

    def drop(self, x: Float[Array, "batch length features"], rate: float) -> Float[Array, "batch length features"]:
        if self.keys is None or rate == 0:
            return x
        seeds = draw_seeds(self.keys, 1)
        kept = keep_mask(seeds[..., :1], seeds[..., 1:], self.positions[:, None], jnp.arange(x.shape[-1]), rate)
        return jnp.where(kept, x / (1 - rate), 0)
