"""Reopens a converted folder and compares it with its source."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from longformer_jax.errors import UsageError
from longformer_jax.models.config import FORMAT_VERSION
from longformer_jax.models.encoder import LongformerModel
from longformer_jax.models.encoder_config import LongformerConfig
from longformer_jax.models.masked_lm import LongformerForMaskedLM
from longformer_jax.weights import folder, names
from longformer_jax.weights.dense_forward import dense_forward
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


def check(
    draft: Path, origin: str, original: Mapping[str, np.ndarray], reserved: int, encoding: dict[str, list[int]]
) -> list[str]:
    """A line for each check. `original` holds the source's tensors, whose position table has `reserved` rows."""
    saved = Source(draft)
    if sample_encoding(open_tokenizer(saved)) != encoding:
        raise UsageError(
            f"Saved and reopened, the tokenizer of {origin} gives other ids. Name another with --tokenizer."
        )

    config = LongformerConfig.from_dict(folder.read_config(saved, FORMAT_VERSION))
    arrays = names.canonical(folder.read_arrays(saved), config.tie_word_embeddings)
    source_rows = original[names.POSITIONS][reserved:]
    # On so few tokens, every token's window holds all the others.
    count = min(
        min(config.per_layer("attention_window")) // 2 + 1, len(source_rows), config.max_length or 0, _MOST_TOKENS
    )
    ids, types = (
        np.array(encoding.get(key, [0] * len(encoding["input_ids"]))) for key in ("input_ids", "token_type_ids")
    )
    real = ids != config.pad_token_id
    ids, types = ids[real][:count], np.minimum(types[real][:count], config.type_vocab_size - 1)
    if not config.source_max_length:
        arrays[names.POSITIONS] = arrays[names.POSITIONS].copy()
        arrays[names.POSITIONS][config.first_position :][:count] = source_rows[:count]

    ours = _run(dataclasses.replace(config, attention_dilation=1), arrays, origin, ids, types)
    dense = dense_forward(
        original,
        ids,
        types,
        first_position=reserved,
        heads=config.num_attention_heads,
        activation=config.hidden_act,
        eps=config.layer_norm_eps,
    )
    error = np.max([np.abs(a - b).max() for a, b in zip(ours, dense, strict=True) if a is not None and b is not None])
    if not error <= _TOLERANCE:
        raise UsageError(
            f"The converted model differs from {origin} by {error:.1e}, over {_TOLERANCE:g}, so it was not saved. "
            "Please report this, with the model's config.json."
        )
    return [
        f"Tokenizer: reopened, it gives the source's {len(encoding['input_ids'])} ids on a text pair.",
        f"Weights: within {error:.1e} of a dense forward pass of the source on {len(ids)} tokens.",
    ]


def _run(
    config: LongformerConfig, arrays: Mapping[str, np.ndarray], origin: str, ids: np.ndarray, types: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    arrays = {name: array for name, array in arrays.items() if names.part_of(name) != "pooler"}
    # No kernel: it is the weights that are in question, and the card's kernels may not have been checked.
    model: LongformerModel | LongformerForMaskedLM
    if "lm_head.bias" in arrays:
        model = LongformerForMaskedLM._from_arrays(config, arrays, origin, implementation="chunked")
    else:
        model = LongformerModel._from_arrays(config, arrays, origin, add_pooling_layer=False, implementation="chunked")
    with jax.default_matmul_precision("highest"):
        out = jax.jit(lambda model: model(ids[None], token_type_ids=types[None], output_hidden_states=True))(model)
    return np.asarray(out.hidden_states[-1][0]), np.asarray(out.logits[0]) if hasattr(out, "logits") else None
