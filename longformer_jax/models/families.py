"""The table of model families. A new one is a folder beside this file that defines `FAMILY`, and its name here."""

import dataclasses
import importlib
from collections.abc import Mapping

from flax import nnx

from longformer_jax.errors import UsageError
from longformer_jax.files import Json, JsonDict
from longformer_jax.layers.config import NEWEST_VERSION, ModelConfig
from longformer_jax.models.lengthen import Lengthener
from longformer_jax.models.pretrained import Pretrained, why_unlike_its_class
from longformer_jax.weights import folder
from longformer_jax.weights.folder import Source

FAMILIES = ("longformer", "led", "char_lm", "modernbert")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """All that the rest of the package knows of a family. Its classes name its config and its table of names.

    Attributes:
        name: For messages.
        classes: By head, which is how a task asks for a model: "encoder", "masked_lm", "sequence_classification",
            "token_classification", "question_answering", "multiple_choice", "generation" or "next_byte". The first
            is for a folder that names no class.
        model_types: Those of config.json that it opens, besides its config's `MODEL_TYPE`.
        lengthener: How its models, and the short ones that they come from, are made long.
        refused_heads: How the names end of transformers' classes that it would misread.
    """

    name: str
    classes: Mapping[str, type[Pretrained]]
    model_types: tuple[str, ...] = ()
    lengthener: Lengthener | None = None
    refused_heads: tuple[str, ...] = ()

    @property
    def config(self) -> type[ModelConfig]:
        return next(iter(self.classes.values())).CONFIG

    def head_of(self, stored: Json) -> str:
        named = stored.get("architectures") or ()
        for name in named:
            if name.endswith(self.refused_heads):
                raise UsageError(f"The model is an {name}, and {self.name} has only {', '.join(self.classes)} here.")
        return next((head for head, kind in self.classes.items() if kind.__name__ in named), next(iter(self.classes)))


def families() -> list[Family]:
    return [importlib.import_module(f"{__package__}.{name}").FAMILY for name in FAMILIES]


def family_of(stored: Json, origin: str = "The model") -> Family:
    """Also of a short model that a family is made from."""
    for family in families():
        short = family.lengthener.SHORT_TYPES if family.lengthener else ()
        if stored["model_type"] in (family.config.MODEL_TYPE, *family.model_types, *short):
            return family
    known = [name for x in families() if x.lengthener for name in (*x.lengthener.SHORT_TYPES, *x.model_types)]
    raise UsageError(f"{origin} is a {stored['model_type']!r}. Only these are supported: {', '.join(known)}.")


def read_family(source: Source) -> tuple[Family, JsonDict]:
    """With the model's stored config."""
    family = family_of(folder.read_config(source, NEWEST_VERSION), source.name)
    return family, family.config.read(source)


def describe(model: nnx.Module) -> JsonDict | None:
    """A config from which `abstract_model` rebuilds `model`, or None for a class of the user's."""
    is_ours = any(type(model) in family.classes.values() for family in families())
    if not (is_ours and isinstance(model, Pretrained)) or getattr(model, "pooler", "") is None:
        return None
    return None if why_unlike_its_class(model) else model.stored_config()


def abstract_model(stored: Json) -> Pretrained:
    family = family_of(stored)
    return family.classes[family.head_of(stored)].abstract(family.config.from_dict(stored))
