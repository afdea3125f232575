"""The pretrained model that a run starts from, and what the run keeps of it."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Generic, Self

import numpy as np
from ml_collections import ConfigDict

from longformer_jax.conversion.convert import lengthen
from longformer_jax.errors import UsageError
from longformer_jax.files import read_json, write_json
from longformer_jax.layers.config import Config
from longformer_jax.models.families import family_of, read_family
from longformer_jax.models.lengthen import Request
from longformer_jax.models.longformer.config import POOLING_FIELDS
from longformer_jax.models.longformer.names import POSITIONS
from longformer_jax.models.position_table import repeat_inner
from longformer_jax.models.pretrained import Checkpoint, read_checkpoint, with_new_sinks
from longformer_jax.tasks.task import MODEL_FILES
from longformer_jax.weights.folder import Arrays, Source
from longformer_jax.weights.tokenizer import Tokenizer, open_tokenizer, save_tokenizer

logger = logging.getLogger(__name__)

_RECORD = "start.json"


@dataclasses.dataclass(frozen=True)
class StartingModel(Generic[Config]):
    """A run's assets hold all of it but the tensors.

    Attributes:
        files: Of `init_from`, or the run's own copies once it is resumed.
        copies: From each parameter that is trained as one with another, to that one.
    """

    config: Config
    tokenizer: Tokenizer
    files: Source
    architectures: tuple[str, ...] = ()
    arrays: Arrays = dataclasses.field(default_factory=dict)
    copies: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_resumed: bool = False

    def save(self, assets: Path, prefix_space: bool = False) -> None:
        save_tokenizer(self.tokenizer, assets / MODEL_FILES, self.config.max_length, prefix_space)
        write_json(assets / _RECORD, {"model": self.config.to_dict(), "copied_parameters": dict(self.copies)})

    @classmethod
    def load(cls, assets: Path) -> Self:
        if not (assets / _RECORD).is_file():
            raise UsageError(f"{assets / _RECORD} is missing. Restore the whole work directory.")
        record, files = read_json(assets / _RECORD), Source(assets / MODEL_FILES)
        config, copies = family_of(record["model"]).config.from_dict(record["model"]), record.get("copied_parameters")
        return cls(config, open_tokenizer(files), files, copies=copies or {}, is_resumed=True)  # type: ignore[arg-type]


def open_starting_model(
    name: str, head: str, run: ConfigDict, length: int | None, *, exactly: bool = False, positions: str | None = None
) -> StartingModel:
    """With the run's `model` keys applied. In memory, it is made `length` long or given a second level if need be."""
    family, stored = read_family(source := Source(name))
    if head not in family.classes:
        wanted = "a BART or an LED" if head == "generation" else "an encoder, such as RoBERTa, BERT or a Longformer,"
        raise UsageError(
            f"{name} does not fit this task: {family.name} has no {head} head. Give {wanted} as init_from."
        )
    changes = {key: value for key, value in run.model.items() if value is not None}
    if family.lengthener is not None:
        own, is_short = family.lengthener.as_long_config(stored, None)
        pooling = {key: changes[key] for key in POOLING_FIELDS if changes.get(key, ()) != ()}
        if getattr(own, "pooling_layers", ()):
            if changed := [key for key in pooling if key != "pooling_layers" and pooling[key] != getattr(own, key)]:
                message = "%s has a second level, and model.%s changes how it works."
                logger.warning(message, name, " and model.".join(changed))
            pooling = {}
        fits = own.max_length is None or length is None or own.max_length >= length
        if is_short or pooling or not fits:
            if fits and not (is_short and (exactly or length is None)):
                length = own.max_length  # training on short sequences should not cost the model positions that it has
            logger.info("Converting %s.", name)
            sizes = {x: changes[x] for x in ("attention_window", "attention_dilation", "global_tokens") if x in changes}
            long = lengthen(source, Request(length, pooling | sizes, positions, run.seed))
            logger.info("%s", "\n".join([f"It is now {long.summary}", *long.contents(), *long.check(long.checkpoint)]))
            config = family.config.from_dict(long.checkpoint.config.to_dict(), **changes)
            checkpoint = with_new_sinks(family.classes[head], long.checkpoint._replace(config=config))
            return _to_be_trained(checkpoint, long.tokenizer, source, head)
    checkpoint = read_checkpoint(family.classes[head], source, changes)
    if (limit := checkpoint.config.max_length) is not None and (length or 0) > limit:
        raise UsageError(f"stages.length is {length:,}, and {name} takes {limit:,} tokens. Lower it.")
    return _to_be_trained(checkpoint, open_tokenizer(source), source, head)


def _to_be_trained(checkpoint: Checkpoint, tokenizer: Tokenizer, source: Source, head: str) -> StartingModel:
    """Training uses the window at every length, so the trained model must too.

    A model without global tokens is meant for transformers, and a masked LM learns its whole table, so their positions
    run on. The source's last rows then give way to more of the repeated ones.
    """
    config, arrays, architectures = checkpoint
    if getattr(config, "dense_length", None) is not None:
        config = dataclasses.replace(config, dense_length=None)
    if getattr(config, "restarts", None) and (head == "masked_lm" or config.global_tokens == "none"):
        table, (first, end) = arrays[POSITIONS], (config.restarts.first, config.restarts.end)
        rows = repeat_inner(table[config.first_position :][: end + 1], config.max_length, first)
        arrays = arrays | {POSITIONS: np.concatenate([table[: config.first_position], rows])}
        config = dataclasses.replace(config, restarts=None, moved_positions=0)
    return StartingModel(config, tokenizer, source, architectures, arrays)
