"""Write one vector for each document in a file, as lines of JSON."""

import argparse

from longformer_jax.cli import predict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    predict.add_shared_arguments(parser, roles=("text",))
    parser.add_argument(
        "--pooling", choices=("mean", "first"), default="mean", help="over the last layer's tokens (default: mean)"
    )


def run(arguments: argparse.Namespace) -> None:
    predict.run(arguments, arguments.pooling)
