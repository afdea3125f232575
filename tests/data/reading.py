"""Writes a file, and reads it as a task would."""

import io
import json
import zipfile

from longformer_jax.data.examples import Tally
from longformer_jax.data.readers.locations import Dataset


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = contents if isinstance(contents, str | bytes) else json.dumps(contents)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def examples(kind, path, answers=False, settings=None, **options):
    return list(kind.read(Dataset(str(path), **options), kind.SETTINGS().updated(settings or {}), Tally(), answers))


CORPUS = [{"_id": 1, "title": "Rome", "text": "is old"}, {"_id": "b", "title": "", "text": "Oslo is cold"}]
QUERIES = [{"_id": "q1", "text": "old?"}, {"_id": "q2", "text": "cold?"}, {"_id": "q3", "text": "unjudged"}]
QRELS = "query-id\tcorpus-id\tscore\nq1\t1\t2\nq1\tb\t0\nq2\tb\t1\n"


def write_beir(folder, corpus=CORPUS, queries=QUERIES, qrels=QRELS, name="train.tsv"):
    (folder / "qrels").mkdir(parents=True, exist_ok=True)
    for part, rows in (("corpus", corpus), ("queries", queries)):
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "qrels" / name).write_bytes(qrels.encode())
    return folder


CONTENTS = b"\xef\xbb\xbfBOM, CRLF\r\n" + bytes(range(256)) * 9


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return buffer.getvalue()
