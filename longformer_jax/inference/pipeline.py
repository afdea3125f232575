"""Predictions and embeddings from a model folder or a run."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from longformer_jax.data.examples import Example, Tally
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import numbered, select
from longformer_jax.errors import UsageError, one_of, option, spelling_options, whole_number
from longformer_jax.files import check_format_version, read_json
from longformer_jax.inference.embedding import POOLINGS, Embedder
from longformer_jax.layers.dense import DType
from longformer_jax.models.families import read_family
from longformer_jax.models.pretrained import assemble, read_checkpoint
from longformer_jax.tasks import predictor
from longformer_jax.tasks.fine_tuning import FineTuningTask
from longformer_jax.tasks.predictor import Prediction, Predictor
from longformer_jax.tasks.registry import every_task
from longformer_jax.training.run.model import model_folder
from longformer_jax.weights.folder import Source
from longformer_jax.weights.tokenizer import check_tokenizer, open_tokenizer


def predict(
    model: str | os.PathLike[str],
    inputs: Iterable[str | Mapping[str, Any]],
    *,
    length: int | None = None,
    dtype: DType = None,
    implementation: str | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Runs a fine-tuned model, as the command `predict` does. Each call loads it, so pass all inputs at once.

    Args:
        model: A model folder, a work directory or a hub id.
        inputs: Strings, or dicts with a file's columns. Question answering needs `question` and `context`, and
            multiple choice also `choices`. An `id` is passed on.
        length: The most tokens in one sequence; by default as in training.
        dtype: The dtype of matmuls; float32 by default.
        implementation: The attention back end, as in `banded_attention`.
        **settings: In place of the model's own, named as the command's options are, such as `may_abstain=True`.

    Returns:
        One dict for each input, in order, with its `id` (or else its number) and the task's fields.
    """
    with model_folder(os.fspath(model)) as folder, spelling_options(""):
        trained = TrainedModel(folder, settings | {"length": length}, dtype=dtype, implementation=implementation)
        return [{"id": example.id, **prediction} for example, prediction in trained.on_inputs(inputs)]


def embed(
    model: str | os.PathLike[str],
    texts: Iterable[str],
    *,
    pooling: str = "mean",
    length: int | None = None,
    dtype: DType = None,
    implementation: str | None = None,
) -> np.ndarray:
    """One vector for each text, as `[texts, hidden_size]`, from any encoder. The other arguments are `predict`'s.

    Args:
        pooling: "mean" averages the last layer over the text's tokens, special ones included. "first" takes the first
            token, which is then global.
    """
    with model_folder(os.fspath(model)) as folder:
        trained = TrainedModel(folder, {"length": length}, str(pooling), dtype=dtype, implementation=implementation)
        vectors = [prediction["embedding"] for _, prediction in trained.on_inputs(texts)]
    return np.array(vectors, np.float32).reshape(-1, trained.predictor.config.hidden_size)


def predictor_class(source: Source) -> type[Predictor] | None:
    """That of the task which the folder names, or else of ours for its head. None if no task has that head."""
    family, stored = read_family(source)
    tasks = [task for task in every_task() if issubclass(task, FineTuningTask) and "PREDICTOR" in vars(task)]
    if (name := _stored_settings(source).get("task")) is None:
        head = family.head_of(stored)
        return next(
            (task.PREDICTOR for task in tasks if head == task.PREDICTOR.HEAD and vars(task).get("IS_DEFAULT")), None
        )
    for task in tasks:
        if task.stored_name() == name:
            return task.PREDICTOR
    raise UsageError(f"The model was trained by the task {name}. Import that class, and call lf.predict from Python.")


class TrainedModel:
    """Its weights are read on first use, so that a mistake in the data shows before that.

    Args:
        folder: A model folder or hub id.
        changes: Settings that replace the folder's own. None keeps one.
        pooling: Gives embeddings in place of the head's predictions.
    """

    def __init__(self, folder: str, changes: Mapping[str, Any], pooling: str | None = None, **options: Any) -> None:
        self._source, self._options = Source(folder), options
        (family, stored), settings = read_family(self._source), _stored_settings(self._source)
        kind: type[Predictor] | None
        if pooling is not None:
            one_of("pooling", pooling, POOLINGS)
            is_classifier = family.head_of(stored) == "sequence_classification"
            kept = {key: value for key, value in settings.items() if is_classifier}
            kind, settings = Embedder, kept | {"pooling": pooling, "is_classifier": is_classifier}
            self._options["add_pooling_layer"] = False
        elif (kind := predictor_class(self._source)) is None:
            raise UsageError(f"{folder} has no task's head, so it predicts nothing. Fine-tune it first, or use embed.")
        if kind.HEAD not in family.classes:
            raise UsageError(f"The model is a {stored['model_type']!r}, not a Longformer encoder. Check the path.")
        self._class = family.classes[kind.HEAD]
        config: Any = family.config.from_dict(stored)
        settings["problem_type"] = getattr(config, "problem_type", None)
        settings = {"length": config.max_length or predictor.USUAL_LENGTH, **kind.SETTINGS, **settings}
        given = {key: value for key, value in changes.items() if value is not None}
        for key in given.keys() - {"length", "id_column", *kind.SETTINGS, *(f"{x}_column" for x in kind.COLUMNS)}:
            raise UsageError(
                f"{option(key)} is not for this model, which reads {', '.join(kind.COLUMNS)}. Leave it out."
            )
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
        return assemble(
            self._class,
            read_checkpoint(self._class, self._source, {}),
            self._source.name,
            needs_head=True,
            **self._options,
        )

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
