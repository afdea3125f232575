"""Score functions for `score_mod`. They use nothing that yours cannot."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from longformer_jax.errors import real_number, whole_number

__all__ = ["alibi", "chain", "soft_cap"]

# From the score, batch, head, query_index and key_index.
ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def soft_cap(cap: float) -> ScoreMod:
    """Squeezes the scores smoothly into the range from `-cap` to `cap`, as Gemma 2 does."""
    cap = real_number("cap", cap, 1e-6)

    def capped(score: jax.Array, batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        return cap * jnp.tanh(score / cap)

    return capped


def alibi(num_heads: int) -> ScoreMod:
    """Lowers each score by its tokens' distance, times the head's slope of Press et al. (2022).

    A head past `num_heads` has no slope, and gives NaN.
    """
    even = 2 ** (whole_number("num_heads", num_heads, 1).bit_length() - 1)
    steps = [*range(2, 2 * even + 1, 2), *range(1, 2 * (num_heads - even), 2)]  # further heads fall between the first
    slopes = [2 ** (-4 * step / even) for step in steps]

    def biased(score: jax.Array, batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        slope = jnp.take(jnp.array(slopes, jnp.float32), head)
        return score - slope * jnp.abs((query - key).astype(jnp.float32))

    return biased


def chain(*score_mods: ScoreMod) -> ScoreMod:
    """Applies them one after another, from the first on."""

    def chained(score: jax.Array, batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        for score_mod in score_mods:
            score = score_mod(score, batch, head, query, key)
        return score

    return chained
