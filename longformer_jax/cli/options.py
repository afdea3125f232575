"""The options of the commands that run a trained model on a user's data."""

import argparse
import ast
from collections.abc import Iterable, Mapping
from pathlib import Path

from longformer_jax.data.readers.locations import Dataset, find_files
from longformer_jax.errors import UsageError, whole_number
from longformer_jax.files import JsonDict, check_output
from longformer_jax.settings import Setting
from longformer_jax.tasks.settings import FINE_TUNED, EmbedderSettings

INPUT_ROLES = ("text", "text_pair", "question", "context", "choices", "tokens")
ANSWER_ROLES = ("label", "answers", "tags", "summary")
READING = Dataset.settable()
TASK_SETTINGS = {name: own for kind in FINE_TUNED for name, own in kind.flags().items()}
TASK_SETTINGS["top_k"] = TASK_SETTINGS["top_k"]._replace(
    help="How many distinct answers to list. In sampling a summary, how many tokens to keep."
)
EMBEDDING = EmbedderSettings.flags()
CORPUS = "a folder of text files, a table, a folder in BEIR's layout, or a hub dataset"

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".npy", ".gz", ".bz2", ".xz")
_WORDS = {"true": True, "false": False, "none": None}


def add_settings(
    parser: argparse.ArgumentParser, title: str, settings: Mapping[str, Setting]
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(title)
    for name, own in settings.items():
        how: JsonDict = {"type": own.type, "metavar": {int: "N", float: "X", str: "TEXT"}.get(own.type)}  # type: ignore[call-overload]
        if own.type is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif own.type == tuple[str, ...]:
            how = {"action": "append", "metavar": "TEXT"}
        elif how["metavar"] is None:
            how = {"type": parse_value, "metavar": "|".join(str(x).lower() for x in own.choices) or "IDS"}
        group.add_argument(f"--{name}", help=own.help, **how)
    return group


def flags_of(command: str, settings: Mapping[str, Setting]) -> dict[str, Setting]:
    return {name: own for name, own in settings.items() if command in own.commands}


def add_model_options(parser: argparse.ArgumentParser, when: str = "") -> None:
    """With `when`, the model may be left out."""
    model = f"a model folder, a hub id, or a work directory{when}"
    parser.add_argument("--model", required=not when, metavar="DIR", help=model)
    usual = "bfloat16 on accelerators that have it, otherwise float32"
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help=f"of matmuls (default: {usual})")
    parser.add_argument("--implementation", metavar="NAME", help="the attention back end (default: the device's best)")


def load_options(arguments: argparse.Namespace) -> JsonDict:
    from longformer_jax.devices.cards import target_device

    return {"dtype": arguments.dtype or target_device().usual_dtype, "implementation": arguments.implementation}


def add_search_options(parser: argparse.ArgumentParser, roles: Iterable[str]) -> None:
    parser.add_argument("--batch_size", type=int, metavar="N", help="rows in one call (default: by their length)")
    parser.add_argument("--length", type=int, metavar="N", help="of a sequence (default: all that the model takes)")
    add_settings(parser, "for an embedder; an index keeps its own", flags_of("search", EMBEDDING))
    add_reading_options(parser, roles, "of a hub dataset (default: train)")


def index_options(arguments: argparse.Namespace) -> JsonDict:
    names = ("batch_size", "length", *flags_of("search", EMBEDDING))
    return load_options(arguments) | {name: getattr(arguments, name) for name in names}


def add_data_options(
    parser: argparse.ArgumentParser,
    roles: Iterable[str],
    split: str,
    length: str,
    formats: tuple[str, ...] = (),
    usual_data: str = "",
) -> None:
    """`formats` are the suffixes that the command writes besides JSON."""
    parser.set_defaults(formats=formats)
    kinds = f"JSON, or by its suffix {' or '.join(formats)}" if formats else "JSON"
    data = f"a file, a folder of them, or a hub dataset{usual_data and f' (default: {usual_data})'}"
    parser.add_argument("--data", required=not usual_data, metavar="FILE", help=data)
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"{kinds} (default: standard output)")
    parser.add_argument("--batch_size", type=int, metavar="N", help="rows in one call (default: by their length)")
    parser.add_argument("--max_examples", type=int, metavar="N", help="read only the first N")
    parser.add_argument("--length", type=int, metavar="N", help=f"of a sequence (default: {length})")
    add_reading_options(parser, roles, split)


def add_reading_options(parser: argparse.ArgumentParser, roles: Iterable[str], split: str) -> None:
    reading = add_settings(parser, "reading the data", READING)
    reading.add_argument("--split", help=split)
    for role in roles:
        reading.add_argument(f"--{role}_column", metavar="NAME", help="if it has another name; or its number from 1")


def add_task_settings(parser: argparse.ArgumentParser, command: str) -> None:
    add_settings(parser, "in place of a fine-tuned model's own settings", flags_of(command, TASK_SETTINGS))


def check_data_options(arguments: argparse.Namespace) -> None:
    """Fails before hours of work, not after."""
    if arguments.max_examples is not None:
        whole_number("--max_examples", arguments.max_examples, 1)
    arguments.output = checked_output(arguments, "--output", arguments.output, arguments.formats)


def checked_output(
    arguments: argparse.Namespace, flag: str, output: Path | None, formats: tuple[str, ...]
) -> Path | None:
    from longformer_jax.weights.folder import Source

    if output is None:
        return None
    if (output := output.expanduser()).is_dir() or not output.resolve().parent.is_dir():
        raise UsageError(f"{flag} {output} must name a file in a folder that exists.")
    if output.exists() and not output.is_file():
        raise UsageError(f"{flag} {output} is a device. Name a file, or leave it out.")
    if output.suffix.lower() in set(_TABLE_SUFFIXES) - set(formats):
        names = " or ".join((".jsonl", ".json", *formats))
        raise UsageError(f"This command does not write {output.suffix}. Name the output {names}.")
    models = [name for key in ("model", "rerank") if (name := vars(arguments).get(key))]
    bases = [base.name for name in models if Path(name).expanduser().is_dir() and (base := Source(name).base)]
    check_output(
        output, [arguments.data, *map(vars(arguments).get, ("queries", "eval_data", "index"))], [*models, *bases]
    )
    return output


def settings_from(arguments: argparse.Namespace) -> JsonDict:
    columns = {key: value for key, value in vars(arguments).items() if key.endswith("_column") and value is not None}
    numbered = {key: int(x) for key, x in columns.items() if key in ("tokens_column", "tags_column") and x.isdecimal()}
    return (
        _other_settings(arguments.overrides)
        | columns
        | numbered
        | {key: vars(arguments).get(key) for key in ("length", *TASK_SETTINGS)}
    )


def _other_settings(words: list[str]) -> JsonDict:
    """A task's settings and columns are flags even if it is the user's own."""
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    settings: JsonDict = {}
    while parts:
        if not (name := parts.pop(0)).startswith("--"):
            raise UsageError(f"Unexpected argument {name}. See --help.")
        if not parts or parts[0].startswith("--"):
            settings[name[2:]] = True
        else:
            settings[name[2:]] = parts.pop(0) if name.endswith("_column") else parse_value(parts.pop(0))
    return settings


def parse_value(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return _whole_where_possible(ast.literal_eval(text))
    except (ValueError, SyntaxError):
        return text


def _whole_where_possible(value: object) -> object:
    """Lets 1e3 be a number of steps."""
    if isinstance(value, list | tuple):
        return tuple(map(_whole_where_possible, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**31 else value


def split_from(arguments: argparse.Namespace, usual: str) -> str:
    if find_files(arguments.data) and arguments.split not in (None, "all"):
        raise UsageError(f"{arguments.data} is not a hub dataset, so it has no splits. Leave out --split.")
    return arguments.split or usual
