"""The commands. Each imports JAX only once its arguments are parsed."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from tqdm import tqdm

from longformer_jax.cli import convert, doctor, embed, evaluate, generate, predict, train
from longformer_jax.errors import UsageError

_COMMANDS = {
    "train": train,
    "convert": convert,
    "evaluate": evaluate,
    "predict": predict,
    "embed": embed,
    "generate": generate,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="longformer-jax", description="Train and use Longformer models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    _show_our_log()
    # Without torch, transformers announces that it can run no model. We use only its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        arguments, extra = parser.parse_known_args(argv)
        if extra and arguments.command != "train":
            raise UsageError(f"Unexpected argument {extra[0]}. See `longformer-jax {arguments.command} --help`.")
        arguments.overrides = extra
        return _COMMANDS[arguments.command].run(arguments) or 0
    except BrokenPipeError:
        return 141
    except (UsageError, OSError) as error:
        return _fail(f"error: {error}", 2)
    except FloatingPointError as error:
        return _fail(f"error: {error}", 1)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status


def _show_our_log() -> None:
    logger = logging.getLogger("longformer_jax")
    if not logger.handlers:
        logger.addHandler(_AboveProgressBars())
        logger.setLevel(logging.INFO)
        logger.propagate = False
