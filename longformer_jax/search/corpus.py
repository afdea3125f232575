"""A corpus with its vectors: how it is brought up to date and searched, and its own copy in the cache."""

import functools
import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from longformer_jax.data.examples import Example, Tally
from longformer_jax.data.readers.judgements import read_corpus
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, one_of, whole_number
from longformer_jax.files import Json, cache_folder, filling_cache, replacing_folder
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.search import store
from longformer_jax.search.encoders import Encoders
from longformer_jax.search.scoring import Hit, Query, Scorer
from longformer_jax.tasks.settings import SEARCH_MODES

logger = logging.getLogger(__name__)

Documents = Callable[[], Iterator[Example]]  # a corpus is read twice, as it may not fit in memory

_RECIPE = 3  # of the cache's: raise it when the same model and text would give other vectors or passages
_PASSAGES_AT_ONCE = 2**16


class EmbeddedCorpus:
    def __init__(self, path: Path, open_encoders: Callable[[], Encoders]) -> None:
        """A search by words alone never opens the model."""
        self.path, self._open_encoders = path, open_encoders
        self._known: Scorer | None = None

    def __len__(self) -> int:
        return self._scorer.snapshot.document_count

    def search_all(self, queries: Sequence[Example], top: int, mode: str, is_exact: bool = False) -> list[list[Hit]]:
        one_of("mode", mode, SEARCH_MODES)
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
        return self._open_encoders()

    def write(self, documents: Documents, name: str, origin: str = "") -> None:
        """With an `origin`, those that came from it and are no longer there are removed."""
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


def cached_corpus(trained: TrainedModel, settings: Json, documents: Documents, name: str) -> EmbeddedCorpus:
    """It holds just these documents. One that is damaged, or is another model's, is built again."""
    encoders, origin = Encoders(trained, settings), origin_of(name)
    own = [_RECIPE, origin, trained.name, str(trained.dtype), encoders.settings | {"query_prompt": None}]
    path, model = cache_folder() / "search" / _digest(own), encoders.fingerprint()
    with filling_cache(path):
        try:
            if (path / store.RECORD).exists():
                store.check_files(path)
                if store.read_record(path)["model"] != model:
                    logger.info("The model has changed since the corpus was embedded.")
                    shutil.rmtree(path)
        except UsageError:
            logger.warning("The index in %s is damaged, so it is built again.", path)
            shutil.rmtree(path)
        if not (path / store.RECORD).exists():
            with replacing_folder(path) as draft:
                store.create(draft, encoders.size, settings=encoders.settings, model=model)
        (corpus := EmbeddedCorpus(path, lambda: encoders)).write(documents, name, origin)
    return corpus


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


def origin_of(name: str, subset: str | None = None, split: str | None = None) -> str:
    """It tells one corpus from another, and keeps no path in the index. Only a hub dataset has splits."""
    path = Path(name).expanduser()
    return _digest([str(path.resolve()), subset] if path.exists() else [name, subset, split])


def _digest(described: object) -> str:
    return hashlib.blake2b(json.dumps(described).encode(), digest_size=16).hexdigest()
