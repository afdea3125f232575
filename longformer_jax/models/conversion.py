"""Turns a RoBERTa, XLM-R, CamemBERT or BERT into a Longformer, or makes a Longformer longer."""

import dataclasses
import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from longformer_jax.errors import UsageError, one_of, whole_number
from longformer_jax.files import replacing_folder
from longformer_jax.models import conversion_check
from longformer_jax.models.config import FORMAT_VERSION
from longformer_jax.models.encoder_config import LONG_MODEL_TYPES, SHORT_MODEL_TYPES, LongformerConfig, is_short
from longformer_jax.weights import folder, names
from longformer_jax.weights.lengthen import POSITION_METHODS, global_copies, lengthen_positions
from longformer_jax.weights.source import CONFIG, Source
from longformer_jax.weights.tokenizer import check_tokenizer, open_tokenizer, save_tokenizer

logger = logging.getLogger(__name__)

_MODEL_FILE = re.compile(
    r"(config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt|"
    r"(sentencepiece\.bpe|spiece|tokenizer)\.model|(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|"
    r"\.DS_Store"
)


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    max_length: int = 4096,
    window: Any = None,
    dilation: Any = None,
    positions: str = "copy",
    seed: int = 0,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> str:
    """Writes a long version of `model`, with its tokenizer, and checks it against the source.

    The folder `output` appears only once it is whole and has passed the checks.

    Args:
        model: A folder or hub id: a RoBERTa, XLM-R, CamemBERT or BERT, or a Longformer to extend.
        output: The new model folder.
        max_length: The longest input, in tokens.
        window: An even int, or one per layer. 512 by default; a Longformer keeps its own.
        dilation: An int, or one entry per layer, each an int or one per head. 1 by default; a Longformer keeps its own.
        positions: "copy" repeats the source's position rows, "interpolate" stretches them, and "random" keeps them
            and draws the new ones.
        seed: For "random".
        revision: A branch, tag or commit of `model` on the hub.
        tokenizer: A folder or hub id to take the tokenizer from, if `model` has none.
        overwrite: Replace a model that is already at `output`.

    Returns:
        A report of what was written and checked, in a few lines.

    Raises:
        ValueError: If the model is of another family or damaged, `output` is taken, or a check fails.
    """
    whole_number("max_length", max_length, 1)
    whole_number("seed", seed, 0)
    one_of("positions", positions, POSITION_METHODS)
    output = Path(output).expanduser()
    _check_output(output, overwrite)

    source = Source(model, revision)
    stored = folder.read_config(source, FORMAT_VERSION)
    _check_family(stored, source.name)
    words = open_tokenizer(source if tokenizer is None else Source(tokenizer), "Name another with --tokenizer.")
    original = _as_longformer(stored, words) if is_short(stored) else LongformerConfig.from_dict(stored)
    if original.max_length is None:
        raise UsageError(f"{source.name} has rotary positions, so it takes any length as it is.")
    check_tokenizer(
        words, original.vocab_size, original.pad_token_id, "Name the model's own tokenizer with --tokenizer."
    )
    config = dataclasses.replace(
        original,
        max_position_embeddings=original.first_position + max_length,
        attention_window=original.attention_window if window is None else window,
        attention_dilation=original.attention_dilation if dilation is None else dilation,
        source_max_length=0 if positions == "interpolate" else min(original.max_length, max_length),
    )

    arrays = _read_tensors(source, stored, original)
    reserved = 0 if _lacks_reserved_rows(stored) else original.first_position
    table = arrays[names.POSITIONS]
    front = table[:reserved] if reserved else np.zeros((config.first_position, table.shape[1]), np.float32)
    rows = lengthen_positions(table[reserved:], max_length, positions, config.initializer_range, seed)
    lengthened = (global_copies(arrays) if is_short(stored) else {}) | arrays
    lengthened[names.POSITIONS] = np.concatenate([front, rows])
    if names.DECODER in arrays:
        config = dataclasses.replace(config, tie_word_embeddings=False)

    kind = "LongformerForMaskedLM" if "lm_head.bias" in arrays else "LongformerModel"
    with replacing_folder(output) as draft:
        folder.write_folder(draft, {"architectures": [kind], **config.to_dict()}, names.with_prefix(lengthened))
        expected_ids = conversion_check.sample_encoding(words)
        save_tokenizer(words, draft, max_length)
        checks = conversion_check.check(draft, source.name, arrays, reserved, expected_ids)
        _check_output(output, overwrite)
    summary = f"Wrote {output}: a {kind} for {max_length:,} tokens, with attention_window {config.attention_window}."
    return "\n".join([summary, *checks, *_differences(config, original.max_length, positions)])


def _check_output(output: Path, overwrite: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir() or Path.cwd().is_relative_to(output.resolve()):
        raise UsageError(f"{output} is a file or the current folder. Give a new folder as the output.")
    held = sorted(path.name for path in output.iterdir())
    others = [
        name for name in held if CONFIG not in held or not _MODEL_FILE.fullmatch(name) or (output / name).is_dir()
    ]
    if others:
        raise UsageError(f"{output} holds {others[0]}, which is no part of a model. Give another output folder.")
    if held and not overwrite:
        raise UsageError(f"{output} already holds a model. Give another output folder, or pass --overwrite.")


def _check_family(stored: dict[str, Any], name: str) -> None:
    kind = stored["model_type"]
    if kind not in (*SHORT_MODEL_TYPES, *LONG_MODEL_TYPES):
        raise UsageError(f"{name} is a {kind!r}. Only RoBERTa, XLM-R, CamemBERT, BERT and Longformer can be converted.")
    if stored.get("is_decoder") or stored.get("add_cross_attention"):
        raise UsageError(f"{name} is set up as a decoder. Only an encoder can be converted.")
    if stored.get("auto_map"):
        raise UsageError(f"{name} runs code of its own (auto_map), so it is no plain {kind} and cannot be converted.")
    if is_short(stored) and (positions := stored.get("position_embedding_type") or "absolute") != "absolute":
        raise UsageError(f"{name} has {positions!r} positions. Only a learned table of positions can be extended.")


def _lacks_reserved_rows(stored: dict[str, Any]) -> bool:
    return stored["model_type"] == "bert"


def _as_longformer(stored: dict[str, Any], tokenizer: Any) -> LongformerConfig:
    """A short model's config as a Longformer's of the same length."""
    special = {
        "bos_token_id": tokenizer.cls_token_id,
        "eos_token_id": tokenizer.sep_token_id,
        "sep_token_id": tokenizer.sep_token_id,
    }
    fields = special | {name: value for name, value in stored.items() if value is not None}
    if _lacks_reserved_rows(stored):
        # BERT never reads its pad_token_id, so it may be wrong. A Longformer skips that token when it counts positions.
        pad = fields.get("pad_token_id", 0) if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        fields |= {"pad_token_id": pad, "max_position_embeddings": fields.get("max_position_embeddings", 512) + pad + 1}
    elif stored["model_type"] == "roberta":
        fields.setdefault("vocab_size", 50265)
    return LongformerConfig.from_dict(fields | {"model_type": "longformer"})


def _read_tensors(source: Source, stored: dict[str, Any], config: LongformerConfig) -> dict[str, np.ndarray]:
    """The encoder, pooler and MLM head, in float32."""
    arrays = names.canonical(folder.read_arrays(source), config.tie_word_embeddings)
    kept = {*names.ENCODER_PARTS, "pooler", "lm_head"}
    if stored["model_type"] == "bert" and config.hidden_act != "gelu":
        kept.remove("lm_head")  # BERT's head uses hidden_act, and Longformer's always uses GELU
    if dropped := sorted(name for name in arrays if names.part_of(name) not in kept):
        logger.warning("Leaving out what a Longformer MLM has no place for: %s.", ", ".join(dropped))
    arrays = {name: array for name, array in arrays.items() if names.part_of(name) in kept}
    rows = config.max_length if _lacks_reserved_rows(stored) else config.max_position_embeddings
    if names.POSITIONS not in arrays or arrays[names.POSITIONS].shape != (rows, config.hidden_size):
        raise UsageError(
            f"{source.name} has no tensor {names.POSITIONS} of shape {(rows, config.hidden_size)}. "
            "Check that its config.json is the weights' own."
        )
    return {name: x if x.dtype.kind in "iub" else x.astype(np.float32, copy=False) for name, x in arrays.items()}


def _differences(config: LongformerConfig, source_length: int, positions: str) -> list[str]:
    notes = []
    if positions == "interpolate" and config.max_length != source_length:
        notes.append("By design it differs from the source on short input too: its positions are interpolated.")
    if config.attention_dilation != 1:
        notes.append("By design it differs from full attention on short input too: its attention is dilated.")
        notes.append("transformers has no dilation, and will refuse this folder.")
    return notes
