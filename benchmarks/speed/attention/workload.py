"""One attention problem: its inputs, its useful work, and its answer in float64."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from longformer_jax.attention.dropout import draw_seeds, keep_mask, row_keys

# As a share of the largest value. The peers round their scores and sums in the inputs' dtype.
_TOLERANCE = {"float32": 1e-4, "float16": 6e-3, "bfloat16": 5e-2}
_CHECKED_ROWS = 24
CAP = 2.0  # low enough that the check would miss neither it nor its slope


class WrongResultError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Workload:
    batch: int
    length: int
    heads: int
    dtype: str
    window: int | None = 512  # None is full attention
    head_dim: int = 64
    backward: bool = True
    causal: bool = False
    dilation: int = 1
    global_tokens: int = 0  # the first ones
    dropout: float = 0.0
    masked: bool = False  # whether it has a padding mask, which is all true so that the work is the same
    document: int | None = None  # the length of each packed document
    scores: Literal["soft cap", "ALiBi"] | None = None

    def but(self, **changes: Any) -> "Workload":
        return dataclasses.replace(self, **changes)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.length, self.heads, self.head_dim

    @property
    def sides(self) -> tuple[int, int]:
        window = 2 * self.length if self.window is None else self.window
        return (window, 0) if self.causal else (window // 2, window // 2)

    @property
    def slopes(self) -> np.ndarray:
        """ALiBi's, as in its paper's code."""
        even = 2 ** int(np.log2(self.heads))
        first, between = (2 ** (-8 * np.arange(1, count + 1) / count) for count in (even, 2 * even))
        return np.concatenate([first, between[::2]])[: self.heads]

    @property
    def useful_flops(self) -> float:
        """4 x attended pairs x head size, and 3.5 times that with the backward pass. Packing is not counted."""
        # Pairs of two ordinary tokens, then those with a global one.
        ordinary = self.length - self.global_tokens
        distances = self.dilation * np.abs(np.arange(-self.sides[0], self.sides[1] + 1))
        with_global = self.length**2 - ordinary**2
        if self.causal:
            with_global = (with_global + self.global_tokens) // 2
        pairs = int(np.maximum(ordinary - distances, 0).sum()) + with_global
        return 4 * self.batch * self.heads * pairs * self.head_dim * (3.5 if self.backward else 1)

    def attends(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        slot, remainder = np.divmod(j - i, self.dilation)
        in_band = (remainder == 0) & (-self.sides[0] <= slot) & (slot <= self.sides[1])
        together = i // (self.document or self.length) == j // (self.document or self.length)
        return (in_band | (np.minimum(i, j) < self.global_tokens)) & ((j <= i) | (not self.causal)) & together

    def token_arrays(self) -> dict[str, np.ndarray]:
        """As the op names them."""
        positions = np.tile(np.arange(self.length, dtype=np.int32), (self.batch, 1))
        return (
            ({"attention_mask": positions >= 0} if self.masked else {})
            | ({"segment_ids": positions // self.document} if self.document else {})
            | ({"global_indices": positions[:, : self.global_tokens]} if self.global_tokens else {})
        )

    def inputs(self) -> np.ndarray:
        """Query, key, value and the output's cotangent."""
        return _random((4, *self.shape), self.dtype)

    def probe(self) -> np.ndarray:
        """A cotangent that is zero but in a few rows. Those rows then give every gradient, at any length."""
        d_out = np.zeros_like(self.inputs()[3])
        d_out[:, self._checked_rows] = self.inputs()[3][:, self._checked_rows]
        return d_out

    def check(self, results: list[np.ndarray]) -> None:
        """Holds the output, and any gradients for `probe`, to the dense formula on the first and the last head."""
        for row, head in {(0, 0), (self.batch - 1, self.heads - 1)}:
            out, *gradients = (np.asarray(result[row, :, head], np.float64) for result in results)
            expected = self._expected(row, head)
            names = ("output", "query gradient", "key gradient", "value gradient")
            for name, got, want in zip(names, (out[self._checked_rows], *gradients), expected, strict=False):
                error = np.abs(got - want).max() / np.abs(want).max()
                if not error <= _TOLERANCE[self.dtype]:
                    raise WrongResultError(f"its {name} is off by {error:.2g} of the largest value")

    @property
    def _checked_rows(self) -> np.ndarray:
        return np.unique(np.linspace(0, self.length - 1, _CHECKED_ROWS).astype(int))

    def _expected(self, row: int, head: int) -> list[np.ndarray]:
        i, j, scale = self._checked_rows, np.arange(self.length), self.head_dim**-0.5
        query, key, value, d_out = self.inputs()[:, row, :, head].astype(np.float64)
        scores = scale * query[i] @ key.T
        if self.scores == "soft cap":
            scores, scale = CAP * np.tanh(scores / CAP), scale / np.cosh(scores / CAP) ** 2
        elif self.scores == "ALiBi":
            scores -= self.slopes[head] * np.abs(i[:, None] - j)
        scores = np.where(self.attends(i[:, None], j), scores, -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        kept: Any = 1.0
        if self.dropout:
            seed_i, seed_j = draw_seeds(row_keys(dropout_key(), self.batch), self.heads)[row, head]
            mask = keep_mask(seed_i, seed_j, jnp.asarray(i[:, None]), jnp.asarray(j), self.dropout)
            kept = np.asarray(mask) / (1 - self.dropout)
        d_weights = d_out[i] @ value.T * kept
        d_scores = scale * weights * (d_weights - (weights * d_weights).sum(1, keepdims=True))
        d_query = np.zeros_like(query)
        d_query[i] = d_scores @ key
        return [(weights * kept) @ value, d_query, d_scores.T @ query[i], (weights * kept).T @ d_out[i]]


def dropout_key() -> jax.Array:
    return jax.random.key(0)


@functools.lru_cache(maxsize=1)
def _random(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.asarray(jax.random.normal(jax.random.key(1), shape, dtype))
