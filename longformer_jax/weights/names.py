"""The encoder's tensor names: ours, transformers', and the other spellings that checkpoints use."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from longformer_jax.errors import UsageError

logger = logging.getLogger(__name__)

Rules = tuple[tuple[str, str], ...]  # patterns and their replacements

PREFIX = "longformer."
WORDS = "embeddings.word_embeddings.weight"
POSITIONS = "embeddings.position_embeddings.weight"
DECODER = "lm_head.decoder.weight"

# Applied in order. A canonical name is transformers' Longformer's, without the prefix.
_OTHER_SPELLINGS = (
    (r"^(longformer|roberta|bert)\.", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^cls\.predictions\.transform\.LayerNorm\.", "lm_head.layer_norm."),
    (r"^cls\.predictions\.(transform\.)?", "lm_head."),
)
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")

# From our names to canonical ones, applied in order. A kernel is also transposed.
_OURS_TO_CANONICAL = (
    (r"^longformer\.", ""),
    (r"^embeddings\.(word|position|token_type)$", r"embeddings.\1_embeddings.weight"),
    (r"^embeddings\.norm\.", "embeddings.LayerNorm."),
    (r"^layers\.(\d+)\.attention\.", r"encoder.layer.\1.attention.self."),
    (r"^layers\.(\d+)\.attention_output\.", r"encoder.layer.\1.attention.output.dense."),
    (r"^layers\.(\d+)\.attention_norm\.", r"encoder.layer.\1.attention.output.LayerNorm."),
    (r"^layers\.(\d+)\.(intermediate|output)\.", r"encoder.layer.\1.\2.dense."),
    (r"^layers\.(\d+)\.output_norm\.", r"encoder.layer.\1.output.LayerNorm."),
    (r"^pooler\.", "pooler.dense."),
    (r"^lm_head\.norm\.", "lm_head.layer_norm."),
    (r"^lm_head\.decoder$", DECODER),
    (r"\.(kernel|scale)$", ".weight"),
)
ENCODER_PARTS = ("embeddings", "encoder")


def part_of(name: str) -> str:
    """One of `ENCODER_PARTS`, or the name of a head."""
    return _rewrite(name, _OURS_TO_CANONICAL).split(".")[0]


def canonical(stored: Mapping[str, np.ndarray], tied: bool) -> dict[str, np.ndarray]:
    """A checkpoint's tensors under one spelling. A `tied` decoder is left out, if it does repeat the embeddings."""
    arrays = respelled(stored, _OTHER_SPELLINGS, dropped=_BUFFERS)
    if "lm_head.decoder.bias" in arrays:  # where the two differ, this is the one that transformers applies
        arrays["lm_head.bias"] = arrays.pop("lm_head.decoder.bias")
    if tied and DECODER in arrays and WORDS in arrays and np.array_equal(arrays[DECODER], arrays[WORDS]):
        del arrays[DECODER]
    return arrays


def respelled(stored: Mapping[str, np.ndarray], rules: Rules, dropped: tuple[str, ...]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for spelling, array in stored.items():
        name = _rewrite(spelling, rules)
        if name in arrays and not np.array_equal(arrays[name], array):
            raise UsageError(f"The checkpoint holds two different tensors for {name}. Save the model again.")
        if name not in dropped:
            arrays[name] = array
    return arrays


def with_prefix(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """From canonical names to those that transformers saves."""
    inside = (*ENCODER_PARTS, "pooler")
    has_head = any(part_of(name) not in inside for name in arrays)
    stored = {PREFIX * (has_head and part_of(name) in inside) + name: array for name, array in arrays.items()}
    return stored | ({"lm_head.decoder.bias": stored["lm_head.bias"]} if DECODER in stored else {})


def to_stored(ours: Mapping[str, Any]) -> dict[str, Any]:
    return with_prefix(to_canonical(ours, _OURS_TO_CANONICAL))


def to_canonical(ours: Mapping[str, Any], rules: Rules) -> dict[str, np.ndarray]:
    return {_rewrite(name, rules): _turned(name, np.asarray(array)) for name, array in ours.items()}


def from_stored(
    stored: Mapping[str, np.ndarray],
    shapes: Mapping[str, tuple[int, ...]],
    origin: str,
    rules: Rules = _OURS_TO_CANONICAL,
    parts: tuple[str, ...] = ENCODER_PARTS,
) -> dict[str, np.ndarray]:
    """The tensors for a model with these `shapes`, under our names. A head, which is whatever lies outside `parts`,
    is left out if it is wholly absent.
    """
    present = {part_of(name) for name in stored}
    unused, arrays = set(stored), {}
    for name, shape in shapes.items():
        theirs, wanted = _rewrite(name, rules), shape[::-1] if name.endswith(".kernel") else shape
        if part_of(name) not in (*parts, *present):
            continue
        if theirs not in stored:
            raise UsageError(f"{origin} has no tensor {theirs}. Check that its config.json is the weights' own.")
        if stored[theirs].shape != wanted:
            raise UsageError(
                f"Tensor {theirs} is {stored[theirs].shape} in {origin}, but the config makes it {wanted}. "
                "Use the config it was saved with."
            )
        if stored[theirs].dtype.kind in "iub":
            raise UsageError(
                f"Tensor {theirs} in {origin} is {stored[theirs].dtype}. Use a copy that is not quantised."
            )
        arrays[name] = _turned(name, stored[theirs])
        unused.remove(theirs)
    for name in sorted(unused):
        if part_of(name) in parts:
            raise UsageError(f"{origin} has a tensor {name} that the config has no place for. Use its own config.")
    if unused:
        logger.info("Not using the %s in %s.", " and ".join(sorted({part_of(name) for name in unused})), origin)
    return arrays


def _turned(our_name: str, array: np.ndarray) -> np.ndarray:
    return array.T if our_name.endswith(".kernel") else array


def _rewrite(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
