"""The options of every command that runs a trained model."""

import argparse
from typing import Any


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, metavar="DIR", help="a model folder, or a work directory, finished or not"
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="of matmuls (default: float32)"
    )
    parser.add_argument("--implementation", metavar="NAME", help="the attention back end (default: the device's best)")


def load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"dtype": arguments.dtype, "implementation": arguments.implementation}
