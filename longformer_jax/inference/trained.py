"""A trained model's folder, and a job that runs it over a file or a list of inputs."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import TypeVar, cast

import jax
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from longformer_jax.conversion.convert import declared_modules, write_model
from longformer_jax.conversion.opening import converted_if_short
from longformer_jax.data.examples import Example, Tally
from longformer_jax.data.readers.columns import Preferring
from longformer_jax.data.readers.documents import Corpus
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import numbered, select
from longformer_jax.devices.cards import target_device
from longformer_jax.devices.mesh import arrange
from longformer_jax.errors import UsageError, option, whole_number
from longformer_jax.files import Json, JsonDict, read_json
from longformer_jax.layers.config import EncoderConfig
from longformer_jax.models.families import family_of, read_family
from longformer_jax.models.heads import EncoderWithHead, ForMaskedLM
from longformer_jax.models.pretrained import Checkpoint, Pretrained, assemble, read_checkpoint
from longformer_jax.tasks.embedding import Embedder, PassageEmbedder
from longformer_jax.tasks.fine_tuning import FineTuningTask
from longformer_jax.tasks.mlm import score_corpus
from longformer_jax.tasks.predictor import Prediction, Predictor, read_settings
from longformer_jax.tasks.registry import every_task
from longformer_jax.tasks.runner import Runner
from longformer_jax.tasks.settings import SHORTEST_LENGTH, USUAL_LENGTH
from longformer_jax.weights.folder import TASK_SETTINGS, Source
from longformer_jax.weights.sentence_modules import (
    CrossEncoder,
    SentenceModules,
    read_cross_encoder,
    read_sentence_modules,
)
from longformer_jax.weights.tokenizer import Tokenizer, check_tokenizer, open_tokenizer

Declared = TypeVar("Declared")

_MOST_HELD_CHARACTERS = 2**24  # of a file that is then not read again


class TrainedModel:
    """A long model's weights are read on first use, so that a mistake in the data shows before that.

    Args:
        folder: A model folder or hub id.
        length: What a short model must take, once it is converted.
        batch_size: The most rows in one call.
        name: What the user calls the model, if `folder` is a temporary one.
        **options: For building the model. With no `dtype`, it is the device's usual one.
    """

    def __init__(
        self, folder: str, length: int | None = None, batch_size: int | None = None, name: str = "", **options: object
    ) -> None:
        self.name = str(path.resolve()) if (path := Path(name or folder).expanduser()).exists() else name or folder
        self.batch_size = _checked(batch_size)
        length = None if length is None else whole_number("length", length, 1)
        self.dtype = options["dtype"] = options.get("dtype") or target_device().usual_dtype
        self.source, self._options, self._models = Source(folder), options, dict[str, Pretrained]()
        self.family, stored = read_family(self.source)
        self.stored = read_settings(self.source)
        self._long = converted_if_short(self.source, length)
        config = self.family.config.from_dict(stored) if self._long is None else self._long.checkpoint.config
        self.config = cast(EncoderConfig, config)  # any other has what is asked of it here
        self.head = self.family.head_of(stored) if self._long is None else self._long.head

    @property
    def shown_name(self) -> str:
        return self.source.name

    def require_its_head(self) -> None:
        if self._long is not None:
            self._long.require_its_head()

    def predictor_class(self) -> type[Predictor] | None:
        return None if (task := self.task_class()) is None else task.PREDICTOR

    def task_class(self) -> type[FineTuningTask] | None:
        """The one that the folder names, or else ours for its head. None if no task has that head."""
        self.require_its_head()
        tasks = [task for task in every_task() if issubclass(task, FineTuningTask) and "PREDICTOR" in vars(task)]
        if (name := self.stored.get("task")) is None:
            return next((x for x in tasks if vars(x).get("IS_DEFAULT") and self.head == x.PREDICTOR.HEAD), None)
        for task in tasks:
            if task.stored_name() == name:
                return task
        raise UsageError(
            f"The model was trained by the task {name}. Import that class, and call lf.predict from Python."
        )

    def predicting(self, changes: Json, **unlisted: object) -> "Job":
        """`changes` has settings that replace the folder's own. None keeps one. The `unlisted` are no flags."""
        if (kind := self.predictor_class()) is None:
            raise UsageError(
                f"{self.shown_name} has no task's head, so it predicts nothing. Fine-tune it first, or use embed."
            )
        if self.stored:
            return self._job(kind, self.stored | unlisted, changes)
        is_recorded = getattr(self.config, "global_tokens", "none") != "none" or getattr(self.config, "dense_length", 0)
        own: JsonDict = {"reads_whole_text": bool(is_recorded), **unlisted}
        if kind.HEAD == "sequence_classification" and (declared := self._declared(read_cross_encoder)):
            own |= {"cross_encoder": declared, **self._declared_length(declared.max_length)}
        return self._job(kind, own, changes)

    def embedding(self, changes: Json) -> "Job":
        is_classifier = self.head == "sequence_classification"
        modules = self._declared(read_sentence_modules)
        own = {"is_classifier": is_classifier, "modules": modules}
        own |= {} if modules is None else self._declared_length(modules.max_length)
        kept = {key: x for key, x in self.stored.items() if is_classifier and key in ("length", "text_column")}
        if not (by_passage := changes.get("passages")) and changes.get("passage_tokens") is not None:
            raise UsageError(f"{option('passage_tokens')} does nothing without {option('passages')}. Add that.")
        return self._job(PassageEmbedder if by_passage else Embedder, kept | own, changes)

    def score_masked(
        self,
        corpus: Corpus | np.ndarray,
        length: int | None = None,
        sequences: int | None = None,
        across_documents: bool = True,
    ) -> dict[str, float]:
        model = cast(ForMaskedLM, self.model("masked_lm"))
        return score_corpus(model, self.tokenizer, corpus, length, sequences, across_documents)

    def model(self, head: str) -> Pretrained:
        if head == "encoder" and self.head != head and self.head in self._models:
            return cast(EncoderWithHead, self._models[self.head]).backbone
        if head not in self._models:
            kind = self.family.classes[head]
            options = self._options | ({"add_pooling_layer": False} if head == "encoder" else {})
            self._models[head] = assemble(
                kind,
                self.checkpoint(),
                self.source.name,
                options,
                True,
                takes_arrays=self._long is None,
                is_for_inference=True,
            )
        return self._models[head]

    def checkpoint(self) -> Checkpoint:
        if self._long is not None:
            return self._long.checkpoint
        return read_checkpoint(self.family.classes[self.head], self.source, {})

    def declared_length(self, modules: SentenceModules | CrossEncoder | None) -> int | None:
        """For another library to cut at."""
        is_its_own = modules is not None and modules.files and not self._is_converted()
        return self._declared_length(modules.max_length)["length"] if modules and is_its_own else self.config.max_length

    def save(self, folder: Path) -> None:
        """As a whole model folder of this release."""
        self.require_its_head()
        kind, modules = self.family.classes[self.head], declared_modules(self.source, self.head)
        checkpoint = self.checkpoint()
        checkpoint = checkpoint._replace(architectures=checkpoint.architectures or (kind.__name__,))
        settings = read_json(path) if (path := self.source.file(TASK_SETTINGS)) else None
        write_model(kind, folder, checkpoint, self.tokenizer, modules, self.declared_length(modules), settings)

    def forget_source(self) -> None:
        """Once the weights are on the devices, a converted model's copy on the host is of no more use."""
        self._long = None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = open_tokenizer(self.source) if self._long is None else self._long.tokenizer
        check_tokenizer(tokenizer, self.config.vocab_size, self.config.pad_token_id, masks=False)
        return tokenizer

    def _declared(self, read: Callable[[Source], Declared | None]) -> Declared | None:
        return read(self.source)

    def _is_converted(self) -> bool:
        return self._long is not None

    def _declared_length(self, length: int | None) -> JsonDict:
        """sentence-transformers cuts there, or else at the tokenizer's limit. Converting is meant to lift both."""
        limit = self.config.max_length or USUAL_LENGTH
        length = min(length or self.tokenizer.model_max_length, limit)
        return {} if self._is_converted() else {"length": max(length, SHORTEST_LENGTH)}

    def _job(self, kind: type[Predictor], own: Json, changes: Json) -> "Job":
        config = self.config
        if kind.HEAD not in self.family.classes:
            raise UsageError(f"The model is {self.family.name}, not a Longformer encoder. Check the path.")
        given = {key: value for key, value in changes.items() if value is not None}
        for key in given.keys() - {"length", *kind.SETTINGS.flags(), *(f"{x}_column" for x in ("id", *kind.COLUMNS))}:
            roles = ", ".join(role for role in kind.COLUMNS if role not in kind.OPTIONAL)
            raise UsageError(f"{option(key)} is not for this model, which reads {roles}. Leave it out.")
        settings = kind.SETTINGS(length=config.max_length or USUAL_LENGTH)
        settings = settings.updated({**own, "problem_type": getattr(config, "problem_type", None)})
        # A table's column is not taken by its number in training, as another file may have a header.
        columns = {
            role: x if x == "" or (isinstance(x, int) and role in ("tokens", "tags")) else Preferring((str(x),), usual)
            for role, usual in kind.COLUMNS.items()
            if (x := settings.columns.get(role)) is not None
        }
        settings = dataclasses.replace(settings, columns=columns).updated(given)
        length = whole_number("length", settings.length, SHORTEST_LENGTH)
        if length > (config.max_length or length):
            raise UsageError(f"The length is {length:,}, and the model takes {config.max_length:,} tokens. Lower it.")
        return Job(self, kind(config, self.tokenizer, settings))


class ModelInMemory(TrainedModel):
    """A user's model object, which runs as it is. A `tokenizer` that is a folder brings that folder's settings too."""

    def __init__(
        self, model: Pretrained, tokenizer: Tokenizer | str | os.PathLike[str], batch_size: int | None
    ) -> None:
        self.name, self.batch_size, self._long = type(model).__name__, _checked(batch_size), None
        self.family, self.config = family_of(stored := model.config.to_dict()), cast(EncoderConfig, model.config)
        classes = (head for head, kind in self.family.classes.items() if isinstance(model, kind))
        self.head, self._model = next(classes, self.family.head_of(stored)), model
        self._folder = Source(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None
        self.stored = self._declared(read_settings) or {}
        self.tokenizer = cast(Tokenizer, tokenizer) if self._folder is None else open_tokenizer(self._folder)
        check_tokenizer(self.tokenizer, self.config.vocab_size, getattr(self.config, "pad_token_id", 0), masks=False)
        if self.stored and (kind := self.predictor_class()) and self.head != kind.HEAD:
            self.stored = {}  # they are another head's

    @property
    def shown_name(self) -> str:
        return self.name

    def model(self, head: str) -> Pretrained:
        return self._model if head == self.head else cast(EncoderWithHead, self._model).backbone

    def _declared(self, read: Callable[[Source], Declared | None]) -> Declared | None:
        return None if self._folder is None else read(self._folder)

    def _is_converted(self) -> bool:
        lengthener = self.family.lengthener
        return bool(self._folder and lengthener and lengthener.as_long_config(read_family(self._folder)[1], None)[1])

    def _job(self, kind: type[Predictor], own: Json, changes: Json) -> "Job":
        job = super()._job(kind, own, changes)
        # A module of the user's own may not know packed rows. One that only has a `score_mod` is still ours.
        modules = (type(node).__module__ for _, node in nnx.iter_graph(self._model) if isinstance(node, nnx.Module))
        job.predictor.packs &= all(name.startswith(("longformer_jax.", "flax.")) for name in modules)
        return job


def _checked(batch_size: int | None) -> int | None:
    return None if batch_size is None else whole_number(option("batch_size"), batch_size, 1)


@dataclasses.dataclass
class Job:
    """Predicting or embedding, with one model and one set of settings."""

    trained: TrainedModel
    predictor: Predictor

    @functools.cached_property
    def runner(self) -> Runner:
        """It uses every local device, unless the caller has chosen a device or a mesh."""
        is_chosen = jax.config.jax_default_device or not jax.sharding.get_abstract_mesh().empty  # type: ignore[attr-defined]
        mesh = None if is_chosen or jax.local_device_count() == 1 else arrange(jax.local_devices())
        return Runner(self.predictor, self.trained.batch_size, mesh).use(self.trained.model(self.predictor.HEAD))

    def on_data(self, data: Dataset, most: int | None, answers: bool = False) -> Iterator[tuple[Example, Prediction]]:
        """Files are checked first: a bad row should not wait for hours of work, and the bar needs the total."""
        tally, total, has_ids, held, size = Tally(), None, False, list[Example](), 0

        def examples() -> Iterator[Example]:
            tally.counts.clear()
            return itertools.islice(self.predictor.read(data, self.predictor.settings, tally, answers), most)

        if data.files():
            total = 0
            for example in tqdm(examples(), desc="Checking", unit=" examples", disable=None, leave=False, delay=1):
                total, has_ids = total + 1, has_ids or example.id is not None
                if (size := size + 256 + len(example.document) + len(example.pair or "")) <= _MOST_HELD_CHARACTERS:
                    held.append(example)
                if answers:
                    self.predictor.target(example)
        count, held = 0, held if len(held) == total else []
        for result in self._run(held or examples(), total, tally, data.path, has_ids, self.predictor):
            count += 1
            yield result
        if not count:
            raise UsageError(f"{data.path} holds no examples. Check the path.")

    def on_inputs(
        self, inputs: Iterable[object], copy: Predictor | None = None
    ) -> Iterator[tuple[Example, Prediction]]:
        """A list is checked before the model runs. Any other iterable is streamed. Calls may overlap.

        A `copy` of the predictor may read the texts in another way, such as after a prompt.
        """
        if isinstance(inputs, str | bytes | Mapping) or hasattr(inputs, "columns") or not isinstance(inputs, Iterable):
            raise UsageError(f"The inputs are a {type(inputs).__name__}. Give a list of strings or of dicts.")
        records, tally = numbered(itertools.starmap(self._record, enumerate(inputs)), "Input", start=0), Tally()
        settings = self.predictor.settings
        rows = select(records, *self.predictor.columns(settings, False), "The first input", tally)
        examples: Iterable[Example] = (self.predictor.example(row, settings, tally) for row in rows)
        total = len(examples := list(examples)) if isinstance(inputs, Sized) else None
        return self._run(examples, total, tally, "The inputs", False, (copy or self.predictor).for_call())

    def on_examples(self, examples: Iterable[Example], total: int, origin: str) -> Iterator[tuple[Example, Prediction]]:
        return self._run(examples, total, Tally(), origin, True, self.predictor)

    def _record(self, number: int, item: object) -> JsonDict:
        if isinstance(item, Mapping):
            return dict(item)
        kind = self.predictor
        roles = [role for role in kind.columns(kind.settings, False)[0] if role != "id" and role not in kind.OPTIONAL]
        if len(roles) > 1:
            raise UsageError(
                f"Input {number} is a {type(item).__name__}. This model needs dicts of {', '.join(roles)}."
            )
        may_be_pair = "text_pair" in kind.OPTIONAL and getattr(kind.settings, "pairs", False) is not False
        if may_be_pair and not isinstance(item, str) and isinstance(item, Sized) and len(item) == 2:
            return dict(zip((*roles, *kind.OPTIONAL), item, strict=True))  # type: ignore[call-overload]
        return {roles[0]: item}

    def _run(
        self, examples: Iterable[Example], total: int | None, tally: Tally, origin: str, has_ids: bool, own: Predictor
    ) -> Iterator[tuple[Example, Prediction]]:
        """An example without an id gets its number, unless that could be taken for another row's id."""
        examples = (x if has_ids or x.id is not None else dataclasses.replace(x, id=n) for n, x in enumerate(examples))
        examples = (one for example in examples for one in own.examples_from(example))
        total = total and total * len(own.examples_from(Example("", None, "")))
        if total != 0:
            runner = self.runner
            with tqdm(total=total, desc="Running", unit=" examples", disable=None, leave=False, delay=0.5) as bar:
                yield from runner.predict(examples, bar.update, own)
        tally.report(origin)
        own.tally.report(origin)
