"""Predictions and embeddings from Python."""

import contextlib
import os
from collections.abc import Iterable, Iterator

import numpy as np

from longformer_jax.errors import UsageError, spelling_options
from longformer_jax.files import Json, JsonDict
from longformer_jax.inference.trained import Job, ModelInMemory, TrainedModel
from longformer_jax.layers.dense import DType
from longformer_jax.models.pretrained import Pretrained
from longformer_jax.tasks.embedding import Embedder
from longformer_jax.training.run.model import model_folder
from longformer_jax.weights.tokenizer import Tokenizer

Inputs = Iterable[str | Json | tuple[str, str]]


class Pipeline:
    """A model that is loaded once, for any number of calls. Each shape of batch is compiled when it is first met.

    Inputs are packed into rows, a bounded number at a time, and each call's rows are shared among all local devices.
    Several threads may call it at once.

    Args:
        model: A model folder, a work directory or a hub id. A short model is converted on the way. Or a model object,
            which runs as it is now, with whatever you have changed in it.
        tokenizer: For a model object. A folder or hub id also brings its task's settings and its pooling, where a
            tokenizer object leaves the defaults.
        length: The most tokens in one sequence; by default as in training, or all that the model takes.
        batch_size: The most rows in one call. By default it follows their length and the devices.
        dtype: The dtype of matmuls. By default bfloat16 on accelerators that have it, and otherwise float32.
        implementation: The attention back end, as in `banded_attention`.
        pooling: For `embed`. "mean" averages the last layer over the text's tokens, special ones included, and "first"
            takes the first token. By default it is a sentence-transformers folder's own, or else "mean".
        prompt: For `embed`, a text to put before each one.
        prompt_name: Or the name of one of a sentence-transformers folder's prompts, in place of its default.
        passage_tokens: The most tokens in one of the passages of `embed_passages`; 48 by default.
        truncate: Whether a long document is cut to one pass. By default all of it is read.
        **settings: For `predict`, in place of the model's own. They are named as the command's options are, such as
            `may_abstain=False`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Pretrained,
        *,
        tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
        length: int | None = None,
        batch_size: int | None = None,
        dtype: DType = None,
        implementation: str | None = None,
        pooling: str | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        passage_tokens: int | None = None,
        truncate: bool | None = None,
        **settings: object,
    ) -> None:
        self._jobs = dict[str, Job | UsageError]()
        own = {"pooling": pooling, "prompt": prompt, "prompt_name": prompt_name}
        options = {"dtype": dtype, "implementation": implementation}
        with spelling_options(""), _opened(model, tokenizer, length, batch_size, options) as trained:
            # Most models can do only some of these, so another's error waits for its call.
            for name, make, given, others in (
                ("predict", trained.predicting, settings, {}),
                ("embed", trained.embedding, own, {}),
                ("passages", trained.embedding, {"passage_tokens": passage_tokens}, own | {"passages": True}),
            ):
                try:
                    self._jobs[name] = make(given | others | {"length": length, "truncate": truncate})
                except UsageError as error:
                    if any(value is not None for value in given.values()):
                        raise
                    self._jobs[name] = error
            jobs = [job for job in self._jobs.values() if isinstance(job, Job)]
            for job in jobs or [self._job("embed")]:
                job.runner  # noqa: B018  # a work directory's folder is gone after this block
            trained.forget_source()

    def predict(self, inputs: Inputs) -> list[JsonDict]:
        """Runs the model's head, as the command `predict` does.

        Args:
            inputs: Strings, pairs of strings for a classifier, or dicts with a file's columns. Question answering
                needs `question` and `context`, and multiple choice also `choices`. An `id` is passed on.

        Returns:
            One dict for each input, in order, with its `id` (or else its number) and the task's fields.
        """
        return _predictions(self._job("predict"), inputs)

    def embed(self, inputs: Inputs, *, prompt: str | None = None, prompt_name: str | None = None) -> np.ndarray:
        """One vector for each text, as `[texts, features]`. A prompt given here replaces the pipeline's own."""
        return _vectors(self._job("embed"), inputs, prompt, prompt_name)

    def embed_passages(
        self, inputs: Inputs, *, prompt: str | None = None, prompt_name: str | None = None
    ) -> list[list[JsonDict]]:
        """For each text its passages, from one pass over the whole: dicts of `start`, `end`, `text` and `embedding`."""
        return [own["passages"] for own in _predictions(self._job("passages"), inputs, prompt, prompt_name)]

    def _job(self, name: str) -> Job:
        if isinstance(job := self._jobs[name], UsageError):
            raise UsageError(*job.args)
        return job


def predict(
    model: str | os.PathLike[str],
    inputs: Inputs,
    *,
    length: int | None = None,
    batch_size: int | None = None,
    dtype: DType = None,
    implementation: str | None = None,
    **settings: object,
) -> list[JsonDict]:
    """Loads a model for one call of `Pipeline.predict`. The arguments are those of `Pipeline` and of that method."""
    with model_folder(os.fspath(model)) as folder, spelling_options(""):
        trained = TrainedModel(folder, length, batch_size, dtype=dtype, implementation=implementation)
        return _predictions(trained.predicting(settings | {"length": length}), inputs)


def embed(
    model: str | os.PathLike[str],
    texts: Inputs,
    *,
    pooling: str | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
    length: int | None = None,
    batch_size: int | None = None,
    dtype: DType = None,
    implementation: str | None = None,
    truncate: bool | None = None,
) -> np.ndarray:
    """Loads any encoder for one call of `Pipeline.embed`. The arguments are those of `Pipeline`."""
    settings = {"length": length, "pooling": pooling, "prompt": prompt, "prompt_name": prompt_name}
    settings |= {"truncate": truncate}
    with model_folder(os.fspath(model)) as folder, spelling_options(""):
        trained = TrainedModel(folder, length, batch_size, dtype=dtype, implementation=implementation)
        return _vectors(trained.embedding(settings), texts)


@contextlib.contextmanager
def _opened(
    model: object,
    tokenizer: Tokenizer | str | os.PathLike[str] | None,
    length: int | None,
    batch_size: int | None,
    options: Json,
) -> Iterator[TrainedModel]:
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise UsageError("A folder has its own tokenizer. Leave out tokenizer, or give a model object.")
        with model_folder(os.fspath(model)) as folder:
            yield TrainedModel(folder, length, batch_size, "", **options)
        return
    if not isinstance(model, Pretrained):
        raise UsageError(f"The model is a {type(model).__name__}. Give a folder, or a model as lf.load_model does.")
    if tokenizer is None:
        raise UsageError(
            "A model object has no tokenizer. Give one as tokenizer, or the folder that the model came from."
        )
    for name in (name for name, value in options.items() if value is not None):
        raise UsageError(f"A model object keeps the {name} that it was built with. Give that to lf.load_model.")
    yield ModelInMemory(model, tokenizer, batch_size)


def _predictions(job: Job, inputs: Inputs, prompt: str | None = None, name: str | None = None) -> list[JsonDict]:
    with spelling_options(""):
        own = job.predictor
        if isinstance(own, Embedder) and (prompt, name) != (None, None):
            own = own.prompted(prompt, name)
        return [{"id": example.id, **prediction} for example, prediction in job.on_inputs(inputs, own)]


def _vectors(job: Job, inputs: Inputs, prompt: str | None = None, name: str | None = None) -> np.ndarray:
    assert isinstance(job.predictor, Embedder)
    vectors = [prediction["embedding"] for prediction in _predictions(job, inputs, prompt, name)]
    return np.array(vectors, np.float32).reshape(-1, job.predictor.size)
