"""Layers with full attention in NumPy float64, for the converter's check. They share no code with the models."""

from collections.abc import Mapping

import numpy as np
import scipy


class DenseLayers:
    def __init__(self, arrays: Mapping[str, np.ndarray], activation: str, eps: float) -> None:
        self.arrays, self.activation, self.eps = arrays, activation, eps

    def linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self.arrays[f"{name}.weight"].T + self.arrays.get(f"{name}.bias", 0)

    def norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.eps)
        return x * self.arrays[f"{name}.weight"] + self.arrays.get(f"{name}.bias", 0)

    def attend(
        self,
        x: np.ndarray,
        source: np.ndarray,
        names: list[str],
        heads: int,
        causal: bool = False,
        bias: np.ndarray | float = 0.0,
        rope_theta: float | None = None,
    ) -> np.ndarray:
        """`names` are those of the query's, key's, value's and output's projections."""
        query, key, value = (
            self.linear(rows, name).reshape(len(rows), heads, -1).swapaxes(0, 1)
            for rows, name in zip((x, source, source), names, strict=False)
        )
        size = query.shape[-1]
        if rope_theta is not None:
            turns = np.exp(1j * np.outer(np.arange(len(x)), rope_theta ** (-np.arange(0, size, 2) / size)))
            query, key = ((own[..., : size // 2] + 1j * own[..., size // 2 :]) * turns for own in (query, key))
        scores = (query @ key.conj().swapaxes(1, 2)).real / np.sqrt(size) + bias
        weights = scipy.special.softmax(np.where(np.tri(len(x)), scores, -np.inf) if causal else scores, axis=-1)
        return self.linear((weights @ value).swapaxes(0, 1).reshape(x.shape), names[3])

    def feed_forward(self, x: np.ndarray, first: str, second: str) -> np.ndarray:
        return self.linear(dense_activation(self.activation, self.linear(x, first)), second)

    def each(self, start: str, end: str) -> list[str]:
        count = sum(name.startswith(start) and name.endswith(end) for name in self.arrays)
        return [f"{start}.{number}" for number in range(count)]


def dense_activation(name: str, x: np.ndarray) -> np.ndarray:
    if name == "gelu":
        return x * scipy.special.ndtr(x)
    if name == "tanh":
        return np.tanh(x)
    if name.startswith("gelu"):
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return np.maximum(x, 0) if name == "relu" else x * scipy.special.expit(x)
