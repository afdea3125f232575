"""Banded attention in plain jnp: a loop over blocks of queries, each against the keys that its band covers."""

from longformer_jax.attention.backends.chunked.passes import backward, forward
from longformer_jax.attention.backends.recompute import Passes

PASSES = Passes(forward, backward)
