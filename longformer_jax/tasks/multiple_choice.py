"""Multiple choice: the model reads the context once with each candidate answer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from longformer_jax.data.choices import how_labels_count, read_choices, right_choice
from longformer_jax.data.examples import Example, Tally, text_in
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import Row
from longformer_jax.data.sequences import Piece
from longformer_jax.errors import UsageError, option
from longformer_jax.files import JsonDict
from longformer_jax.layers.config import EncoderConfig
from longformer_jax.models.heads import ForMultipleChoice
from longformer_jax.settings import Setting
from longformer_jax.tasks.fine_tuning import Baseline, FineTuningTask, RowLosses, TrainingRow, task_keys
from longformer_jax.tasks.from_pretrained import TRUNCATE
from longformer_jax.tasks.predictor import Judgement, Prediction, Predictor, example_in, listed_passes, model_arguments
from longformer_jax.tasks.settings import ChoiceSettings
from longformer_jax.tasks.task import Batch, DeviceBatch, Metric


class MultipleChoicePredictor(Predictor[EncoderConfig, ForMultipleChoice, ChoiceSettings]):
    HEAD = "multiple_choice"
    COLUMNS: ClassVar = {
        "context": ("context", "supports", "text", "article", "passage", "story"),
        "question": ("question", "query"),
        "choices": ("choices", "candidates", "options"),
        "label": ("label", "answer", "gold_label", "answerKey"),
    }
    ANSWER = "label"
    SETTINGS = ChoiceSettings
    GLOBALS = "second text"
    PACKS = JOINS_PASSES = True

    @classmethod
    def settled(cls, data: Dataset, settings: ChoiceSettings, answers: bool) -> ChoiceSettings:
        """A file that does not show where its labels start is taken to count as the training data did."""
        are_numbers, first = False, None
        if answers and settings.label_kind is None:
            are_numbers, first = how_labels_count(cls.rows(data, settings, Tally(quiet=True), answers))
        if are_numbers and first is None and settings.first_label is None and not data.is_verified:
            raise UsageError(
                f"{data.path} may count its labels from 0 or from 1. "
                f"Set {option('label_kind')} to index for the one, or number for the other."
            )
        return settings.updated({"are_numbers": are_numbers, "first_label": first})

    @classmethod
    def example(cls, row: Row, settings: ChoiceSettings, tally: Tally) -> Example:
        values = row.values
        if isinstance(values["context"], list):  # passages, each of them a paragraph
            row = row._replace(
                values=values | {"context": "\n\n".join(text_in(x, row.place, "context") for x in values["context"])}
            )
        counting = settings.first_label, settings.are_numbers
        answer = right_choice(row, settings.label_kind, *counting) if "label" in values else None
        question = text_in(values["question"], row.place, "question")
        return example_in(row, "context", tally, answer=answer, question=question, choices=read_choices(row)[0])

    def pieces(self, example: Example, length: int) -> list[Piece]:
        """Every choice for each pass. The order is transformers', whose default global tokens are then the same."""
        most = min(self.settings.max_question_tokens, length // 4)
        question = self.cut(example.question.strip(), most, "questions")
        ends = [np.concatenate([question, self.cut(f" {x.strip()}", most, "choices")]) for x in example.choices]
        room = length - self.layout.pair_special_count - max(map(len, ends))
        parts = self.parts(example.document, room, length)
        return [Piece(x.ids, end, extents=(x.extent,), weight=x.weight) for x in parts for end in ends]

    def outputs(self, model: ForMultipleChoice, inputs: DeviceBatch, dropout_key: jax.Array | None = None) -> jax.Array:
        """Each sequence is scored by itself, so any number of choices needs no further shape."""
        arguments = {name: x if name == "documents" else x[:, None] for name, x in model_arguments(inputs).items()}
        return model(**arguments).logits

    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction:
        """The passes count by their tokens."""

        def result(chances: np.ndarray) -> Prediction:
            index = int(chances.argmax())
            return {"answer": example.choices[index], "index": index, "probabilities": chances.tolist()}

        passes = pieces[:: len(example.choices)]
        each = scipy.special.softmax(np.reshape(outputs, (len(passes), -1)).astype(float), axis=1)
        joined = np.average(each, axis=0, weights=[piece.weight for piece in passes])
        return result(joined) | listed_passes(example, passes, map(result, each))

    def judge(self, example: Example, prediction: Prediction) -> Judgement:
        right, confidence = example.choices[example.answer], max(prediction["probabilities"])
        mistake = {"predicted": prediction["answer"], "right": right, "confidence": confidence}
        return Judgement((), [mistake | {"question": example.question}] * (prediction["answer"] != right))

    def score(self, results: Iterable[tuple[Example, Prediction]]) -> dict[str, float]:
        right = [prediction["answer"] == example.choices[example.answer] for example, prediction in results]
        return {"accuracy": float(np.mean(right)), "examples": len(right)}


class MultipleChoiceTask(FineTuningTask[ForMultipleChoice, ChoiceSettings]):
    """Picks one of a question's candidate answers."""

    NAME = "multiple_choice"
    IS_DEFAULT = True
    PREDICTOR = MultipleChoicePredictor
    KEYS = task_keys(MultipleChoicePredictor) | {
        **TRUNCATE,
        "data.max_choices": Setting(8, "How many choices training takes, with the right one among them.", least=2),
    }

    def head_fields(self, examples: Sequence[Example]) -> JsonDict:
        self._width = min(self.config.data.max_choices, max(len(example.choices) for example in examples))
        return {}

    def metrics(self) -> Sequence[Metric]:
        return [Metric("accuracy")]

    def baselines(self) -> Mapping[str, Baseline]:
        place = int(np.bincount([example.answer for example in self.data.validation]).argmax())
        return {f"always taking choice {place + 1}": lambda x: {"answer": x.choices[min(place, len(x.choices) - 1)]}}

    def training_rows(self, example: Example, length: int, random: np.random.Generator) -> list[TrainingRow]:
        """One for each pass. The right choice comes first; the model scores each alone, so that tells it nothing."""
        pieces, right = self.predictor.pieces(example, length), example.choices[example.answer]
        order = [example.answer, *(number for number, choice in enumerate(example.choices) if choice != right)]
        firsts = range(0, len(pieces), len(example.choices))
        return [TrainingRow([pieces[first + number] for number in order], None) for first in firsts]

    def collate(
        self, rows: Sequence[TrainingRow], length: int, global_count: int, random: np.random.Generator
    ) -> Batch:
        """A row's sequences lie end to end, so that the loop counts all their tokens."""
        pieces = []
        for own, _ in rows:
            order = [0, *(1 + random.permutation(len(own) - 1))]
            pieces += [own[number] for number in np.resize(order, self._width)]
        batch = self.predictor.layout.pad(pieces, length, global_count)
        is_choice = np.arange(self._width) < [[len(row.pieces)] for row in rows]
        return {name: array.reshape(len(rows), -1) for name, array in batch.items()} | {"is_choice": is_choice}

    def row_losses(self, model: ForMultipleChoice, batch: DeviceBatch, dropout_key: jax.Array) -> RowLosses:
        inputs = {name: jnp.reshape(x, (len(x), self._width, -1)) for name, x in model_arguments(batch).items()}
        logits = model(**inputs, dropout_key=dropout_key).logits
        return jax.nn.logsumexp(logits, axis=1, where=batch["is_choice"]) - logits[:, 0], 1
