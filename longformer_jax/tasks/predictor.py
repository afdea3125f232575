"""What an end task does with a model: from a row to sequences, and from their outputs to a prediction and a score."""

import abc
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from longformer_jax import migrations
from longformer_jax.data.examples import Example, Tally, is_missing, text_in
from longformer_jax.data.packing import Shape
from longformer_jax.data.passages import passage_starts
from longformer_jax.data.readers.columns import Columns
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import ID_NAMES, Row, read_rows
from longformer_jax.data.sequences import Extent, Layout, Piece, Place
from longformer_jax.errors import UsageError
from longformer_jax.files import JsonDict, check_format_version, read_json
from longformer_jax.layers.config import Config
from longformer_jax.layers.plan import Documents, Globals, Lengths
from longformer_jax.models.pretrained import Model
from longformer_jax.tasks.settings import Settings
from longformer_jax.tasks.task import Batch, DeviceBatch, keeps_our
from longformer_jax.weights.folder import TASK_SETTINGS, Source
from longformer_jax.weights.tokenizer import Tokenizer

Prediction = JsonDict
Own = TypeVar("Own", bound=Settings)

SETTINGS_VERSION = 1

_FEWEST_IN_A_PASS = 2
_MODEL_ARGUMENTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "global_indices")
_PER_TOKEN_HEADS = ("token_classification", "question_answering")


class Part(NamedTuple):
    """As much of a text as one pass reads."""

    ids: np.ndarray  # with the prompt's
    extent: Extent
    weight: int  # the text's own tokens


class Judgement(NamedTuple):
    """Of one prediction, for `evaluate`."""

    pairs: Sequence[tuple[str | None, str | None]] = ()  # of a right and a predicted class
    mistakes: Sequence[JsonDict] = ()  # each with its `confidence`


class Predictor(abc.ABC, Generic[Config, Model, Own]):
    """What an end task does with a model, whether in training or after it.

    Attributes:
        HEAD: Which of a family's classes it runs, such as "sequence_classification".
        COLUMNS: The usual names of each role's column.
        ANSWER: The role that only training and evaluation need.
        SETTINGS: The class of its settings, which a model folder stores.
        OPTIONAL: The roles that a file may lack.
        GLOBALS: Which tokens are global, besides those that the model's config records.
        SPLITS_WORDS: Whether each word is tokenised by itself, with a space before it.
        PACKS: Whether `results` and `part` take rows that hold several sequences. Otherwise each has its own row.
        JOINS_PASSES: Whether it reads all of a long document. If not, each prediction says how much was read.
        MOST_ROWS: In one call on one device.
    """

    HEAD: ClassVar[str]
    COLUMNS: ClassVar[Mapping[str, tuple[str, ...]]]
    ANSWER: ClassVar[str | None] = None
    SETTINGS: ClassVar[type[Settings]] = Settings
    SPLITS_WORDS: ClassVar[bool] = False
    OPTIONAL: ClassVar[tuple[str, ...]] = ()
    GLOBALS: ClassVar[Globals] = "none"
    PACKS: ClassVar[bool] = False
    JOINS_PASSES: ClassVar[bool] = False
    MOST_ROWS: ClassVar[int] = 512

    def __init__(self, config: Config, tokenizer: Tokenizer, settings: Own) -> None:
        types = (
            "token_type_ids" in tokenizer.model_input_names if settings.token_types is None else settings.token_types
        )
        side = settings.truncation_side or tokenizer.truncation_side
        self.settings = settings.updated({"token_types": types, "truncation_side": side})
        self.config, self.tally = config, Tally()
        self.packs = self.PACKS and config.PACKS and keeps_our(self, "inputs", "outputs")
        rule = functools.partial(config.input_plan.global_positions, named=self.global_tokens())
        self.layout = Layout(tokenizer, getattr(config, "type_vocab_size", 1) if types else 1, rule)

    def for_call(self) -> Self:
        """A copy whose counts and tokens are its own, so that calls may overlap."""
        own = copy.copy(self)
        own.tally, own.layout = Tally(), copy.copy(self.layout)
        return own

    @classmethod
    def settled(cls, data: Dataset, settings: Own, answers: bool) -> Own:
        """With what only a look at this data can tell."""
        return settings

    @classmethod
    def read(cls, data: Dataset, settings: Own, tally: Tally, answers: bool) -> Iterator[Example]:
        settings = cls.settled(data, settings, answers)
        return (cls.example(row, settings, tally) for row in cls.rows(data, settings, tally, answers))

    @classmethod
    def rows(cls, data: Dataset, settings: Own, tally: Tally, answers: bool) -> Iterator[Row]:
        return read_rows(data, *cls.columns(settings, answers), tally)

    @classmethod
    def columns(cls, settings: Own, answers: bool) -> tuple[Columns, Columns]:
        """The required and the optional ones. A setting gives a column's name, or several to try, or "" for none."""
        usual = {role: names for role, names in cls.COLUMNS.items() if answers or role != cls.ANSWER}
        given = {role: settings.columns.get(role) for role in (*usual, "id")}
        named = {role: x if isinstance(x, tuple) else str(x) for role, x in given.items() if x is not None}
        optional = {role: names for role in cls.OPTIONAL if isinstance(names := (usual | named)[role], tuple)}
        required = {role: names for role, names in (usual | named).items() if role not in optional}
        required = {role: x for role, x in required.items() if x != "" or role not in (*cls.OPTIONAL, "id")}
        return required, optional | ({} if answers or "id" in named else {"id": ID_NAMES})

    @classmethod
    @abc.abstractmethod
    def example(cls, row: Row, settings: Own, tally: Tally) -> Example:
        """With its answer, if the row has that role."""

    def global_tokens(self) -> Globals:
        return self.GLOBALS

    def tokenize_ahead(self, examples: Sequence[Example]) -> None:
        """Does on all cores what `pieces` is about to ask for. It changes no result."""
        texts = (text for x in examples for text in (x.document, x.pair, x.question.strip()) if text)
        self.layout.tokenize_ahead(texts, with_offsets=False, length=self.settings.length)

    def pieces(self, example: Example, length: int) -> list[Piece]:
        """The sequences that the model must read. By default, as much of the document as fits."""
        (part,) = self.parts(example.document, length - self.layout.special_count, length, truncate=True)
        return [Piece(part.ids, extents=(part.extent,))]

    def examples_from(self, example: Example) -> list[Example]:
        """Those that one row stands for."""
        return [example]

    def inputs(self, pieces: Sequence[Piece], length: int, global_count: int) -> Batch:
        return self.layout.pad(pieces, length, global_count)

    def packed_inputs(self, rows: Sequence[Sequence[Piece]], shape: Shape) -> Batch:
        return self.layout.pack(rows, shape.length, shape.documents, shape.global_count)

    def call_inputs(self, rows: Sequence[Sequence[Piece]], shape: Shape) -> Mapping[str, np.ndarray | Lengths]:
        if not self.packs:
            return self.inputs([piece for (piece,) in rows], shape.length, shape.global_count)
        return {**self.packed_inputs(rows, shape), "lengths": Lengths(shape.shortest, shape.longest)}

    def outputs(self, model: Model, inputs: DeviceBatch, dropout_key: jax.Array | None = None) -> PyTree:
        """An array with an entry for each row, or a dict of them."""
        return model(**model_arguments(inputs), dropout_key=dropout_key).logits

    def results(self, model: Model, inputs: DeviceBatch) -> PyTree:
        """As much of the outputs as `decide` needs, since they are fetched from the device."""
        return self.outputs(model, inputs)

    def part(self, results: PyTree, place: Place) -> PyTree:
        """One sequence's, for `decide`."""
        if self.HEAD in _PER_TOKEN_HEADS and self.PACKS:
            return results[place.row, place.start : place.end]
        return results[place.row, place.slot] if self.packs else jax.tree.map(lambda x: x[place.row], results)

    @abc.abstractmethod
    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction: ...

    def prediction(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction:
        decided = self.decide(example, pieces, outputs)
        if self.JOINS_PASSES or not (pieces and pieces[0].extents):
            return decided
        start, end = pieces[0].extents[0]
        share = (end - start) / len(example.document) if example.document else 1.0
        return decided | {"read": offsets_of(example, pieces[0]) | {"share": share}}

    def judge(self, example: Example, prediction: Prediction) -> Judgement:
        """Without it, `evaluate` gives only the scores."""
        return Judgement()

    def target(self, example: Example) -> object:
        """The answer in the model's terms. It raises if the model cannot give that answer."""
        return example.answer

    def score(self, results: Iterable[tuple[Example, Prediction]]) -> dict[str, float]:
        raise NotImplementedError

    def cut(self, text: str, room: int, what: str, length: int | None = None) -> np.ndarray:
        """The text's first tokens. `length` is the whole sequence's, where that is what limits them."""
        ids, was_cut = self.layout.leading_tokens(text, room)
        self.tally.add(f"{what} cut to fit {length or room:,} tokens", was_cut)
        return ids

    def parts(
        self,
        text: str,
        room: int,
        length: int,
        *,
        truncate: bool | None = None,
        prompt: str = "",
        title: str = "",
        lowers_case: bool = False,
        what: str = "documents",
    ) -> list[Part]:
        """Each has at most `room` tokens, starts with the prompt, and ends with a sentence where it can.

        To `truncate`, which is by default a setting, keeps one: the text's start, or its end if the tokenizer says so.
        """
        whole, side = prompt + title + text, self.settings.truncation_side
        ids, is_long = self.layout.truncated(whole.lower() if lowers_case else whole, room, side)
        truncate = self.settings.truncate if truncate is None else truncate
        if truncate:
            self.tally.add(f"{what} cut to fit {length:,} tokens", is_long)
        if not is_long or (truncate and self.JOINS_PASSES):
            return [Part(ids, Extent(0, len(text)), max(1, len(ids)))]
        whole, lead = lowered(whole) if lowers_case else whole, len(prompt + title)
        ids, offsets = self.layout.tokens_and_offsets(whole)
        count = 0 if truncate else int(np.count_nonzero(offsets[:, 1] <= len(prompt)))
        if room - count < _FEWEST_IN_A_PASS and not truncate:
            raise UsageError(f"A sequence of {length:,} tokens has no room left for the text. Raise the length.")
        before, ids, offsets = ids[:count], ids[count:], offsets[count:]
        if truncate:
            starts = [0, room] if side == "right" else [len(ids) - room, len(ids)]
        else:
            starts = passage_starts(whole, offsets, room - count)
            self.tally.add(f"{what} read in several passes of {length:,} tokens")
        bounds = [0 if not x else len(text) if x == len(ids) else max(0, int(offsets[x, 0]) - lead) for x in starts]
        return [
            Part(np.concatenate([before, ids[first:after]]), Extent(*extent), after - first)
            for (first, after), extent in zip(pairwise(starts), pairwise(bounds), strict=True)
        ]


def lowered(text: str) -> str:
    """The one letter whose lower case is two would shift the offsets."""
    return text.replace("\u0130", "I").lower()


def offsets_of(example: Example, piece: Piece) -> JsonDict:
    """In the user's own copy of the document, and in its pair."""
    own, *others = piece.extents
    offsets = dict(zip(Extent._fields, example.as_written(*own), strict=False))
    return offsets | {f"pair_{name}": at for other in others for name, at in other._asdict().items()}


def listed_passes(example: Example, pieces: Sequence[Piece], results: Iterable[Prediction]) -> Prediction:
    """Nothing for a single one."""
    if len(pieces) < 2:
        return {}
    return {"passes": [offsets_of(example, piece) | own for piece, own in zip(pieces, results, strict=True)]}


def read_settings(source: Source) -> JsonDict:
    """Those of its task.json. Empty for a model that was trained elsewhere."""
    if (path := source.file(TASK_SETTINGS)) is None:
        return {}
    check_format_version(path, settings := read_json(path), SETTINGS_VERSION)
    return migrations.task_settings(settings)


def example_in(row: Row, role: str, tally: Tally, **fields: Any) -> Example:
    """With the text of this role as its document."""
    text, id = text_in(row.values[role], row.place, role), row.values.get("id")
    id = id.encode(errors="backslashreplace").decode() if isinstance(id, str) and not id.isascii() else id
    tally.add("documents that are empty", not text or text.isspace())
    return Example(
        row.place,
        None if is_missing(id) or id in (np.inf, -np.inf) else id,
        text,
        written=row.written.get(role),
        **fields,
    )


def model_arguments(batch: Mapping[str, PyTree]) -> dict[str, PyTree]:
    arguments = {name: batch[name] for name in _MODEL_ARGUMENTS if name in batch}
    if "document_starts" in batch:
        lengths = batch.get("lengths", Lengths())
        arguments["documents"] = Documents(batch["document_starts"], batch["document_ends"], lengths)
    return arguments
