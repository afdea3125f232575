"""BERT's forward pass with full attention, in NumPy float64, for the converter to check itself against.

It shares no code with the models.
"""

from collections.abc import Mapping

import numpy as np
from scipy import special


def dense_forward(
    arrays: Mapping[str, np.ndarray],
    ids: np.ndarray,
    types: np.ndarray,
    *,
    first_position: int,
    heads: int,
    activation: str,
    eps: float,
) -> tuple[np.ndarray, np.ndarray | None]:
    """One unpadded text's last hidden states, and its logits if there is an MLM head. The names are canonical."""

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ arrays[f"{name}.weight"].T + arrays[f"{name}.bias"]

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
        return x * arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    words = arrays["embeddings.word_embeddings.weight"]
    x = words[ids].astype(np.float64) + arrays["embeddings.token_type_embeddings.weight"][types]
    x += arrays["embeddings.position_embeddings.weight"][first_position + np.arange(len(ids))]
    x = norm(x, "embeddings.LayerNorm")
    for number in range(sum(name.endswith(".intermediate.dense.weight") for name in arrays)):
        layer = f"encoder.layer.{number}"
        query, key, value = (
            linear(x, f"{layer}.attention.self.{name}").reshape(len(ids), heads, -1).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        weights = special.softmax(query @ key.swapaxes(1, 2) / np.sqrt(query.shape[-1]), axis=-1)
        attended = (weights @ value).swapaxes(0, 1).reshape(x.shape)
        x = norm(x + linear(attended, f"{layer}.attention.output.dense"), f"{layer}.attention.output.LayerNorm")
        wide = _activate(activation, linear(x, f"{layer}.intermediate.dense"))
        x = norm(x + linear(wide, f"{layer}.output.dense"), f"{layer}.output.LayerNorm")
    if "lm_head.bias" not in arrays:
        return x, None
    features = norm(_activate("gelu", linear(x, "lm_head.dense")), "lm_head.layer_norm").astype(np.float32)
    return x, features @ arrays.get("lm_head.decoder.weight", words).T + arrays["lm_head.bias"]


def _activate(name: str, x: np.ndarray) -> np.ndarray:
    if name == "gelu":
        return x * special.ndtr(x)
    if name.startswith("gelu"):
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return np.maximum(x, 0) if name == "relu" else x * special.expit(x)
