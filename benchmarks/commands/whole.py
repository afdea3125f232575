"""Each job from its program's start to its output, against the source over pieces."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.commands import peers
from benchmarks.commands.jobs import JOBS, Findings, prepare, read_lines


def _seconds(*command: object, **variables: str) -> float:
    start = time.perf_counter()
    ended = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return time.perf_counter() - start


def jax_matmul_rate(dtype: str = "float32") -> float:
    multiply = jax.jit(lambda x, weights: jnp.dot(x, weights, preferred_element_type="float32"))
    factors = jnp.ones((2048, 768), dtype), jnp.ones((768, 3072), dtype)
    return peers.matmul_rate(lambda: multiply(*factors).block_until_ready())


def matmuls(python: str) -> Findings:
    theirs = json.loads(subprocess.check_output([python, "-m", peers.__name__, "matmul"]))
    rates = {f"jax {jax.__version__}": jax_matmul_rate(), **theirs}
    yield f"A plain matmul, in GFLOP/s: {', '.join(f'{name} {rate:.0f}' for name, rate in rates.items())}", None


def against_peers(name: str, data: Path, work: Path, python: str, rounds: int) -> Findings:
    """The median of each time and of each ratio, over rounds in which the programs take turns."""
    job, (model, rows) = JOBS[name], prepare(name, data, work)
    peer, ours, theirs = (python, "-m", peers.__name__, name), work / "ours.jsonl", work / "theirs.jsonl"
    if not (exported := model.with_name(f"{model.name}-onnx")).exists():
        _seconds(*peer, "export", job.source, exported)
    command = (sys.executable, "-m", "longformer_jax", job.command, "--model", model, "--data", rows, "--output", ours)
    times: list[dict[str, float]] = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            own = {"first": _seconds(*command, LONGFORMER_JAX_CACHE=cache)}
            own["torch"] = _seconds(*peer, "torch", job.source, rows, theirs, HF_HUB_OFFLINE="1")
            own["later"] = _seconds(*command, LONGFORMER_JAX_CACHE=cache)
            times.append(own | {"onnx": _seconds(*peer, "onnx", exported, rows, work / "onnx.jsonl")})
    medians = {key: statistics.median(own[key] for own in times) for key in times[0]}
    line = (
        "{first:.1f} s the first time and {later:.1f} later; the source's library {torch:.1f}, ONNX Runtime {onnx:.1f}"
    )
    yield line.format(**medians), None
    for run, target in (("first", job.first_target), ("later", job.target)):
        ratios = sorted(own["torch"] / own[run] for own in times)
        ratio = statistics.median(ratios)
        line = f"{run} run: {ratio:.2f} times as fast as the source's library ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        yield (f"{line}, at least {target}", ratio >= target) if target else (line, None)
    if name == "tagging":
        found = [[(x["label"], x["start"], x["end"]) for x in own["entities"]] for own in read_lines(ours)]
        words = [
            _word_starts(row["text"], own["tokens"]) for row, own in zip(*map(read_lines, (rows, ours)), strict=True)
        ]
        yield f"whole entities agree at an F1 of {f1(found, read_lines(theirs)):.3f}", None
        by_word = f1(*(list(map(_tagged_words, words, own)) for own in (found, read_lines(theirs))))
        yield f"the words' types agree at an F1 of {by_word:.3f}, at least 0.92", by_word >= 0.92


def f1(first: list[Any], second: list[Any]) -> float:
    """Each has a list of findings for each row."""
    ours, theirs = ({(row, *x) for row, own in enumerate(rows) for x in own} for rows in (first, second))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def _word_starts(text: str, words: list[str]) -> list[int]:
    starts, end = [], 0
    for word in words:
        starts.append(text.index(word, end))
        end = starts[-1] + len(word)
    return starts


def _tagged_words(starts: list[int], entities: list[Any]) -> list[tuple[str, int]]:
    return [(label, at) for label, start, end in entities for at in starts if start <= at < end]
