"""Translates between a model's parameter names and those in its checkpoint."""

import dataclasses
import logging
import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from longformer_jax.errors import UsageError
from longformer_jax.weights.folder import Arrays

logger = logging.getLogger(__name__)

Rules = tuple[tuple[str, str], ...]  # patterns and their replacements, applied in order


@dataclasses.dataclass(frozen=True, kw_only=True)
class NameTable:
    """A family's tensor names. A canonical name is the one that is saved, without `prefix`.

    Attributes:
        prefix: What the encoder's names start with in a model that has a head, such as "longformer.".
        parts: The first words of the encoder's canonical names. Any other is a head's. None means no heads.
        shared: The parts of a head that every head has, so that a new task's head takes them from the old one.
        rules: From our names to canonical ones.
        spellings: From what other checkpoints use to canonical names.
        ignored: Canonical names of tensors that hold no weights.
        transposes: Whether a kernel is stored as PyTorch's [outputs, inputs].
        tied: The canonical names of the word embeddings, and of the output layer that may repeat them.
    """

    prefix: str = ""
    parts: tuple[str, ...] | None = None
    shared: tuple[str, ...] = ()
    rules: Rules = ()
    spellings: Rules = ()
    ignored: tuple[str, ...] = ()
    transposes: bool = False
    tied: tuple[str, str] | None = None

    def canonical_name(self, ours: str) -> str:
        return _rewrite(ours.removeprefix(self.prefix), self.rules)

    def part_of(self, name: str) -> str:
        return self.canonical_name(name).split(".")[0]

    def is_head(self, name: str) -> bool:
        """A pooler counts as none, although it may be absent as a head may."""
        return self.parts is not None and self.part_of(name) not in (*self.parts, "pooler")

    def canonical(self, stored: Mapping[str, np.ndarray], tied: bool) -> Arrays:
        """A checkpoint's tensors under one spelling. A `tied` output layer is left out, if it is a repeat."""
        arrays: Arrays = {}
        for spelling, array in stored.items():
            name = _rewrite(spelling.removeprefix(self.prefix), self.spellings)
            if name in arrays and not np.array_equal(arrays[name], array):
                raise UsageError(f"The checkpoint holds two different tensors for {name}. Save the model again.")
            if name not in self.ignored:
                arrays[name] = array
        words, output = self.tied or ("", "")
        if tied and words in arrays and output in arrays and np.array_equal(arrays[words], arrays[output]):
            del arrays[output]
        return arrays

    def as_saved(self, canonical: Mapping[str, np.ndarray]) -> Arrays:
        has_head = any(map(self.is_head, canonical))
        return {self.prefix * (has_head and not self.is_head(name)) + name: x for name, x in canonical.items()}

    def saved_name(self, ours: str) -> str:
        """Of the tensor that holds this parameter in the file."""
        return self.prefix * ours.startswith(self.prefix) + self.canonical_name(ours)

    def place_in_joined(self, ours: str) -> int:
        """Where the file joins several parameters in one tensor, which of them this is."""
        return 0

    def from_ours(self, ours: Mapping[str, ArrayLike]) -> Arrays:
        return {self.canonical_name(name): self._turned(name, np.asarray(array)) for name, array in ours.items()}

    def to_ours(self, stored: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]], origin: str) -> Arrays:
        """From canonical tensors, those for a model with these `shapes`. A head that is wholly absent is left out."""
        present = {self.part_of(name) for name in stored}
        unused, arrays = set(stored), {}
        for name, shape in shapes.items():
            theirs, wanted = self.canonical_name(name), shape[::-1] if self._is_turned(name) else shape
            if self.parts is not None and self.part_of(name) not in (*self.parts, *present):
                continue
            if theirs not in stored:
                raise UsageError(f"{origin} has no tensor {theirs}. Check that its config.json is the weights' own.")
            if stored[theirs].shape != wanted:
                raise UsageError(
                    f"Tensor {theirs} is {stored[theirs].shape} in {origin}, but the config makes it {wanted}. "
                    "Use the config it was saved with."
                )
            if stored[theirs].dtype.kind in "iub":
                raise UsageError(
                    f"Tensor {theirs} in {origin} is {stored[theirs].dtype}. Use a copy that is not quantised."
                )
            arrays[name] = self._turned(name, stored[theirs])
            unused.remove(theirs)
        for name in sorted(unused):
            if self.parts is None or self.part_of(name) in self.parts:
                raise UsageError(f"{origin} has a tensor {name} that the config has no place for. Use its own config.")
        if unused:
            logger.info("Not using the checkpoint's %s.", " and ".join(sorted(set(map(self.part_of, unused)))))
        return arrays

    def _is_turned(self, name: str) -> bool:
        return self.transposes and name.endswith(".kernel")

    def _turned(self, name: str, array: np.ndarray) -> np.ndarray:
        return array.T if self._is_turned(name) else array


def _rewrite(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
