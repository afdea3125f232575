"""Attention weights and patterns to look at. The op itself never stores weights."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from longformer_jax.attention.backends.reference import same_segment, weigh
from longformer_jax.attention.call import Settings, Tokens
from longformer_jax.attention.op import banded_attention
from longformer_jax.devices.cards import einsum_to_float32
from longformer_jax.errors import UsageError, whole_number


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionWeights:
    """One layer's attention weights before dropout, in float32. Each pair of tokens is in one of the three arrays.

    With a sink, a query's weights add up to less than 1.

    Attributes:
        band: `[batch, heads, length, window + 1]`. Entry s of query i is for key `i + dilation * (s - window / 2)`.
        to_globals: `[batch, heads, length, globals]`, from the other tokens to the global ones.
        from_globals: `[batch, heads, globals, length]`, from the global tokens to all.
        global_indices: `[batch, globals]`, their positions; -1 is an unused entry.
        dilation: Each head's stride.
    """

    band: Array
    to_globals: Array
    from_globals: Array
    global_indices: Array
    dilation: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def to_dense(self) -> Float[Array, "batch heads length length"]:
        """The weight of every query (axis 2) on every key (axis 3). Its size is quadratic in the length."""
        batch, heads, length, slots = self.band.shape
        b, h, i, slot = jnp.ogrid[:batch, :heads, :length, :slots]
        j = i + jnp.array(self.dilation)[h] * (slot - slots // 2)
        places = self.global_indices[:, None, None, :]
        dense = jnp.zeros((batch, heads, length, length))
        for queries, keys, weights in (
            (i, j, self.band),
            (i, places, self.to_globals),
            (places.swapaxes(2, 3), i.swapaxes(2, 3), self.from_globals),
        ):
            dense = dense.at[b, h, queries, keys].add(weights, mode="drop", wrap_negative_indices=False)
        return dense


class Note(NamedTuple):
    """Of a call of an attention module."""

    out: Array
    weights: AttentionWeights


_notes = contextvars.ContextVar[list[Note] | None]("notes", default=None)


@contextlib.contextmanager
def noting() -> Iterator[list[Note]]:
    """Collects the weights from inside the calls themselves, since a user's layer may change their arguments."""
    before = _notes.set(notes := list[Note]())
    try:
        yield notes
    finally:
        _notes.reset(before)


def noted(out: Array, weights: Callable[[], AttentionWeights]) -> Array:
    """For our attention modules, with their result."""
    if (notes := _notes.get()) is not None:
        notes.append(Note(out, weights()))
    return out


def explained(out: Array, own_weights: Callable[[], AttentionWeights] | None = None) -> Array:
    """For a layer, with its attention's result. Without `own_weights`, that must be just what one of ours gave."""
    if (notes := _notes.get()) is not None:
        notes[:] = [note for note in notes if note.out is out] if own_weights is None else [Note(out, own_weights())]
    return out


def local_weights(
    settings: Settings,
    query: Float[Array, "batch length heads head_dim"],
    key: Float[Array, "batch length heads head_dim"],
    tokens: Tokens,
    global_indices: Int[Array, "batch globals"],
    bias: Array | None = None,
) -> tuple[Float[Array, "batch heads length slots"], Float[Array, "batch heads length globals"], Array]:
    """The weights on the band and on the global keys, and their log-sum-exp. A global query has none here."""
    band, (batch, length, heads, _) = settings.band, query.shape
    i = jnp.arange(length).reshape(1, 1, -1, 1)
    j = i + jnp.array(band.dilation).reshape(1, -1, 1, 1) * jnp.arange(-band.left, band.right + 1)

    def slot_scores(keys: Array) -> Array:
        shifted = key.at[:, keys.T, jnp.arange(heads)].get(mode="clip")
        return einsum_to_float32("bqhd,bqhd->bqh", query, shifted)

    in_band = lax.map(slot_scores, jnp.moveaxis(j[0], 2, 0)).transpose(1, 3, 2, 0)
    bias = None if bias is None else jnp.pad(bias, [*[(0, 0)] * 3, (0, global_indices.shape[1])])
    rows = jnp.arange(batch)[:, None]
    to_globals = einsum_to_float32("bqhd,bghd->bhqg", query, key[rows, global_indices])

    is_global = (jnp.arange(length)[:, None] == global_indices[:, None, :]).any(-1)
    j = jnp.where(is_global[rows[..., None, None], jnp.clip(j, 0, length - 1)], -1, j)
    j = jnp.concatenate([j, jnp.broadcast_to(global_indices[:, None, None, :], to_globals.shape)], axis=-1)
    pattern = (j >= 0) & (j < length) & ~is_global[:, None, :, None] & same_segment(tokens, i, j)
    terms = tokens.terms.for_all_pairs().map(keys=lambda x: jnp.take_along_axis(x, j, axis=3, mode="clip"))
    weights, lse = weigh(settings, jnp.concatenate([in_band, to_globals], axis=-1), pattern, terms, bias)
    return weights[..., : band.slots], weights[..., band.slots :], lse


def plot_attention_pattern(
    length: int,
    *,
    window: int | tuple[int, int],
    dilation: int = 1,
    causal: bool = False,
    global_indices: Sequence[int] = (),
    ax: Any = None,
) -> Any:
    """Draws which queries (rows) see which keys (columns) under `banded_attention`. Needs matplotlib.

    Args:
        length: The number of tokens.
        window: As in `banded_attention`.
        dilation: One head's stride.
        causal: As in `banded_attention`.
        global_indices: The positions of the global tokens.
        ax: The matplotlib Axes to draw on. A new figure's by default.

    Returns:
        The Axes.
    """
    try:
        from matplotlib import pyplot
    except ImportError:
        raise UsageError("Plotting needs matplotlib: pip install matplotlib.") from None
    # With equal scores and one-hot values, the op's output is its own pattern.
    one_hot = np.eye(whole_number("length", length, 1), dtype=np.float32)[None, :, None, :]
    weights = banded_attention(
        0 * one_hot,
        0 * one_hot,
        one_hot,
        window=window,
        dilation=dilation,
        causal=causal,
        global_indices=np.array([list(global_indices)]),
        implementation="reference",
    )
    ax = pyplot.subplots()[1] if ax is None else ax
    ax.imshow(np.asarray(weights[0, :, 0] > 0), cmap="Greens", vmin=0, vmax=1.3)
    ax.set(xlabel="key", ylabel="query")
    return ax
