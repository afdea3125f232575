"""Reads retrieval data: a corpus, queries, and which documents are relevant, from BEIR's layout or from one table."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from longformer_jax.data.examples import Example, Tally, is_missing, text_in
from longformer_jax.data.labels import decimal_in
from longformer_jax.data.readers.columns import Columns
from longformer_jax.data.readers.files import read_lines
from longformer_jax.data.readers.locations import Dataset, table_kind
from longformer_jax.data.readers.tables import ID_NAMES, Row, numbered, read_rows, select
from longformer_jax.errors import UsageError, option
from longformer_jax.files import Json, JsonDict

Settings = Json  # where `ROLE_column` may name a column

TABLE_COLUMNS = {
    "query": ("query", "question", "anchor"),
    "positive": ("positive", "positives", "pos", "document", "passage", "context", "text", "answer"),
    "negative": ("negative", "negatives", "neg"),
    "score": ("score", "label", "relevance"),
}
_MORE_NEGATIVES = {f"negative_{n}": (f"negative_{n}", f"negative{n}") for n in range(33)}
_QRELS_COLUMNS = {
    "query id": ("query-id", "qid"),
    "document id": ("corpus-id", "doc_id", "docid", "pid"),
    "relevance score": TABLE_COLUMNS["score"],
}
_VALIDATION = ("validation", "dev", "valid", "val")
_NO_HEADER = re.compile(r"(\S+)\s+(?:(?:0|Q0)\s+)?(\S+)\s+(-?\d+(?:[.,]\d*)?)")  # TREC's qrels, or BEIR's columns alone


class Collection(NamedTuple):
    """Ids are text. A grade above 0 is relevant, and any other marks a hard negative."""

    documents: Callable[[], Iterator[Example]]  # streamed, as a corpus may not fit in memory
    queries: list[Example]  # each has its grades, by document id, as its answer
    origin: str  # of the documents
    shares_ids: bool = False  # whether a document with a query's id is that query's own copy


def read_collection(data: Dataset, settings: Settings, tally: Tally) -> Collection:
    collection = _read_beir(data, settings, tally) if is_beir(data.path) else _read_table(data, settings, tally)
    if not any(grade > 0 for query in collection.queries for grade in query.answer.values()):
        raise UsageError(f"{data.path} has no query with a relevant document. Check the path and the scores.")
    return collection


def is_beir(path: str) -> bool:
    return _named(Path(path).expanduser(), "qrels") is not None


def qrels_file(path: str, split: str) -> Path | None:
    folder = _named(Path(path).expanduser(), "qrels")
    names = (split, *_VALIDATION) if split in _VALIDATION else (split,)
    return next(filter(None, (folder and _named(folder, name) for name in names)), None)


def read_corpus(data: Dataset, settings: Settings, tally: Tally) -> Iterator[Example]:
    """Of a folder in BEIR's layout, its corpus."""
    return _with_ids(_part(data, "corpus"), ("text",), settings, tally, "documents")


def documents_in(records: Iterable[object], tally: Tally) -> Iterator[Example]:
    """From a caller's dicts. Each needs its id, as a number would replace an earlier call's document."""

    def checked(number: int, record: object) -> JsonDict:
        if not isinstance(record, Mapping):
            raise UsageError(f"Document {number} is a {type(record).__name__}. Give dicts with an id and a text.")
        return dict(record)

    own = numbered(itertools.starmap(checked, enumerate(records)), "Document", start=0)
    rows = select(own, {"text": ("text",), "id": ID_NAMES}, {"title": ("title",)}, "The first document", tally)
    return _examples(rows, tally, "documents")


def read_queries(data: Dataset, settings: Settings, tally: Tally) -> list[Example]:
    """A text file has one on each line."""
    data, columns = _part(data, "queries"), {"text_column": settings.get("query_column")}
    if (path := Path(data.path).expanduser()).is_file() and not table_kind(path) and not columns["text_column"]:
        lines = ((n, line.strip()) for n, line in enumerate(read_lines(path, data.encoding), 1))
        queries = [Example(f"Line {n} of {path}", str(n), line) for n, line in lines if line]
        if not queries:
            raise UsageError(f"{path} holds no queries. Write one on each line.")
        return queries
    return list(_with_ids(data, ("text", *TABLE_COLUMNS["query"]), columns, tally, "queries"))


def _named(folder: Path, stem: str) -> Path | None:
    """The file or folder with this name before its suffixes."""
    found = sorted(x for x in folder.glob("*") if x.name.partition(".")[0].casefold() == stem.casefold())
    if len(found) > 1:
        raise UsageError(f"{folder} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def _part(data: Dataset, name: str) -> Dataset:
    root = Path(data.path).expanduser()
    if not (is_beir(data.path) or all(any(root.glob(f"{part}.jsonl*")) for part in ("corpus", "queries"))):
        return data
    if (path := _named(root, name)) is None:
        raise UsageError(f"{root} has qrels but no {name}. BEIR's layout has corpus.jsonl, queries.jsonl and qrels/.")
    return dataclasses.replace(data, path=str(path))


def _columns(usual: Columns, required: tuple[str, ...], settings: Settings) -> tuple[Columns, Columns]:
    """A column that the user has named must be there. An empty name leaves an optional one out."""
    named = {role: str(name) for role in usual if (name := settings.get(f"{role}_column")) is not None}
    needed = {role: usual[role] for role in required} | {role: name for role, name in named.items() if name}
    return needed, {role: names for role, names in usual.items() if role not in needed | named}


def _with_ids(data: Dataset, names: tuple[str, ...], settings: Settings, tally: Tally, what: str) -> Iterator[Example]:
    usual = {"text": names, "id": ID_NAMES} | ({"title": ("title",)} if what == "documents" else {})
    required, optional = _columns(usual, ("text",), settings)
    examples = _examples(read_rows(data, required, optional, tally), tally, what)
    if (first := next(examples, None)) is None:
        raise UsageError(f"{data.path} holds no {what}: it has no row from line 1 on. Check the path.")
    yield first
    yield from examples


def _examples(rows: Iterable[Row], tally: Tally, what: str) -> Iterator[Example]:
    seen: set[str] = set()
    for number, row in enumerate(rows):
        id = _id(row.values["id"], row.place, "id") if "id" in row.columns else str(number)
        if id in seen:
            raise UsageError(f"{row.place} has the id {id!r}, and so has an earlier row. Give each its own.")
        seen.add(id)
        text, title = (text_in(row.values.get(role), row.place, role) for role in ("text", "title"))
        tally.add(f"{what} that are empty", not (text.strip() or title.strip()))
        yield Example(row.place, id, text, title=title.strip(), written=row.written.get("text"))


def _id(value: object, place: str, role: str) -> str:
    value = value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
    if not (text := text_in(value, place, role).strip()):
        raise UsageError(f"{place} has no {role}. Give it one, or take the row out.")
    return text


def _grade(value: object, place: str) -> float:
    text = str(value).strip().lower()
    if (grade := decimal_in({"true": "1", "false": "0"}.get(text, text))) is None:
        raise UsageError(f"{place} has the score {value!r:.40}. Give a number: above 0 if the document is relevant.")
    return grade


def _read_beir(data: Dataset, settings: Settings, tally: Tally) -> Collection:
    if (path := qrels_file(data.path, data.split)) is None:
        known = ", ".join(sorted(x.name for x in (_named(Path(data.path).expanduser(), "qrels") or Path()).glob("*")))
        raise UsageError(f"{data.path} has no qrels/{data.split}.tsv, only [{known}]. Set {option('split')}.")
    queries = {query.id: query for query in read_queries(data, settings, tally)}
    grades: dict[str, dict[str, float]] = {}
    places: dict[str, str] = {}
    for place, query, document, grade in _judgements(path, data.encoding, tally):
        if query not in queries:
            raise UsageError(f"{place} names the query {query!r}, which {_part(data, 'queries').path} lacks. Add it.")
        if grades.setdefault(query, {}).setdefault(document, grade) != grade:
            raise UsageError(f"{place} gives {document!r} another score than an earlier line does. Keep one.")
        places.setdefault(document, place)
    origin, before = _part(data, "corpus").path, tally.counts.copy()

    def documents() -> Iterator[Example]:
        unseen, tally.counts = dict(places), before.copy()  # it may be read several times
        for document in read_corpus(data, settings, tally):
            unseen.pop(document.id, None)
            yield document
        if unseen:
            id, place = next(iter(unseen.items()))
            first = f"{place} names the document {id!r}, which {origin} lacks."
            if len(unseen) == len(places):
                raise UsageError(f"{first} So it does all the others: check that the ids are the corpus's.")
            tally.say(f"{first} Such documents count as missed: {len(unseen):,}.")

    judged = [dataclasses.replace(queries[id], answer=own) for id, own in grades.items()]
    return Collection(documents, judged, origin, shares_ids=True)


def _judgements(path: Path, encoding: str | None, tally: Tally) -> Iterator[tuple[str, str, str, float]]:
    if table_kind(path) in (None, "delimited"):
        lines = ((n, line.strip()) for n, line in enumerate(read_lines(path, encoding), 1) if line.strip())
        top = list(itertools.islice(lines, 50))
        if top and _NO_HEADER.fullmatch(top[0][1]) and not any("score" in line.lower() for _, line in top):
            for number, line in itertools.chain(top, lines):
                if not (match := _NO_HEADER.fullmatch(line)):
                    raise UsageError(f"Line {number} of {path} is not a query's id, a document's and a score. Mend it.")
                yield f"Line {number} of {path}", match[1], match[2], _grade(match[3], f"Line {number} of {path}")
            return
    for row in read_rows(Dataset(str(path), encoding, format="table"), _QRELS_COLUMNS, {}, tally):
        query, document = (_id(row.values[role], row.place, role) for role in ("query id", "document id"))
        yield row.place, query, document, _grade(row.values["relevance score"], row.place)


def _read_table(data: Dataset, settings: Settings, tally: Tally) -> Collection:
    """Rows with the same text are the same query or document."""
    documents: dict[str, Example] = {}
    queries: dict[str, Example] = {}
    required, optional = _columns({**TABLE_COLUMNS, **_MORE_NEGATIVES}, ("query", "positive"), settings)
    for row in read_rows(data, required, optional, tally):
        text, positives = text_in(row.values["query"], row.place, "query").strip(), _texts(row, "positive")
        if not (text and positives):
            raise UsageError(f"{row.place} has no {'positive' if text else 'query'}. Give it one, or take the row out.")
        grades = queries.setdefault(text, Example(row.place, str(len(queries)), text, answer={})).answer
        grade = _grade(row.values["score"], row.place) if "score" in row.columns else 1.0
        negatives = (x for role in row.columns if role.startswith("negative") for x in _texts(row, role))
        for document, own in (*((x, grade) for x in positives), *((x, 0.0) for x in negatives)):
            id = documents.setdefault(document, Example(row.place, str(len(documents)), document)).id
            tally.add(
                "negatives that another cell has as relevant, which counts", (grades.get(id, own) > 0) != (own > 0)
            )
            grades[id] = max(own, grades.get(id, own))
    return Collection(lambda: iter(documents.values()), list(queries.values()), data.path)


def _texts(row: Row, role: str) -> list[str]:
    """A list holds several documents."""
    value = row.values[role]
    several = [] if is_missing(value) else value if isinstance(value, list | tuple) else [value]
    return [text for one in several if (text := text_in(one, row.place, role).strip())]
