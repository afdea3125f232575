"""Runs a model with a head over a stream of examples."""

import abc
import collections
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from longformer_jax.data.batching import padded_length
from longformer_jax.data.examples import Example, Tally, is_missing, text_in
from longformer_jax.data.readers.columns import Columns
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import ID_NAMES, Row, read_rows
from longformer_jax.data.sequences import Globals, Layout, Piece
from longformer_jax.devices import cards
from longformer_jax.devices.cards import target_device
from longformer_jax.errors import UsageError, one_of, option, whole_number
from longformer_jax.tasks.task import Batch, DeviceBatch
from longformer_jax.weights.folder import Json
from longformer_jax.weights.tokenizer import Tokenizer

Prediction = dict[str, Any]

SETTINGS_FILE = "task.json"
SETTINGS_VERSION = 1
USUAL_LENGTH = 4096  # for a model that has no limit
SHORTEST_LENGTH = 16

_MODEL_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids", "global_indices")
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192  # in one call
_CALLS_SORTED_TOGETHER = 128
_FEWEST_GLOBALS = 32


class Predictor(abc.ABC):
    """What an end task does with a model, whether in training or after it.

    Attributes:
        HEAD: Which of a family's classes it runs, such as "sequence_classification".
        COLUMNS: The usual names of each role's column.
        ANSWER: The role that only training and evaluation need.
        SETTINGS: The defaults of the task's settings. A model folder stores them, with `length` and the columns.
        LEAST: The least value of each setting that is a whole number.
        CHOICES: The values that each of the others may have, where those are few.
        PAIR: Whether a sequence has two texts.
        GLOBALS: Which tokens are global.
        SPLITS_WORDS: Whether each word is tokenised by itself, with a space before it.
    """

    HEAD: ClassVar[str]
    COLUMNS: ClassVar[Mapping[str, tuple[str, ...]]]
    ANSWER: ClassVar[str | None] = None
    SETTINGS: ClassVar[Mapping[str, Any]] = {}
    LEAST: ClassVar[Mapping[str, int]] = {}
    CHOICES: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    SPLITS_WORDS: ClassVar[bool] = False
    PAIR: ClassVar[bool] = False
    GLOBALS: ClassVar[Globals] = "none"
    MOST_ROWS: ClassVar[int] = 128  # in one call

    def __init__(self, config: Any, tokenizer: Tokenizer, settings: Json) -> None:
        self.config, self.settings, self.tally = config, settings, Tally()
        self.layout = Layout(tokenizer, self.PAIR, self.global_tokens(), getattr(config, "type_vocab_size", 1))
        self._outputs = cards.jit(self.outputs)

    @classmethod
    def check_settings(cls, settings: Json) -> None:
        for key, value in settings.items():
            if key in cls.CHOICES:
                one_of(option(key), value, cls.CHOICES[key])
            elif key in cls.LEAST and (value is not None or cls.SETTINGS.get(key) is not None):
                whole_number(option(key), value, cls.LEAST[key])
            elif key == "label_separator" and value is not None and not (isinstance(value, str) and value):
                raise UsageError(f"{option(key)} must be a piece of text, not {value!r}.")
            elif key.endswith("_column") and not isinstance(value, str | int | None):
                raise UsageError(f"{option(key)} must name one column, not {value!r}. Join several into one first.")

    @classmethod
    def read(cls, data: Dataset, settings: dict[str, Any], tally: Tally, answers: bool) -> Iterator[Example]:
        return (cls.example(row, settings, tally) for row in cls.rows(data, settings, tally, answers))

    @classmethod
    def rows(cls, data: Dataset, settings: dict[str, Any], tally: Tally, answers: bool) -> Iterator[Row]:
        return read_rows(data, *cls.columns(settings, answers), tally)

    @classmethod
    def columns(cls, settings: Json, answers: bool) -> tuple[Columns, Columns]:
        """The required and the optional ones. A setting gives a column's name, or several to try."""
        usual = {role: names for role, names in cls.COLUMNS.items() if answers or role != cls.ANSWER}
        given = {role: settings.get(f"{role}_column") for role in (*usual, "id")}
        named = {role: x if isinstance(x, tuple) else str(x) for role, x in given.items() if x is not None}
        return usual | named, {} if answers else {"id": ID_NAMES}

    @classmethod
    @abc.abstractmethod
    def example(cls, row: Row, settings: Json, tally: Tally) -> Example:
        """With its answer, if the row has that role."""

    def global_tokens(self) -> Globals:
        return self.GLOBALS

    def pieces(self, example: Example, length: int) -> list[Piece]:
        """The sequences that the model must read. By default, the document's start."""
        return [Piece(self.cut(example.document, length - self.layout.special_count, "documents", length))]

    def inputs(self, pieces: Sequence[Piece], length: int, global_count: int) -> Batch:
        return self.layout.pad(pieces, length, global_count)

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
        for (length, global_count), members in by_shape.items():
            rows = max(1, min(tokens // length, self.MOST_ROWS))
            for first in range(0, len(members), rows):
                group = members[first : first + rows]
                pieces = [group[row % len(group)][2] for row in range(rows)]  # repeats keep the shape
                computed = jax.device_get(self._outputs(model, self.inputs(pieces, length, global_count)))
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
        global_count = len(self.layout.global_positions(piece))
        return length, min(
            length, max(_FEWEST_GLOBALS, 1 << (global_count - 1).bit_length())
        ) if self.PAIR else global_count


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


def model_arguments(batch: DeviceBatch) -> dict[str, Any]:
    return {name: batch[name] for name in _MODEL_ARGUMENTS if name in batch}
