"""Times ModernBERT-base on the CPU against transformers, and scores it before and after its full layers get a window.

`speed` needs the compare extra, and `linear` a text of at least 32,768 tokens.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.target import Findings, Target
from benchmarks.tools.process import in_own_process, peak_gigabytes

MODEL, LENGTH, LONGEST = "answerdotai/ModernBERT-base", 8192, 32768


def ours(ids: np.ndarray) -> Callable[[], np.ndarray]:
    import jax

    import longformer_jax as lf

    model = lf.ModernBertModel.from_pretrained(MODEL)
    encode = jax.jit(lambda model, ids: model(ids).last_hidden_state).lower(model, ids).compile()
    return lambda: np.asarray(encode(model, ids))


def theirs(ids: np.ndarray) -> Callable[[], np.ndarray]:
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(MODEL)
    return torch.no_grad()(lambda: model(torch.tensor(ids)).last_hidden_state.numpy())


def measure(library: Callable[[np.ndarray], Any]) -> tuple[float, float, np.ndarray]:
    run = library(np.random.default_rng(0).integers(5, 50_000, (1, LENGTH), np.int32))
    start, hidden = time.perf_counter(), run()
    return time.perf_counter() - start, peak_gigabytes(), hidden[0, ::64]


def speed() -> Findings:
    (seconds, peak, hidden), (their_seconds, their_peak, expected) = (
        in_own_process(measure, x) for x in (ours, theirs)
    )
    print(f"ours: {seconds:.1f} s, peak {peak:.2f} GB; transformers: {their_seconds:.1f} s, peak {their_peak:.2f} GB")
    print(f"hidden states differ by a median of {np.median(np.abs(hidden - expected)):.0e}")
    np.testing.assert_allclose(hidden, expected, atol=0.01 * np.abs(expected).max())
    yield Target("speed-up", their_seconds / seconds, "at least", 2)
    yield Target("share of the memory", peak / their_peak, "at most", 0.5)


def linear(data: str, window: int) -> None:
    """Every row masks the same tokens."""
    import longformer_jax as lf
    from longformer_jax.data.masking import MASK_RATE, Masker
    from longformer_jax.data.readers.documents import Corpus
    from longformer_jax.data.token_cache import tokenize
    from longformer_jax.tasks.mlm import score
    from longformer_jax.weights.folder import Source
    from longformer_jax.weights.tokenizer import open_tokenizer

    tokenizer = open_tokenizer(Source(MODEL))
    masker, ids = Masker(tokenizer, MASK_RATE, True), tokenize(Corpus(data), tokenizer).ids[: 4 * (LENGTH - 2)]
    for own in (window, None):
        run = functools.partial(
            score, lf.ModernBertForMaskedLM.from_pretrained(MODEL, attention_window=own), masker, ids
        )
        for length in (LENGTH, LONGEST):
            start, scores = time.perf_counter(), run(length)
            seconds, name = time.perf_counter() - start, f"window {own}" if own else "full attention"
            bits = f"{scores['bits_per_masked_token']:.3f} bits for {scores['masked_tokens']:,} masked tokens"
            print(f"{name} at {length:,}: {bits}, in {seconds:.0f} s with compiling", flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data")
    parser.add_argument("--sections", nargs="+", choices=("speed", "linear"), default=("speed", "linear"))
    parser.add_argument("--window", type=int, default=2048)


def run(arguments: argparse.Namespace) -> Findings:
    if "linear" in arguments.sections and arguments.data is None:
        arguments.error("the section linear needs --data")
    os.environ["JAX_PLATFORMS"] = "cpu"
    if "speed" in arguments.sections:
        yield from speed()
    if "linear" in arguments.sections:
        linear(arguments.data, arguments.window)
