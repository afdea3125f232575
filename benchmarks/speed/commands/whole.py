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

from benchmarks.speed.commands import peers
from benchmarks.speed.commands.jobs import JOBS, prepare, read_lines
from benchmarks.target import Findings, Target
from benchmarks.tools.words import word_starts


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
    yield f"A plain matmul, in GFLOP/s: {', '.join(f'{name} {rate:.0f}' for name, rate in rates.items())}"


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
    yield line.format(**medians)
    for run, target in (("first", job.first_target), ("later", job.target)):
        ratios = sorted(own["torch"] / own[run] for own in times)
        ratio = statistics.median(ratios)
        line = f"{run} run's speed-up over the source's library ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        yield Target(line, ratio, "at least", target) if target else f"{line}: {ratio:.2f}"
    if name == "tagging":
        found = [[(x["label"], x["start"], x["end"]) for x in own["entities"]] for own in read_lines(ours)]
        words = [
            word_starts(row["text"], own["tokens"]) for row, own in zip(*map(read_lines, (rows, ours)), strict=True)
        ]
        yield f"whole entities agree at an F1 of {f1(found, read_lines(theirs)):.3f}"
        by_word = f1(*(list(map(_tagged_words, words, own)) for own in (found, read_lines(theirs))))
        yield Target("F1 of the words' types", by_word, "at least", 0.92)


def f1(first: list[Any], second: list[Any]) -> float:
    """Each has a list of findings for each row."""
    ours, theirs = ({(row, *x) for row, own in enumerate(rows) for x in own} for rows in (first, second))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def _tagged_words(starts: list[int], entities: list[Any]) -> list[tuple[str, int]]:
    return [(label, at) for label, start, end in entities for at in starts if start <= at < end]
