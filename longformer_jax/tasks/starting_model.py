"""The pretrained model that a run starts from, and what the run keeps of it."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from longformer_jax.conversion.convert import lengthen
from longformer_jax.errors import UsageError
from longformer_jax.files import JsonDict, read_json
from longformer_jax.layers.config import ModelConfig
from longformer_jax.layers.dense import DType
from longformer_jax.models.families import family_of, read_family
from longformer_jax.models.longformer.config import POOLING_FIELDS
from longformer_jax.models.pretrained import Checkpoint, read_checkpoint
from longformer_jax.weights.folder import Source
from longformer_jax.weights.tokenizer import Tokenizer, open_tokenizer

logger = logging.getLogger(__name__)

RECORD = "start.json"
# None keeps the value of `init_from`.
LAYER_KEYS = dict.fromkeys(("attention_window", "attention_dilation", *POOLING_FIELDS))
MODEL_KEYS = LAYER_KEYS | dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob", "global_tokens"))


def open_starting_model(
    name: str, head: str, run: ConfigDict, length: int | None, *, exactly: bool = False, positions: str | None = None
) -> tuple[Checkpoint, Tokenizer]:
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
            sizes = pooling | {x: changes.get(x) for x in ("attention_window", "attention_dilation", "global_tokens")}
            long = lengthen(source, length, sizes, positions, run.seed)
            logger.info("%s", "\n".join([f"It is now {long.summary}", *long.contents(), *long.check(long.checkpoint)]))
            config = family.config.from_dict(long.checkpoint.config.to_dict(), **changes)
            return _to_be_trained(long.checkpoint._replace(config=config)), long.tokenizer
    checkpoint = read_checkpoint(family.classes[head], source, changes)
    if (limit := checkpoint.config.max_length) is not None and (length or 0) > limit:
        raise UsageError(f"stages.length is {length:,}, and {name} takes {limit:,} tokens. Lower it.")
    return _to_be_trained(checkpoint), open_tokenizer(source)


def _to_be_trained(checkpoint: Checkpoint) -> Checkpoint:
    """Training uses the window at every length, so the trained model must too."""
    if getattr(checkpoint.config, "dense_length", None) is None:
        return checkpoint
    return checkpoint._replace(config=dataclasses.replace(checkpoint.config, dense_length=None))


def model_class(config: ModelConfig, head: str) -> Any:
    return family_of(config.to_dict()).classes[head]


def residual_dtype(config: ConfigDict, dtype: DType) -> DType:
    """Unless the config says otherwise, that of the matmuls."""
    return config.residual_dtype or dtype


def read_record(assets: Path) -> tuple[Any, JsonDict]:
    """The model's config, and all that `save_assets` recorded."""
    if not (assets / RECORD).is_file():
        raise UsageError(f"{assets / RECORD} is missing. Restore the whole work directory.")
    record = read_json(assets / RECORD)
    return family_of(record["model"]).config.from_dict(record["model"]), record
