"""Lists what a user's program may rely on. After changing that: python -m tests.surface > tests/surface.txt"""

import argparse
import dataclasses
import inspect

import longformer_jax as lf
from longformer_jax.attention.inspection import AttentionWeights
from longformer_jax.cli import _COMMANDS
from longformer_jax.files import shipped_configs
from longformer_jax.models import heads
from longformer_jax.models.char_lm.model import CharLMOutput
from longformer_jax.models.led.model import LEDOutput
from longformer_jax.models.longformer.config import POOLING_FIELDS
from longformer_jax.search.encoders import SETTINGS
from longformer_jax.tasks.registry import shipped_tasks
from longformer_jax.training.config import KEYS
from longformer_jax.weights.generation import GENERATION_CHANGES

# A class's other attributes are the package's own, with or without an underscore.
MEMBERS = (
    "__call__",
    "attention_weights",
    "embed",
    "encode",
    "from_pretrained",
    "generate",
    "init_cache",
    "max_length",
    "predict",
    "remove",
    "resize_token_embeddings",
    "row_losses",
    "save_pretrained",
    "search",
    "update",
)
PRIVATE_ARGUMENTS = ("self", "documents")
OUTPUTS = (heads.EncoderOutput, heads.HeadOutput, heads.SpanOutput, LEDOutput, CharLMOutput, AttentionWeights)
TASKS = {name: task for name, task in shipped_tasks().items() if task.__name__ in lf.__all__}


def parsers():
    parsers = {name: argparse.ArgumentParser() for name in _COMMANDS}
    for name, parser in parsers.items():
        _COMMANDS[name].add_arguments(parser)
    return parsers


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind == x.KEYWORD_ONLY and x.name not in PRIVATE_ARGUMENTS]


def passed_on(name):
    """The keywords that a function takes through `**`."""
    predictors = [task.PREDICTOR for task in TASKS.values() if hasattr(task, "PREDICTOR")]
    settings = {
        key for x in predictors for key in (*x.SETTINGS.flags(), "id_column", *(f"{y}_column" for y in x.COLUMNS))
    }
    if name.startswith(("LongformerFor", "ModernBertFor")) and name.endswith(".__call__"):
        return keywords(lf.LongformerModel.__call__)
    return {
        "LongformerSelfAttention.attention_weights": keywords(lf.LongformerSelfAttention.__call__),
        "LEDForConditionalGeneration.generate": GENERATION_CHANGES,
        "attention_fn": [
            x for x in keywords(lf.banded_attention) if not x.startswith(("dropout", "mask", "window", "return"))
        ],
        "convert": POOLING_FIELDS,
        "Index": SETTINGS,
        "load_model": ("revision", "dtype", "implementation", *keywords(lf.LongformerModel.from_pretrained)),
        **dict.fromkeys(("predict", "Pipeline"), sorted(settings)),
    }.get(name, ())


def described(name, member):
    if inspect.ismodule(member):
        return f"{name}: {' '.join(member.__all__)}"
    if not callable(member):
        return name
    if dataclasses.is_dataclass(member):
        return f"{name}: {' '.join(field.name for field in dataclasses.fields(member) if field.init)}"
    parameters = inspect.signature(member.__init__ if inspect.isclass(member) else member).parameters.values()
    named = [
        x for x in parameters if x.name not in PRIVATE_ARGUMENTS and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
    ]
    own = [x.name if x.kind == x.KEYWORD_ONLY else f"{n}={x.name}" for n, x in enumerate(named)]
    return " ".join([f"{name}:", *own, *passed_on(name)])


def surface():
    """Lines of "what: its parts". An argument that may be given by position has its number."""
    for name in lf.__all__:
        yield described(name, public := getattr(lf, name))
        members = [x for x in vars(public) if not x.startswith("_")] if public is lf.Task else MEMBERS
        for member in members if inspect.isclass(public) else ():
            if any(member in vars(base) for base in public.__mro__):
                yield described(f"{name}.{member}", getattr(public, member))
    for output in OUTPUTS:
        fields = output._fields if issubclass(output, tuple) else [x.name for x in dataclasses.fields(output)]
        yield f"output {output.__name__}: {' '.join([*fields, *(x for x in vars(output) if x.startswith('to_'))])}"
    for name, parser in parsers().items():
        yield f"command {name}: {' '.join(sorted(x for action in parser._actions for x in action.option_strings))}"
    yield f"configs: {' '.join(sorted(shipped_configs()))}"
    yield f"keys: {' '.join(KEYS)}"
    for name, task in TASKS.items():
        yield f"keys of {name}: {' '.join(sorted(task.KEYS))}"


if __name__ == "__main__":
    print("\n".join(surface()))
