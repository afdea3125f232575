"""The jobs: their models and their inputs, from Hyperpartisan's articles."""

import json
import re
import runpy
from pathlib import Path
from typing import Any, NamedTuple

import longformer_jax as lf

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Job(NamedTuple):
    command: str
    source: str
    target: float  # times as fast as the source's own library
    first_target: float | None = None


JOBS = {
    "tagging": Job("predict", "dslim/bert-base-NER", 2, 1.5),
    "documents": Job("embed", _EMBEDDER, 2),
    "reranking": Job("predict", "cross-encoder/ms-marco-MiniLM-L6-v2", 1.5),
    "sentences": Job("embed", _EMBEDDER, 2),
}


def read_lines(path: Path) -> list[Any]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def articles(data: Path, work: Path) -> Path:
    """A folder with train.jsonl, validation.jsonl and test.jsonl."""
    if not (folder := work / "hyperpartisan").exists():
        example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "hyperpartisan.py"))
        example["write_parts"](*sorted((data / "hyperpartisan").glob("*.xml*")), folder)
    return folder


def prepare(name: str, data: Path, work: Path) -> tuple[Path, Path]:
    """The job's converted model, and its input."""
    job, parts = JOBS[name], ("test", "validation", "train")
    texts = [row["text"] for part in parts for row in read_lines(articles(data, work) / f"{part}.jsonl")]
    sentences = [own for text in texts for own in re.split(r"(?<=[.!?])\s+", text) if len(own) > 20]
    rows = {
        "tagging": [{"text": text} for text in texts[:40]],
        "documents": [{"text": text} for text in texts[:300]],
        # Ten titles, each against twenty articles.
        "reranking": [{"text": texts[n // 20 * 20].split("\n")[0], "text_pair": texts[n]} for n in range(200)],
        "sentences": [{"text": text} for text in sentences[:5000]],
    }[name]
    (path := work / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    if not (model := work / job.source.replace("/", "--")).exists():
        lf.convert(job.source, model)
    return model, path
