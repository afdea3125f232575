"""Writes the reference pages from the source. As a MkDocs hook, it adds the docstrings to the one for Python."""

import argparse
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path

import longformer_jax as lf
from longformer_jax.cli import _COMMANDS
from longformer_jax.settings import Setting
from longformer_jax.tasks.registry import shipped_tasks
from longformer_jax.training.config import FREE_KEYS, KEYS

_DOCSTRINGS = "<!-- docstrings -->"
_METHODS = ["__call__", "attention_weights", "embed", "embed_passages", "encode", "generate", "init_cache", "predict"]
_METHODS += ["row_losses", "update", "remove", "search"]
_SHARED_METHODS = ("from_pretrained", "save_pretrained", "resize_token_embeddings")


def python() -> Iterator[str]:
    yield "# Python\n\nEach of these is an attribute of `longformer_jax`. Its arguments are in `help(lf.NAME)` and"
    yield "its source, and `make docs` adds them here. Every model loads and saves as `LongformerModel` does.\n"
    yield "| Name | What it is | In `longformer_jax/` |\n|---|---|---|"
    for name in lf.__all__:
        summary, module = (inspect.getdoc(public := getattr(lf, name)) or "").partition("\n")[0], _module(public)
        yield f"| `{name}` | {summary} | `{'/'.join(module.split('.')[1:])}.py` |"
    yield f"\n{_DOCSTRINGS}"


def keys() -> Iterator[str]:
    yield "# Config keys\n\nSet one in a config file, or as `--config.KEY=VALUE`. The defaults apply where a config"
    yield "says nothing, and `--show_config` prints a shipped one's values. A key marked † may change on resuming."
    yield "\n## Every task\n"
    yield from _table(KEYS, FREE_KEYS)
    tasks, groups = shipped_tasks(), dict[tuple[str, ...], dict[str, Setting]]()
    for name, task in tasks.items():
        for key, own in task.KEYS.items():
            owners = tuple(x for x in tasks if tasks[x].KEYS.get(key) == own)
            groups.setdefault(owners if 2 * len(owners) > len(tasks) else (name,), {})[key] = own
    for names, rows in sorted(groups.items(), key=lambda group: (-len(group[0]), group[0])):
        others = ", ".join(name for name in tasks if name not in names)
        yield f"\n## {names[0] if len(names) == 1 else f'Every task but {others}'}\n"
        yield from _table(rows, tasks[names[0]].free_keys)


def commands() -> Iterator[str]:
    yield "# Commands\n\nEach is `longformer-jax NAME`. A mistake in the input ends with exit status 2 and its cure."
    for name, module in _COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield f"\n## {name}\n\n{(module.__doc__ or '').strip()}\n\n| Option | Meaning |\n|---|---|"
        for action in parser._actions:
            value = "|".join(map(str, action.choices)) if action.choices else action.metavar or action.dest.upper()
            shown = " ".join([*action.option_strings, *[str(value)] * (action.nargs != 0)]).replace("|", "/")
            yield f"| `{shown}` | {(action.help or '') % vars(action)} |"


def pages() -> dict[Path, str]:
    return {
        Path(__file__).with_name(f"{page.__name__}.md"): "\n".join(page()) + "\n" for page in (python, keys, commands)
    }


def on_page_markdown(markdown: str, **_: object) -> str:
    return (
        markdown.replace(_DOCSTRINGS, "\n".join(map(_docstring, lf.__all__))) if _DOCSTRINGS in markdown else markdown
    )


def _module(public: object) -> str:
    return public.__name__ if inspect.ismodule(public) else public.__module__


def _docstring(name: str) -> str:
    public = getattr(lf, name)
    members = [x for x in (*_METHODS, *_SHARED_METHODS * (name == "LongformerModel")) if hasattr(public, x)]
    if inspect.isclass(public) and issubclass(public, lf.Task) and "encode" not in vars(public):
        members.remove("encode")
    if public is lf.Task:
        members = [x for x, value in vars(public).items() if callable(value) and not x.startswith("_")]
    if inspect.ismodule(public):
        return f"::: {public.__name__}\n"
    options = f"{{inherited_members: true, members: {members if inspect.isclass(public) else []}}}"
    return f"::: {public.__module__}.{name}\n    options: {options}\n"


def _table(rows: Mapping[str, Setting], free: tuple[str, ...]) -> Iterator[str]:
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for key, own in rows.items():
        words = f" One of {', '.join(f'`{x}`' for x in own.choices)}." if own.choices and own.type is not bool else ""
        yield f"| `{key}`{' †' * (key in free)} | `{own.default!r}` | {own.help}{words} |"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
