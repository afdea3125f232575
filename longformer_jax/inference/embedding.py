"""One vector for each document."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from longformer_jax.data.examples import Example, Tally
from longformer_jax.data.readers.tables import Row
from longformer_jax.data.sequences import Globals, Piece
from longformer_jax.tasks.predictor import Prediction, Predictor, example_in, model_arguments
from longformer_jax.weights.folder import Json

POOLINGS = ("mean", "first")


class Embedder(Predictor):
    HEAD = "encoder"
    COLUMNS: ClassVar = {"text": ("text",)}
    SETTINGS: ClassVar = {"pooling": "mean", "is_classifier": False}

    @classmethod
    def example(cls, row: Row, settings: Json, tally: Tally) -> Example:
        return example_in(row, "text", tally)

    def global_tokens(self) -> Globals:
        """Otherwise the first token would know only its neighbours, and a classifier was trained so."""
        return "first token" if self.settings["pooling"] == "first" or self.settings["is_classifier"] else "none"

    def outputs(self, model: Any, inputs: Mapping[str, Any], dropout_key: jax.Array | None = None) -> jax.Array:
        hidden = model(**model_arguments(inputs)).last_hidden_state
        if self.settings["pooling"] == "first":
            return hidden[:, 0]
        return jnp.mean(hidden, axis=1, where=inputs["attention_mask"][..., None])

    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction:
        return {"embedding": outputs[0]}
