"""Lists what a user's program may rely on. After adding to it: python -m tests.surface > tests/surface.txt"""

import argparse
import dataclasses
import inspect

import longformer_jax as lf
from longformer_jax.cli import _COMMANDS
from longformer_jax.files import shipped_configs
from longformer_jax.training.config import DEFAULTS, TASKS, flatten

# A class's other attributes are the package's own, with or without an underscore.
MEMBERS = (
    "__call__",
    "attention_weights",
    "from_pretrained",
    "generate",
    "init_cache",
    "max_length",
    "resize_token_embeddings",
    "save_pretrained",
)


def parsers():
    parsers = {name: argparse.ArgumentParser() for name in _COMMANDS}
    for name, parser in parsers.items():
        _COMMANDS[name].add_arguments(parser)
    return parsers


def described(name, member):
    if not callable(member):
        return name
    if dataclasses.is_dataclass(member):
        return f"{name}: {' '.join(field.name for field in dataclasses.fields(member))}"
    parameters = inspect.signature(member.__init__ if inspect.isclass(member) else member).parameters.values()
    named = [x for x in parameters if x.name != "self" and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    return f"{name}: {' '.join(x.name if x.kind == x.KEYWORD_ONLY else f'{n}={x.name}' for n, x in enumerate(named))}"


def surface():
    """Lines of "what: its parts". An argument that may be given by position has its number."""
    for name in lf.__all__:
        yield described(name, public := getattr(lf, name))
        members = [x for x in vars(public) if not x.startswith("_")] if public is lf.Task else MEMBERS
        for member in members if inspect.isclass(public) else ():
            if any(member in vars(base) for base in public.__mro__):
                yield described(f"{name}.{member}", getattr(public, member))
    for name, parser in parsers().items():
        yield f"command {name}: {' '.join(flag for action in parser._actions for flag in action.option_strings)}"
    yield f"configs: {' '.join(sorted(shipped_configs()))}"
    yield f"keys: {' '.join(flatten(DEFAULTS))}"
    for name, task in TASKS.items():
        yield f"keys of {name}: {' '.join(flatten(task.defaults))}"


if __name__ == "__main__":
    print("\n".join(line.rstrip() for line in surface()))
