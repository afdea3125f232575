"""Applies --config.KEY=VALUE arguments.

ml_collections' own flags read `--config.flag False` as true, cannot set a key that is None or give one value in
place of a tuple, and answer a typing mistake with a traceback.
"""

import ast
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from longformer_jax.errors import UsageError, suggestion
from longformer_jax.training.config import PATH_KEYS, flatten, nest

_PREFIX = "--config."
_TEXT_KEYS = (
    *PATH_KEYS,
    "data.document_separator",
    "data.encoding",
    "data.subset",
    "data.label_separator",
    "data.decimal_mark",
    "data.query_prompt",
    "data.document_prompt",
)
_WORDS = {"true": True, "false": False, "none": None}


def with_overrides(config: ConfigDict, arguments: Sequence[str]) -> dict[str, Any]:
    values = flatten(config)
    remaining = list(arguments)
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
        is_text = key in _TEXT_KEYS or (isinstance(values[key], str) and key != "remat")
        values[key] = text if is_text and text != "None" else parse_value(text)
    return nest(values)


def parse_value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return _whole_where_possible(ast.literal_eval(text))
    except (ValueError, SyntaxError):
        return text


def _whole_where_possible(value: Any) -> Any:
    """Lets 1e3 be a number of steps."""
    if isinstance(value, list | tuple):
        return tuple(map(_whole_where_possible, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**31 else value
