"""LED's tensor names: ours, transformers', and BART's."""

from collections.abc import Mapping

import numpy as np

from longformer_jax.errors import UsageError
from longformer_jax.weights.folder import Arrays
from longformer_jax.weights.names import NameTable

WORDS, BIAS = "shared.weight", "final_logits_bias"
POSITIONS, DECODER_POSITIONS = "encoder.embed_positions.weight", "decoder.embed_positions.weight"


class _Names(NameTable):
    def canonical(self, stored: Mapping[str, np.ndarray], tied: bool) -> Arrays:
        """A checkpoint may hold the tied embeddings under any of their four names, and may lack the logits' bias."""
        arrays = super().canonical(stored, tied)
        if WORDS not in arrays:
            raise UsageError("The checkpoint has no token embeddings of BART's or LED's. Check that it is one.")
        return arrays | {BIAS: arrays.get(BIAS, np.zeros(len(arrays[WORDS]), np.float32)).reshape(-1)}

    def as_saved(self, canonical: Mapping[str, np.ndarray]) -> Arrays:
        return {self.prefix + name: x for name, x in canonical.items() if name != BIAS} | {BIAS: canonical[BIAS][None]}

    def saved_name(self, ours: str) -> str:
        return BIAS if ours == BIAS else self.prefix + self.canonical_name(ours)


NAMES = _Names(
    prefix="led.",
    parts=("shared", "encoder", "decoder", BIAS),
    rules=(
        (r"^shared$", WORDS),
        (r"^(\w+)\.position$", r"\1.embed_positions.weight"),
        (r"^(\w+)\.norm\.", r"\1.layernorm_embedding."),
        (r"^(encoder\.layers\.\d+)\.attention\.", r"\1.self_attn.longformer_self_attn."),
        (r"\.attention_output\.", ".self_attn.output."),
        *((rf"attention\.{x}\.", f"attention.{x[0]}_proj.") for x in ("query", "key", "value")),
        (r"attention\.output\.", "attention.out_proj."),
        (r"\.attention\.", ".self_attn."),
        (r"\.cross_attention\.", ".encoder_attn."),
        (r"\.attention_norm\.", ".self_attn_layer_norm."),
        (r"\.cross_norm\.", ".encoder_attn_layer_norm."),
        (r"\.output_norm\.", ".final_layer_norm."),
        (r"(\d)\.intermediate\.", r"\1.fc1."),
        (r"(\d)\.output\.", r"\1.fc2."),
        (r"\.(kernel|scale)$", ".weight"),
    ),
    spellings=(
        (r"^model\.", ""),
        (r"^((en|de)coder\.embed_tokens|lm_head)\.weight$", WORDS),
        *(
            (rf"^(encoder\..*\.self_attn)\.{x[0]}_proj\.", rf"\1.longformer_self_attn.{x}.")
            for x in ("query", "key", "value")
        ),
        (r"^(encoder\..*\.self_attn)\.out_proj\.", r"\1.output."),
    ),
    ignored=("encoder.version", "decoder.version"),
    transposes=True,
)
