"""Write one vector for each document in a file, as lines of JSON, an .npy array or Parquet."""

import argparse

from longformer_jax.cli import predict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    predict.add_shared_arguments(parser, ("text",), (".npy", ".parquet"))
    parser.add_argument(
        "--pooling", choices=("mean", "first"), help="over the last layer's tokens (default: the model's own, or mean)"
    )
    parser.add_argument("--prompt", metavar="TEXT", help="put before each document (default: the model's own, or none)")
    parser.add_argument("--prompt_name", metavar="NAME", help="one of a sentence-transformers folder's prompts")


def run(arguments: argparse.Namespace) -> None:
    predict.run(arguments, {name: getattr(arguments, name) for name in ("pooling", "prompt", "prompt_name")})
