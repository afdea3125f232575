"""Times the set-up of the back end for TPUs against the length, beside that of JAX's own splash mask. Needs no TPU."""

import argparse
import functools
import time
from collections.abc import Callable

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import longformer_jax as lf
from benchmarks.target import Findings, Target
from benchmarks.tools.cards import lowered_for_a_tpu

LENGTHS = (4096, 32_768, 262_144)
HEADS, WINDOW = 12, 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> Findings:
    _ours(LENGTHS[0] // 2)  # imports the kernels
    seconds = {length: _seconds(functools.partial(_ours, length)) for length in LENGTHS}
    for length, own in seconds.items():
        peer = f", JAX's mask alone {_seconds(functools.partial(_theirs, length)):.2f} s" if length < 10**5 else ""
        yield f"{length:9,} tokens: tracing and lowering both passes {own:.2f} s{peer}"
    for length in LENGTHS[1:]:
        times = length // LENGTHS[0]
        yield Target(f"time at {times} times the length", seconds[length] / seconds[LENGTHS[0]], "at most", times)


def _ours(length: int) -> None:
    def loss(x: jax.Array) -> jax.Array:
        return lf.banded_attention(x, x, x, window=WINDOW, implementation="splash").astype("float32").sum()

    lowered_for_a_tpu(jax.grad(loss), jax.ShapeDtypeStruct((1, length, HEADS, 64), "bfloat16"))


def _theirs(length: int) -> None:
    mask = splash.LocalMask((length, length), (WINDOW // 2, WINDOW // 2), 0)
    splash.make_splash_mha(splash.MultiHeadMask([mask] * HEADS), head_shards=1, q_seq_shards=1)


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
