"""Predictions and embeddings from a model folder or a run."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from longformer_jax.tasks.trained import TrainedModel
from longformer_jax.training.run_model import model_folder


def predict(
    model: str | os.PathLike[str],
    inputs: Iterable[str | Mapping[str, Any]],
    *,
    length: int | None = None,
    dtype: Any = None,
    implementation: str | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Runs a fine-tuned model, as the command `predict` does. Each call loads it, so pass all inputs at once.

    Args:
        model: A model folder, a work directory or a hub id.
        inputs: Strings, or dicts with a file's columns. Question answering needs `question` and `context`, and
            multiple choice also `choices`. An `id` is passed on.
        length: The most tokens in one sequence; by default as in training.
        dtype: The dtype of matmuls; float32 by default.
        implementation: The attention back end, as in `banded_attention`.
        **settings: In place of the model's own, named as the command's options are, such as `may_abstain=True`.

    Returns:
        One dict for each input, in order, with its `id` (or else its number) and the task's fields.
    """
    with model_folder(os.fspath(model)) as folder:
        trained = TrainedModel(folder, settings | {"length": length}, dtype=dtype, implementation=implementation)
        return [{"id": example.id, **prediction} for example, prediction in trained.on_inputs(inputs)]


def embed(
    model: str | os.PathLike[str],
    texts: Iterable[str],
    *,
    pooling: str = "mean",
    length: int | None = None,
    dtype: Any = None,
    implementation: str | None = None,
) -> np.ndarray:
    """One vector for each text, as `[texts, hidden_size]`, from any encoder. The other arguments are `predict`'s.

    Args:
        pooling: "mean" averages the last layer over the text's tokens, special ones included. "first" takes the first
            token, which is then global.
    """
    with model_folder(os.fspath(model)) as folder:
        trained = TrainedModel(folder, {"length": length}, str(pooling), dtype=dtype, implementation=implementation)
        vectors = [prediction["embedding"] for _, prediction in trained.on_inputs(texts)]
    return np.array(vectors, np.float32).reshape(-1, trained.predictor.config.hidden_size)
