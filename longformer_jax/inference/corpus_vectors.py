"""Keeps a corpus's vectors in the cache folder, and works out only those of documents that are new or changed."""

import hashlib
import json
import logging
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from longformer_jax.data.examples import Example
from longformer_jax.errors import UsageError
from longformer_jax.files import cache_folder, filling_cache, replacing_folder
from longformer_jax.inference.trained import Job
from longformer_jax.tasks.embedding import Embedder

logger = logging.getLogger(__name__)

_RECIPE = 2  # raise it when the same model and text would give other vectors or passages
_VECTORS, _RECORD = "vectors.f32", "record.npz"
_DIGEST_BYTES = 16


class CorpusVectors(NamedTuple):
    ids: list[str]
    digests: list[bytes]  # of each document's text
    starts: np.ndarray  # document n has the rows from starts[n] to starts[n + 1]
    offsets: np.ndarray  # each row's first character in its document, and its end
    vectors: np.ndarray  # mapped from the disk


def corpus_vectors(
    job: Job, documents: Callable[[], Iterator[Example]], origin: str, finish: Callable[[np.ndarray], np.ndarray]
) -> CorpusVectors:
    ids, digests = [], []
    for document in documents():  # to its end, so that a bad row does not wait for hours of work
        ids.append(document.id)
        digests.append(_digest(document))
    embedder = job.predictor
    assert isinstance(embedder, Embedder)
    options = [
        embedder.prompt,
        *(getattr(embedder.settings, x) for x in ("length", "pooling", "passages", "passage_tokens", "truncate")),
    ]
    name = json.dumps([str(Path(origin).expanduser().resolve()), job.trained.name, options])
    folder, model = cache_folder() / "search" / hashlib.sha256(name.encode()).hexdigest()[:32], _fingerprint(job)
    with filling_cache(folder):
        kept = _read(folder, model, embedder.size)
        if kept is None or kept.digests != digests:
            _write(folder, model, job, same_documents(documents(), digests), digests, kept, finish, origin)
            kept = _read(folder, model, embedder.size)
        else:
            logger.info("The vectors of all %s documents are in %s.", f"{len(ids):,}", folder)
    assert kept is not None
    return kept._replace(ids=ids)


def same_documents(documents: Iterable[Example], digests: Sequence[bytes]) -> Iterator[Example]:
    """For a second reading."""
    expected, changed = iter(digests), UsageError("The corpus changed while it was read. Run the command again.")
    for document in documents:
        if next(expected, None) != _digest(document):
            raise changed
        yield document
    if next(expected, None):
        raise changed


def _write(
    folder: Path,
    model: str,
    job: Job,
    documents: Iterable[Example],
    digests: list[bytes],
    kept: CorpusVectors | None,
    finish: Callable[[np.ndarray], np.ndarray],
    origin: str,
) -> None:
    known = {} if kept is None else {digest: number for number, digest in enumerate(kept.digests)}
    count = sum(digest not in known for digest in digests)
    logger.info("Embedding %s of the %s documents, into %s.", f"{count:,}", f"{len(digests):,}", folder)
    new = job.on_examples(
        (x for x, digest in zip(documents, digests, strict=True) if digest not in known), count, origin
    )
    starts, offsets, checksum = [0], [], 0
    with replacing_folder(folder) as draft:
        with (draft / _VECTORS).open("wb") as file:
            for digest in digests:
                if kept is not None and digest in known:
                    rows = slice(*kept.starts[known[digest] : known[digest] + 2])
                    vectors, places = kept.vectors[rows], kept.offsets[rows]
                else:
                    parts = (result := next(new)[1]).get("passages", [result])
                    vectors = np.array([finish(part["embedding"]) for part in parts], np.float32)
                    places = np.array([(part.get("start", 0), part.get("end", 0)) for part in parts], np.int32)
                file.write(contents := vectors.tobytes())
                checksum = zlib.crc32(contents, checksum)
                starts.append(starts[-1] + len(vectors))
                offsets.append(places)
        next(new, None)  # it then reports what it cut
        arrays = {"digests": np.frombuffer(b"".join(digests), np.uint8), "offsets": np.concatenate(offsets)}
        np.savez(draft / _RECORD, allow_pickle=False, model=model, checksum=checksum, starts=starts, **arrays)


def _read(folder: Path, model: str, size: int) -> CorpusVectors | None:
    if not folder.exists():
        return None
    try:
        with np.load(folder / _RECORD) as record:
            if record["model"] != model:
                logger.info("The model has changed since the corpus was embedded.")
                return None
            digests = [row.tobytes() for row in record["digests"].reshape(-1, _DIGEST_BYTES)]
            vectors = np.memmap(folder / _VECTORS, np.float32, "r", shape=(record["starts"][-1], size))
            if zlib.crc32(vectors.data) == record["checksum"]:
                return CorpusVectors([], digests, record["starts"], record["offsets"], vectors)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        pass
    logger.warning("The vectors in %s are damaged, so they are worked out again.", folder)
    return None


def _digest(document: Example) -> bytes:
    text = json.dumps([document.title, document.written or document.document])
    return hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).digest()


def _fingerprint(job: Job) -> str:
    """Of everything in the model that a vector depends on. Dates and paths say nothing of that."""
    trained, model = job.trained, job.trained.model(Embedder.HEAD)
    rules = json.loads(trained.tokenizer.backend_tokenizer.to_str()) | dict.fromkeys(("truncation", "padding"))
    described = [_RECIPE, trained.config.to_dict(), str(getattr(model, "dtype", "")), rules]
    hashed = hashlib.blake2b(json.dumps(described, sort_keys=True).encode())
    assert isinstance(job.predictor, Embedder)
    for path in job.predictor.modules.files.values():
        hashed.update(path.read_bytes())
    for array in jax.tree.leaves(model):
        hashed.update(np.ascontiguousarray(array).view(np.uint8).data)
    return hashed.hexdigest()
