"""Times the op on the CPU against transformers and FlexAttention, and checks the speed and memory targets.

    python -m benchmarks.attention_cpu [--rounds N] [--output FILE]

Needs the compare extra, and a C++ compiler for FlexAttention. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

import longformer_jax as lf

LENGTH, HEADS, HEAD_DIM, WINDOW = 4096, 12, 64, 512
MATMUL_SIZE = 2048


class Contender(NamedTuple):
    run: Callable[[], list[Any]]  # gives the output, then any gradients, as [1, length, heads, head_dim]
    scratch_bytes: int = 0
    total_bytes: int = 0


def inputs(length: int) -> np.ndarray:
    """Query, key, value and the output's cotangent."""
    return np.random.default_rng(0).standard_normal((4, 1, length, HEADS, HEAD_DIM), np.float32)


def ours(backward: bool, length: int = LENGTH, window: int = WINDOW) -> Contender:
    def attend(*projections: jax.Array) -> jax.Array:
        return lf.banded_attention(*projections, window=window)

    def run(query: jax.Array, key: jax.Array, value: jax.Array, d_out: jax.Array) -> list[jax.Array]:
        if not backward:
            return [attend(query, key, value)]
        out, pullback = jax.vjp(attend, query, key, value)
        return [out, *pullback(d_out)]

    arrays = jax.device_put(list(inputs(length)))
    compiled = jax.jit(run).lower(*arrays).compile()
    memory: Any = compiled.memory_analysis()
    total = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Contender(lambda: jax.block_until_ready(compiled(*arrays)), memory.temp_size_in_bytes, total)


class Given(torch.nn.Module):
    """Stands in for a projection."""

    def __init__(self, tensor: torch.Tensor, copy: bool) -> None:
        super().__init__()
        self.tensor, self.copy = tensor, copy

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return (self.tensor.clone() if self.copy else self.tensor).view(LENGTH, 1, -1)


def huggingface(backward: bool) -> Contender:
    *projections, d_out = (torch.tensor(x, requires_grad=backward) for x in inputs(LENGTH))
    sizes: Any = {"hidden_size": HEADS * HEAD_DIM, "num_attention_heads": HEADS, "attention_window": [WINDOW]}
    layer: Any = LongformerSelfAttention(transformers.LongformerConfig(**sizes), layer_id=0).eval()
    # The layer scales its query in place, so that one is copied.
    layer.query, layer.key, layer.value = (Given(x, copy=x is projections[0]) for x in projections)
    hidden, mask = torch.zeros(1, LENGTH, HEADS * HEAD_DIM), torch.zeros(1, LENGTH)

    def run() -> list[torch.Tensor]:
        with torch.set_grad_enabled(backward):
            out = layer(hidden, mask, mask < 0, mask > 0, False)[0].view(d_out.shape)
        return [out.detach(), *(torch.autograd.grad(out, projections, d_out.detach()) if backward else ())]

    return Contender(run)


def flex() -> Contender:
    """Given heads first, as it wants. It has no backward pass on the CPU."""
    projections = [torch.tensor(x).transpose(1, 2).contiguous() for x in inputs(LENGTH)[:3]]
    mask = create_block_mask(lambda b, h, i, j: (i - j).abs() <= WINDOW // 2, None, None, LENGTH, LENGTH, device="cpu")
    compiled: Any = torch.compile(flex_attention)
    return Contender(torch.no_grad()(lambda: [compiled(*projections, block_mask=mask).transpose(1, 2)]))


def matmuls() -> dict[str, Contender]:
    ours, theirs = jax.numpy.ones((MATMUL_SIZE, MATMUL_SIZE)), torch.ones(MATMUL_SIZE, MATMUL_SIZE)
    return {
        "matmul in JAX": Contender(lambda: [(ours @ ours).block_until_ready()]),
        "matmul in torch": Contender(lambda: [theirs @ theirs]),
    }


def median_milliseconds(contenders: dict[str, Contender], rounds: int) -> dict[str, float]:
    """Takes turns, so that a slow spell of the machine falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(0.1)  # lets the other library's threads stop spinning
            deadline = time.perf_counter() + 0.5
            while (start := time.perf_counter()) < deadline:
                contender.run()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def targets(ms: dict[str, float], contenders: dict[str, Contender]) -> list[tuple[str, float, str, float]]:
    """(what, measured, "at least" or "at most", bound)"""
    rows = [
        ("speed-up over transformers, forward", ms["transformers forward"] / ms["forward"], "at least", 5.0),
        ("speed-up over transformers, both passes", ms["transformers both"] / ms["both"], "at least", 6.0),
        ("speed-up over FlexAttention, forward", ms["FlexAttention forward"] / ms["forward"], "at least", 1.0),
        ("scratch MB, both passes", contenders["both"].scratch_bytes / 1e6, "at most", 100.0),
    ]
    for name in ("forward", "both"):
        long = f"{name}, length 40,960"
        rows += [
            (f"time at 10x the length, {name}", ms[long] / ms[name], "at most", 12.0),
            (
                f"memory at 10x the length, {name}",
                contenders[long].total_bytes / contenders[name].total_bytes,
                "at most",
                12.0,
            ),
            (f"time at window 128 over 512, {name}", ms[f"{name}, window 128"] / ms[name], "at most", 1.0),
        ]
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--output", type=Path, help="also write the figures here as JSON")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    contenders = {"FlexAttention forward": flex(), **matmuls()}
    for name, backward in (("forward", False), ("both", True)):
        contenders[name] = ours(backward)
        contenders[f"transformers {name}"] = huggingface(backward)
        contenders[f"{name}, length 40,960"] = ours(backward, length=10 * LENGTH)
        contenders[f"{name}, window 128"] = ours(backward, window=128)
    for peer in ("FlexAttention forward", "transformers forward", "transformers both"):
        for theirs, own in zip(contenders[peer].run(), contenders[peer.split()[1]].run(), strict=True):
            np.testing.assert_allclose(own, theirs.numpy(), atol=1e-4, err_msg=f"We disagree with {peer}")

    ms = median_milliseconds(contenders, arguments.rounds)
    versions = {module.__name__: module.__version__ for module in (jax, torch, transformers)}
    print(f"{os.cpu_count()} cores, {versions}")
    for name, value in ms.items():
        rate = f"  {2 * MATMUL_SIZE**3 / value / 1e6:.0f} GFLOP/s" if name.startswith("matmul") else ""
        print(f"{name:44}{value:9.1f} ms{rate}")
    rows = targets(ms, contenders)
    met = [value >= bound if relation == "at least" else value <= bound for _, value, relation, bound in rows]
    for (name, value, relation, bound), is_met in zip(rows, met, strict=True):
        print(f"{name:44}{value:9.2f}    {relation} {bound:g}: {'met' if is_met else 'MISSED'}")
    if arguments.output:
        figures = {"versions": versions, "milliseconds": ms, "targets": {row[0]: row[1] for row in rows}}
        arguments.output.write_text(json.dumps(figures, indent=2))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
