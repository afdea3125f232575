"""An index: a folder that a user keeps, with a copy of its model, or a corpus's own in the cache."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from longformer_jax.data.examples import Example, Tally, well_formed
from longformer_jax.data.readers.judgements import documents_in, read_corpus
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, one_of, option, spelling_options, suggestion, whole_number
from longformer_jax.files import Json, cache_folder, check_output, filling_cache, replacing_folder
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.layers.dense import DType
from longformer_jax.search import store
from longformer_jax.search.encoders import SETTINGS, Encoders
from longformer_jax.search.scoring import MODES, Hit, Query, Scorer
from longformer_jax.training.run.model import model_folder
from longformer_jax.weights.folder import Source, files_digest

logger = logging.getLogger(__name__)

Documents = Callable[[], Iterator[Example]]  # a corpus is read twice, as it may not fit in memory

_RECIPE = 3  # of the cache's: raise it when the same model and text would give other vectors or passages
_PASSAGES_AT_ONCE = 2**16


class Index:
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

    _known: Scorer | None = None
    _is_checked = False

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
        self.path = Path(path).expanduser().resolve()
        self._options: Any = {"batch_size": batch_size, "dtype": dtype, "implementation": implementation}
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

    @classmethod
    def in_cache(cls, trained: TrainedModel, settings: Json, documents: Documents, origin: str) -> Self:
        """It holds just these documents. One that is damaged, or is another model's, is built again."""
        encoders, index = Encoders(trained, settings), cls.__new__(cls)
        own = [_RECIPE, _origin(origin), trained.name, str(trained.dtype), encoders.settings | {"query_prompt": None}]
        index.path, index._encoders = cache_folder() / "search" / _digest(own), encoders
        described = {"settings": encoders.settings, "model": encoders.fingerprint()}
        with filling_cache(index.path):
            try:
                if (index.path / store.RECORD).exists():
                    store.check_files(index.path)
                    if store.read_record(index.path)["model"] != described["model"]:
                        logger.info("The model has changed since the corpus was embedded.")
                        shutil.rmtree(index.path)
            except UsageError:
                logger.warning("The index in %s is damaged, so it is built again.", index.path)
                shutil.rmtree(index.path)
            if not (index.path / store.RECORD).exists():
                with replacing_folder(index.path) as draft:
                    store.create(draft, encoders.size, **described)
            index._write(documents, origin, _origin(origin))
        return index

    def __len__(self) -> int:
        return self._scorer.snapshot.document_count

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
            self._check_model()
            self._write(lambda: iter(listed), "The documents", "")
            tally.report("The documents")

    def update_from(self, data: Dataset, columns: Json) -> None:
        check_output(self.path, [data.path], [])
        self._check_model()
        store.check_files(self.path)
        self._write(corpus_reader(data, columns, tally := Tally()), data.path, _origin(data.path))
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

    def search_all(self, queries: Sequence[Example], top: int, mode: str, is_exact: bool = False) -> list[list[Hit]]:
        one_of("mode", mode, MODES)
        top, texts = whole_number("top", top, 1), [query.document for query in queries]
        scorer = Scorer(self._scorer.snapshot, is_exact=True) if is_exact else self._scorer
        asked = map(Query, texts) if mode == "text" else map(Query, texts, *self._encoders.queries(queries))
        return [scorer.hits(query, top, mode) for query in asked]

    def texts(self, ids: Iterable[str]) -> dict[str, str]:
        """Those documents, each with its title."""
        return {x["id"]: x["text"] for x in self._scorer.snapshot.rows("documents", ["id", "text"], ids).to_pylist()}

    @property
    def has_passages(self) -> bool:
        return bool(self._scorer.snapshot.record["settings"]["passages"])

    @property
    def _scorer(self) -> Scorer:
        """For the newest whole version, which another process may have written."""
        record, known = store.read_record(self.path), self._known
        if known is None or known.snapshot.record != record:
            self._known = known = Scorer(store.Snapshot(self.path, record))
        return known

    @functools.cached_property
    def _encoders(self) -> Encoders:
        with self._opened(self.path / "model", store.read_record(self.path)["settings"]) as encoders:
            return encoders

    @contextlib.contextmanager
    def _opened(self, model: str | os.PathLike[str], settings: Json) -> Iterator[Encoders]:
        with model_folder(os.fspath(model)) as folder:
            yield Encoders(
                TrainedModel(folder, settings.get("length"), name=os.fspath(model), **self._options), settings
            )

    def _create(self, model: str | os.PathLike[str] | None, settings: Json) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UsageError(f"{self.path} is not an index, and holds something else. Name an index or a new folder.")
        if model is None:
            raise UsageError(f"There is no index in {self.path}. Check the path, or make one with {option('model')}.")
        check_output(self.path, [], [os.fspath(model)])
        with self._opened(model, settings) as encoders, replacing_folder(self.path) as draft:
            encoders.trained.save(draft / "model")
            store.create(draft, encoders.size, settings=encoders.settings, model=files_digest(Source(draft / "model")))

    def _check_model(self) -> None:
        """Once, before it first adds vectors."""
        if not self._is_checked:
            if files_digest(Source(self.path / "model")) != store.read_record(self.path)["model"]:
                raise UsageError(f"{self.path / 'model'} is no longer the model that filled the index. Restore it.")
            self._is_checked = True

    def _write(self, documents: Documents, name: str, origin: str) -> None:
        # Read to its end first, so that a bad row does not wait for hours of work.
        digests = {own.id: _content_digest(own) for own in documents()}
        with store.updating(self.path) as writer:
            rows = writer.before.rows("documents", ["id", "digest", "origin"], None if origin else digests)
            known = {row["id"]: row for row in rows.to_pylist()}
            new = {id for id, digest in digests.items() if id not in known or known[id]["digest"] != digest}
            gone = [id for id, row in known.items() if id not in digests and row["origin"] == origin]
            others = writer.before.document_count - len(gone) - len(digests.keys() & known.keys())
            counts = {"embedding": len(new), "replacing": len(new & known.keys()), "removing": len(gone)}
            said = [f"{what} {count:,}" for what, count in counts.items() if count] or ["nothing has changed"]
            said += [f"{others:,} from elsewhere stay"] * bool(others)
            logger.info("Of %s documents for %s: %s.", f"{len(digests):,}", self.path, ", ".join(said))
            writer.remove([*gone, *(new & known.keys())])
            writer.move([id for id in digests.keys() - new if known[id]["origin"] != origin], origin)
            batch, size = list[store.Document](), 0
            wanted = (own for own in _unchanged(documents(), digests) if own.id in new)
            for own, (spans, vectors) in self._encoders.documents(wanted, len(new), name) if new else ():
                text = f"{own.title} {own.document}".strip()
                spans[0] = (*spans[0][:2], f"{own.title} {spans[0][2]}")  # its words count there, as its vectors do
                batch.append(store.Document(own.id, digests[own.id], origin, text, spans, vectors))
                if (size := size + len(spans)) >= _PASSAGES_AT_ONCE:
                    writer.add(batch)
                    batch, size = [], 0
            if batch:
                writer.add(batch)


def corpus_reader(data: Dataset, columns: Json, tally: Tally) -> Documents:
    """Its first document is read at once, as a wrong path or column should not wait for the model."""

    def documents() -> Iterator[Example]:
        tally.counts.clear()
        return read_corpus(data, columns, tally)

    next(read_corpus(data, columns, Tally(quiet=True)))
    return documents


def _unchanged(documents: Iterable[Example], digests: Mapping[str, str]) -> Iterator[Example]:
    """For the second reading."""
    count = 0
    for own in documents:
        if digests.get(own.id) != _content_digest(own):
            break
        count += 1
        yield own
    if count != len(digests):
        raise UsageError("The corpus changed while it was read. Run the command again.")


def _content_digest(document: Example) -> str:
    return _digest([document.title, document.written or document.document])


def _origin(name: str) -> str:
    """It tells one corpus from another, and keeps no path in the index."""
    return _digest(str(path.resolve()) if (path := Path(name).expanduser()).exists() else name)


def _digest(described: object) -> str:
    return hashlib.blake2b(json.dumps(described).encode(), digest_size=16).hexdigest()
