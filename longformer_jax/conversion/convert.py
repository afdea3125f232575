"""Makes a pretrained model long and checks it against its source: what is the same for every family."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from longformer_jax.conversion.agreement import agreement_at_length
from longformer_jax.errors import UsageError, one_of, suggestion, whole_number
from longformer_jax.files import MODEL_FILE, Json, JsonDict, check_output, read_json, replacing_folder, write_json
from longformer_jax.layers.config import GlobalTokens, PerLayer
from longformer_jax.models.families import Family, read_family
from longformer_jax.models.lengthen import Lengthener, Original, Plan, PositionMethod, Request, left_out
from longformer_jax.models.longformer.config import POOLING_FIELDS
from longformer_jax.models.pretrained import Checkpoint, Pretrained, read_checkpoint, write_checkpoint
from longformer_jax.weights.folder import CONFIG, TASK_SETTINGS, Source
from longformer_jax.weights.sentence_modules import (
    MODULES,
    CrossEncoder,
    SentenceModules,
    UnknownModuleError,
    read_cross_encoder,
    read_sentence_modules,
)
from longformer_jax.weights.tokenizer import Tokenizer, check_tokenizer, open_tokenizer, sample_encoding, save_tokenizer

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-3
_HEADS = {"encoder": "", "generation": "", "masked_lm": "masked LM"}


class Conversion(NamedTuple):
    """A model that has been made long in memory."""

    family: Family
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    original: Original
    plan: Plan
    lengthener: Lengthener

    @property
    def summary(self) -> str:
        config, name = self.checkpoint.config, self.checkpoint.architectures[0]
        article = "an" if name[:2].isupper() else "a"
        window = f", with attention_window {config.attention_window}" if config.attention_window else ""
        if window and getattr(config, "global_tokens", "none") == "special":
            window += " and global special tokens"
        return f"{article} {name} for {config.max_length:,} tokens{window}."

    @property
    def head(self) -> str:
        return self.family.head_of({"architectures": self.checkpoint.architectures})

    def check(self, checkpoint: Checkpoint) -> list[str]:
        """Compares the checkpoint, or a reopened copy, with the source. Gives the lines of a report."""
        count, ours, dense = self.lengthener.outputs(
            self.original, self.plan, checkpoint, sample_encoding(self.tokenizer)
        )
        error = np.max([np.abs(np.asarray(a) - b).max() for a, b in zip(ours, dense, strict=True)])
        if not error <= _TOLERANCE:
            raise UsageError(
                f"The converted model differs from {self.original.name} by {error:.1e}, over {_TOLERANCE:g}, "
                "so it was not saved. Please report this, with the model's config.json."
            )
        agreement = f"Weights: within {error:.1e} of a dense forward pass of the source on {count} tokens."
        return [agreement, *self.lengthener.notes(self.original, self.plan)]

    def require_its_head(self) -> None:
        if (name := self.original.lost_head) is not None:
            raise UsageError(
                f"{self.original.name} has the head of {name}, which {self.family.name} cannot express. "
                "Fine-tune it for a new head, or convert it with --encoder_only."
            )

    def contents(self, modules: SentenceModules | CrossEncoder | None = None) -> list[str]:
        """What was kept, and what was not."""
        kept, config = ["all layers"], self.checkpoint.config
        if name := _HEADS.get(self.head, self.head.replace("_", " ")):
            labels = config.label_names if self.head.endswith("classification") else ()
            listed = f" ({len(labels):,} labels: {', '.join(labels[:9])}{', ...' * (len(labels) > 9)})"
            kept.append(f"the {name} head{listed if len(labels) > 1 else ' (one score)' * len(labels)}")
        kept += [] if modules is None else [str(modules)]
        return [f"Kept: {', '.join(kept)}.", f"Not kept: {'; '.join(self.original.left_out) or 'nothing'}."]


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    max_length: int | None = None,
    window: PerLayer | None = None,
    dilation: PerLayer | None = None,
    positions: str | None = None,
    global_tokens: str | None = None,
    seed: int = 0,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    encoder_only: bool = False,
    for_training: bool = False,
    **pooling: object,
) -> str:
    """Writes a long version of `model`, with its head and tokenizer, and checks it against the source.

    The folder `output` appears only once it is whole and has passed the checks.

    Args:
        model: A folder or hub id: a BERT, RoBERTa, XLM-R, CamemBERT, DistilBERT, ELECTRA, MPNet or BART, or a
            Longformer, LED or ModernBERT to extend.
        output: The new model folder.
        max_length: The longest input, in tokens. 4,096 by default, and 16,384 for BART. A long model keeps its
            own if that is more, or if it gains a second level.
        window: An even int, or one per layer. A long model keeps its own by default; otherwise 512, or 1,024 for
            BART, 384 for question answering, 256 for a tagger or with `pooling_layers`, and 128 for an embedder.
            For ModernBERT it is that of the full layers.
        dilation: An int, or one entry per layer, each an int or one per head. 1 by default; a long model keeps its own.
        positions: "copy" repeats the source's position rows, and "inner" those that suit its head and window.
            "interpolate" stretches them, and "random" keeps them and draws the new ones. By default "copy" for a
            language model or a long one, and "inner" for any other.
        global_tokens: As in `LongformerConfig`. By default a short encoder gets "special", and a masked LM "none".
        seed: For "random".
        revision: A branch, tag or commit of `model` on the hub.
        tokenizer: A folder or hub id to take the tokenizer from, if `model` has none.
        overwrite: Replace a model that is already at `output`.
        encoder_only: Leave out the head, and what sentence-transformers adds. A head that we cannot express needs this.
        for_training: Write the model even if its head has stopped working on long text, since it is to be trained.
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
    one_of("positions", positions, (None, *get_args(PositionMethod)))
    one_of("global_tokens", global_tokens, (None, *get_args(GlobalTokens)))
    output = Path(output).expanduser()
    check_model_output(output, overwrite)

    source = Source(model, revision)
    for other in (tokenizer, source.base and source.base.name):
        if other and output.resolve() == Path(other).expanduser().resolve() != Path(source.name).resolve():
            raise UsageError(f"{output} holds the model's tokenizer or its base. Give another output folder.")
    check_output(output, data=[], models=[source.name])
    changes = pooling | {"attention_window": window, "attention_dilation": dilation, "global_tokens": global_tokens}
    request = Request(max_length, {x: y for x, y in changes.items() if y is not None}, positions, seed, encoder_only)
    long = lengthen(source, request, Source(tokenizer) if tokenizer else None)
    long.require_its_head()
    try:
        modules = None if encoder_only else declared_modules(source, long.head)
    except UnknownModuleError as error:
        raise UsageError(f"{error} Or convert it with --encoder_only.") from None
    if encoder_only and source.file(MODULES):
        parts = long.original.left_out + left_out([MODULES], "the encoder alone was asked for")
        long = long._replace(original=dataclasses.replace(long.original, left_out=parts))
    for part in long.original.left_out:
        logger.warning("Leaving out %s.", part)

    kind = next(iter(long.family.classes.values()))
    with replacing_folder(output) as draft:
        length = long.checkpoint.config.max_length
        settings = None if encoder_only or not (path := source.file(TASK_SETTINGS)) else read_json(path)
        write_model(
            kind, draft, long.checkpoint, long.tokenizer, modules, length, settings and settings | {"length": length}
        )
        reopened = read_checkpoint(kind, Source(draft), {})
        weights, *notes = long.check(reopened)
        short = long.lengthener.as_original(long.original, long.plan, reopened)
        if (found := short and agreement_at_length(long.family, reopened, *short, long.tokenizer)) and found.has_failed:
            if not for_training:
                raise UsageError(
                    f"The converted model has stopped working on long text, so it was not saved. {found.report} "
                    "Try the default options or another window, or pass --for_training and train it before use."
                )
            logger.warning("The model has stopped working on long text. Train it before use.")
        at_length = [found.report] if found else []
        check_model_output(output, overwrite)
    count = len(sample_encoding(long.tokenizer)["input_ids"])
    tokens = f"Tokenizer: reopened, it gives the source's {count} ids on a text pair."
    return "\n".join([f"Wrote {output}: {long.summary}", *long.contents(modules), tokens, weights, *at_length, *notes])


def declared_modules(source: Source, head: str) -> SentenceModules | CrossEncoder | None:
    return (read_cross_encoder if head == "sequence_classification" else read_sentence_modules)(source)


def write_model(
    kind: type[Pretrained],
    folder: Path,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    modules: SentenceModules | CrossEncoder | None,
    length: int | None,
    settings: JsonDict | None,
) -> None:
    """`length` is for the tokenizer and for sentence-transformers, and `settings` are a task's."""
    config, arrays, architectures = checkpoint
    config = config.pooled_by(modules.poolings) if isinstance(modules, SentenceModules) else config
    write_checkpoint(kind, folder, {"architectures": list(architectures), **config.to_dict()}, arrays)
    save_tokenizer(tokenizer, folder, length)
    if modules is not None:
        modules.write(folder, length)
    if settings:
        write_json(folder / TASK_SETTINGS, settings)


def lengthen(source: Source, request: Request, tokenizer_source: Source | None = None) -> Conversion:
    family, stored = read_family(source)
    steps = _lengthener(family, stored, source.name)
    tokenizer = open_tokenizer(tokenizer_source or source, "Name another with --tokenizer.")
    config, cure = steps.as_long_config(stored, tokenizer)[0], "Name the model's own tokenizer with --tokenizer."
    for name in request.changes.keys() - vars(config).keys():
        raise UsageError(f"{family.name} has no {name}. Leave that option out.")
    steps.check(source.name, config, request)
    check_tokenizer(tokenizer, config.vocab_size, config.pad_token_id, cure, masks=steps.NEEDS_MASK_TOKEN)
    original = steps.read(source, stored, tokenizer, request.encoder_only)
    plan = steps.plan(original, request)
    return Conversion(family, steps.apply(original, plan), tokenizer, original, plan, steps)


def check_model_output(output: Path, overwrite: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir() or Path.cwd().is_relative_to(output.resolve()):
        raise UsageError(f"{output} is a file or the current folder. Give a new folder as the output.")
    held = {path.relative_to(output).as_posix(): path for path in [*output.iterdir(), *output.glob("[0-9]*_*/*")]}
    others = [
        name
        for name, path in sorted(held.items())
        if CONFIG not in held or not MODEL_FILE.fullmatch(name) or path.is_dir() == ("." in name)
    ]
    if others:
        raise UsageError(f"{output} holds {others[0]}, which is no part of a model. Give another output folder.")
    if held and not overwrite:
        raise UsageError(f"{output} already holds a model. Give another output folder, or pass --overwrite.")


def _lengthener(family: Family, stored: Json, name: str) -> Lengthener:
    kind = stored["model_type"]
    if family.lengthener is None:
        raise UsageError(f"{name} is a {family.name}, which the converter cannot make longer. Use it as it is.")
    if stored.get("is_decoder") or stored.get("add_cross_attention"):
        raise UsageError(f"{name} is set up as a decoder. Only an encoder can be converted.")
    if stored.get("auto_map") and kind != family.config.MODEL_TYPE:
        raise UsageError(f"{name} runs code of its own (auto_map), so it is no plain {kind} and cannot be converted.")
    return family.lengthener
