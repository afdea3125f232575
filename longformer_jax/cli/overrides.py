"""Applies --config.KEY=VALUE arguments.

ml_collections' own flags read `--config.flag False` as true, cannot set a key that is None or give one value in
place of a tuple, and answer a typing mistake with a traceback.
"""

from collections.abc import Sequence

from ml_collections import ConfigDict

from longformer_jax.cli.options import parse_value
from longformer_jax.errors import UsageError, suggestion
from longformer_jax.files import JsonDict
from longformer_jax.settings import nest
from longformer_jax.tasks.registry import task_class
from longformer_jax.training.config import KEYS, flatten

_PREFIX = "--config."


def with_overrides(config: ConfigDict, arguments: Sequence[str]) -> JsonDict:
    values = flatten(config)
    remaining = list(arguments)
    texts = [key for key, own in {**KEYS, **task_class(values["task"]).KEYS}.items() if own.type is str]
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith(_PREFIX):
            raise UsageError(f"Unexpected argument {argument}. Change a key with {_PREFIX}KEY=VALUE.")
        key, equals, text = argument.removeprefix(_PREFIX).partition("=")
        if key not in values:
            raise UsageError(f"The config has no key {key}. {suggestion(key, values)}")
        if not equals:
            if remaining and not remaining[0].startswith("--"):
                text = remaining.pop(0)
            elif isinstance(values[key], bool) or key == "remat":
                text = "true"
            else:
                raise UsageError(f"{argument} needs a value, as in {argument}=VALUE.")
        is_text = key in texts or (isinstance(values[key], str) and key != "remat")
        values[key] = text if is_text and text != "None" else parse_value(text)
    return nest(values)
