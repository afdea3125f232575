"""The pretrained encoder that a run starts from, and what the run keeps of it."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from longformer_jax.errors import UsageError
from longformer_jax.files import read_json
from longformer_jax.models.conversion import as_long_config, convert
from longformer_jax.models.led_config import LEDConfig
from longformer_jax.models.loading import read_config
from longformer_jax.models.pooling_config import POOLING_FIELDS
from longformer_jax.weights.source import Source

logger = logging.getLogger(__name__)

RECORD = "start.json"
# None keeps the value of `init_from`.
LAYER_KEYS = dict.fromkeys(("attention_window", "attention_dilation", *POOLING_FIELDS))
MODEL_KEYS = LAYER_KEYS | dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"))


def model_overrides(config: ConfigDict) -> dict[str, Any]:
    return {name: value for name, value in config.model.items() if value is not None}


def residual_dtype(config: ConfigDict, dtype: Any) -> Any:
    """Unless the config says otherwise, that of the matmuls."""
    return config.residual_dtype or dtype


@contextlib.contextmanager
def long_enough(
    name: str, kind: Any, config: ConfigDict, length: int | None, *, exactly: bool = False, positions: str = "copy"
) -> Iterator[Source]:
    """The model `name`, or a copy made `length` long or given a second level. `kind` is its config's class."""
    own, is_short = as_long_config(read_config(Source(name)), name)
    if type(own) is not kind:
        wanted = "a BART or an LED" if kind is LEDConfig else "an encoder, such as RoBERTa, BERT or a Longformer"
        raise UsageError(f"{name} does not fit this task. Give {wanted} as init_from.")
    pooling = {key: config.model[key] for key in POOLING_FIELDS if not own.pooling_layers}
    if changed := [
        key
        for key in POOLING_FIELDS
        if key not in {"pooling_layers", *pooling} and config.model[key] not in (None, getattr(own, key))
    ]:
        logger.warning("%s has a second level, and model.%s changes how it works.", name, " and model.".join(changed))
    fits = own.max_length is None or length is None or own.max_length >= length
    if fits and not is_short and all(value in (None, ()) for value in pooling.values()):
        yield Source(name)
        return
    if fits and not (is_short and (exactly or length is None)):
        length = own.max_length  # training on short sequences should not cost the model positions that it has
    logger.info("Converting %s.", name)
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "model")
        sizes = pooling | {"window": config.model.attention_window, "dilation": config.model.attention_dilation}
        report = convert(name, output, max_length=length, positions=positions, seed=config.seed, **sizes)
        logger.info("%s", report.replace(f"Wrote {output}:", "It is now"))
        yield Source(output)


def read_record(assets: Path) -> dict[str, Any]:
    if not (assets / RECORD).is_file():
        raise UsageError(f"{assets / RECORD} is missing. Restore the whole work directory.")
    return read_json(assets / RECORD)
