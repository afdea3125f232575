"""The commands. Each imports JAX only once its arguments are parsed."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NoReturn

from tqdm import tqdm

from longformer_jax.cli import (
    compare,
    convert,
    doctor,
    embed,
    evaluate,
    export,
    generate,
    index,
    predict,
    search,
    train,
)
from longformer_jax.cli.process import (
    asks_for_cluster,
    collect_garbage_rarely,
    keep_freed_memory,
    leave_soon,
    use_compilation_cache,
)
from longformer_jax.errors import UsageError, first_line, is_disk_full, is_out_of_memory, printable, spelling_options

_COMMANDS = {
    "train": train,
    "convert": convert,
    "evaluate": evaluate,
    "predict": predict,
    "embed": embed,
    "index": index,
    "search": search,
    "export": export,
    "generate": generate,
    "compare": compare,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(printable(self.format(record)), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="longformer-jax", description="Train and use Longformer models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    _show_our_log()
    _hide_orbax_tracebacks()
    # Without torch, transformers announces that it can run no model. We use only its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    arguments = argparse.Namespace(has_peers=False)
    try:
        _, arguments.overrides = parser.parse_known_args(argv, arguments)
        if arguments.overrides and arguments.command not in ("train", "predict", "evaluate"):
            extra = arguments.overrides[0]
            raise UsageError(f"Unexpected argument {extra}. See `longformer-jax {arguments.command} --help`.")
        # Only process 0 fills the cache, and the others would wait for its share of the tuning that it then skips.
        if arguments.command not in ("doctor", "compare") and not asks_for_cluster(arguments):
            use_compilation_cache()
        keep_freed_memory()
        collect_garbage_rarely()
        with _cleaning_up_when_killed(), spelling_options("data." if arguments.command == "train" else "--"):
            return _COMMANDS[arguments.command].run(arguments) or 0
    except BrokenPipeError:
        return 141
    except (Exception, KeyboardInterrupt) as error:
        message, status = _explain(error)
        if arguments.has_peers:
            leave_soon(status)
        if message is None:
            raise
        print(printable(message), file=sys.stderr, flush=True)
        return status


@contextlib.contextmanager
def _cleaning_up_when_killed() -> Iterator[None]:
    """By default these signals end the process at once, and leave its temporary files."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as restore:
        for name in ("SIGTERM", "SIGHUP") if is_main else ():
            if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                restore.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _explain(error: BaseException) -> tuple[str | None, int]:
    """A message and the exit status. An error that is ours to mend gets no message, but its traceback."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", 130
    if isinstance(error, FloatingPointError | ConnectionError):
        return f"error: {error}", 1
    if isinstance(error, OSError) and error.errno and is_disk_full(error):
        return f"error: {error}. Free some space, and run the command again.", 2
    if isinstance(error, UsageError | OSError):
        return f"error: {error}", 2
    if isinstance(error, MemoryError):
        return f"error: This machine ran out of memory ({first_line(error)}). Try a shorter length, or less data.", 2
    if is_out_of_memory(error):
        return "error: The device ran out of memory. Try a shorter --length, or --batch_size 1.", 2
    return None, 1


def _show_our_log() -> None:
    logger = logging.getLogger("longformer_jax")
    if not logger.handlers:
        logger.addHandler(_AboveProgressBars())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def _hide_orbax_tracebacks() -> None:
    """Each of its threads reports a failed save or load, and the failure is raised to us as well."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
    show = sys.unraisablehook
    sys.unraisablehook = lambda report: None if "Event loop is closed" in str(report.exc_value) else show(report)
