"""Longformer's tensor names: ours, transformers', and the other spellings that checkpoints use."""

from collections.abc import Mapping

import numpy as np

from longformer_jax.weights.folder import Arrays
from longformer_jax.weights.names import NameTable

WORDS = "embeddings.word_embeddings.weight"
POSITIONS = "embeddings.position_embeddings.weight"
DECODER = "lm_head.decoder.weight"

_OUTPUT_BIAS = "lm_head.decoder.bias"


class _Names(NameTable):
    def canonical(self, stored: Mapping[str, np.ndarray], tied: bool) -> Arrays:
        arrays = super().canonical(stored, tied)
        if _OUTPUT_BIAS in arrays:  # where the two differ, this is the one that transformers applies
            arrays["lm_head.bias"] = arrays.pop(_OUTPUT_BIAS)
        return arrays

    def as_saved(self, canonical: Mapping[str, np.ndarray]) -> Arrays:
        return super().as_saved(canonical) | ({_OUTPUT_BIAS: canonical["lm_head.bias"]} if DECODER in canonical else {})


NAMES = _Names(
    prefix="longformer.",
    parts=("embeddings", "encoder"),
    rules=(
        (r"^embeddings\.(word|position|token_type)$", r"embeddings.\1_embeddings.weight"),
        (r"^embeddings\.norm\.", "embeddings.LayerNorm."),
        (r"^layers\.(\d+)\.attention\.", r"encoder.layer.\1.attention.self."),
        (r"^layers\.(\d+)\.attention_output\.", r"encoder.layer.\1.attention.output.dense."),
        (r"^layers\.(\d+)\.attention_norm\.", r"encoder.layer.\1.attention.output.LayerNorm."),
        (r"^layers\.(\d+)\.(intermediate|output)\.", r"encoder.layer.\1.\2.dense."),
        (r"^layers\.(\d+)\.output_norm\.", r"encoder.layer.\1.output.LayerNorm."),
        (r"^widening\.", "embeddings.projection."),
        (r"^pooler\.", "pooler.dense."),
        (r"^lm_head\.norm\.", "lm_head.layer_norm."),
        (r"^lm_head\.decoder$", DECODER),
        (r"\.(kernel|scale)$", ".weight"),
    ),
    spellings=(
        (r"^(roberta|bert)\.", ""),
        (r"\.gamma$", ".weight"),
        (r"\.beta$", ".bias"),
        (r"^cls\.predictions\.transform\.LayerNorm\.", "lm_head.layer_norm."),
        (r"^cls\.predictions\.(transform\.)?", "lm_head."),
    ),
    ignored=("embeddings.position_ids", "embeddings.token_type_ids"),
    transposes=True,
    tied=(WORDS, DECODER),
)
