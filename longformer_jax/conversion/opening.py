"""Opens any model that we support. A short one is made long on the way, in memory."""

import logging
import os
from typing import Any

from longformer_jax.conversion.convert import Conversion, lengthen
from longformer_jax.models.families import read_family
from longformer_jax.models.lengthen import Request
from longformer_jax.models.pretrained import Pretrained, assemble
from longformer_jax.weights.folder import Source

logger = logging.getLogger(__name__)

_BUILD_OPTIONS = ("dtype", "implementation", "remat", "residual_dtype")


def load_model(path_or_hub_id: str | os.PathLike[str], **options: Any) -> Pretrained:
    """Opens a model as the class that its folder names. A short one is converted first, with `convert`'s defaults.

    Args:
        path_or_hub_id: A model folder, or a model on the Hugging Face hub.
        **options: Those of `from_pretrained`.
    """
    source = Source(path_or_hub_id, options.get("revision"))
    family, stored = read_family(source)
    if (long := converted_if_short(source)) is None:
        return family.classes[family.head_of(stored)].from_pretrained(path_or_hub_id, **options)
    long.require_its_head()
    build = {name: options.pop(name) for name in _BUILD_OPTIONS if name in options}
    fields = {name: value for name, value in options.items() if name != "revision"}
    checkpoint = long.checkpoint._replace(config=family.config.from_dict(long.checkpoint.config.to_dict(), **fields))
    return assemble(family.classes[long.head], checkpoint, source.name, build)


def converted_if_short(source: Source, length: int | None = None) -> Conversion | None:
    """It takes at least `length` tokens."""
    family, stored = read_family(source)
    if family.lengthener is None or not family.lengthener.as_long_config(stored, None)[1]:
        return None
    logger.info("Converting %s.", source.name)
    long = lengthen(source, Request(length and max(length, family.lengthener.USUAL_LENGTH)))
    logger.info("%s", "\n".join([f"It is now {long.summary}", *long.contents(), *long.check(long.checkpoint)[:1]]))
    return long
