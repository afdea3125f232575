"""Classifies whole documents or pairs: one label each, several, or a number."""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from flax import nnx

from longformer_jax.data import labels
from longformer_jax.data.examples import Example, Tally, text_in
from longformer_jax.data.labels import MULTIPLE, REGRESSION, SINGLE
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import Row
from longformer_jax.data.sequences import Piece, Place
from longformer_jax.errors import UsageError, option
from longformer_jax.files import JsonDict
from longformer_jax.layers.config import EncoderConfig
from longformer_jax.layers.dense import DType
from longformer_jax.models.heads import ForSequenceClassification
from longformer_jax.models.pretrained import named_arrays, with_arrays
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
from longformer_jax.tasks.from_pretrained import TRUNCATE
from longformer_jax.tasks.predictor import Judgement, Prediction, Predictor, example_in, listed_passes
from longformer_jax.tasks.settings import ClassifierSettings
from longformer_jax.tasks.task import Batch, DeviceBatch, Metric, Stage
from longformer_jax.weights.sentence_modules import CrossEncoder
from longformer_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_OUTPUT = "classifier.out_proj"


class Classifier(Predictor[EncoderConfig, ForSequenceClassification, ClassifierSettings]):
    HEAD = "sequence_classification"
    COLUMNS: ClassVar = {"text": ("text",), "text_pair": ("text_pair",), "label": ("label", "labels")}
    OPTIONAL = ("text_pair",)
    ANSWER = "label"
    SETTINGS = ClassifierSettings
    GLOBALS = "first token"
    PACKS = JOINS_PASSES = True

    def __init__(self, config: EncoderConfig, tokenizer: Tokenizer, settings: ClassifierSettings) -> None:
        super().__init__(config, tokenizer, settings)
        self.problem_type = config.problem_type or (REGRESSION if config.num_labels == 1 else SINGLE)
        self.labels = labels.LabelNumbers(config.label_names)
        self.declared: CrossEncoder = settings.cross_encoder or CrossEncoder()
        usual = ("Identity",) if self.problem_type == REGRESSION else ("Identity", "Sigmoid")
        if config.num_labels > 1 and self.declared.activation not in usual:
            raise UsageError(
                f"The model applies {self.declared.activation} to its labels' logits. Use it as a CrossEncoder."
            )
        self.relevant = labels.relevant_number(self.labels, settings.relevant_label)

    @classmethod
    def rows(cls, data: Dataset, settings: ClassifierSettings, tally: Tally, answers: bool) -> Iterator[Row]:
        rows = super().rows(data, settings, tally, answers)
        is_settled = settings.decimal_mark or settings.problem_type in (SINGLE, MULTIPLE)
        return rows if is_settled else labels.refuse_unclear_points(rows)

    @classmethod
    def example(cls, row: Row, settings: ClassifierSettings, tally: Tally) -> Example:
        pair = _second_text(row, settings, tally)
        if "label" not in row.values:
            return example_in(row, "text", tally, pair=pair)
        if (label := row.values["label"]) is None:
            raise UsageError(f"{row.place} has no label. Give it one, or [] where a document may have several.")
        if mark := settings.decimal_mark:
            label = labels.with_decimal_point(label, mark)
        answer = labels.parse_label(label, row.place, settings.label_separator)
        tally.add("documents with no label", not answer)
        return example_in(row, "text", tally, answer=answer, pair=pair)

    def tokenize_ahead(self, examples: Sequence[Example]) -> None:
        texts = (text for example in examples for text in self._texts(example))
        self.layout.tokenize_ahead(texts, with_offsets=False, length=self.settings.length)

    def pieces(self, example: Example, length: int) -> list[Piece]:
        """Of a pair, the longer text is divided and the other repeated. If both are long, they go side by side."""
        layout, lowers_case, (first, *second) = self.layout, self.declared.lowers_case, self._texts(example)
        parts = functools.partial(self.parts, length=length, lowers_case=lowers_case)
        if example.pair is None:
            own = parts(example.document, length - layout.special_count, prompt=self.declared.prompt)
            return [Piece(x.ids, extents=(x.extent,), weight=x.weight) for x in own]
        room = length - layout.pair_special_count
        piece, is_long = layout.truncated_pair((first, second[0]), room, self.settings.truncation_side)
        if self.settings.truncate or not is_long:
            self.tally.add(f"pairs cut to fit {length:,} tokens", is_long)
            return [piece]
        assert piece.second is not None
        firsts = parts(example.document, len(piece.first), prompt=self.declared.prompt)
        seconds = parts(example.pair, len(piece.second), what="second texts")
        count = max(len(firsts), len(seconds))
        pairs = ((firsts[n * len(firsts) // count], seconds[n * len(seconds) // count]) for n in range(count))
        return [
            Piece(a.ids, b.ids, extents=(a.extent, b.extent), weight=(a if len(firsts) == count else b).weight)
            for a, b in pairs
        ]

    def _texts(self, example: Example) -> list[str]:
        texts = [self.declared.prompt + example.document, *([] if example.pair is None else [example.pair])]
        return [text.lower() for text in texts] if self.declared.lowers_case else texts

    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction:
        """The passes count by their tokens, but a reranker takes its best."""
        each = np.array([self._activated(logits.astype(np.float64)) for logits in outputs])
        if len(each) == 1:
            return self._result(each[0])
        if example.pair is not None and self.relevant is not None:
            joined = each[each[:, self.relevant].argmax()]
        else:
            joined = np.average(each, axis=0, weights=[piece.weight for piece in pieces])
        return self._result(joined) | listed_passes(example, pieces, map(self._result, each))

    def _activated(self, logits: np.ndarray) -> np.ndarray:
        if self.problem_type == REGRESSION:
            return self.declared.activated(logits) if len(logits) == 1 else logits
        is_apart = self.problem_type == MULTIPLE or self.declared.activation == "Sigmoid"
        return scipy.special.expit(logits) if is_apart else scipy.special.softmax(logits)

    def _result(self, values: np.ndarray) -> Prediction:
        if self.problem_type == REGRESSION:
            return {"value": values.item() if len(values) == 1 else values.tolist()}
        names = self.labels.names
        probabilities = {"probabilities": dict(zip(names, values.tolist(), strict=True))}
        if self.problem_type == MULTIPLE:
            return {"labels": [names[number] for number in np.flatnonzero(values > 0.5)]} | probabilities
        return {"label": names[values.argmax()]} | probabilities

    def judge(self, example: Example, prediction: Prediction) -> Judgement:
        truth, guess = self.target(example), self._as_target(prediction)
        texts = {"text": example.document} | ({} if example.pair is None else {"text_pair": example.pair})
        if self.problem_type == REGRESSION:
            right, error = truth.item() if len(truth) == 1 else truth.tolist(), float(np.abs(truth - guess).max())
            return Judgement(
                (), [{"predicted": prediction["value"], "right": right, "error": error, **texts}] * (error > 0)
            )
        chances, names = np.array([*prediction["probabilities"].values()]), np.array(self.labels.names, object)
        right, predicted = names[truth > 0].tolist(), names[guess].tolist()
        if self.problem_type == SINGLE:
            pairs, confidence, (right,), (predicted,) = [(right[0], predicted[0])], chances.max(), right, predicted
        else:
            pairs = [(x if x in right else None, x if x in predicted else None) for x in {*right, *predicted}]
            confidence = np.maximum(chances, 1 - chances).max(initial=0, where=(truth > 0) != guess)
        mistake = {"predicted": predicted, "right": right, "confidence": float(confidence), **texts}
        return Judgement(pairs, [mistake] * (predicted != right))

    def target(self, example: Example) -> np.ndarray:
        """One entry for each of the head's outputs."""
        names, place, size = labels.as_tuple(example.answer), example.place, self.config.num_labels
        spelled_out = self.problem_type == REGRESSION or self.settings.indicator_lists
        wanted = size if spelled_out else 1 if self.problem_type == SINGLE else len(names)
        if not names and wanted:
            raise UsageError(f"{place} has no label. Give it one, or take the row out.")
        if len(names) != wanted:
            raise UsageError(f"{place} has {len(names)} labels, and the model takes {wanted} for {self.problem_type}.")
        if spelled_out:
            return np.array([labels.number_in(name, place) for name in names])
        return np.isin(np.arange(size), [self.labels.of(name, place) for name in names])

    def score(self, results: Iterable[tuple[Example, Prediction]]) -> dict[str, float]:
        count, right, values = 0, 0, []
        hits, total, squares, distances = np.zeros((4, self.config.num_labels))
        for example, prediction in results:
            truth, guess = self.target(example).astype(float), self._as_target(prediction)
            count, right = count + 1, right + (truth == guess).all()
            hits, total = hits + 2 * truth * guess, total + truth + guess
            squares, distances = squares + (guess - truth) ** 2, distances + np.abs(guess - truth)
            values += [(truth[0], guess[0])] * (self.problem_type == REGRESSION and len(truth) == 1)
        if self.problem_type == REGRESSION:
            scores = {"rmse": np.sqrt(squares.mean() / count), "mae": distances.mean() / count}
            if values and np.ptp(values, axis=0).all():  # a constant has no correlation
                scores |= {
                    "pearson": np.corrcoef(np.transpose(values))[0, 1],
                    "spearman": scipy.stats.spearmanr(values)[0],
                }
        else:
            each = hits[total > 0] / total[total > 0]  # a label that nobody gave has no F1
            scores = {"accuracy": right / count, "f1": each.mean() if len(each) else 0}
            scores |= {"micro_f1": hits.sum() / max(1, total.sum())} if self.problem_type == MULTIPLE else {}
        return {name: float(value) for name, value in scores.items()} | {"examples": count}

    def _as_target(self, prediction: Prediction) -> np.ndarray:
        if self.problem_type == REGRESSION:
            return np.ravel(prediction["value"])
        chosen = set(prediction["labels"]) if self.problem_type == MULTIPLE else {prediction["label"]}
        return np.array([name in chosen for name in self.labels.names])


def _second_text(row: Row, settings: ClassifierSettings, tally: Tally) -> str | None:
    """The setting `pairs` says whether the model was trained on them, and is None where that is not known."""
    is_named, pairs = isinstance(settings.columns.get("text_pair"), str), settings.pairs
    if "text_pair" not in row.columns:
        if pairs:
            raise UsageError(
                f"{row.place} has no text_pair, and the model reads pairs. Add it, or set {option('text_pair_column')}."
            )
        return None
    if pairs is False and not is_named:
        tally.say(
            f"The model was trained on single texts, so text_pair is not read. {option('text_pair_column')} reads it."
        )
        return None
    text = text_in(row.values["text_pair"], row.place, "text_pair")
    tally.add("pairs whose second text is empty", not text.strip())
    return text


class ClassificationTask(FineTuningTask[ForSequenceClassification, ClassifierSettings]):
    """Gives a document or a pair of texts one label, several, or a number."""

    NAME = "classification"
    IS_DEFAULT = True
    PREDICTOR = Classifier
    predictor: Classifier
    KEYS: ClassVar = {
        **task_keys(Classifier),
        **PACK,
        **TRUNCATE,
        "data.labels": Setting(None, "The labels, in order."),
        "data.class_weights": Setting(None, "`balanced`, a dict by label, or a number for each label."),
    }
    free_keys = (*FineTuningTask.free_keys, "data.decimal_mark")

    @property
    def problem_type(self) -> str | None:
        return self.settings.problem_type

    def check_new_data(self) -> None:
        if self.problem_type == REGRESSION and self.config.data.class_weights is not None:
            raise UsageError("The task is regression, which has no classes. Leave out data.class_weights.")
        if self.problem_type != REGRESSION and self.config.data.labels is None:
            labels.check_for_missing([*self.data.training, *self.data.validation])

    def learnt_settings(self, settings: ClassifierSettings, examples: Sequence[Example]) -> JsonDict:
        pairs = examples[0].pair is not None
        for example in (x for x in examples if (x.pair is not None) != pairs):
            raise UsageError(
                f"{example.place} differs from the first row in having a text_pair. Give all one, or none."
            )
        problem = settings.problem_type or labels.guess_problem_type(examples)
        are_lists = problem == MULTIPLE and labels.is_indicator_list([labels.as_tuple(x.answer) for x in examples])
        return {"pairs": pairs, "problem_type": problem, "indicator_lists": are_lists}

    def head_fields(self, examples: Sequence[Example]) -> JsonDict:
        given, answers = self.config.data.labels, [labels.as_tuple(example.answer) for example in examples]
        if given is not None:
            names = labels.as_tuple(labels.parse_label(given, "data.labels", ","))
        elif self.problem_type == REGRESSION or self.settings.indicator_lists:
            names = tuple(map(str, range(max(1, *map(len, answers)))))
        else:
            names = labels.collect_names(name for answer in answers for name in answer)
            if self.problem_type == MULTIPLE:
                labels.refuse_joined_labels(set(names), ", or list the labels in data.labels")
        if len(set(names)) < max(len(names), 1 + (self.problem_type == SINGLE)):
            raise UsageError(
                f"The labels are {list(names[:9])}, and classifying needs two or more that differ. "
                f"Check {'data.label_column' if given is None else 'data.labels'}."
            )
        if self.problem_type == MULTIPLE and len({frozenset(self.classes_in(x)) for x in examples}) < 2:
            raise UsageError("Every document has the same labels, so there is nothing to learn. Set data.label_column.")
        shown = ", ".join(map(repr, names[:9])) + ", ..." * (len(names) > 9)
        listed = "" if self.problem_type == REGRESSION else f", with {len(names):,} labels: {shown}"
        logger.info("The task is %s%s.", self.problem_type, listed)
        return {"id2label": names, "problem_type": self.problem_type}

    def classes_in(self, example: Example) -> set[str]:
        names = labels.as_tuple(example.answer)
        if self.settings.indicator_lists:
            return {str(number) for number, name in enumerate(names) if name == "1"}
        return set() if self.problem_type == REGRESSION else set(map(str.casefold, names))

    def metrics(self) -> Sequence[Metric]:
        if self.problem_type == REGRESSION:
            return [Metric("rmse", higher_is_better=False), Metric("mae", higher_is_better=False)]
        # The mean over the labels is the one that a large class cannot fill by itself.
        others = ["micro_f1"] * (self.problem_type == MULTIPLE) + ["accuracy"]
        return list(map(Metric, ["f1", *others] if self.settings.balanced_metric else [*others, "f1"]))

    def baselines(self) -> Mapping[str, Baseline]:
        mean = np.mean([self.predictor.target(x) for x in self.data.validation], axis=0)
        names = self.predictor.labels.names
        if self.problem_type == REGRESSION:
            return {"always answering the mean": lambda _: {"value": mean}}
        if self.problem_type == SINGLE:
            return {f"always answering {names[mean.argmax()]!r}": lambda _: {"label": names[mean.argmax()]}}
        usual = [name for name, share in zip(names, mean, strict=True) if share >= 0.5]
        return {f"always answering {usual}": lambda _: {"labels": usual}}

    def build_model(
        self, stage: Stage, *, rngs: nnx.Rngs, dtype: DType, implementation: str | None, remat: bool
    ) -> ForSequenceClassification:
        """A new head starts in the targets' own units: at these learning rates it would never reach a price."""
        model = super().build_model(stage, rngs=rngs, dtype=dtype, implementation=implementation, remat=remat)
        if self.problem_type != REGRESSION:
            return model
        arrays, (mean, spread) = named_arrays(model), self._target_moments
        scaled = {f"{_OUTPUT}.kernel": arrays[f"{_OUTPUT}.kernel"] * spread, f"{_OUTPUT}.bias": jnp.asarray(mean)}
        return with_arrays(model, arrays | scaled)

    def training_rows(self, example: Example, length: int, random: np.random.Generator) -> list[TrainingRow]:
        """Each pass has its document's label."""
        return [
            TrainingRow([piece], self.predictor.target(example)) for piece in self.predictor.pieces(example, length)
        ]

    def collate(
        self, rows: Sequence[TrainingRow], length: int, global_count: int, random: np.random.Generator
    ) -> Batch:
        targets = np.array([row.target for row in rows], np.float32)
        return super().collate(rows, length, global_count, random) | {"targets": targets}

    def targets(self, placed: Sequence[tuple[TrainingRow, Place]], shape: tuple[int, int, int]) -> Batch:
        targets = np.zeros((shape[0], shape[2], self.predictor.config.num_labels), np.float32)
        for row, place in placed:
            targets[place.row, place.slot] = row.target
        return {"targets": targets}

    def row_losses(self, model: ForSequenceClassification, batch: DeviceBatch, dropout_key: jax.Array) -> RowLosses:
        return summed_by_row(*self._losses(self.predictor.outputs(model, batch, dropout_key), batch["targets"]), batch)

    def _losses(self, logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array | int]:
        if self.problem_type == REGRESSION:
            return (((logits - targets) / self._target_moments[1]) ** 2).mean(axis=-1), 1
        weights = self._class_weights
        if self.problem_type == MULTIPLE:
            losses = optax.sigmoid_binary_cross_entropy(logits, targets)
            return (losses if weights is None else losses * (1 + targets * (weights - 1))).mean(axis=-1), 1
        share = 1 if weights is None else (targets * weights).sum(axis=-1)
        return optax.softmax_cross_entropy(logits, targets) * share, share

    @functools.cached_property
    def _class_weights(self) -> np.ndarray | None:
        if (given := self.config.data.class_weights) is None:
            return None
        counts = np.maximum(1, sum(self.predictor.target(x).astype(int) for x in self.data.training))
        total = len(self.data.training)
        balanced = (
            np.maximum(1, total - counts) / counts if self.problem_type == MULTIPLE else total / (len(counts) * counts)
        )
        return labels.class_weights(given, self.predictor.labels, balanced)

    @functools.cached_property
    def _target_moments(self) -> tuple[np.ndarray, np.ndarray]:
        targets = np.array([self.predictor.target(example) for example in self.data.training])
        spread = targets.std(axis=0)
        return targets.mean(axis=0).astype(np.float32), np.where(spread > 0, spread, 1).astype(np.float32)
