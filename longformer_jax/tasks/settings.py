"""The settings of our predictors. They stand apart from those, so that `--help` need import nothing slow."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Self

from longformer_jax.errors import UsageError, option
from longformer_jax.files import Json, JsonDict
from longformer_jax.settings import Checked, Setting, setting
from longformer_jax.weights.generation import GENERATION_CHANGES

if TYPE_CHECKING:
    from longformer_jax.weights.sentence_modules import CrossEncoder, SentenceModules

USUAL_LENGTH = 4096  # for a model that has no limit
SHORTEST_LENGTH = 16
PASSAGE_TOKENS = 48
SEARCH_MODES = ("hybrid", "vector", "text")

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]

_ANSWERS, _EMBED, _SEARCH = ("evaluate",), ("embed",), ("search", "evaluate")
_ALL = ("predict", *_EMBED, *_SEARCH)
_OVERLAP = "Tokens that two windows share; by default a quarter of a window, and at most 512."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    """A model's task.json has the fields. Those that are no `setting` follow from the data or the model.

    Attributes:
        columns: By role: a column's name or number, several names to try, or "" for none.
        token_types: Whether a pair gets them. None follows the tokenizer, as an empty `truncation_side` does.
        balanced_metric: Whether the best weights are chosen by a score that a large class cannot fill by itself.
    """

    length: int = USUAL_LENGTH
    columns: Mapping[str, str | int | tuple[str, ...]] = dataclasses.field(default_factory=dict)
    truncate: bool | None = setting(
        None, "Whether a long document is cut to one pass; by default all of it is read.", commands=_ALL, is_key=False
    )
    token_types: bool | None = None
    truncation_side: str = ""
    balanced_metric: bool = True

    @classmethod
    def flags(cls) -> dict[str, Setting]:
        """Those that may be changed after training."""
        return {name: own for name, own in cls.settable().items() if own.commands}

    def updated(self, values: Json) -> Self:
        """A column is given as ROLE_column."""
        columns = dict(self.columns)
        for key, value in values.items():
            if key.endswith("_column") and value is not None:
                if isinstance(value, bool) or not isinstance(value, str | int):
                    raise UsageError(f"{option(key)} must name one column, not {value!r}. Join several into one first.")
                columns[key.removesuffix("_column")] = value
        return super().updated({**values, "columns": columns})

    def stored(self) -> JsonDict:
        own = {name: x for name, x in vars(self).items() if x is not None and not isinstance(x, Mapping)}
        return own | {f"{role}_column": name for role, name in self.columns.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierSettings(Settings):
    problem_type: ProblemType | None = setting(None, "By default it follows from the labels.", commands=())
    label_separator: str | None = setting(None, "Between a document's labels in one cell.", 1, _ANSWERS)
    decimal_mark: Literal[".", ","] | None = setting(None, "In labels that are amounts.", commands=_ANSWERS)
    indicator_lists: bool = False  # whether labels are rows like [0, 1, 0]
    relevant_label: str | None = None  # of a reranker, where the names do not tell
    pairs: bool | None = None  # whether the model was trained on them, where that is known
    cross_encoder: "CrossEncoder | None" = None  # what a folder of sentence-transformers declares


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswererSettings(Settings):
    """The two limits are those of the authors' TriviaQA code."""

    max_question_tokens: int = setting(55, "A longer question or choice is cut.", 1)
    max_answer_tokens: int = setting(30, "The longest span that is predicted.", 1)
    overlap: int | None = setting(None, _OVERLAP, 0)
    may_abstain: bool = setting(True, "Whether a question may get no answer.", is_key=False)
    question: tuple[str, ...] | None = setting(
        None, "Asks this of every document. It may be given several times.", commands=("predict",), is_key=False
    )
    top_k: int | None = setting(None, "How many distinct answers to list.", 1, ("predict",), is_key=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        asked = (self.question,) if isinstance(self.question, str) else self.question
        if asked is not None:
            if not (isinstance(asked, list | tuple) and asked and all(isinstance(x, str) and x.strip() for x in asked)):
                raise UsageError(f"{option('question')} must be one or more texts that are not empty.")
            object.__setattr__(self, "question", tuple(asked))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChoiceSettings(Settings):
    max_question_tokens: int = setting(128, "A longer question or choice is cut.", 1)
    label_kind: Literal["text", "index", "number", "letter"] | None = setting(
        None, "How a label names the right choice. An index is from 0, and a number from 1.", commands=_ANSWERS
    )
    first_label: int | None = None  # where the labels' numbers start, if a file has shown it
    are_numbers: bool = False  # whether some label of the file is a number that is no choice's text


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaggerSettings(Settings):
    overlap: int | None = setting(None, _OVERLAP, 0)
    join_sentences: bool | None = setting(
        None, "Whether an example is a whole CoNLL document; by default if files or lines mark those."
    )
    with_probabilities: bool = False  # of each word's tag
    words_are_characters: bool = False  # in scripts without spaces
    reads_whole_text: bool = False  # as a model from elsewhere does, and not each word by itself


@dataclasses.dataclass(frozen=True, kw_only=True)
class SummarizerSettings(Settings):
    max_summary_tokens: int | None = setting(None, "The loss covers so many; 256 by default.", 3, _ANSWERS)
    seed: int | None = setting(None, "For sampling.", 0, is_key=False)
    generation: Json = dataclasses.field(default_factory=dict)  # in place of the model's own

    @classmethod
    def flags(cls) -> dict[str, Setting]:
        return super().flags() | GENERATION_CHANGES

    def updated(self, values: Json) -> Self:
        changes = {name: values[name] for name in GENERATION_CHANGES if values.get(name) is not None}
        return super().updated({**values, "generation": {**self.generation, **changes}})


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbedderSettings(Settings):
    pooling: Literal["mean", "first"] | None = setting(
        None, "Over the last layer's tokens; by default the model's own, or mean.", commands=_EMBED + _SEARCH
    )
    passages: bool | None = setting(
        None, "A vector for each passage; by default in a search with mean pooling.", commands=_EMBED + _SEARCH
    )
    passage_tokens: int | None = setting(
        None, f"The most in a passage; {PASSAGE_TOKENS} by default.", 8, _EMBED + _SEARCH
    )
    prompt: str | None = setting(None, "Put before each document; by default the model's own.", commands=_EMBED)
    prompt_name: str | None = setting(None, "One of a sentence-transformers folder's prompts.", commands=_EMBED)
    query_prompt: str | None = setting(None, "Put before each query; by default the model's own.", commands=_SEARCH)
    document_prompt: str | None = setting(None, "Likewise, before each document.", commands=_SEARCH)
    is_classifier: bool = False
    modules: "SentenceModules | None" = None


FINE_TUNED = (ClassifierSettings, AnswererSettings, ChoiceSettings, TaggerSettings, SummarizerSettings)
