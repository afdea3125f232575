"""The options of the commands that run a trained model on a user's data."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from longformer_jax.errors import UsageError, whole_number
from longformer_jax.files import check_output


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a model folder, a hub id, or a work directory")
    usual = "bfloat16 on accelerators that have it, otherwise float32"
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help=f"of matmuls (default: {usual})")
    parser.add_argument("--implementation", metavar="NAME", help="the attention back end (default: the device's best)")


def load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    from longformer_jax.devices.cards import target_device

    return {"dtype": arguments.dtype or target_device().usual_dtype, "implementation": arguments.implementation}


def _boolean(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text)


INPUT_ROLES = ("text", "text_pair", "question", "context", "choices", "tokens")
ANSWER_ROLES = ("label", "answers", "tags", "summary")

TASK_SETTINGS: dict[str, Any] = {
    "overlap": {"type": int, "metavar": "N", "help": "tokens that two windows share"},
    "max_question_tokens": {"type": int, "metavar": "N", "help": "a longer question is cut"},
    "max_answer_tokens": {"type": int, "metavar": "N", "help": "the longest span to give"},
    "may_abstain": {"action": argparse.BooleanOptionalAction, "help": "whether a question may get no answer"},
    "join_sentences": {"action": argparse.BooleanOptionalAction, "help": "whether a CoNLL document is one example"},
    "num_beams": {"type": int, "metavar": "N", "help": "for a summary; 1 is greedy"},
    "min_length": {"type": int, "metavar": "N", "help": "of a summary, in tokens"},
    "max_length": {"type": int, "metavar": "N", "help": "of a summary, in tokens"},
    "length_penalty": {"type": float, "metavar": "X", "help": "a higher one favours longer summaries"},
    "no_repeat_ngram_size": {"type": int, "metavar": "N", "help": "no run of N tokens occurs twice in a summary"},
    "min_new_tokens": {"type": int, "metavar": "N", "help": "min_length, without the start token"},
    "max_new_tokens": {"type": int, "metavar": "N", "help": "max_length, without the start token"},
    "early_stopping": {"type": _boolean, "metavar": "true|false|never", "help": "for beams"},
    "repetition_penalty": {"type": float, "metavar": "X", "help": "above 1, it discourages repeats"},
    "forced_bos_token_id": {"type": int, "metavar": "ID", "help": "a summary's first token"},
    "forced_eos_token_id": {"type": int, "metavar": "ID", "help": "its last, at max_length"},
    "do_sample": {"action": argparse.BooleanOptionalAction, "help": "whether a summary is drawn at random"},
    "temperature": {"type": float, "metavar": "X", "help": "for sampling"},
    "top_k": {"type": int, "metavar": "K", "help": "for sampling; 0 keeps every token"},
    "top_p": {"type": float, "metavar": "P", "help": "for sampling"},
    "seed": {"type": int, "metavar": "N", "help": "for sampling"},
}
ANSWER_SETTINGS: dict[str, Any] = {
    "label_separator": {"metavar": "TEXT", "help": "between a document's labels"},
    "max_summary_tokens": {"type": int, "metavar": "N", "help": "how much of a summary the loss covers"},
    "label_kind": {"choices": ("text", "index", "number", "letter"), "help": "an index is from 0, a number from 1"},
    "decimal_mark": {"choices": (".", ","), "metavar": ".|,", "help": "in labels that are amounts"},
}
READING: dict[str, Any] = {
    "encoding": {"help": "(default: UTF-8, or what the file shows)"},
    "subset": {
        "metavar": "NAME",
        "help": "of a hub dataset; or a workbook's sheet, or the key of a JSON file's records",
    },
    "format": {"choices": ("table", "text", "conll"), "help": "where a file's suffix does not tell"},
    "header_line": {"type": int, "metavar": "N", "help": "of a table, from 1; 0 is no header"},
    "quoting": {"type": _boolean, "metavar": "true|false", "help": "whether a cell may be in quotation marks"},
}
_EMBEDDING_OPTIONS: dict[str, Any] = {
    "pooling": {
        "choices": ("mean", "first"),
        "help": "over the last layer's tokens (default: the model's own, or mean)",
    },
    "passages": {
        "action": argparse.BooleanOptionalAction,
        "help": "a vector for each passage, in its document's context (default: in a search, with mean pooling)",
    },
    "passage_tokens": {"type": int, "metavar": "N", "help": "the most in a passage (default: 48)"},
    "prompt": {"metavar": "TEXT", "help": "put before each document (default: the model's own, or none)"},
    "prompt_name": {"metavar": "NAME", "help": "one of a sentence-transformers folder's prompts"},
    "query_prompt": {"metavar": "TEXT", "help": "put before each query (default: the model's own, or none)"},
    "document_prompt": {"metavar": "TEXT", "help": "likewise, before each document"},
    "recall_at": {"type": int, "nargs": "+", "metavar": "K", "help": "(default: 1 10 100)"},
}
EMBEDDING = ("pooling", "passages", "passage_tokens", "prompt", "prompt_name")
SEARCH = ("pooling", "passages", "passage_tokens", "query_prompt", "document_prompt")

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".npy", ".gz", ".bz2", ".xz")


def add_data_options(
    parser: argparse.ArgumentParser, roles: Iterable[str], split: str, length: str, formats: tuple[str, ...] = ()
) -> None:
    """`formats` are the suffixes that the command writes besides JSON."""
    parser.set_defaults(formats=formats)
    kinds = f"JSON, or by its suffix {' or '.join(formats)}" if formats else "JSON"
    parser.add_argument("--data", required=True, metavar="FILE", help="a file, a folder of them, or a hub dataset")
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"{kinds} (default: standard output)")
    parser.add_argument("--batch_size", type=int, metavar="N", help="rows in one call (default: by their length)")
    parser.add_argument("--max_examples", type=int, metavar="N", help="read only the first N")
    parser.add_argument("--length", type=int, metavar="N", help=f"of a sequence (default: {length})")
    add_reading_options(parser, roles, split)


def add_reading_options(parser: argparse.ArgumentParser, roles: Iterable[str], split: str) -> None:
    reading = parser.add_argument_group("reading the data")
    for name, options in READING.items():
        reading.add_argument(f"--{name}", **options)
    reading.add_argument("--split", help=split)
    for role in roles:
        reading.add_argument(f"--{role}_column", metavar="NAME", help="if it has another name; or its number from 1")


def add_embedding_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group("for an embedder")
    for name in names:
        group.add_argument(f"--{name}", **_EMBEDDING_OPTIONS[name])


def add_task_settings(parser: argparse.ArgumentParser, with_answers: bool) -> None:
    group = parser.add_argument_group("in place of a fine-tuned model's own settings (docs/tasks.md)")
    for name, options in (TASK_SETTINGS | (ANSWER_SETTINGS if with_answers else {})).items():
        group.add_argument(f"--{name}", **options)


def check_data_options(arguments: argparse.Namespace) -> None:
    """Fails before hours of work, not after."""
    from longformer_jax.weights.folder import Source

    if arguments.max_examples is not None:
        whole_number("--max_examples", arguments.max_examples, 1)
    if arguments.output is None:
        return
    output = arguments.output = arguments.output.expanduser()
    if output.is_dir() or not output.resolve().parent.is_dir():
        raise UsageError(f"--output {output} must name a file in a folder that exists.")
    if output.exists() and not output.is_file():
        raise UsageError(f"--output {output} is a device. Name a file, or leave it out.")
    if output.suffix.lower() in set(_TABLE_SUFFIXES) - set(arguments.formats):
        names = " or ".join((".jsonl", ".json", *arguments.formats))
        raise UsageError(f"This command does not write {output.suffix}. Name the output {names}.")
    models = [name for key in ("model", "rerank") if (name := vars(arguments).get(key))]
    bases = [base.name for name in models if Path(name).expanduser().is_dir() and (base := Source(name).base)]
    check_output(output, [arguments.data, vars(arguments).get("queries")], [*models, *bases])


def settings_from(arguments: argparse.Namespace) -> dict[str, Any]:
    columns = {key: value for key, value in vars(arguments).items() if key.endswith("_column") and value is not None}
    numbered = {key: int(x) for key, x in columns.items() if key in ("tokens_column", "tags_column") and x.isdecimal()}
    return (
        _other_settings(arguments.overrides)
        | columns
        | numbered
        | {key: vars(arguments).get(key) for key in ("length", *TASK_SETTINGS, *ANSWER_SETTINGS)}
    )


def _other_settings(words: list[str]) -> dict[str, Any]:
    """A task's settings and columns are flags even if they are not listed above."""
    from longformer_jax.cli.overrides import parse_value

    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    settings: dict[str, Any] = {}
    while parts:
        if not (name := parts.pop(0)).startswith("--"):
            raise UsageError(f"Unexpected argument {name}. See --help.")
        if not parts or parts[0].startswith("--"):
            settings[name[2:]] = True
        else:
            settings[name[2:]] = parts.pop(0) if name.endswith("_column") else parse_value(parts.pop(0))
    return settings


def split_from(arguments: argparse.Namespace, usual: str) -> str:
    from longformer_jax.data.readers.locations import find_files

    if find_files(arguments.data) and arguments.split not in (None, "all"):
        raise UsageError(f"{arguments.data} is not a hub dataset, so it has no splits. Leave out --split.")
    return arguments.split or usual
