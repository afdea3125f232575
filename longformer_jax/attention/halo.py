"""Makes one stretch of a split sequence into an ordinary call with more keys than queries.

Its keys are the halo before it, its own, the halo after it, and a copy of each global key. The band sees no global
key wherever it lies, so each pair still counts once.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from longformer_jax.attention.call import HIDDEN, PADDING, Operands, Settings, Tokens
from longformer_jax.attention.stretch import Stretch


def with_neighbours(
    stretch: Stretch, settings: Settings, operands: Operands, tokens: Tokens
) -> tuple[Settings, Operands, Tokens]:
    assert tokens.segments is not None
    assert tokens.band_segments is not None
    band, globals_at = settings.band, tokens.global_indices
    furthest = (stretch.parts - 1) * stretch.size
    before, after = (min(side * max(band.dilation), furthest) for side in (band.left, band.right))
    first, keys = stretch.start - before, before + stretch.size + after
    exists = (first + jnp.arange(keys) >= 0) & (first + jnp.arange(keys) < stretch.length)

    def with_globals(near: Array, own: Array) -> Array:
        return near if globals_at is None else jnp.concatenate([near, stretch.read_rows(own, globals_at)], axis=1)

    key, value = (with_globals(stretch.with_halo(x, before, after), x) for x in (operands.key, operands.value))
    band_segments = jnp.where(exists, stretch.with_halo(tokens.band_segments, before, after), HIDDEN)
    segments = jnp.where(exists, stretch.with_halo(tokens.segments, before, after), PADDING)
    near = tokens._replace(
        segments=with_globals(segments, tokens.segments),
        band_segments=band_segments,
        position_offset=tokens.position_offset + first,
    )
    if globals_at is not None:
        batch, slots = globals_at.shape
        near = near._replace(
            band_segments=jnp.pad(band_segments, ((0, 0), (0, slots)), constant_values=HIDDEN),
            global_indices=jnp.where(globals_at < 0, -1, keys + jnp.arange(slots, dtype=jnp.int32)),
            key_places=jnp.concatenate(
                [jnp.tile(jnp.arange(keys, dtype=jnp.int32), (batch, 1)), globals_at - first], 1
            ),
        )
    settings = dataclasses.replace(settings, query_start=before, global_rows=False)
    return settings, operands._replace(key=key, value=value), near
