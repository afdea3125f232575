"""An index: a folder that a user keeps, with a copy of its model."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from longformer_jax.data.examples import Example, Tally, well_formed
from longformer_jax.data.readers.judgements import documents_in
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, option, spelling_options, suggestion
from longformer_jax.files import MODEL_FILE, Json, check_output, replacing_folder
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.layers.dense import DType
from longformer_jax.search import store
from longformer_jax.search.corpus import EmbeddedCorpus, corpus_reader, origin_of
from longformer_jax.search.encoders import SETTINGS, Encoders
from longformer_jax.search.scoring import Hit
from longformer_jax.training.run.model import model_folder
from longformer_jax.weights.folder import Source, files_digest


class Index(EmbeddedCorpus):
    """Documents to search, by their passages' vectors and by their words. Several threads and processes may use one.

    Args:
        path: Its folder.
        model: The embedder: a folder, a work directory or a hub id. It is needed only when the index is first made,
            which keeps a copy. Later on, another model is refused.
        dtype: The dtype of matmuls, as in `Pipeline`.
        implementation: The attention back end, as in `banded_attention`.
        batch_size: The most rows in one call.
        **settings: For a new index, named as the command's options are, such as `passage_tokens=96`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: str | os.PathLike[str] | None = None,
        *,
        dtype: DType = None,
        implementation: str | None = None,
        batch_size: int | None = None,
        **settings: object,
    ) -> None:
        for name in settings.keys() - SETTINGS:
            raise UsageError(f"Index has no argument {name}. {suggestion(name, SETTINGS)}")
        super().__init__(Path(path).expanduser().resolve(), self._own_encoders)
        self._load = functools.partial(TrainedModel, batch_size=batch_size, dtype=dtype, implementation=implementation)
        given = {name: value for name, value in settings.items() if value is not None}
        is_new = not (self.path / store.RECORD).is_file()
        if is_new:
            self._create(model, given)
        own = store.read_record(self.path)["settings"]
        for name in (name for name, value in given.items() if value != own[name]):
            raise UsageError(f"{path} was made with {name}={own[name]!r}. Leave that out, or make another index.")
        if model is not None and not is_new:
            with self._opened(model, own) as other:
                if other.fingerprint() != self._encoders.fingerprint():
                    raise UsageError(f"{path} holds the vectors of another model than {model}. Make another index.")

    def update(self, documents: str | os.PathLike[str] | Iterable[Json]) -> None:
        """Adds the documents that are new, and replaces those whose title or text has changed. All count, or none do.

        Args:
            documents: Dicts with an `id`, a `text` and perhaps a `title`. Or a corpus, as `--corpus` takes it; then
                the documents that came from it and are no longer there are removed.
        """
        with spelling_options(""):
            if isinstance(documents, str | os.PathLike):
                self.update_from(Dataset(os.fspath(documents)), {})
                return
            if isinstance(documents, Mapping) or not isinstance(documents, Iterable):
                raise UsageError(f"The documents are a {type(documents).__name__}. Give a list of dicts, or a path.")
            listed = list(documents_in(documents, tally := Tally()))
            self.write(lambda: iter(listed), "The documents")
            tally.report("The documents")

    def update_from(self, data: Dataset, columns: Json) -> None:
        check_output(self.path, [data.path], [])
        store.check_files(self.path)
        origin = origin_of(data.path, data.subset, data.split)
        self.write(corpus_reader(data, columns, tally := Tally()), data.path, origin)
        tally.report(data.path)

    def remove(self, ids: Iterable[str | int]) -> None:
        """Removes these documents. If the index lacks one of them, that is an error, and none is removed."""
        if isinstance(ids, str):
            raise UsageError("Give a list of ids, even for one.")
        wanted = {well_formed(str(id)).strip() for id in ids}
        with store.updating(self.path) as writer:
            for id in wanted - set(writer.before.rows("documents", ["id"], wanted)["id"].to_pylist()):
                raise UsageError(f"{self.path} has no document {id!r}, so none was removed. Check the ids.")
            writer.remove(wanted)

    def search(self, query: str, top: int = 10, mode: str = "hybrid") -> list[Hit]:
        """The best documents, the best first.

        Args:
            query: Plain text. Quotes and operators mean nothing special.
            top: How many at most. "text" gives only those that have one of the query's words.
            mode: "vector", "text" for BM25, or "hybrid" for both.
        """
        if not isinstance(query, str) or not query.strip():
            raise UsageError(f"The query is {query!r:.40}. Give a text that is not empty.")
        return self.search_all([Example("The query", "1", well_formed(query))], top, mode)[0]

    def _own_encoders(self) -> Encoders:
        record, model = store.read_record(self.path), self.path / "model"
        if _model_digest(model) != record["model"]:
            raise UsageError(f"{model} is no longer the model that filled the index. Restore it.")
        with self._opened(model, record["settings"]) as encoders:
            return encoders

    @contextlib.contextmanager
    def _opened(self, model: str | os.PathLike[str], settings: Json) -> Iterator[Encoders]:
        with model_folder(os.fspath(model)) as folder:
            yield Encoders(self._load(folder, settings.get("length"), name=os.fspath(model)), settings)

    def _create(self, model: str | os.PathLike[str] | None, settings: Json) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UsageError(f"{self.path} is not an index, and holds something else. Name an index or a new folder.")
        if model is None:
            raise UsageError(f"There is no index in {self.path}. Check the path, or make one with {option('model')}.")
        check_output(self.path, [], [os.fspath(model)])
        with self._opened(model, settings) as encoders, replacing_folder(self.path) as draft:
            encoders.trained.save(draft / "model")
            store.create(draft, encoders.size, settings=encoders.settings, model=_model_digest(draft / "model"))


def _model_digest(folder: Path) -> str:
    """With its tokenizer and its pooling."""
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*"))
    read = (name for name in names if MODEL_FILE.fullmatch(name) and not name.endswith((".py", ".DS_Store")))
    return files_digest(Source(folder), sorted(read))
