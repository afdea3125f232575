"""Write a vector for each document in a file or for each of its passages, as lines of JSON, .npy or Parquet."""

import argparse

from longformer_jax.cli import options, predict
from longformer_jax.errors import UsageError

_SETTINGS = options.flags_of("embed", options.EMBEDDING)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    predict.add_shared_arguments(parser, ("text", "title"), (".npy", ".parquet"))
    options.add_settings(parser, "for an embedder", _SETTINGS)


def run(arguments: argparse.Namespace) -> None:
    if arguments.passages and arguments.output and arguments.output.suffix.lower() == ".npy":
        raise UsageError("An .npy file could not say whose passage a vector is. Name the output .parquet or .jsonl.")
    predict.run(arguments, {name: getattr(arguments, name) for name in _SETTINGS})
