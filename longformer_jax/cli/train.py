"""Train a model, or resume its run."""

import argparse
from pathlib import Path

from longformer_jax.cli.allocator import keep_freed_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME_OR_FILE[:VARIANT]",
        help="a config file, or a shipped config such as quickstart, enwik8, text8:large or mlm:tiny",
    )
    parser.add_argument("--workdir", metavar="DIR", help="the run's folder (default: runs/<config>[-<variant>])")
    parser.epilog = "Change any key with --config.KEY=VALUE, as in --config.data.path=book.txt --config.max_steps=100."


def run(arguments: argparse.Namespace) -> None:
    keep_freed_memory()
    from longformer_jax.cli.overrides import with_overrides
    from longformer_jax.training.config import load_config, locate
    from longformer_jax.training.loop import train

    config = with_overrides(load_config(arguments.config), arguments.overrides)
    path, variant = locate(arguments.config)
    train(config, arguments.workdir or Path("runs", f"{path.stem}-{variant}" if variant else path.stem))
