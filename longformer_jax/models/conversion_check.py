"""Reopens a converted folder and compares it with its source."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from longformer_jax.errors import UsageError
from longformer_jax.models.encoder_config import LongformerConfig
from longformer_jax.weights.source import Source
from longformer_jax.weights.tokenizer import open_tokenizer

_PAIR = (
    "Where did Zoë's naïve RÉSUMÉ go in 1999?",
    " It went  to Köln, 東京 and Москва,\nand it didn't come back for 3.5 years (unbelievably).",
)
_MOST_TOKENS = 64
_TOLERANCE = 1e-3


def sample_encoding(tokenizer: object) -> dict[str, list[int]]:
    return dict(tokenizer(*_PAIR, verbose=False))  # type: ignore[operator]


def sample_length(layers: LongformerConfig, *limits: int) -> int:
    """On so few tokens, every token's window holds all the others."""
    return min(min(layers.per_layer("attention_window")) // 2 + 1, *limits, _MOST_TOKENS)


@dataclasses.dataclass(frozen=True)
class Neutral:
    """Takes out of a converted model what makes it differ from its source by design."""

    interpolated: bool
    pooling_counts: bool  # whether the second level already changes the outputs

    def __call__(
        self, config: Any, arrays: Mapping[str, np.ndarray], positions: str, first: int, source_rows: np.ndarray
    ) -> tuple[Any, dict[str, np.ndarray]]:
        kept = {name: array for name, array in arrays.items() if not (self.pooling_counts and ".pooled." in name)}
        if self.interpolated:
            kept[positions] = kept[positions].copy()
            kept[positions][first : first + len(source_rows)] = source_rows
        layers = () if self.pooling_counts else config.pooling_layers
        return dataclasses.replace(config, attention_dilation=1, pooling_layers=layers), kept


def check(draft: Path, family: Any, encoding: dict[str, list[int]], neutral: Neutral) -> list[str]:
    """A line for each check. `family` is an `EncoderSource` or its like."""
    origin = family.source.name
    if sample_encoding(open_tokenizer(Source(draft))) != encoding:
        raise UsageError(
            f"Saved and reopened, the tokenizer of {origin} gives other ids. Name another with --tokenizer."
        )
    count, ours, dense = family.outputs(draft, encoding, neutral)
    error = np.max([np.abs(np.asarray(a) - b).max() for a, b in zip(ours, dense, strict=True)])
    if not error <= _TOLERANCE:
        raise UsageError(
            f"The converted model differs from {origin} by {error:.1e}, over {_TOLERANCE:g}, so it was not saved. "
            "Please report this, with the model's config.json."
        )
    return [
        f"Tokenizer: reopened, it gives the source's {len(encoding['input_ids'])} ids on a text pair.",
        f"Weights: within {error:.1e} of a dense forward pass of the source on {count} tokens.",
    ]


def require_shape(arrays: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...], source: Source) -> None:
    if name not in arrays or arrays[name].shape != shape:
        raise UsageError(
            f"{source.name} has no tensor {name} of shape {shape}. Check that its config.json is the weights' own."
        )


def as_float32(array: np.ndarray) -> np.ndarray:
    """A quantised tensor stays as it is, to be refused by name when it is loaded."""
    return array if array.dtype.kind in "iub" else array.astype(np.float32, copy=False)
