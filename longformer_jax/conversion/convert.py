"""Makes a pretrained model long and checks it against its source: what is the same for every family."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from longformer_jax.errors import UsageError, one_of, suggestion, whole_number
from longformer_jax.files import replacing_folder
from longformer_jax.models.families import Family, read_family
from longformer_jax.models.lengthen import POSITION_METHODS, Lengthener, Neutral, lengthen_positions, second_level
from longformer_jax.models.longformer.config import FIRST_LEVEL_WINDOW, POOLING_FIELDS
from longformer_jax.models.pretrained import Checkpoint, read_checkpoint, write_checkpoint
from longformer_jax.weights.folder import CONFIG, Json, Source
from longformer_jax.weights.tokenizer import Tokenizer, check_tokenizer, open_tokenizer, sample_encoding, save_tokenizer

_TOLERANCE = 1e-3
_COPIES_OF_THE_TABLE = 3  # of positions, while it is written
_MODEL_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt|"
    r"(sentencepiece\.bpe|spiece|tokenizer)\.model|(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|"
    r"\.DS_Store"
)


class Conversion(NamedTuple):
    """A model that has been made long in memory."""

    family: Family
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    lengthener: Lengthener
    positions: str

    @property
    def summary(self) -> str:
        config, name = self.checkpoint.config, self.checkpoint.architectures[0]
        article = "an" if name[:2].isupper() else "a"
        return f"{article} {name} for {config.max_length:,} tokens, with attention_window {config.attention_window}."

    def check(self, checkpoint: Checkpoint) -> list[str]:
        """Compares the checkpoint, or a reopened copy, with the source. Gives the lines of a report."""
        config, original = self.checkpoint.config, self.lengthener.config
        neutral = Neutral(
            self.positions == "interpolate", bool(original.pooling_layers or config.pooling_shares_weights)
        )
        count, ours, dense = self.lengthener.outputs(checkpoint, sample_encoding(self.tokenizer), neutral)
        error = np.max([np.abs(np.asarray(a) - b).max() for a, b in zip(ours, dense, strict=True)])
        if not error <= _TOLERANCE:
            raise UsageError(
                f"The converted model differs from {self.lengthener.source.name} by {error:.1e}, over {_TOLERANCE:g}, "
                "so it was not saved. Please report this, with the model's config.json."
            )
        agreement = f"Weights: within {error:.1e} of a dense forward pass of the source on {count} tokens."
        return [agreement, *_differences(config, original, self.positions)]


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

    changes = pooling | {"attention_window": window, "attention_dilation": dilation}
    long = lengthen(Source(model, revision), max_length, changes, positions, seed, tokenizer and Source(tokenizer))
    config, arrays, architectures = long.checkpoint
    kind = next(iter(long.family.classes.values()))
    with replacing_folder(output) as draft:
        write_checkpoint(kind, draft, {"architectures": list(architectures), **config.to_dict()}, arrays)
        save_tokenizer(long.tokenizer, draft, config.max_length)
        report = long.check(read_checkpoint(kind, Source(draft), {}))
        _check_output(output, overwrite)
    count = len(sample_encoding(long.tokenizer)["input_ids"])
    tokens = f"Tokenizer: reopened, it gives the source's {count} ids on a text pair."
    return "\n".join([f"Wrote {output}: {long.summary}", tokens, *report])


def lengthen(
    source: Source, max_length: int | None, changes: Json, positions: str, seed: int, tokenizer_source: Any = None
) -> Conversion:
    """`changes` has fields of the config, where None keeps one."""
    family, stored = read_family(source)
    _check_family(family, stored, source.name)
    assert family.lengthener is not None
    tokenizer = open_tokenizer(tokenizer_source or source, "Name another with --tokenizer.")
    lengthener = family.lengthener(source, stored, tokenizer)
    changes = {name: value for name, value in changes.items() if value is not None}
    original, length = lengthener.config, max_length or lengthener.USUAL_LENGTH
    if max_length is None and not lengthener.is_short:
        length = original.max_length if "pooling_layers" in changes else max(length, original.max_length)
    cure = "Name the model's own tokenizer with --tokenizer."
    check_tokenizer(tokenizer, original.vocab_size, original.pad_token_id, cure, masks=lengthener.NEEDS_MASK_TOKEN)
    config = lengthener.resized(length, positions, changes)
    if lengthener.is_short and config.pooling_layers and "attention_window" not in changes:
        config = dataclasses.replace(config, attention_window=FIRST_LEVEL_WINDOW)
    _check_pooling(original, config, source.name)
    _check_memory(length, lengthener.layers.hidden_size)

    arrays, source_rows = lengthener.read()
    rows = lengthen_positions(source_rows, length, positions, config.initializer_range, seed)
    for layer in () if original.pooling_layers else config.pooling_layers:
        weights = (
            config.pooling_method.endswith("ldconv") * lengthener.layers.num_attention_heads * config.pooling_kernel
        )
        arrays |= second_level(arrays, lengthener.ATTENTION.format(layer), not config.pooling_shares_weights, weights)
    return Conversion(family, lengthener.checkpoint(config, arrays, rows), tokenizer, lengthener, positions)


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


def _check_family(family: Family, stored: Json, name: str) -> None:
    kind = stored["model_type"]
    if family.lengthener is None:
        raise UsageError(f"{name} is a {family.name}, which the converter cannot make longer. Use it as it is.")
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
