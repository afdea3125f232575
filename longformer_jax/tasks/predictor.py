"""Runs a model with a head over a stream of examples."""

import abc
import collections
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from longformer_jax.attention import compiler
from longformer_jax.attention.device import target_device
from longformer_jax.data.buckets import padded_length
from longformer_jax.data.columns import Columns
from longformer_jax.data.examples import Example, Tally, is_missing, text_in
from longformer_jax.data.locations import Dataset
from longformer_jax.data.sequences import Globals, Layout, Piece
from longformer_jax.data.tables import ID_NAMES, Row, read_rows
from longformer_jax.errors import UsageError, one_of, whole_number

Prediction = dict[str, Any]

SETTINGS_FILE = "task.json"
SETTINGS_VERSION = 1
USUAL_LENGTH = 4096  # for a model that has no limit
SHORTEST_LENGTH = 16

_MODEL_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids", "global_indices")
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192  # in one call
_CALLS_SORTED_TOGETHER = 128
_FEWEST_SLOTS = 32
_LEAST = {"overlap": 0, "max_question_tokens": 1, "max_answer_tokens": 1, "max_summary_tokens": 3, "seed": 0}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "may_abstain": (True, False),
    "join_sentences": (None, True, False),
    "label_kind": (None, "text", "index", "number", "letter"),
    "decimal_mark": (None, ".", ","),
}


class Predictor(abc.ABC):
    """What an end task does with a model, whether in training or after it.

    Attributes:
        COLUMNS: The usual names of each role's column.
        ANSWER: The role that only training and evaluation need.
        SETTINGS: The defaults of the task's settings. A model folder stores them, with `length` and the columns.
    """

    MODEL: ClassVar[Any]
    COLUMNS: ClassVar[Mapping[str, tuple[str, ...]]]
    ANSWER: ClassVar[str | None] = None
    SETTINGS: ClassVar[Mapping[str, Any]] = {}
    PAIR: ClassVar[bool] = False
    GLOBALS: ClassVar[Globals] = "none"
    MOST_ROWS: ClassVar[int] = 128  # in one call

    def __init__(self, config: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        self.config, self.settings, self.tally = config, settings, Tally()
        self.layout = Layout(tokenizer, self.PAIR, self.global_tokens(), getattr(config, "type_vocab_size", 1))
        self._outputs = compiler.jit(self.outputs)

    @classmethod
    def check_settings(cls, settings: Mapping[str, Any]) -> None:
        for key, value in settings.items():
            if key in _CHOICES:
                one_of(f"data.{key}", value, _CHOICES[key])
            elif key in _LEAST and (value is not None or cls.SETTINGS.get(key) is not None):
                whole_number(f"data.{key}", value, _LEAST[key])
            elif key == "label_separator" and value is not None and not (isinstance(value, str) and value):
                raise UsageError(f"data.{key} must be a piece of text, not {value!r}.")
            elif key.endswith("_column") and not isinstance(value, str | int | None):
                raise UsageError(f"data.{key} must name one column, not {value!r}. Join several into one first.")

    @classmethod
    def read(cls, data: Dataset, settings: dict[str, Any], tally: Tally, answers: bool) -> Iterator[Example]:
        return (cls.example(row, settings, tally) for row in cls.rows(data, settings, tally, answers))

    @classmethod
    def rows(cls, data: Dataset, settings: dict[str, Any], tally: Tally, answers: bool) -> Iterator[Row]:
        return read_rows(data, *cls.columns(settings, answers), tally)

    @classmethod
    def columns(cls, settings: Mapping[str, Any], answers: bool) -> tuple[Columns, Columns]:
        """The required and the optional ones. A setting gives a column's name, or several to try."""
        usual = {role: names for role, names in cls.COLUMNS.items() if answers or role != cls.ANSWER}
        given = {role: settings.get(f"{role}_column") for role in (*usual, "id")}
        named = {role: x if isinstance(x, tuple) else str(x) for role, x in given.items() if x is not None}
        return usual | named, {} if answers else {"id": ID_NAMES}

    @classmethod
    @abc.abstractmethod
    def example(cls, row: Row, settings: Mapping[str, Any], tally: Tally) -> Example:
        """With its answer, if the row has that role."""

    def global_tokens(self) -> Globals:
        return self.GLOBALS

    def pieces(self, example: Example, length: int) -> list[Piece]:
        """The sequences that the model must read. By default, the document's start."""
        return [Piece(self.cut(example.document, length - self.layout.special_count, "documents", length))]

    def inputs(self, pieces: Sequence[Piece], length: int, slots: int) -> dict[str, np.ndarray]:
        return self.layout.pad(pieces, length, slots)

    def outputs(self, model: Any, inputs: Mapping[str, Any], dropout_key: jax.Array | None = None) -> Any:
        """An array with one row for each piece, or a dict of them."""
        return model(**model_arguments(inputs), dropout_key=dropout_key).logits

    @abc.abstractmethod
    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction: ...

    def target(self, example: Example) -> Any:
        """The answer in the model's terms. It raises if the model cannot give that answer."""
        return example.answer

    def score(self, results: Iterable[tuple[Example, Prediction]]) -> dict[str, float]:
        raise NotImplementedError

    def predict(
        self, model: Any, examples: Iterable[Example], advance: Callable[[], Any] = lambda: None
    ) -> Iterator[tuple[Example, Prediction]]:
        """In their order, holding only a few at a time. `advance` is called as each one is worked out."""
        tokens = _CPU_TOKENS if target_device().is_cpu else _ACCELERATOR_TOKENS
        held: list[tuple[Example, list[Piece]]] = []
        size = 0
        for example in examples:
            held.append((example, pieces := self.pieces(example, self.settings["length"])))
            size += sum(map(self.layout.length, pieces)) + len(example.document) // 64  # a cut one takes room too
            if size >= _CALLS_SORTED_TOGETHER * tokens:
                yield from self._predict_together(model, held, tokens, advance)
                held, size = [], 0
        yield from self._predict_together(model, held, tokens, advance)

    def cut(self, text: str, room: int, what: str, length: int | None = None) -> np.ndarray:
        """The text's first tokens. `length` is the whole sequence's, where that is what limits them."""
        ids, was_cut = self.layout.leading_tokens(text, room)
        self.tally.add(f"{what} cut to fit {length or room:,} tokens", was_cut)
        return ids

    def _predict_together(
        self, model: Any, held: Sequence[tuple[Example, list[Piece]]], tokens: int, advance: Callable[[], Any]
    ) -> Iterator[tuple[Example, Prediction]]:
        by_shape = collections.defaultdict(list)
        for number, (_, pieces) in enumerate(held):
            for part, piece in enumerate(pieces):
                by_shape[self._shape(piece)].append((number, part, piece))
        outputs: list[dict[int, np.ndarray]] = [{} for _ in held]
        for (length, slots), members in by_shape.items():
            rows = max(1, min(tokens // length, self.MOST_ROWS))
            for first in range(0, len(members), rows):
                group = members[first : first + rows]
                pieces = [group[row % len(group)][2] for row in range(rows)]  # repeats keep the shape
                computed = jax.device_get(self._outputs(model, self.inputs(pieces, length, slots)))
                for row, (number, part, _) in enumerate(group):
                    output = jax.tree.map(operator.itemgetter(row), computed)
                    if not all(np.isfinite(array).all() for array in jax.tree.leaves(output)):
                        raise FloatingPointError(f"{held[number][0].place} makes the model give NaN or infinity.")
                    outputs[number][part] = output
                    if len(outputs[number]) == len(held[number][1]):
                        advance()
        for (example, pieces), parts in zip(held, outputs, strict=True):
            yield example, self.decide(example, pieces, [parts[part] for part in range(len(pieces))])

    def _shape(self, piece: Piece) -> tuple[int, int]:
        length = padded_length(self.layout.length(piece), self.settings["length"])
        slots = len(self.layout.global_positions(piece))
        return length, min(length, max(_FEWEST_SLOTS, 1 << (slots - 1).bit_length())) if self.PAIR else slots


def example_in(row: Row, role: str, tally: Tally, **fields: Any) -> Example:
    """With the text of this role as its document."""
    text, id = text_in(row.values[role], row.place, role), row.values.get("id")
    tally.add("documents that are empty", not text or text.isspace())
    return Example(
        row.place,
        None if is_missing(id) or id in (np.inf, -np.inf) else id,
        text,
        written=row.written.get(role),
        **fields,
    )


def model_arguments(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: batch[name] for name in _MODEL_ARGUMENTS if name in batch}
