"""Token classification: a tag for each word, read from the word's first token."""

import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from longformer_jax.data import words as splitting
from longformer_jax.data.entities import (
    OUTSIDE,
    Entity,
    Scheme,
    as_bio,
    check_one_tag,
    find_entities,
    marks_entities,
    read_spans,
)
from longformer_jax.data.examples import Example, Tally, text_in
from longformer_jax.data.labels import LabelNumbers, class_weights, label_name, list_in
from longformer_jax.data.passages import sentence_around
from longformer_jax.data.readers import conll
from longformer_jax.data.readers.columns import Columns, Preferring
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import Row, from_each
from longformer_jax.data.sequences import Piece, Place, as_spans, window_starts
from longformer_jax.errors import UsageError, option
from longformer_jax.files import Json, JsonDict
from longformer_jax.layers.config import EncoderConfig
from longformer_jax.models.heads import ForTokenClassification
from longformer_jax.settings import Setting
from longformer_jax.tasks.fine_tuning import (
    PACK,
    Baseline,
    FineTuningTask,
    RowLosses,
    TrainingRow,
    task_keys,
    token_losses,
)
from longformer_jax.tasks.predictor import Judgement, Prediction, Predictor, example_in
from longformer_jax.tasks.settings import TaggerSettings
from longformer_jax.tasks.task import Batch, DeviceBatch, Metric
from longformer_jax.weights.tokenizer import IGNORE_INDEX, Tokenizer

logger = logging.getLogger(__name__)

_TEXT_NAMES, _SPAN_NAMES = ("text", "sentence"), ("entities", "spans", "label")


class Words(NamedTuple):
    """A piece's anchors: the words that it tags. Each word is in exactly one piece."""

    positions: np.ndarray  # of their first tokens in the sequence
    spans: np.ndarray  # their characters, unless the document came in words


class Tagger(Predictor[EncoderConfig, ForTokenClassification, TaggerSettings]):
    """An example's answer is a list with a tag for each of its words or, for plain text, a tuple of entities."""

    HEAD = "token_classification"
    SPLITS_WORDS = True
    PACKS = JOINS_PASSES = True
    COLUMNS: ClassVar = {"tokens": ("tokens", "words"), "tags": ("tags", "ner_tags", "labels")}
    ANSWER = "tags"
    SETTINGS = TaggerSettings

    def __init__(self, config: EncoderConfig, tokenizer: Tokenizer, settings: TaggerSettings) -> None:
        super().__init__(config, tokenizer, settings)
        self.labels = LabelNumbers(config.label_names)
        self.scheme = Scheme(config.label_names)
        self._names = np.array([self.labels.names, self.scheme.usual], object)

    @classmethod
    def settled(cls, data: Dataset, settings: TaggerSettings, answers: bool) -> TaggerSettings:
        if settings.join_sentences is not None or not _holds_conll(data, settings, answers):
            return settings
        first, *others = data.files()
        return settings.updated({"join_sentences": bool(others) or conll.has_document_marks(first, data)})

    @classmethod
    def read(cls, data: Dataset, settings: TaggerSettings, tally: Tally, answers: bool) -> Iterator[Example]:
        if _holds_conll(data, settings, answers):
            return _read_conll(data, cls.settled(data, settings, answers), tally, answers)
        return super().read(data, settings, tally, answers)

    @classmethod
    def columns(cls, settings: TaggerSettings, answers: bool) -> tuple[Columns, Columns]:
        by_name = {role: x for role, x in settings.columns.items() if not isinstance(x, int)}  # numbers are CoNLL's
        required, optional = super().columns(dataclasses.replace(settings, columns=by_name), answers)
        required = dict(required)
        if isinstance(names := required["tokens"], tuple):  # tags go with words, where a file has those
            is_ranked = answers or isinstance(names, Preferring)
            required["tokens"] = Preferring(names, _TEXT_NAMES) if is_ranked else (*names, *_TEXT_NAMES)
        if isinstance(names := required.get("tags", ""), tuple):
            required["tags"] = Preferring(names, _SPAN_NAMES)
        return required, optional

    @classmethod
    def example(cls, row: Row, settings: TaggerSettings, tally: Tally) -> Example:
        place, values = row.place, dict(row.values)
        for role in values.keys() & cls.COLUMNS.keys():
            pattern = r"""\[(['"]|\d.*\]$)""" if role == "tokens" else r"\[.*\]$"
            if isinstance(values[role], str) and re.match(pattern, values[role], re.DOTALL):
                values[role] = list_in(values[role], typed=False)
        tags = values.get("tags", [])
        are_spans = isinstance(tags, list | tuple) and all(isinstance(x, dict | list | tuple) for x in tags)
        if are_spans and not isinstance(values["tokens"], list | tuple):
            example = example_in(row, "tokens", tally)
            return dataclasses.replace(example, answer=read_spans(tags, example)) if "tags" in values else example
        if are_spans and tags:
            raise UsageError(f"{place} has spans and a list of words. Set {option('tokens_column')} to their text.")
        for role in values.keys() & cls.COLUMNS.keys():
            if not isinstance(values[role], list | tuple):
                raise UsageError(f"{place} has no list as its {role}. Give one, or set {option(role + '_column')}.")
        words = [text_in(word, place, "tokens") for word in values["tokens"]]
        tags = [label_name(tag, place) for tag in values["tags"]] if "tags" in values else None
        if tags is not None and (len(tags) != len(words) or not all(tags)):
            raise UsageError(f"{place} has {len(words)} tokens and {sum(map(bool, tags))} tags. Give one for each.")
        for tag in set(tags or ()):
            check_one_tag(tag, place)
        example = example_in(row._replace(values=values | {"tokens": " ".join(words)}, written={}), "tokens", tally)
        return dataclasses.replace(example, answer=tags and _in_bio(tags, tally), words=tuple(words))

    def tokenize_ahead(self, examples: Sequence[Example]) -> None:
        if self.settings.reads_whole_text:
            self.layout.tokenize_ahead((x.document for x in examples if x.words is None), with_offsets=True)

    def pieces(self, example: Example, length: int) -> list[Piece]:
        ids, firsts, spans = self._tokens_of(example)
        if not len(firsts):
            return [Piece(np.zeros(0, np.int32), anchors=Words(np.zeros(0, int), spans))]
        room = length - self.layout.special_count
        starts = window_starts(len(ids), room, self.settings.overlap)
        # Two windows share out their overlap at its middle, so that every word has context on both sides.
        middles = [(start + room + following) // 2 for start, following in itertools.pairwise(starts)]
        shares = itertools.pairwise([0, *np.searchsorted(firsts, middles), len(firsts)])
        return [
            Piece(ids[start : start + room], anchors=Words(firsts[a:b] - start + self.layout.first_start, spans[a:b]))
            for start, (a, b) in zip(starts, shares, strict=True)
        ]

    def _tokens_of(self, example: Example) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """With the number of each word's first one, and the words' spans."""
        text = example.document
        if example.words is None and self.settings.reads_whole_text:
            ids, offsets = self.layout.tokens_and_offsets(text)
            return ids, *splitting.words_of_tokens(text, offsets)
        by_character = self.settings.words_are_characters
        matches = splitting.corpus_words(text, by_character) if example.words is None else []
        words = example.words or [match[0] for match in matches]
        distinct, unknown = list(dict.fromkeys(words)), self.layout.tokenizer.unk_token_id
        encoded = dict(zip(distinct, self.layout.encoder.ids([f" {x}" for x in distinct]), strict=True))
        tokens = [encoded[word] if len(encoded[word]) else [unknown] for word in words]
        ids, firsts = np.concatenate([np.zeros(0, int), *tokens], dtype=np.int32), np.cumsum([0, *map(len, tokens)])
        spans = as_spans(map(re.Match.span, matches))
        if by_character or not matches or not splitting.UNSPACED_RUN.search(text):
            return ids, firsts[:-1], spans
        parts = [self._split_run(word, *own) for word, *own in zip(words, firsts, spans, strict=False)]
        return ids, *map(np.concatenate, zip(*parts, strict=True))  # type: ignore[return-value]

    def _split_run(self, word: str, first: int, span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where a script has no spaces, its tokens are the words."""
        if splitting.UNSPACED_RUN.match(word):
            firsts, spans = splitting.words_of_tokens(f" {word}", self.layout.tokens_and_offsets(f" {word}")[1])
            if len(firsts):
                return first + np.r_[0, firsts[1:]], span[0] - 1 + spans
        return np.array([first]), span[None]

    def results(self, model: ForTokenClassification, inputs: DeviceBatch) -> jax.Array:
        """Each token's best label, plus half of its probability. One float is less to fetch, and a NaN shows."""
        logits = self.outputs(model, inputs)
        return jnp.where(
            jnp.isfinite(logits).all(axis=2), logits.argmax(axis=2) + jax.nn.softmax(logits).max(axis=2) / 2, jnp.nan
        )

    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction:
        results = np.concatenate([own[x.anchors.positions] for x, own in zip(pieces, outputs, strict=True)])
        best = results.astype(int)
        others = {"probabilities": 2 * (results % 1)} if self.settings.with_probabilities else {}
        tags, found = self._names[0, best].tolist(), find_entities(self._names[1, best].tolist())
        if example.words is not None:
            entities = [x._asdict() | {"text": " ".join(example.words[x.start : x.end])} for x in found]
            return {"tokens": list(example.words), "tags": tags, "entities": entities, **others}
        starts, ends = np.concatenate([piece.anchors.spans for piece in pieces]).T.tolist()
        entities = []
        for label, first, after in found:
            start, end, text = example.as_written(starts[first], ends[after - 1])
            entities.append({"label": label, "start": start, "end": end, "text": text})
        words = list(map(example.document.__getitem__, map(slice, starts, ends)))
        return {"tokens": words, "tags": tags, "entities": entities, **others}

    def target(self, example: Example) -> np.ndarray:
        if isinstance(example.answer, list):
            return np.array(self.scheme.numbers(example.answer, example.place), np.int32)
        spans, entities = self._tokens_of(example)[2], []
        for label, start, end in example.answer:
            first, after = np.searchsorted(spans[:, 1], start, "right"), np.searchsorted(spans[:, 0], end)
            entities += [Entity(label, int(first), int(after))] * int(first < after)
        return np.array(self.scheme.marking(entities, len(spans), example.place), np.int32)

    def _compared(self, example: Example, prediction: Prediction) -> tuple[list[list[str]], list[set[Entity]]]:
        """The right and the predicted tags, and likewise the entities, in words or in the user's own characters."""
        numbers = self.target(example), [self.labels.of(tag, "") for tag in prediction["tags"]]
        tags = [as_bio([self.scheme.usual[number] for number in own]) for own in numbers]
        if not isinstance(example.answer, tuple):
            return tags, [set(self.scheme.entities_in(example.answer, example.place)), set(find_entities(tags[1]))]
        known = (self.scheme.known(entity, example.place) for entity in example.answer)
        truth = {Entity(label, *example.as_written(start, end)[:2]) for label, start, end in known}
        return tags, [truth, {Entity(x["label"], x["start"], x["end"]) for x in prediction["entities"]}]

    def judge(self, example: Example, prediction: Prediction) -> Judgement:
        """An entity with other bounds is both a miss and a false finding. It is as sure as its least sure word."""
        truth, guess = ({(x.start, x.end): x.label for x in own} for own in self._compared(example, prediction)[1])
        spans, mistakes = sorted({*truth, *guess}), []
        wrong = [span for span in spans if truth.get(span) != guess.get(span)] * self.settings.with_probabilities
        text = example.written or example.document
        if wrong and example.words is None:
            words = np.array([example.as_written(*span)[:2] for span in self._tokens_of(example)[2].tolist()]).reshape(
                -1, 2
            )
        else:
            ends = np.cumsum([len(word) + 1 for word in example.words or ()])
            words = np.stack([np.r_[0, ends][:-1], ends - 1], axis=1)
        for start, end in wrong:
            first, last = (start, end) if example.words is None else (words[start, 0], words[end - 1, 1])
            sure = prediction["probabilities"][(words[:, 0] < last) & (words[:, 1] > first)].min(initial=1)
            labels = {"predicted": guess.get((start, end)), "right": truth.get((start, end))}
            found = {"confidence": float(sure), "text": text[first:last], "start": start, "end": end}
            mistakes.append({**labels, **found, "sentence": sentence_around(text, first, last)})
        return Judgement([(truth.get(span), guess.get(span)) for span in spans], mistakes)

    def score(self, results: Iterable[tuple[Example, Prediction]]) -> dict[str, float]:
        if not self.scheme.has_entities:
            self.tally.say("No tag is O, so every word counts as an entity. For entity F1, write B-, I- and O.")
        hits = guessed = wanted = right = words = examples = 0
        for example, prediction in results:
            (tags, predicted), (truth, guess) = self._compared(example, prediction)
            hits, guessed, wanted = hits + len(truth & guess), guessed + len(guess), wanted + len(truth)
            right += sum(map(str.__eq__, tags, predicted))
            words, examples = words + len(tags), examples + 1
        return {
            "f1": 2 * hits / max(1, guessed + wanted),
            "precision": hits / max(1, guessed),
            "recall": hits / max(1, wanted),
            "accuracy": right / max(1, words),
            "entities": wanted,
            "examples": examples,
        }


class TaggingTask(FineTuningTask[ForTokenClassification, TaggerSettings]):
    """Gives each word a tag."""

    NAME = "tagging"
    IS_DEFAULT = True
    PREDICTOR = Tagger
    predictor: Tagger
    KEYS: ClassVar = {
        **task_keys(Tagger),
        **PACK,
        "data.class_weights": Setting(None, "`balanced`, a dict by label, or a number for each label."),
    }

    def learnt_settings(self, settings: TaggerSettings, examples: Sequence[Example]) -> JsonDict:
        return {"words_are_characters": splitting.are_characters([x for y in examples for x in y.words or ()])}

    def head_fields(self, examples: Sequence[Example]) -> JsonDict:
        places = {tag: example.place for example in reversed(examples) for tag in _tags_in(example)}
        kinds = {tag[1:] for tag in places if marks_entities(tag) and tag != OUTSIDE}
        plain = sorted(tag for tag in places if not marks_entities(tag))
        if plain and any(kinds):
            raise UsageError(
                f"{places[plain[0]]} has the tag {plain[0]!r} among tags of the form B-, I- and O. Fix it."
            )
        if bracketed := [tag for tag in plain if re.fullmatch(r"\(\w+\*", tag)]:
            raise UsageError(f"{places[bracketed[0]]} has the tag {bracketed[0]!r}. Rewrite brackets as B-, I- and O.")
        if len({kind.casefold() for kind in kinds}) < len(kinds):
            logger.warning("Some types of entity differ only in letter case, and are kept apart: %s.", sorted(kinds))
        names = sorted(places) if plain else [OUTSIDE, *(prefix + kind for kind in sorted(kinds) for prefix in "BI")]
        if len(names) < 2:
            raise UsageError(
                f"Every word has the tag {names[0]!r}, so there is nothing to learn. Set {option('tags_column')}."
            )
        return {"id2label": tuple(names)}

    def has_head(self, config: EncoderConfig, head: Json) -> bool:
        """One for the same types of entity keeps its own scheme."""
        own, wanted = Scheme(config.label_names), Scheme(head["id2label"])
        return (own.has_entities, own.kinds) == (wanted.has_entities, wanted.kinds)

    def classes_in(self, example: Example) -> set[str]:
        return {entity.label for entity in find_entities(_tags_in(example))}

    def baselines(self) -> Mapping[str, Baseline]:
        own, length = self.predictor, self.predictor.settings.length
        tag = np.bincount(np.concatenate([own.target(x) for x in self.data.validation]), minlength=1).argmax()

        def predict(example: Example) -> Prediction:
            return own.decide(example, pieces := own.pieces(example, length), [np.full(length, tag)] * len(pieces))

        return {f"tagging every word {own.labels.names[tag]}": predict}

    def metrics(self) -> Sequence[Metric]:
        return [Metric(name) for name in ("f1", "precision", "recall", "accuracy")]

    def training_rows(self, example: Example, length: int, random: np.random.Generator) -> list[TrainingRow]:
        pieces = self.predictor.pieces(example, length)
        starts, ends = map(set, np.concatenate([piece.anchors.spans for piece in pieces]).T.tolist())
        inside = sum(x.start not in starts or x.end not in ends for x in example.answer if example.words is None)
        self.predictor.tally.add("entities that start or end inside a word, and take all of it", inside)
        targets = np.split(self.predictor.target(example), np.cumsum([len(x.anchors.positions) for x in pieces])[:-1])
        return [TrainingRow([piece], target) for piece, target in zip(pieces, targets, strict=True) if len(target)]

    def targets(self, placed: Sequence[tuple[TrainingRow, Place]], shape: tuple[int, int, int]) -> Batch:
        targets = np.full(shape[:2], IGNORE_INDEX, np.int32)
        for ((piece,), target), place in placed:
            targets[place.row, place.start + piece.anchors.positions] = target
        return {"targets": targets}

    def row_losses(self, model: ForTokenClassification, batch: DeviceBatch, dropout_key: jax.Array) -> RowLosses:
        return token_losses(self.predictor.outputs(model, batch, dropout_key), batch["targets"], self._class_weights)

    @functools.cached_property
    def _class_weights(self) -> np.ndarray | None:
        if (given := self.config.data.class_weights) is None:
            return None
        tags = np.concatenate([self.predictor.target(example) for example in self.data.training])
        counts = np.maximum(1, np.bincount(tags, minlength=self.predictor.config.num_labels))
        return class_weights(given, self.predictor.labels, len(tags) / (len(counts) * counts))


def _tags_in(example: Example) -> list[str]:
    return example.answer if example.words is not None else [f"B-{entity.label}" for entity in example.answer]


def _holds_conll(data: Dataset, settings: TaggerSettings, answers: bool) -> bool:
    must_be, quiet = answers or isinstance(settings.columns.get("tokens"), int), Tally(quiet=True)
    kinds = set(from_each(data, data.files(), lambda file: _is_conll(file, data, must_be), quiet, may_skip=False))
    if len(kinds) > 1:
        raise UsageError(
            f"{data.path} holds both CoNLL files and others. Keep one kind there, or set {option('format')}."
        )
    return True in kinds


def _is_conll(file: Path, data: Dataset, must_be: bool) -> Iterator[bool]:
    if file.stat().st_size:
        yield conll.is_conll(file, data, must_be)


def _in_bio(tags: list[str], tally: Tally) -> list[str]:
    rewritten = as_bio(tags)
    tally.add("tags rewritten so that each entity is a B- and then I- tags", sum(map(str.__ne__, tags, rewritten)))
    return rewritten


def _read_conll(data: Dataset, settings: TaggerSettings, tally: Tally, answers: bool) -> Iterator[Example]:
    joins = settings.join_sentences
    files = list(from_each(data, data.files(), lambda x: (x for _ in _is_conll(x, data, True)), tally, may_skip=False))
    form = conll.find_format(files, data, settings.columns.get("tokens"), settings.columns.get("tags"), answers)
    count, start = 0, ""
    for file in files:
        sentences = conll.read_sentences(file, data, form, tally)
        for _, group in itertools.groupby(sentences, lambda x: x.document if joins else x.line):
            own = list(group)
            words = tuple(word for sentence in own for word in sentence.words)
            tags = [tag for sentence in own for tag in _in_bio(sentence.tags, tally)] if answers else None
            place = f"The text from line {own[0].line} of {file}"
            count, start = count + 1, start or " ".join(words)
            yield Example(
                place, f"{data.name_of(file).rpartition('/')[2]}:{own[0].line}", " ".join(words), tags, words=words
            )
    columns = f"the words from column {form.words} of {form.width}" + f", the tags from column {form.tags}" * answers
    tally.tell_read(data.path, f"CoNLL ({columns})", f"{count:,} {'documents' if joins else 'sentences'}", start)
