"""Times a base-size attention layer with two levels against a plain window of the same reach.

Each figure is for the forward and backward pass, with the projections.
"""

import argparse
import statistics
import time
from typing import Any

import jax
from flax import nnx

import longformer_jax as lf
from benchmarks.target import Findings, Target

SHORT, LONG = 4096, 16384
TWO_LEVELS = {"attention_window": 256, "pooling_layers": (0,)}
CASES: dict[tuple[str, int], dict[str, Any]] = {
    ("two levels, window 1,024", SHORT): TWO_LEVELS,
    ("two levels, window 1,024", LONG): TWO_LEVELS,
    ("plain window 256", SHORT): {"attention_window": 256},
    ("plain window 1,024", SHORT): {"attention_window": 1024},
    ("two levels, window 4,096, stride 16", LONG): TWO_LEVELS
    | {"pooling_window": 4096, "pooling_stride": 16, "pooling_kernel": 17},
    ("plain window 4,096", LONG): {"attention_window": 4096},
}


def measure(fields: dict[str, Any], length: int, repeats: int) -> tuple[float, float]:
    """Seconds, and megabytes of scratch memory."""
    layer = lf.LongformerSelfAttention(lf.LongformerConfig(**fields), rngs=nnx.Rngs(0))
    hidden = jax.random.normal(jax.random.key(0), (1, length, 768))
    both_passes = jax.jit(jax.grad(lambda layer, hidden: (layer(hidden) ** 2).sum(), argnums=(0, 1)))
    compiled, times = both_passes.lower(layer, hidden).compile(), []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(compiled(layer, hidden))
        times.append(time.perf_counter() - start)
    usage = compiled.memory_analysis()
    assert usage is not None
    return statistics.median(times), usage.temp_size_in_bytes / 1e6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=3)


def run(arguments: argparse.Namespace) -> Findings:
    repeats, figures = arguments.repeats, []
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for (name, length), fields in CASES.items():
        figures.append(measure(fields, length, repeats))
        print(f"{name}, length {length:,}: {figures[-1][0]:.2f} s, {figures[-1][1]:,.0f} MB", flush=True)
    for name, short, long in zip(("time", "memory"), *figures[:2], strict=True):
        yield Target(f"growth of {name}", long / short, "at most", 1.2 * LONG / SHORT)
