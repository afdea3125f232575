"""Where a job's time goes once it has started: the model, padding, the dtype and the host."""

import gzip
import json
import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import longformer_jax as lf
from benchmarks.speed.commands.jobs import JOBS, prepare, read_lines
from benchmarks.speed.commands.whole import f1, jax_matmul_rate
from benchmarks.target import Findings, Target
from longformer_jax.cli.output import write_records
from longformer_jax.data.answers import score_answer
from longformer_jax.data.examples import Tally
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.inference.trained import TrainedModel

_ANSWERER, _QUESTIONS = "distilbert/distilbert-base-cased-distilled-squad", 40
_CORES = 8


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def after_start_up(data: Path, work: Path, rounds: int) -> Findings:
    """The forward pass is a direct call of the same model on full rows, with its weights as a pipeline holds them."""
    folder, path = prepare("tagging", data, work)
    texts, model = [row["text"] for row in read_lines(path)], TrainedModel(str(folder)).model("token_classification")
    pipelines = {dtype: lf.Pipeline(folder, dtype=dtype) for dtype in ("float32", "bfloat16")}
    found = [
        [[(x["label"], x["start"], x["end"]) for x in own["entities"]] for own in pipeline.predict(texts)]
        for pipeline in pipelines.values()
    ]
    yield f"entities in bfloat16 agree with float32's at an F1 of {f1(*found):.3f}"
    ids = np.concatenate(pipelines["float32"]._job("predict").trained.tokenizer(texts, verbose=False)["input_ids"])
    rows = np.where(ids > 103, ids, 1000)[: len(ids) // 4096 * 4096].reshape(-1, 1, 4096)  # without special tokens
    forward = jax.jit(lambda model, row: model(row).logits)
    forward(model, rows[0]).block_until_ready()
    times = []
    for _ in range(rounds):
        plain = _seconds(lambda: [forward(model, row) for row in rows]) * len(ids) / rows.size
        times.append((plain, *(_seconds(lambda own=own: own.predict(texts)) for own in pipelines.values())))  # type: ignore[misc]
    medians = np.median(times, axis=0)
    yield "{:,} tokens: {:.1f} s for the forward pass, {:.1f} in float32, {:.1f} in bfloat16".format(len(ids), *medians)
    share, gain = (statistics.median(own[1] / own[n] for own in times) for n in (0, 2))
    yield Target("time over the forward pass's", share, "at most", 1.2)
    rate = statistics.median(jax_matmul_rate("bfloat16") / jax_matmul_rate() for _ in range(3))
    yield f"bfloat16 is {gain:.2f} times as fast, and its matmul {rate:.2f}"
    if rate >= 1.8:
        yield Target("speed-up of bfloat16", gain, "at least", 1.5)


def host(data: Path, work: Path) -> Findings:
    """From the file to the output, with the model's results played back from a first pass."""
    for name, job in JOBS.items():
        folder, path = prepare(name, data, work)
        trained = TrainedModel(str(folder))
        yield from _host(name, trained.predicting({}) if job.command == "predict" else trained.embedding({}), path)


def _host(name: str, job: Any, path: Path) -> Findings:
    run, results, masks = job.runner._run, {}, []

    def played_back(program: Any, weights: Any, inputs: dict[str, Any]) -> Any:
        if (key := inputs["input_ids"].tobytes()) not in results:
            results[key] = run(program, weights, inputs)
            masks.append(inputs["attention_mask"])
        return results[key]

    def clocks() -> np.ndarray:
        """The time of all threads, and of the one that runs Python."""
        job.predictor.layout.encoder.words.clear()
        start = np.array([time.process_time(), time.thread_time()])
        records = ({"id": x.id, **fields} for x, fields in job.on_data(Dataset(str(path)), None))
        write_records(records, path.with_name("ours.jsonl"))
        return np.array([time.process_time(), time.thread_time()]) - start

    job.runner._run = played_back
    logging.getLogger("longformer_jax").setLevel(logging.ERROR)  # each pass would say what it cuts
    clocks()
    shapes, computed = len(job.runner.shapes), sum(mask.size for mask in masks)
    pieces = (
        x
        for own in job.predictor.read(Dataset(str(path)), job.predictor.settings, Tally(), False)
        for x in job.predictor.pieces(own, 4096)
    )
    tokens = sum(map(job.predictor.layout.length, pieces))
    yield Target(f"{name}: share of real tokens", tokens / computed, "at least", 0.9)
    yield Target(f"{name}: programs", shapes, "at most", 3)
    everywhere, in_python = np.median([clocks() for _ in range(7)], axis=0)
    rate = _CORES * tokens / everywhere / 1e6
    yield Target(f"{name}: million tokens a second on {_CORES} cores, by the rate per core", rate, "at least", 2)
    yield f"{name}: the one thread that runs Python would hold that to {tokens / in_python / 1e6:.1f} million"


def dtypes(data: Path, work: Path) -> Findings:
    """What bfloat16 changes in an embedder's and an answerer's results. `after_start_up` has the tagger's."""
    folder, path = prepare("documents", data, work)
    texts = [row["text"] for row in read_lines(path)][:100]
    titles = [text.split("\n")[0] for text in texts]
    exact, rounded = (lf.embed(folder, [*texts, *titles], dtype=dtype) for dtype in ("float32", "bfloat16"))
    best = [(x[len(texts) :] @ x[: len(texts)].T).argmax(axis=1) for x in (exact, rounded)]
    yield f"embedder: a least cosine of {(exact * rounded).sum(axis=1).min():.5f} between the two dtypes' vectors"
    yield f"embedder: the same best article for {np.sum(best[0] == best[1])} of {len(titles)} titles"

    with gzip.open(next((data / "covid_qa").glob("*.json.gz")), "rt", encoding="utf-8") as file:
        papers = [x for own in json.load(file)["data"] for x in own["paragraphs"] if len(x["context"]) < 16_000]
    asked = [(own, paper["context"]) for paper in papers for own in paper["qas"]]
    asked = [asked[number] for number in np.random.default_rng(0).permutation(len(asked))[:_QUESTIONS]]
    questions = [{"question": own["question"], "context": context} for own, context in asked]
    answers = [
        [x["answer"] for x in lf.predict(_ANSWERER, questions, dtype=dtype)] for dtype in ("float32", "bfloat16")
    ]
    truths = [(own["answers"][0]["text"],) for own, _ in asked]
    scores = (np.mean([score_answer(*pair)[1] for pair in zip(own, truths, strict=True)]) for own in answers)
    same = sum(map(str.__eq__, *answers))
    yield "answerer: the same answer to {} of {} questions; F1 {:.3f} and {:.3f}".format(same, len(asked), *scores)
