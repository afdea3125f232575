"""BERT's and BART's forward passes with full attention, in NumPy float64, for the converter to check itself against.

They share no code with the models. The tensors' names are canonical.
"""

from collections.abc import Mapping

import numpy as np
from scipy import special


class _Layers:
    def __init__(self, arrays: Mapping[str, np.ndarray], activation: str, eps: float) -> None:
        self.arrays, self.activation, self.eps = arrays, activation, eps

    def linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self.arrays[f"{name}.weight"].T + self.arrays[f"{name}.bias"]

    def norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.eps)
        return x * self.arrays[f"{name}.weight"] + self.arrays[f"{name}.bias"]

    def attend(
        self, x: np.ndarray, source: np.ndarray, names: list[str], heads: int, causal: bool = False
    ) -> np.ndarray:
        """`names` are those of the query's, key's, value's and output's projections."""
        query, key, value = (
            self.linear(rows, name).reshape(len(rows), heads, -1).swapaxes(0, 1)
            for rows, name in zip((x, source, source), names, strict=False)
        )
        scores = query @ key.swapaxes(1, 2) / np.sqrt(query.shape[-1])
        weights = special.softmax(np.where(np.tri(len(x)), scores, -np.inf) if causal else scores, axis=-1)
        return self.linear((weights @ value).swapaxes(0, 1).reshape(x.shape), names[3])

    def feed_forward(self, x: np.ndarray, first: str, second: str) -> np.ndarray:
        return self.linear(_activate(self.activation, self.linear(x, first)), second)

    def each(self, start: str, end: str) -> list[str]:
        count = sum(name.startswith(start) and name.endswith(end) for name in self.arrays)
        return [f"{start}.{number}" for number in range(count)]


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
    """One unpadded text's last hidden states, and its logits if there is an MLM head."""
    net, words = _Layers(arrays, activation, eps), arrays["embeddings.word_embeddings.weight"]
    x = words[ids].astype(np.float64) + arrays["embeddings.token_type_embeddings.weight"][types]
    x += arrays["embeddings.position_embeddings.weight"][first_position + np.arange(len(ids))]
    x = net.norm(x, "embeddings.LayerNorm")
    for layer in net.each("encoder.layer", ".intermediate.dense.weight"):
        names = [f"{layer}.attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense")]
        x = net.norm(x + net.attend(x, x, names, heads), f"{layer}.attention.output.LayerNorm")
        x += net.feed_forward(x, f"{layer}.intermediate.dense", f"{layer}.output.dense")
        x = net.norm(x, f"{layer}.output.LayerNorm")
    if "lm_head.bias" not in arrays:
        return x, None
    features = net.norm(_activate("gelu", net.linear(x, "lm_head.dense")), "lm_head.layer_norm").astype(np.float32)
    return x, features @ arrays.get("lm_head.decoder.weight", words).T + arrays["lm_head.bias"]


def dense_bart_forward(
    arrays: Mapping[str, np.ndarray],
    ids: np.ndarray,
    targets: np.ndarray,
    first_position: int,
    heads: tuple[int, int],
    activation: str,
) -> tuple[np.ndarray, np.ndarray]:
    """The encoder's last hidden states and the decoder's logits. `heads` has the count of each."""
    net, words = _Layers(arrays, activation, 1e-5), arrays["shared.weight"]

    def embed(tokens: np.ndarray, side: str) -> np.ndarray:
        positions = arrays[f"{side}.embed_positions.weight"][first_position + np.arange(len(tokens))]
        return net.norm(words[tokens].astype(np.float64) + positions, f"{side}.layernorm_embedding")

    x, y = embed(ids, "encoder"), embed(targets, "decoder")
    for layer in net.each("encoder.layers", ".fc1.weight"):
        names = [f"{layer}.self_attn.longformer_self_attn.{name}" for name in ("query", "key", "value")]
        x += net.attend(x, x, [*names, f"{layer}.self_attn.output"], heads[0])
        x = net.norm(x, f"{layer}.self_attn_layer_norm")
        x = net.norm(x + net.feed_forward(x, f"{layer}.fc1", f"{layer}.fc2"), f"{layer}.final_layer_norm")
    for layer in net.each("decoder.layers", ".fc1.weight"):
        for part, causal in (("self_attn", True), ("encoder_attn", False)):
            names = [f"{layer}.{part}.{name}_proj" for name in ("q", "k", "v", "out")]
            y = net.norm(y + net.attend(y, y if causal else x, names, heads[1], causal), f"{layer}.{part}_layer_norm")
        y = net.norm(y + net.feed_forward(y, f"{layer}.fc1", f"{layer}.fc2"), f"{layer}.final_layer_norm")
    return x, y.astype(np.float32) @ words.T + arrays["final_logits_bias"]


def _activate(name: str, x: np.ndarray) -> np.ndarray:
    if name == "gelu":
        return x * special.ndtr(x)
    if name.startswith("gelu"):
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return np.maximum(x, 0) if name == "relu" else x * special.expit(x)
