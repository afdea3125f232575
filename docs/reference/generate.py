"""A MkDocs hook that fills the reference pages from the docstrings, the config keys and the commands' parsers."""

import argparse
import fnmatch
import inspect
import re
import typing
from collections.abc import Callable, Iterator

import longformer_jax as lf
from longformer_jax.cli import _COMMANDS
from longformer_jax.tasks.fine_tuning import FineTuningTask
from longformer_jax.tasks.registry import shipped_tasks
from longformer_jax.training.config import FREE_KEYS, KEYS, flatten

_MARK = re.compile(r"<!-- generated: (\w+) -->")
_METHODS = (
    "__call__",
    "attention_weights",
    "embed",
    "embed_passages",
    "encode",
    "generate",
    "init_cache",
    "predict",
    "row_losses",
)
_SHARED_METHODS = ("from_pretrained", "save_pretrained", "resize_token_embeddings")


def on_page_markdown(markdown: str, **_: object) -> str:
    pages: dict[str, Callable[[], Iterator[str]]] = {"python": python, "keys": keys, "commands": commands}
    return _MARK.sub(lambda match: "\n".join(pages[match[1]]()), markdown)


def python() -> Iterator[str]:
    for name in lf.__all__:
        public = getattr(lf, name)
        members = [x for x in (*_METHODS, *_SHARED_METHODS * (name == "LongformerModel")) if hasattr(public, x)]
        if inspect.isclass(public) and issubclass(public, lf.Task) and "encode" not in vars(public):
            members.remove("encode")
        if public is lf.Task:
            members = [x for x, value in vars(public).items() if callable(value) and not x.startswith("_")]
        options = f"{{inherited_members: true, members: {members if inspect.isclass(public) else []}}}"
        yield f"::: {public.__module__}.{name}\n    options: {options}\n"


def keys() -> Iterator[str]:
    yield "## Every task\n"
    yield from _table({key: (default, meaning) for key, (default, meaning) in KEYS.items()}, FREE_KEYS)
    for name, task in shipped_tasks().items():
        yield f"\n## {name}\n\n{(inspect.getdoc(task) or '').splitlines()[0]}\n"
        rows = {key: (default, meaning(task, key)) for key, default in flatten(task.defaults).items()}
        yield from _table(rows, task.free_keys)


def meaning(task: type, key: str) -> str:
    """From the `Keys:` section of the task's docstring, whose names may have wildcards, or else the shared one's."""
    for owner in (*task.__mro__, FineTuningTask):
        section = inspect.cleandoc(vars(owner).get("__doc__") or "").partition("Keys:")[2]
        for pattern, text in re.findall(r"^    (\S+): (.*(?:\n        .*)*)", section, re.MULTILINE):
            if fnmatch.fnmatchcase(key, pattern):
                return " ".join(text.split())
    if key in KEYS:
        return KEYS[key][1]
    raise ValueError(f"{task.__name__} does not explain its key {key}. Add it under `Keys:` in its docstring.")


def commands() -> Iterator[str]:
    for name, module in _COMMANDS.items():
        formatter: typing.Any = lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=100)  # noqa: E731
        module.add_arguments(parser := argparse.ArgumentParser(f"longformer-jax {name}"))
        parser.formatter_class = formatter
        yield f"## {name}\n\n{module.__doc__}\n\n```text\n{parser.format_help()}```\n"


def _table(rows: dict[str, tuple[object, str]], free: tuple[str, ...]) -> Iterator[str]:
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for key, (default, text) in rows.items():
        yield f"| `{key}`{' †' * (key in free)} | `{default!r}` | {text} |"
