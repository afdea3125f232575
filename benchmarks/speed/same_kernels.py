"""Compiles calls for an absent H100, here and at an earlier commit, and compares the kernels' machine code.

Needs git and the cross-compile extra.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.target import Findings, Target
from benchmarks.tools.process import in_own_process
from benchmarks.tools.sass import assembled, instructions

_ROOT = Path(__file__).parents[2]
CALLS = [(implementation, is_plain) for implementation in ("mosaic", "triton") for is_plain in (True, False)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("commit")


def run(arguments: argparse.Namespace) -> Findings:
    archive = subprocess.run(["git", "archive", arguments.commit, "longformer_jax"], cwd=_ROOT, capture_output=True)
    if archive.returncode:
        arguments.error(archive.stderr.decode().strip())
    with tempfile.TemporaryDirectory() as earlier, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(earlier, filter="data")
        before, now = (in_own_process(_kernels, str(root)) for root in (earlier, _ROOT))
    names = sorted(before.keys() | now.keys())
    for name in names:
        sizes = " and ".join(f"{len(own.get(name, ())):,}" for own in (before, now))
        yield f"{name}: {sizes} instructions, {'the same' if before.get(name) == now.get(name) else 'CHANGED'}"
    yield Target(
        "kernels that changed", sum(before.get(x) != now.get(x) for x in names) if names else None, "at most", 0
    )


def _kernels(root: str) -> dict[str, list[str]]:
    """Through the public op alone, of the package in that folder."""
    sys.path.insert(0, root)
    import jax

    import longformer_jax as lf
    from benchmarks.tools.cards import compile_for

    assert Path(lf.__file__).is_relative_to(root)
    shape: Any = jax.ShapeDtypeStruct
    tokens = {"attention_mask": shape((8, 4096), bool), "global_indices": shape((8, 1), "int32")}
    found = {}
    for implementation, is_plain in CALLS:
        options = {} if is_plain else {"dilation": 2, "dropout_rate": 0.1, "dropout_key": jax.random.key(0)}
        options |= {"window": 512, "implementation": implementation}

        def both_passes(x: jax.Array, tokens: Any, options: Any = options) -> Any:
            out, pull_back = jax.vjp(lambda q, k, v: lf.banded_attention(q, k, v, **tokens, **options), x, x, x)
            return out, pull_back(x)

        with tempfile.TemporaryDirectory() as folder:
            os.environ["MOSAIC_GPU_DUMP_TO"] = folder
            dump = {"xla_dump_to": folder, "xla_gpu_dump_llvmir": True, "xla_dump_emitter_re": "^(llvm|ptx)$"}
            arrays = shape((8, 4096, 12, 64), "bfloat16"), {} if is_plain else tokens
            compile_for("h100", both_passes, *arrays, options=dump if implementation == "triton" else None)
            for kernel in filter(None, map(assembled, Path(folder).glob("*.ptx"))):
                found[f"{implementation} {'plain' if is_plain else 'masked'} {kernel.name}"] = instructions(
                    kernel.listing
                )
    return found
