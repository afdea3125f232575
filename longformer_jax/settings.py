"""A setting is declared once. Its check, its flag, its config key and its line in the reference follow from that."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self, TypeVar

from longformer_jax.errors import UsageError, one_of, option, real_number, whole_number
from longformer_jax.files import Json, JsonDict

Value = TypeVar("Value")


class Setting(NamedTuple):
    """
    Attributes:
        kind: A type annotation; by default the default's type. Only numbers, texts and choices are checked.
        least: A number's least value, or a text's least length.
        commands: Those of which it is a flag.
        is_key: Whether training takes it from the config.
    """

    default: object
    help: str
    kind: object = None
    least: float = -math.inf
    below: float = math.inf
    commands: tuple[str, ...] = ()
    is_key: bool = True

    @property
    def types(self) -> set[object]:
        kind = self.kind or type(self.default)
        parts = typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)
        return {*parts, *[type(None)] * (self.default is None)}

    @property
    def type(self) -> object:
        """Its one type but for None's, if it has only one."""
        first, *others = self.types - {type(None)} or {None}
        return None if others else first

    @property
    def choices(self) -> tuple[object, ...]:
        words = (word for part in self.types if typing.get_origin(part) is Literal for word in typing.get_args(part))
        return (*(True, False) * (bool in self.types), *words)

    def checked(self, name: str, value: object) -> object:
        if value is None and type(None) in self.types:
            return None
        if self.type is float:
            return real_number(name, value, self.least, self.below)
        if self.type is int:
            return whole_number(name, value, int(max(self.least, -(2**63))))
        if self.choices:
            one_of(name, value, self.choices)
        elif self.type is str and not (isinstance(value, str) and len(value) >= self.least):
            raise UsageError(f"{name} must be a piece of text, not {value!r}.")
        return value


def setting(
    default: Value,
    help: str,
    least: float = -math.inf,
    commands: tuple[str, ...] = ("predict", "evaluate"),
    is_key: bool = True,
) -> Value:
    """A field of a `Checked` that users may set. Its annotation says to what."""
    own = Setting(default, help, least=least, commands=commands, is_key=is_key)
    return dataclasses.field(default=default, metadata={"setting": own})


@dataclasses.dataclass(frozen=True)
class Checked:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if own := self.settable().get(field.name):
                object.__setattr__(self, field.name, own.checked(self.spelled(field.name), getattr(self, field.name)))

    @staticmethod
    def spelled(name: str) -> str:
        """For messages."""
        return option(name)

    @classmethod
    @functools.cache
    def settable(cls) -> dict[str, Setting]:
        fields = [field for field in dataclasses.fields(cls) if "setting" in field.metadata]
        if any(isinstance(field.type, str) for field in fields):
            raise TypeError(f"The settings of {cls.__name__} need real annotations, not postponed ones.")
        return {field.name: field.metadata["setting"]._replace(kind=field.type) for field in fields}

    @classmethod
    def config_keys(cls) -> dict[str, Setting]:
        return {f"data.{name}": own for name, own in cls.settable().items() if own.is_key}

    def updated(self, values: Json) -> Self:
        """`values` may hold other things too, and None keeps a field as it is."""
        names = (field.name for field in dataclasses.fields(self))
        return dataclasses.replace(self, **{x: values[x] for x in names if values.get(x) is not None})


def nest(flat: Mapping[str, object]) -> JsonDict:
    """From values by dotted key."""
    nested: JsonDict = {}
    for dotted, value in flat.items():
        *parents, key = dotted.split(".")
        functools.reduce(lambda branch, parent: branch.setdefault(parent, {}), parents, nested)[key] = value
    return nested
