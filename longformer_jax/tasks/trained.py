"""A model folder, opened with the task that it was trained for."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tqdm.auto import tqdm

from longformer_jax.data.examples import Example, Tally
from longformer_jax.data.locations import Dataset
from longformer_jax.data.tables import numbered, select
from longformer_jax.errors import UsageError, one_of, whole_number
from longformer_jax.files import check_format_version, read_json
from longformer_jax.models.led_config import SEQUENCE_TO_SEQUENCE
from longformer_jax.models.loading import open_model, read_config
from longformer_jax.tasks import predictor
from longformer_jax.tasks.classification import Classifier
from longformer_jax.tasks.embedding import POOLINGS, Embedder
from longformer_jax.tasks.multiple_choice import Chooser
from longformer_jax.tasks.predictor import Prediction, Predictor
from longformer_jax.tasks.qa import Answerer
from longformer_jax.tasks.summarization import Summarizer
from longformer_jax.tasks.tagging import Tagger
from longformer_jax.weights.source import Source
from longformer_jax.weights.tokenizer import check_tokenizer, open_tokenizer

_KINDS: tuple[type[Predictor], ...] = (Classifier, Answerer, Chooser, Tagger)


def predictor_class(stored: Mapping[str, Any]) -> type[Predictor] | None:
    if stored["model_type"] in SEQUENCE_TO_SEQUENCE:
        for name in stored.get("architectures") or ():
            if name.endswith(("Classification", "QuestionAnswering")):
                raise UsageError(f"The model is an {name}, and of LED's heads only generation is supported.")
        return Summarizer
    return next((kind for kind in _KINDS if kind.MODEL.__name__ in (stored.get("architectures") or ())), None)


class TrainedModel:
    """Its weights are read on first use, so that a mistake in the data shows before that.

    Args:
        folder: A model folder or hub id.
        changes: Settings that replace the folder's own. None keeps one.
        pooling: Gives embeddings in place of the head's predictions.
    """

    def __init__(self, folder: str, changes: Mapping[str, Any], pooling: str | None = None, **options: Any) -> None:
        self._source, self._options = Source(folder), options
        stored, settings = read_config(self._source), _stored_settings(self._source)
        kind = predictor_class(stored)
        if pooling is not None:
            one_of("pooling", pooling, POOLINGS)
            kept = {key: value for key, value in settings.items() if kind is Classifier}
            kind, settings = Embedder, kept | {"pooling": pooling, "is_classifier": kind is Classifier}
            self._options["add_pooling_layer"] = False
        elif kind is None:
            raise UsageError(f"{folder} has no task's head, so it predicts nothing. Fine-tune it first, or use embed.")
        config = kind.MODEL.CONFIG.from_dict(stored)
        settings["problem_type"] = getattr(config, "problem_type", None)
        settings = {"length": config.max_length or predictor.USUAL_LENGTH, **kind.SETTINGS, **settings}
        given = {key: value for key, value in changes.items() if value is not None}
        for key in given.keys() - {"length", "id_column", *kind.SETTINGS, *(f"{x}_column" for x in kind.COLUMNS)}:
            raise UsageError(f"{key} is not for this model, which reads {', '.join(kind.COLUMNS)}. Leave it out.")
        kind.check_settings(settings | given)
        for role, usual in kind.COLUMNS.items():
            if isinstance(trained := settings.get(f"{role}_column"), str):
                settings[f"{role}_column"] = tuple(dict.fromkeys((trained, *usual)))
        self._settings = settings | given
        length = whole_number("length", self._settings["length"], predictor.SHORTEST_LENGTH)
        if length > (config.max_length or length):
            raise UsageError(f"The length is {length:,}, and the model takes {config.max_length:,} tokens. Lower it.")
        tokenizer = open_tokenizer(self._source)
        check_tokenizer(tokenizer, config.vocab_size, config.pad_token_id, masks=False)
        self.predictor = kind(config, tokenizer, self._settings)

    def on_data(self, data: Dataset, most: int | None, answers: bool = False) -> Iterator[tuple[Example, Prediction]]:
        """Files are read twice: a bad row should not wait for hours of work, and the bar needs the total."""
        tally, total, has_ids = Tally(), None, False

        def examples() -> Iterator[Example]:
            tally.counts.clear()
            return itertools.islice(self.predictor.read(data, self._settings, tally, answers), most)

        if data.files():
            total = 0
            for example in tqdm(examples(), desc="Checking", unit=" examples", disable=None, leave=False, delay=1):
                total, has_ids = total + 1, has_ids or example.id is not None
                if answers:
                    self.predictor.target(example)
        count = 0
        for result in self._run(examples(), total, tally, data.path, has_ids):
            count += 1
            yield result
        if not count:
            raise UsageError(f"{data.path} holds no examples. Check the path.")

    def on_inputs(self, inputs: Iterable[Any]) -> Iterator[tuple[Example, Prediction]]:
        if isinstance(inputs, str | bytes | Mapping) or hasattr(inputs, "columns") or not isinstance(inputs, Iterable):
            raise UsageError(f"The inputs are a {type(inputs).__name__}. Give a list of strings or of dicts.")
        records, tally = numbered(itertools.starmap(self._record, enumerate(inputs)), "Input", start=0), Tally()
        rows = select(records, *self.predictor.columns(self._settings, False), "The first input", tally)
        examples = [self.predictor.example(row, self._settings, tally) for row in rows]
        return self._run(examples, len(examples), tally, "The inputs", has_ids=False)

    @functools.cached_property
    def _model(self) -> Any:
        return open_model(self.predictor.MODEL, self._source, {}, needs_head=True, **self._options)

    def _record(self, number: int, item: Any) -> dict[str, Any]:
        if isinstance(item, Mapping):
            return dict(item)
        roles = [role for role in self.predictor.COLUMNS if role != self.predictor.ANSWER]
        if len(roles) > 1:
            raise UsageError(
                f"Input {number} is a {type(item).__name__}. This model needs dicts of {', '.join(roles)}."
            )
        return {roles[0]: item}

    def _run(
        self, examples: Iterable[Example], total: int | None, tally: Tally, origin: str, has_ids: bool
    ) -> Iterator[tuple[Example, Prediction]]:
        """An example without an id gets its number, unless that could be taken for another row's id."""
        examples = (x if has_ids or x.id is not None else dataclasses.replace(x, id=n) for n, x in enumerate(examples))
        if total != 0:
            model = self._model
            with tqdm(total=total, desc="Running", unit=" examples", disable=None, leave=False) as bar:
                yield from self.predictor.predict(model, examples, bar.update)
        tally.report(origin)
        self.predictor.tally.report(origin)


def _stored_settings(source: Source) -> dict[str, Any]:
    """Empty for a model that was trained elsewhere."""
    if (path := source.file(predictor.SETTINGS_FILE)) is None:
        return {}
    check_format_version(path, settings := read_json(path), predictor.SETTINGS_VERSION)
    return settings
