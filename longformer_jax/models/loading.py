"""Reads a checkpoint for a `Pretrained` class, called `kind` here. Weights stay on the host until the last step."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from longformer_jax.errors import UsageError
from longformer_jax.files import read_json
from longformer_jax.models.config import FORMAT_VERSION
from longformer_jax.models.led_config import SEQUENCE_TO_SEQUENCE
from longformer_jax.models.state import named_arrays, with_weights
from longformer_jax.weights import folder, led_names, names
from longformer_jax.weights.source import CONFIG, Source

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


class ChangedModelError(UsageError):
    """A model no longer has the parameters that its class and config give."""


def read_config(source: Source) -> dict[str, Any]:
    """config.json, with an encoder-decoder's generation_config.json under "generation"."""
    stored = folder.read_config(source, FORMAT_VERSION)
    settings = source.file(led_names.GENERATION_FILE) if stored["model_type"] in SEQUENCE_TO_SEQUENCE else None
    return stored if settings is None else stored | {"generation": read_json(settings)}


def read_checkpoint(kind: Any, source: Source, overrides: Mapping[str, Any]) -> tuple[Any, Arrays]:
    """The config, and the tensors under transformers' names, made canonical."""
    stored = read_config(source)
    config = kind.CONFIG.from_dict(stored, **overrides)
    arrays = kind.NAMES.canonical(folder.read_arrays(source), config.tie_word_embeddings)
    if not config.tie_word_embeddings and stored.get("tie_word_embeddings", True) and "lm_head.bias" in arrays:
        arrays.setdefault(names.DECODER, arrays[names.WORDS])  # the caller asked to untie it
    if config.tie_word_embeddings and names.DECODER in arrays:
        logger.warning("The decoder in %s differs from the word embeddings, so they stay untied.", source.name)
        config = dataclasses.replace(config, tie_word_embeddings=False)
    return config, arrays


def weights_for(model: Any, stored: Mapping[str, np.ndarray], origin: str) -> Arrays:
    """In float32 and under the model's own names. A head that `stored` lacks is left out."""
    shapes = {name: array.shape for name, array in named_arrays(model).items()}
    arrays = {name: np.asarray(x, np.float32) for name, x in model.NAMES.from_stored(stored, shapes, origin).items()}
    check_finite(arrays, origin)
    return arrays


def check_finite(arrays: Mapping[str, Any], origin: str) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise UsageError(f"Tensor {name} in {origin} holds NaN or infinity. Use an earlier copy of the model.")


def checked_arrays(model: Any) -> dict[str, Any]:
    """The model's arrays, if its class could open them again."""
    arrays = named_arrays(model)
    check_finite(arrays, "the model")
    if problem := why_unlike_its_class(model, may_have_more=hasattr(model, "NAMES")):
        raise ChangedModelError(
            f"The model was changed after it was built ({problem}), so a saved copy would not open. Merge such layers "
            "back into plain ones, or save nnx.state(model) with Orbax."
        )
    return arrays


def why_unlike_its_class(model: Any, may_have_more: bool = False) -> str | None:
    """Dropping the pooler is no change, as that part is optional. Opening passes over `more` heads."""
    try:
        built = nnx.eval_shape(lambda: type(model)(model.config, rngs=nnx.Rngs(0)))
    except TypeError:  # a user's class, with arguments and a way of loading of its own
        return None
    own, usual = ({name: x.shape for name, x in named_arrays(each).items()} for each in (model, built))
    parts = {name.partition(".")[0] for name in usual}
    for name in sorted(x for x in own.keys() | usual.keys() if x.partition(".")[0] in parts or not may_have_more):
        if own.get(name) != usual.get(name) and not (name.startswith("pooler.") and model.pooler is None):
            return f"{name} is {own.get(name, 'absent')} and was {usual.get(name, 'absent')}"
    return None


def read_weights(model: Any, source: Source) -> Arrays:
    """Those of a saved copy of `model`, under its own names."""
    if hasattr(model, "NAMES") and (path := source.file(CONFIG)) and "architectures" in read_json(path):
        return weights_for(model, model.NAMES.canonical(folder.read_arrays(source), False), source.name)
    return folder.read_exactly(source, {name: array.shape for name, array in named_arrays(model).items()})


def missing_head(model: Any, weights: Mapping[str, Any], origin: str, is_needed: bool) -> set[str]:
    """The parameters that must start from random values, after a warning."""
    if fresh := named_arrays(model).keys() - weights.keys():
        heads = " and ".join(sorted({names.part_of(name) for name in fresh}))
        if is_needed:
            raise UsageError(f"{origin} has no {heads}, and a random one is of no use here. Train it first.")
        logger.warning("%s has no %s, which starts from random weights. Train it before use.", origin, heads)
    return fresh


def assemble(
    kind: Any, config: Any, stored: Mapping[str, np.ndarray], origin: str, needs_head: bool = False, **options: Any
) -> Any:
    def build() -> Any:
        return kind(config, rngs=nnx.Rngs(0), **options)

    model = nnx.eval_shape(build)
    weights = weights_for(model, stored, origin)
    if fresh := missing_head(model, weights, origin, needs_head):
        # Under jit, the weights that are not asked for are never drawn.
        weights |= jax.jit(lambda: {name: x for name, x in named_arrays(build()).items() if name in fresh})()
    return with_weights(model, weights)


def open_model(kind: Any, source: Source, overrides: Mapping[str, Any], **options: Any) -> Any:
    return assemble(kind, *read_checkpoint(kind, source, overrides), source.name, **options)
