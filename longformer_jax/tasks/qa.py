"""Extractive question answering: the answer is a span of the context, or there is none."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from longformer_jax.data.answers import read_answers, score_against_aliases, score_answer
from longformer_jax.data.examples import Example, Tally, is_missing, text_in, well_formed
from longformer_jax.data.labels import list_in
from longformer_jax.data.passages import sentence_around
from longformer_jax.data.readers.columns import Columns
from longformer_jax.data.readers.files import NoDocumentError
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import Row, is_mostly_prose
from longformer_jax.data.sequences import Piece, Place, window_starts
from longformer_jax.errors import UsageError, option
from longformer_jax.files import JsonDict
from longformer_jax.layers.config import EncoderConfig
from longformer_jax.models.heads import ForQuestionAnswering
from longformer_jax.settings import Setting
from longformer_jax.tasks.fine_tuning import (
    PACK,
    Baseline,
    FineTuningTask,
    RowLosses,
    TrainingRow,
    summed_by_row,
    task_keys,
)
from longformer_jax.tasks.predictor import Judgement, Prediction, Predictor, example_in, model_arguments
from longformer_jax.tasks.settings import AnswererSettings
from longformer_jax.tasks.task import Batch, DeviceBatch, Metric

_NO_ANSWER = 0  # the first token stands for it
_TRIES_FOR_EACH = 16  # answer that is wanted, as a document may repeat one
_NO_SPANS = (np.array([-np.inf]), np.zeros(1), np.zeros(1), 0.0)


class Window(NamedTuple):
    """A piece's anchors."""

    start: int  # among the context's tokens
    offsets: np.ndarray  # of each of its tokens in the context


class Span(NamedTuple):
    start: int  # in characters
    end: int
    odds: float  # against no answer in its window, as a logarithm
    no_answer: float  # likewise, the probability of that


class QuestionAnsweringPredictor(Predictor[EncoderConfig, ForQuestionAnswering, AnswererSettings]):
    HEAD = "question_answering"
    COLUMNS: ClassVar = {"question": ("question",), "context": ("context", "text"), "answers": ("answers", "answer")}
    ANSWER = "answers"
    SETTINGS = AnswererSettings
    GLOBALS = "first text"
    PACKS = JOINS_PASSES = True

    @classmethod
    def columns(cls, settings: AnswererSettings, answers: bool) -> tuple[Columns, Columns]:
        required, optional = super().columns(settings, answers)
        required = {role: names for role, names in required.items() if role != "question" or not settings.question}
        return required, {**optional, **({x: x for x in ("answer_start", "aliases")} if answers else {})}

    @classmethod
    def rows(cls, data: Dataset, settings: AnswererSettings, tally: Tally, answers: bool) -> Iterator[Row]:
        try:
            yield from super().rows(data, settings, tally, answers)
        except NoDocumentError:
            if settings.question or data.format == "table" or not is_mostly_prose(data.files(), data):
                raise
            cure = "Give SQuAD's JSON or a table" if answers else f"Ask one with {option('question')}"
            raise UsageError(f"{data.path} holds text, but no questions. {cure}.") from None

    @classmethod
    def example(cls, row: Row, settings: AnswererSettings, tally: Tally) -> Example:
        place, values = row.place, row.values
        if settings.question:
            return example_in(row, "context", tally)
        example = example_in(row, "context", tally, question=text_in(values["question"], place, "question").strip())
        tally.add("questions that are empty", not example.question)
        if "answers" not in values:
            return example
        answers, aliases = values["answers"], values["aliases"] or []
        if isinstance(answers, dict) and "aliases" in answers:  # TriviaQA, as the hub has it
            answers = aliases = answers["aliases"]
        elif isinstance(answers, str | int | float) and values["answer_start"] not in (None, ""):
            answers = {"text": answers, "answer_start": values["answer_start"]}
        answers = read_answers(answers, example.document, place, tally, example.written)
        aliases = list_in(aliases) if isinstance(aliases, str) else aliases
        aliases = tuple(
            text_in(x, place, "aliases")
            for x in (aliases if isinstance(aliases, list) else [aliases])
            if not is_missing(x)
        )
        tally.add("questions marked as having no answer", not (answers.texts or aliases))
        return dataclasses.replace(example, answer=answers, aliases=aliases)

    def examples_from(self, example: Example) -> list[Example]:
        asked = self.settings.question or ()
        return [dataclasses.replace(example, question=well_formed(own.strip())) for own in asked] or [example]

    def tokenize_ahead(self, examples: Sequence[Example]) -> None:
        self.layout.tokenize_ahead((text for x in examples for text in (x.question, x.document)), with_offsets=True)

    def pieces(self, example: Example, length: int) -> list[Piece]:
        question = self.cut(example.question, min(self.settings.max_question_tokens, length // 2), "questions")
        ids, offsets = self.layout.tokens_and_offsets(example.document)
        room = length - self.layout.pair_special_count - len(question)
        starts = window_starts(len(ids), room, self.settings.overlap)
        return [
            Piece(question, ids[start : start + room], Window(start, offsets[start : start + room])) for start in starts
        ]

    def outputs(
        self, model: ForQuestionAnswering, inputs: DeviceBatch, dropout_key: jax.Array | None = None
    ) -> jax.Array:
        out = model(**model_arguments(inputs), dropout_key=dropout_key)
        return jnp.stack([out.start_logits, out.end_logits], axis=1)

    def results(self, model: ForQuestionAnswering, inputs: DeviceBatch) -> jax.Array:
        return self.outputs(model, inputs).swapaxes(1, 2)

    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction:
        """Spans compete by their odds against no answer in their own window, which its size does not change."""
        spans = self._best_spans(example.document, pieces, outputs)
        found = [self._answer(example, span) for span in spans]
        no_answer = float(np.exp(spans[0].no_answer)) if spans else 1.0
        best = found[0] if spans and not (self.settings.may_abstain and spans[0].odds < 0) else None
        empty = {"answer": "", "start": None, "end": None, "probability": no_answer, "sentence": ""}
        prediction = (best or empty) | {"no_answer_probability": no_answer}
        if self.settings.question:
            prediction = {"question": example.question} | prediction
        elif not self.settings.top_k:
            del prediction["sentence"]
        return prediction | ({"answers": found} if self.settings.top_k else {})

    def _best_spans(self, text: str, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> list[Span]:
        """They do not overlap, and differ by more than SQuAD's scoring passes over."""
        tables = []
        for piece, logits in zip(pieces, outputs, strict=True):
            first, offsets = self.layout.second_start(piece), piece.anchors.offsets
            own = logits[np.r_[_NO_ANSWER, first : first + len(offsets)]].T.astype(float)
            chances = scipy.special.log_softmax(own, axis=1)
            visible = np.array([bool(text[a:b].strip()) for a, b in zip(*offsets.T.tolist(), strict=True)], bool)
            starts, ends = np.where(visible, chances[:, 1:] - chances[:, :1], -np.inf)
            for extra in range(min(self.settings.max_answer_tokens, len(offsets))):
                count = len(offsets) - extra
                tables.append(
                    (starts[:count] + ends[extra:], offsets[:count, 0], offsets[extra:, 1], chances[:, 0].sum())
                )
        spans: list[Span] = []
        for _ in range(_TRIES_FOR_EACH * (wanted := self.settings.top_k or 1)):
            odds, starts, ends, no_answer = max(tables, key=lambda table: table[0].max(), default=_NO_SPANS)
            if odds[at := odds.argmax()] == -np.inf:
                break
            span = Span(int(starts[at]), int(ends[at]), odds[at], no_answer)
            if not any(score_answer(text[span.start : span.end], (text[x.start : x.end],))[0] for x in spans):
                spans.append(span)
            if len(spans) == wanted:
                break
            for odds, starts, ends, _ in tables:
                odds[(starts < span.end) & (ends > span.start)] = -np.inf
        return spans

    def _answer(self, example: Example, span: Span) -> Prediction:
        own = example.document[span.start : span.end]
        start, end = span.end - len(own.lstrip()), span.start + len(own.rstrip())
        written = dict(zip(("start", "end", "answer"), example.as_written(start, end), strict=True))
        probability, sentence = np.exp(span.odds + span.no_answer), sentence_around(example.document, start, end)
        return {"answer": "", **written, "probability": float(probability), "sentence": sentence}

    def judge(self, example: Example, prediction: Prediction) -> Judgement:
        right = example.aliases or example.answer.texts
        is_right, f1 = (score_against_aliases if example.aliases else score_answer)(prediction["answer"], right)
        mistake = {"predicted": prediction["answer"], "right": list(right), "confidence": prediction["probability"]}
        return Judgement((), [mistake | {"f1": f1, "question": example.question}] * (not is_right))

    def target(self, example: Example) -> object:
        hopeless = not (example.answer.texts or example.aliases or self.settings.may_abstain)
        self.tally.add("questions with no answer, which the model will miss as may_abstain is off", hopeless)
        return example.answer

    def score(self, results: Iterable[tuple[Example, Prediction]]) -> dict[str, float]:
        totals = np.zeros((2, 3))  # without an answer and with one
        for example, prediction in results:
            score = score_against_aliases if example.aliases else score_answer
            totals[_is_answerable(example)] += (
                *score(prediction["answer"], example.aliases or example.answer.texts),
                1,
            )
        exact, f1, count = totals.sum(axis=0).tolist()
        balanced = {"balanced_f1": float((totals[:, 1] / totals[:, 2]).mean())} if totals[:, 2].all() else {}
        return {"exact_match": exact / count, "f1": f1 / count, **balanced, "examples": int(count)}


def _is_answerable(example: Example) -> int:
    return int(bool(example.answer.texts or example.aliases))


class QuestionAnsweringTask(FineTuningTask[ForQuestionAnswering, AnswererSettings]):
    """Finds the answer to a question as a span of its context."""

    NAME = "qa"
    IS_DEFAULT = True
    PREDICTOR = QuestionAnsweringPredictor
    KEYS: ClassVar = {
        **task_keys(QuestionAnsweringPredictor),
        **PACK,
        "data.negative_windows": Setting(None, "Windows without the answer for a question; by default all.", float, 0),
    }

    def learnt_settings(self, settings: AnswererSettings, examples: Sequence[Example]) -> JsonDict:
        return {"may_abstain": not all(map(_is_answerable, examples))}

    def metrics(self) -> Sequence[Metric]:
        """Where most questions have no answer, a model that never gives one has a high plain F1."""
        is_mixed = self.settings.balanced_metric and len(set(map(_is_answerable, self.data.validation))) > 1
        return [Metric("balanced_f1")] * is_mixed + [Metric("f1"), Metric("exact_match")]

    def baselines(self) -> Mapping[str, Baseline]:
        return {"never answering": lambda _: {"answer": ""}}

    def training_rows(self, example: Example, length: int, random: np.random.Generator) -> list[TrainingRow]:
        """A row's target is the first and last token of each answer in its window."""
        (texts, spans), tally = example.answer, self.predictor.tally
        if texts and not spans:
            return []
        pieces = self.predictor.pieces(example, length)
        offsets = self.predictor.layout.tokens_and_offsets(example.document)[1]
        tokens = [np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end)) for start, end in spans]
        bounds = np.array([own[[0, -1]] for own in tokens if len(own)], int).reshape(-1, 2)
        limit = self.settings.max_answer_tokens
        too_long = len(bounds) and (bounds[:, 1] - bounds[:, 0] >= limit).all()
        tally.add(f"questions whose answer is longer than data.max_answer_tokens ({limit})", bool(too_long))

        positive, negative = [], []
        for piece in pieces:
            local = bounds - piece.anchors.start
            whole = local[(local[:, 0] >= 0) & (local[:, 1] < len(piece.anchors.offsets))]
            if len(whole):
                positive.append(TrainingRow([piece], whole + self.predictor.layout.second_start(piece)))
            elif not ((local[:, 1] >= 0) & (local[:, 0] < len(piece.anchors.offsets))).any():
                negative.append(TrainingRow([piece], np.full((1, 2), _NO_ANSWER)))
        tally.add("questions whose answer no window holds whole (raise data.overlap)", bool(spans and not positive))
        if (wanted := self.config.data.negative_windows) is not None:
            count = max(int(wanted + random.random()), not texts)  # rounded at random, so that a fraction works
            negative = [negative[number] for number in random.permutation(len(negative))[:count]]
        return positive + negative

    def targets(self, placed: Sequence[tuple[TrainingRow, Place]], shape: tuple[int, int, int]) -> Batch:
        candidates, correct = (np.zeros((shape[0], count, shape[1]), bool) for count in (1, 2))
        for ((piece,), bounds), (row, _, start, _) in placed:
            first = self.predictor.layout.second_start(piece)
            candidates[row, 0, start + np.r_[_NO_ANSWER, first : first + len(piece.anchors.offsets)]] = True
            correct[row, [0, 1], start + bounds] = True
        return {"candidates": candidates, "correct": correct}

    def row_losses(self, model: ForQuestionAnswering, batch: DeviceBatch, dropout_key: jax.Array) -> RowLosses:
        """Clark and Gardner's loss: the probabilities of all correct positions add up."""
        logits, marks = self.predictor.outputs(model, batch, dropout_key), [batch["candidates"], batch["correct"]]
        if documents := model_arguments(batch).get("documents"):
            own = documents.members(logits.shape[2])[:, :, None]
            is_unused = ~own.any(axis=3, keepdims=True)  # it takes every position, so that its loss is finite
            logits, marks = logits[:, None], [x[:, None] & own | is_unused for x in marks]
            logits = jnp.broadcast_to(logits, marks[1].shape)
        total, correct = (jax.nn.logsumexp(logits, axis=-1, where=x) for x in marks)
        return summed_by_row((total - correct).mean(axis=-1), 1, batch)
