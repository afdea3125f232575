"""An index's two tables in LanceDB, and the record that says which of their versions belong together.

An update writes new versions, and replacing the record is what makes it count. LanceDB keeps no checksums, so the
record also has one for each file.
"""

import contextlib
import datetime
import errno
import hashlib
import itertools
import json
import math
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import pyarrow as pa

from longformer_jax.errors import UsageError, first_line, is_disk_full
from longformer_jax.files import JsonDict, check_format_version, remove_drafts, write_json

try:
    import lancedb
    from lancedb.index import FTS, BTree, IvfSq
    from lancedb.query import MatchQuery
    from lancedb.table import Table
except ImportError:
    raise UsageError("Search needs LanceDB. Install this package with its extra: pip install '.[search]'.") from None

FORMAT_VERSION = 1
RECORD = "index.json"
EXACT_UP_TO = 200_000  # passages

_TABLES = ("documents", "passages")
_KEYS_AT_ONCE = 1000
_MOST_STALE_SHARE, _MOST_SMALL_FRAGMENTS = 0.1, 64  # up to these, an update leaves the rest of a table alone
_PROBED_SHARE, _FEWEST_PROBES, _REFINED = 0.15, 48, 2  # speed.index has the recall
_KEPT_FOR_READERS = datetime.timedelta(hours=1)
_INDEX_CACHE_BYTES = 2**30


class DamagedIndexError(UsageError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The index in {path} is damaged ({cause}). Restore it, or delete it and build it again.")


class Document(NamedTuple):
    id: str
    digest: str  # of its title and text
    origin: str  # stands for the corpus that it came from, if any
    text: str  # with its title
    spans: Sequence[tuple[int, int, str]]  # its passages' offsets and text, which may start with the title
    vectors: np.ndarray


def read_record(path: Path) -> JsonDict:
    try:
        record = json.loads((path / RECORD).read_bytes())
        is_intact = record.pop("checksum") == _checksum(record)
    except (ValueError, KeyError, TypeError, AttributeError):
        is_intact = False
    if not is_intact:
        raise DamagedIndexError(path, f"{RECORD} has changed")
    check_format_version(path / RECORD, record, FORMAT_VERSION)
    return record


def check_files(path: Path) -> None:
    with filelock.FileLock(path / ".lock"):
        for name, checksum in read_record(path)["files"].items():
            if not (path / name).is_file() or _file_checksum(path / name) != checksum:
                raise DamagedIndexError(path, f"{name} has changed")


def create(path: Path, size: int, **described: object) -> None:
    """An empty index for vectors of that size, in a folder that no one reads yet."""
    texts = dict.fromkeys(("key", "id", "text"), pa.large_string())
    spans = {"start": pa.int64(), "end": pa.int64(), "vector": pa.list_(pa.float32(), size)}
    database = lancedb.connect(path / "tables")
    documents = database.create_table(
        "documents", schema=pa.schema(texts | dict.fromkeys(("digest", "origin"), pa.string()))
    )
    passages = database.create_table("passages", schema=pa.schema(texts | spans))
    _commit(path, {"format_version": FORMAT_VERSION, **described, "files": {}}, [documents, passages])


class Snapshot:
    """The index as one record has it. Several threads may read it."""

    def __init__(self, path: Path, record: JsonDict) -> None:
        self.path, self.record = path, record
        with _naming_failures(path):
            session = lancedb.Session(index_cache_size_bytes=_INDEX_CACHE_BYTES)
            database = lancedb.connect(path / "tables", session=session)
            tables: list[Any] = [database.open_table(name, version=record["versions"][name]) for name in _TABLES]
            self.documents, self.passages = tables
            self.document_count, self.passage_count = self.documents.count_rows(), self.passages.count_rows()
            self.is_exact = not any("vector" in own.columns for own in self.passages.list_indices())

    def rows(self, table: str, columns: Sequence[str], ids: Iterable[str] | None = None) -> pa.Table:
        """Those of these documents, or all."""
        own = getattr(self, table)
        with _naming_failures(self.path):
            queries = [own.search()] if ids is None else (own.search().where(x) for x in _filters(ids))
            found = [query.select(list(columns)).limit(None).to_arrow() for query in queries]
        return pa.concat_tables(found) if found else own.schema.empty_table().select(columns)

    def nearest(self, vector: np.ndarray, count: int) -> list[str]:
        """The documents of the nearest passages, in order."""
        query = self.passages.search(vector).distance_type("dot").select(["id", "_distance"]).limit(count)
        probes = max(_FEWEST_PROBES, round(_PROBED_SHARE * math.isqrt(self.passage_count)))
        query = query.nprobes(probes).refine_factor(_REFINED)
        with _naming_failures(self.path):
            return query.to_arrow()["id"].to_pylist()

    def matching(self, table: str, text: str, count: int, columns: Sequence[str] = ("id",)) -> list[JsonDict]:
        """The best rows by BM25, with their `_score`. A match query has no syntax."""
        words = MatchQuery(text, "text")  # type: ignore[call-arg]
        query = getattr(self, table).search(words).select([*columns, "_score"]).limit(count)
        with _naming_failures(self.path):
            return query.to_arrow().to_pylist()


class Writer:
    def __init__(self, before: Snapshot) -> None:
        self.before, self.has_written, database = before, False, lancedb.connect(before.path / "tables")
        self.tables = self._documents, self._passages = [database.open_table(name) for name in _TABLES]

    def remove(self, ids: Iterable[str]) -> None:
        for condition in _filters(ids):
            self.has_written = True
            for table in self.tables:
                table.delete(condition)

    def move(self, ids: Iterable[str], origin: str) -> None:
        for condition in _filters(ids):
            self.has_written = True
            self._documents.update(condition, {"origin": origin})

    def add(self, documents: Sequence[Document]) -> None:
        self.has_written, keys = True, [_key(own.id) for own in documents]
        columns = {name: [getattr(own, name) for own in documents] for name in ("id", "text", "digest", "origin")}
        self._documents.add(pa.table({"key": keys} | columns, self._documents.schema))
        rows = [(key, own.id, *span) for key, own in zip(keys, documents, strict=True) for span in own.spans]
        vectors = np.concatenate([own.vectors for own in documents], dtype=np.float32)
        columns = dict(zip(("key", "id", "start", "end", "text"), map(list, zip(*rows, strict=True)), strict=True))
        columns["vector"] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        self._passages.add(pa.table(columns, self._passages.schema))


@contextlib.contextmanager
def updating(path: Path) -> Iterator[Writer]:
    """One at a time. What the block writes counts only if all of it succeeds."""
    with filelock.FileLock(path / ".lock"):
        began = time.monotonic()
        try:
            with _naming_failures(path):
                _drop_unrecorded(path)
                yield (writer := Writer(before := Snapshot(path, read_record(path))))
                if writer.has_written:
                    for table in writer.tables:
                        _build_indices(table)
                    record = _commit(path, before.record, writer.tables)
                    if untidy := list(filter(_is_untidy, writer.tables)):
                        for table in untidy:  # the record's own versions are younger than this
                            table.optimize(
                                cleanup_older_than=_KEPT_FOR_READERS
                                + datetime.timedelta(seconds=time.monotonic() - began)
                            )
                        _commit(path, record, writer.tables)
        finally:
            _drop_unrecorded(path)


def _build_indices(table: Table) -> None:
    """Those that are missing. The vectors' one is trained again when most of them are newer than it."""
    rows, indexed = table.count_rows(), {own.columns[0]: own.num_indexed_rows for own in table.list_indices()}
    if rows and "text" not in indexed:
        table.create_index("text", config=FTS(base_tokenizer="icu"))  # which also splits scripts without spaces
        table.create_index("key", config=BTree())
    if "vector" in table.schema.names and rows > max(EXACT_UP_TO, 2 * (indexed.get("vector") or 0)):
        table.create_index("vector", config=IvfSq("dot", num_partitions=math.isqrt(rows), sample_rate=64))


def _is_untidy(table: Any) -> bool:  # LanceDB annotates its statistics as a class, and gives a dict
    counts = table.stats()
    stale = counts["num_deleted_rows"] + max((own.num_unindexed_rows for own in table.list_indices()), default=0)
    fragments = counts["fragment_stats"]["num_small_fragments"]
    return stale > _MOST_STALE_SHARE * counts["num_rows"] or fragments > _MOST_SMALL_FRAGMENTS


def _commit(path: Path, before: JsonDict, tables: Sequence[Table]) -> JsonDict:
    """LanceDB never changes a file, so only the new ones are read."""
    names = (file.relative_to(path).as_posix() for file in _files(path) if file.suffix != ".json")  # that is a hint
    files = {name: before["files"].get(name) or _file_checksum(path / name, syncs=True) for name in sorted(names)}
    record = before | {"versions": {table.name: table.version for table in tables}, "files": files}
    write_json(path / RECORD, record | {"checksum": _checksum(record)})
    return record


def _drop_unrecorded(path: Path) -> None:
    """What an update wrote before it failed or was killed. That also gives a full disk its space back."""
    recorded = read_record(path)["files"]
    for file in _files(path):
        if file.relative_to(path).as_posix() not in recorded:
            file.unlink()
    remove_drafts(path, RECORD)


def _files(path: Path) -> list[Path]:
    return [file for file in (path / "tables").rglob("*") if file.is_file()]


def _file_checksum(path: Path, syncs: bool = False) -> int:
    checksum = 0
    with path.open("rb+" if syncs else "rb") as file:
        while part := file.read(2**22):
            checksum = zlib.crc32(part, checksum)
        if syncs:
            os.fsync(file.fileno())
    return checksum


def _checksum(record: JsonDict) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _key(id: str) -> str:
    """Stands for it in a filter, where nothing of a user's may be read as SQL."""
    return hashlib.blake2b(id.encode(), digest_size=12).hexdigest()


def _filters(ids: Iterable[str]) -> Iterator[str]:
    keys = (f"'{_key(id)}'" for id in ids)
    while part := list(itertools.islice(keys, _KEYS_AT_ONCE)):
        yield f"key IN ({', '.join(part)})"


@contextlib.contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    """LanceDB raises plain errors, with the system's words."""
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        if is_disk_full(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from None
        if isinstance(error, UsageError) or "lance" not in str(error).lower():
            raise
        raise DamagedIndexError(path, first_line(error)) from None
