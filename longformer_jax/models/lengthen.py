"""How a family's models are made long: it reads the original, plans the long one, and applies the plan.

Each step is a function of its arguments alone. Tensor names are canonical.
"""

import abc
import dataclasses
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from jax.typing import ArrayLike

from longformer_jax.errors import UsageError
from longformer_jax.files import Json
from longformer_jax.layers.config import Config
from longformer_jax.models.pretrained import Checkpoint
from longformer_jax.weights.folder import Arrays, Source
from longformer_jax.weights.tokenizer import Tokenizer

PositionMethod = Literal["copy", "inner", "interpolate", "random"]
Encoding = Mapping[str, list[int]]
Compared = tuple[int, list[ArrayLike], list[ArrayLike]]


class Request(NamedTuple):
    """What the user asks for. None takes what suits the model."""

    length: int | None = None
    changes: Json = MappingProxyType({})  # fields of the config
    positions: str | None = None
    seed: int = 0
    encoder_only: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Original(Generic[Config]):
    """A model as it was read.

    Attributes:
        config: As a long model's of its own length.
        architectures: The long model's class.
        left_out: What that has no place for, each with the reason.
        lost_head: The name of a task's head that is among those.
        reserved: How many rows of its table of positions come before the first position.
    """

    name: str
    config: Config
    is_short: bool
    arrays: Arrays
    architectures: tuple[str, ...]
    left_out: tuple[str, ...] = ()
    lost_head: str | None = None
    reserved: int = 0

    def require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.arrays or self.arrays[name].shape != shape:
            raise UsageError(
                f"{self.name} has no tensor {name} of shape {shape}. Check that its config.json is the weights' own."
            )


@dataclasses.dataclass(frozen=True)
class Plan(Generic[Config]):
    config: Config
    positions: str = "copy"
    seed: int = 0


Read = TypeVar("Read", bound=Original)


class Lengthener(abc.ABC, Generic[Config, Read]):
    """A family's steps. It holds no state.

    Attributes:
        SHORT_TYPES: The `model_type`s of the short models that the family is made from.
        NEEDS_MASK_TOKEN: Whether the vocabulary must have the tokenizer's mask token.
        USUAL_LENGTH: What a short model is made by default.
    """

    SHORT_TYPES: ClassVar[tuple[str, ...]] = ()
    NEEDS_MASK_TOKEN: ClassVar[bool] = True
    USUAL_LENGTH: ClassVar[int] = 4096

    @abc.abstractmethod
    def as_long_config(self, stored: Json, tokenizer: Tokenizer | None) -> tuple[Config, bool]:
        """A stored config as a long model's of its own length, and whether it is a short model's."""

    @abc.abstractmethod
    def check(self, name: str, config: Config, request: Request) -> None:
        """Refuses a request before the weights are fetched."""

    @abc.abstractmethod
    def read(self, source: Source, stored: Json, tokenizer: Tokenizer, encoder_only: bool) -> Read: ...

    @abc.abstractmethod
    def plan(self, original: Read, request: Request) -> Plan: ...

    @abc.abstractmethod
    def apply(self, original: Read, plan: Plan) -> Checkpoint: ...

    @abc.abstractmethod
    def outputs(self, original: Read, plan: Plan, long: Checkpoint, encoding: Encoding) -> Compared:
        """The length of a sample, the long model's outputs on it, and the original's by a dense formula."""

    def as_original(self, original: Read, plan: Plan, long: Checkpoint) -> tuple[Checkpoint, int] | None:
        """A model that computes what the original does, and up to which length. None leaves out the check at length."""
        return None

    def notes(self, original: Read, plan: Plan) -> list[str]:
        """For the report."""
        return []


def left_out(names: Iterable[str], reason: str) -> tuple[str, ...]:
    return (f"{listed} ({reason})",) if (listed := ", ".join(sorted(names))) else ()


def as_float32(array: np.ndarray) -> np.ndarray:
    """A quantised tensor stays as it is, to be refused by name when it is loaded."""
    return array if array.dtype.kind in "iub" else array.astype(np.float32, copy=False)
