"""Makes a pretrained model long: what is the same for every family."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import psutil

from longformer_jax.errors import UsageError, one_of, suggestion, whole_number
from longformer_jax.files import replacing_folder
from longformer_jax.models import conversion_check
from longformer_jax.models.encoder_config import LONG_MODEL_TYPES, SHORT_MODEL_TYPES, LongformerConfig, is_short
from longformer_jax.models.encoder_conversion import EncoderSource, as_longformer
from longformer_jax.models.led_config import SEQUENCE_TO_SEQUENCE, LEDConfig
from longformer_jax.models.led_conversion import BartSource, as_led
from longformer_jax.models.loading import read_config
from longformer_jax.models.pooling_config import FIRST_LEVEL_WINDOW, POOLING_FIELDS
from longformer_jax.weights.lengthen import POSITION_METHODS, lengthen_positions, second_level
from longformer_jax.weights.source import CONFIG, Source
from longformer_jax.weights.tokenizer import check_tokenizer, open_tokenizer, save_tokenizer

_COPIES_OF_THE_TABLE = 3  # of positions, while it is written
_MODEL_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt|"
    r"(sentencepiece\.bpe|spiece|tokenizer)\.model|(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|"
    r"\.DS_Store"
)


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    max_length: int | None = None,
    window: Any = None,
    dilation: Any = None,
    positions: str = "copy",
    seed: int = 0,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **pooling: Any,
) -> str:
    """Writes a long version of `model`, with its tokenizer, and checks it against the source.

    The folder `output` appears only once it is whole and has passed the checks.

    Args:
        model: A folder or hub id: a RoBERTa, XLM-R, CamemBERT, BERT or BART, or a Longformer or LED to extend.
        output: The new model folder.
        max_length: The longest input, in tokens. 4,096 by default, and 16,384 for BART. A long model keeps its
            own if that is more, or if it gains a second level.
        window: An even int, or one per layer. A long model keeps its own by default; otherwise 512, or 1,024 for
            BART, or 256 with `pooling_layers`.
        dilation: An int, or one entry per layer, each an int or one per head. 1 by default; a long model keeps its own.
        positions: "copy" repeats the source's position rows, "interpolate" stretches them, and "random" keeps them
            and draws the new ones.
        seed: For "random".
        revision: A branch, tag or commit of `model` on the hub.
        tokenizer: A folder or hub id to take the tokenizer from, if `model` has none.
        overwrite: Replace a model that is already at `output`.
        **pooling: `pooling_layers` and the other `pooling_` fields of the config, to add Poolingformer's second level.

    Returns:
        A report of what was written and checked, in a few lines.

    Raises:
        ValueError: If the model is of another family or damaged, `output` is taken, or a check fails.
    """
    for name in pooling.keys() - POOLING_FIELDS:
        raise UsageError(f"convert has no argument {name}. {suggestion(name, POOLING_FIELDS)}")
    if max_length is not None:
        whole_number("max_length", max_length, 1)
    whole_number("seed", seed, 0)
    one_of("positions", positions, POSITION_METHODS)
    output = Path(output).expanduser()
    _check_output(output, overwrite)

    source = Source(model, revision)
    stored = read_config(source)
    _check_family(stored, source.name)
    words = open_tokenizer(source if tokenizer is None else Source(tokenizer), "Name another with --tokenizer.")
    is_led = stored["model_type"] in SEQUENCE_TO_SEQUENCE
    family: Any = (BartSource if is_led else EncoderSource)(source, words)
    original, length = family.config, max_length or family.usual_length
    if max_length is None and not family.is_short:
        length = original.max_length if pooling.get("pooling_layers") is not None else max(length, original.max_length)
    cure = "Name the model's own tokenizer with --tokenizer."
    check_tokenizer(words, original.vocab_size, original.pad_token_id, cure, masks=not is_led)
    changes = {
        name: x
        for name, x in (pooling | {"attention_window": window, "attention_dilation": dilation}).items()
        if x is not None
    }
    config = family.resized(length, positions, changes)
    if family.is_short and config.pooling_layers and window is None:
        config = dataclasses.replace(config, attention_window=FIRST_LEVEL_WINDOW)
    _check_pooling(original, config, source.name)
    _check_memory(length, family.layers.hidden_size)

    arrays, source_rows = family.read()
    rows = lengthen_positions(source_rows, length, positions, config.initializer_range, seed)
    for layer in () if original.pooling_layers else config.pooling_layers:
        weights = config.pooling_method.endswith("ldconv") * family.layers.num_attention_heads * config.pooling_kernel
        arrays |= second_level(arrays, family.attention.format(layer), not config.pooling_shares_weights, weights)

    pooling_counts = bool(original.pooling_layers or config.pooling_shares_weights)
    with replacing_folder(output) as draft:
        kind = family.write(draft, config, arrays, rows)
        expected_ids = conversion_check.sample_encoding(words)
        save_tokenizer(words, draft, length)
        neutral = conversion_check.Neutral(positions == "interpolate", pooling_counts)
        checks = conversion_check.check(draft, family, expected_ids, neutral)
        _check_output(output, overwrite)
    article = "an" if is_led else "a"
    summary = (
        f"Wrote {output}: {article} {kind} for {length:,} tokens, with attention_window {config.attention_window}."
    )
    return "\n".join([summary, *checks, *_differences(config, original, positions)])


def as_long_config(stored: dict[str, Any], name: str) -> tuple[Any, bool]:
    """A model's config as a long model's of its own length, and whether it is yet to be converted."""
    _check_family(stored, name)
    if stored["model_type"] in SEQUENCE_TO_SEQUENCE:
        return (as_led(stored), True) if stored["model_type"] == "bart" else (LEDConfig.from_dict(stored), False)
    return (as_longformer(stored, None), True) if is_short(stored) else (LongformerConfig.from_dict(stored), False)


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
    if kind not in (*SHORT_MODEL_TYPES, *LONG_MODEL_TYPES, *SEQUENCE_TO_SEQUENCE):
        raise UsageError(
            f"{name} is a {kind!r}. Only RoBERTa, XLM-R, CamemBERT, BERT, BART, Longformer and LED are supported."
        )
    if stored.get("is_decoder") or stored.get("add_cross_attention"):
        raise UsageError(f"{name} is set up as a decoder. Only an encoder can be converted.")
    if stored.get("auto_map"):
        raise UsageError(f"{name} runs code of its own (auto_map), so it is no plain {kind} and cannot be converted.")


def _check_memory(length: int, width: int) -> None:
    """The system may grant any amount, and kill the process once it is used."""
    if (needed := _COPIES_OF_THE_TABLE * 4 * length * width) > (total := psutil.virtual_memory().total):
        raise UsageError(
            f"A max_length of {length:,} needs {needed / 1e9:,.0f} GB of memory, and there are {total / 1e9:,.0f}. "
            "Lower it."
        )


def _check_pooling(original: Any, config: Any, name: str) -> None:
    if original.pooling_layers and config.pooling_fields() != original.pooling_fields():
        raise UsageError(f"{name} already has a second level, which stays as it is. Leave out the pooling options.")
    if not config.pooling_layers and config.pooling_fields() != original.pooling_fields():
        raise UsageError("The pooling options need pooling_layers. Give their numbers, or 'auto'.")


def _differences(config: Any, original: Any, positions: str) -> list[str]:
    notes = []
    if positions == "interpolate" and config.max_length != original.max_length:
        notes.append("By design it differs from the source on short input too: its positions are interpolated.")
    if config.attention_dilation != 1:
        notes.append("By design it differs from full attention on short input too: its attention is dilated.")
    if config.pooling_layers and not original.pooling_layers:
        effect = "Its values start at zero, so it changes no output until it is trained"
        if config.pooling_shares_weights:
            effect = "By design it changes the outputs at once: it shares the first level's weights"
        notes.append(f"Layers {list(config.pooling_layers)} gained a second level. {effect}.")
    if config.attention_dilation != 1 or config.pooling_layers:
        lacking = "second level" if config.pooling_layers else "dilation"
        notes.append(f"transformers has no {lacking}, and will refuse this folder.")
    return notes
