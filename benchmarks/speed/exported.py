"""Times a folder's PyTorch file against transformers' Longformer, and a tagger's ONNX graph in float32 and int8.

DIR holds litbank/entities. Needs the benchmark extra.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import transformers
from flax import nnx

import longformer_jax as lf
from benchmarks.target import Findings, Target
from benchmarks.tools.process import in_own_process, peak_gigabytes
from longformer_jax.data.entities import find_entities

TAGGER, LENGTH = "dslim/bert-base-NER", 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--sections", nargs="+", choices=("torch", "onnx"), default=("torch", "onnx"))


def run(arguments: argparse.Namespace) -> Findings:
    with tempfile.TemporaryDirectory() as folder:
        yield from _torch(Path(folder)) if "torch" in arguments.sections else ()
        yield from _onnx(Path(folder), arguments.data) if "onnx" in arguments.sections else ()


def _torch(home: Path) -> Findings:
    """The same base-size weights, with the first token global."""
    import torch

    for name in ("none", "first"):
        config = lf.LongformerConfig(global_tokens=name, max_position_embeddings=4 * LENGTH + 2)
        lf.LongformerModel(config, rngs=nnx.Rngs(0)).save_pretrained(home / name)
    stock, ours = (transformers.AutoModel.from_pretrained(home / x, trust_remote_code=True) for x in ("none", "first"))
    ids, first = torch.randint(5, 50_000, (1, LENGTH)), (torch.arange(LENGTH) == 0)[None].long()
    with torch.inference_mode():
        calls = [lambda: stock(ids, global_attention_mask=first)[0], lambda: ours(ids)[0]]
        error, (theirs, own) = (calls[0]() - calls[1]()).abs().max().item(), _medians(calls, 3)
    yield f"PyTorch at {LENGTH:,} tokens: {own:.2f} s, and transformers' own {theirs:.2f} s"
    yield Target("difference from transformers", error, "at most", 1e-4)
    yield Target("speed-up over transformers", theirs / own, "at least", 2)
    short, long = (in_own_process(_cost_in_torch, home / "first", x) for x in (LENGTH, 4 * LENGTH))
    for what, before, after in zip(("time", "memory"), short, long, strict=True):
        yield Target(f"{what} at 4 times the length", after / before, "at most", 5)


def _cost_in_torch(folder: Path, length: int) -> tuple[float, float]:
    """Of two layers, beyond what a short text takes."""
    import torch

    model = transformers.AutoModel.from_pretrained(folder, trust_remote_code=True).requires_grad_(False)
    del model.encoder.layer[2:]
    model(torch.full((1, 9), 5))
    before = peak_gigabytes()
    return _medians([lambda: model(torch.full((1, length), 5))], 3)[0], peak_gigabytes() - before


def _onnx(home: Path, data: Path) -> Findings:
    import onnxruntime

    lf.convert(TAGGER, home / "tagger")
    for name, quantize in (("float32", None), ("int8", "int8")):
        yield lf.export(home / "tagger", home / name, quantize=quantize)
    sessions = [onnxruntime.InferenceSession(home / name / "model.onnx") for name in ("float32", "int8")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(home / "int8", trust_remote_code=False)
    model = lf.load_model(home / "tagger")
    files = sorted((data / "litbank" / "entities").iterdir())[:16]
    books = [" ".join(x.split("\t")[0] for x in file.read_text(encoding="utf-8").splitlines() if x) for file in files]
    texts = [tokenizer(" ".join(books[n : n + 2]), truncation=True, return_tensors="np") for n in range(0, 16, 2)]

    times, results, entities = np.zeros(2), list[Any](), [set[Any](), set[Any]()]
    for session in sessions * 2:  # it sizes its memory in the first calls
        session.run(None, dict(texts[0]))
    for number, text in enumerate(texts):
        words = text.word_ids()
        firsts = [n for n, word in enumerate(words) if word is not None and word != words[n - 1]]
        for side, session in enumerate(sessions):
            times[side] += _medians([functools.partial(_kept, results, session, dict(text))], 1)[0]
            tags = [model.config.id2label[x] for x in results[-1][0, firsts].argmax(axis=1)]  # type: ignore[attr-defined]
            entities[side] |= {(number, *entity) for entity in find_entities(tags)}
    with jax.default_matmul_precision("highest"):
        error = np.abs(results[0] - jax.jit(lambda own: own(**texts[0]).logits)(model)).max()
    count = sum(text["input_ids"].size for text in texts)
    yield f"{count:,} tokens with {len(entities[0])} entities: {times[0]:.1f} s in float32, {times[1]:.1f} s in int8"
    yield Target("difference from JAX in float32", float(error), "at most", 1e-4)
    yield Target("speed-up of int8", times[0] / times[1], "at least", 2)
    yield Target(
        "F1 of int8 against float32", 2 * len(entities[0] & entities[1]) / sum(map(len, entities)), "at least", 0.97
    )


def _kept(results: list[Any], session: Any, inputs: dict[str, np.ndarray]) -> None:
    results += session.run(None, inputs)


def _medians(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """The calls take turns."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return list(map(statistics.median, zip(*([seconds(call) for call in calls] for _ in range(rounds)), strict=True)))
