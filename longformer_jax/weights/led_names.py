"""LED's tensor names: ours, transformers', and BART's. A canonical name is transformers' LED's, without the prefix."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from longformer_jax.errors import UsageError
from longformer_jax.files import write_json
from longformer_jax.weights import folder, names

GENERATION_FILE = "generation_config.json"
WORDS, BIAS = "shared.weight", "final_logits_bias"
POSITIONS, DECODER_POSITIONS = "encoder.embed_positions.weight", "decoder.embed_positions.weight"
ATTENTION = "encoder.layers.{}.self_attn.longformer_self_attn"
PARTS = ("shared", "encoder", "decoder", BIAS)

_OTHER_SPELLINGS = (
    (r"^(led|model)\.", ""),
    (r"^((en|de)coder\.embed_tokens|lm_head)\.weight$", WORDS),
    *(
        (rf"^(encoder\..*\.self_attn)\.{x[0]}_proj\.", rf"\1.longformer_self_attn.{x}.")
        for x in ("query", "key", "value")
    ),
    (r"^(encoder\..*\.self_attn)\.out_proj\.", r"\1.output."),
)
_OURS_TO_CANONICAL = (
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
)


def canonical(stored: Mapping[str, np.ndarray], tied: bool = True) -> dict[str, np.ndarray]:
    """A checkpoint may hold the tied embeddings under any of their four names, and may lack the logits' bias."""
    arrays = names.respelled(stored, _OTHER_SPELLINGS, dropped=("encoder.version", "decoder.version"))
    if WORDS not in arrays:
        raise UsageError("The checkpoint has no token embeddings of BART's or LED's. Check that it is one.")
    return arrays | {BIAS: arrays.get(BIAS, np.zeros(len(arrays[WORDS]), np.float32)).reshape(-1)}


def with_prefix(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {f"led.{name}": array for name, array in arrays.items() if name != BIAS} | {BIAS: arrays[BIAS][None]}


def to_stored(ours: Mapping[str, Any]) -> dict[str, Any]:
    return with_prefix(names.to_canonical(ours, _OURS_TO_CANONICAL))


def from_stored(
    stored: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]], origin: str
) -> dict[str, np.ndarray]:
    return names.from_stored(stored, shapes, origin, _OURS_TO_CANONICAL, PARTS)


def write_folder(path: Path, config: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """What `config` has under "generation" gets a file of its own."""
    folder.write_folder(path, {name: value for name, value in config.items() if name != "generation"}, arrays)
    write_json(path / GENERATION_FILE, config["generation"])
