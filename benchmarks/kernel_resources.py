"""Compiles the kernels for cards that are not present, and reports their registers, shared memory and spills.

    python -m benchmarks.kernel_resources [--card NAME ...] [--candidates]

Needs the cross-compile extra. The exit status is 1 if a shipped Mosaic kernel spills.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.cards import CARDS, can_cross_compile, compile_for
from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands
from longformer_jax.attention.op import attend
from longformer_jax.attention.tiles import Tiling, Tilings

KERNEL_CARDS = ("a100", "l4", "h100", "b200")
TRITON_CANDIDATES = (
    Tiling(64, 64, 3),
    Tiling(64, 64, 2),
    Tiling(64, 32, 2),
    Tiling(64, 16, 2),
    Tiling(32, 32, 2),
    Tiling(32, 16, 2),
    Tiling(16, 16, 2),
)

_REGISTER_FILE = 65536
_RESERVED_SHARED_BYTES = 1024  # for each block


class Call(NamedTuple):
    """`features` is "plain", "masks" (padding, segments, a global token, dilation and dropout) or "bias" as well."""

    dtype: str
    head_dim: int
    features: str


class Resources(NamedTuple):
    kernel: str
    threads: int
    registers: int  # for each thread, at launch
    shared_bytes: int
    spilled_bytes: int
    assembly: str  # SASS
    remarks: str  # all that ptxas said

    def resident_blocks(self, card: str) -> int:
        by_registers = _REGISTER_FILE // (self.threads * -(-self.registers // 8) * 8)
        shared = CARDS[card].shared_memory + _RESERVED_SHARED_BYTES
        return min(by_registers, shared // (self.shared_bytes + _RESERVED_SHARED_BYTES))


def shipped_calls(implementation: str) -> list[Call]:
    mosaic = implementation == "mosaic"
    dtypes = ("bfloat16", "float16" if mosaic else "float32")
    features = ("plain", "masks") if mosaic else ("plain", "masks", "bias")
    return [Call(dtype, size, kind) for dtype in dtypes for size in (64, 128) for kind in features]


def measure(card: str, implementation: str, call: Call, tilings: Tilings | None = None) -> list[Resources]:
    """For each kernel of a forward and backward pass."""
    function, arguments = _both_passes(implementation, call, tilings)
    with _dump_folder() as folder:
        options = {"xla_dump_to": str(folder), "xla_gpu_dump_llvmir": True, "xla_dump_emitter_re": "^(llvm|ptx)$"}
        options["xla_backend_optimization_level"] = 3  # the default, which the tests lower
        compile_for(card, function, *arguments, options=options if implementation == "triton" else None)
        found = [resources for ptx in folder.glob("*.ptx") if (resources := _assemble(ptx))]
    return sorted(found, key=lambda resources: ("forward" not in resources.kernel, resources.kernel))


@contextlib.contextmanager
def _dump_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        os.environ["MOSAIC_GPU_DUMP_TO"] = name
        try:
            yield Path(name)
        finally:
            del os.environ["MOSAIC_GPU_DUMP_TO"]


def _both_passes(implementation: str, call: Call, tilings: Tilings | None) -> tuple[Callable[..., Any], list[Any]]:
    batch, length, heads = 8, 4096, 12
    plain = call.features == "plain"
    band = Band.parse(512, 1 if plain else 2, not plain, heads)
    tokens = {
        "attention_mask": jax.ShapeDtypeStruct((batch, length), bool),
        "segment_ids": jax.ShapeDtypeStruct((batch, length), jnp.int32),
        "global_indices": jax.ShapeDtypeStruct((batch, 1), jnp.int32),
        "dropout_seeds": jax.ShapeDtypeStruct((batch, heads, 2), jnp.uint32),
    }
    options: dict[str, Any] = {"scale": call.head_dim**-0.5, "dropout_rate": 0.0 if plain else 0.1, "tilings": tilings}

    def run(operands: Operands, d_out: jax.Array, tokens: dict[str, Any]) -> Any:
        def op(operands: Operands) -> jax.Array:
            return attend(operands, band, **tokens, **options, global_rows=False, implementation=implementation)

        out, pullback = jax.vjp(op, operands)
        return out, pullback(d_out)

    matrix: Any = jax.ShapeDtypeStruct((batch, length, heads, call.head_dim), call.dtype)
    bias: Any = (
        jax.ShapeDtypeStruct((batch, heads, length, band.slots), call.dtype) if call.features == "bias" else None
    )
    return run, [Operands(matrix, matrix, matrix, bias), matrix, {} if plain else tokens]


def _assemble(ptx: Path) -> Resources | None:
    source = ptx.read_text()
    entry = re.search(r"\.entry (banded_attention_(\w+?))(_mosaic_gpu_kernel)?\(", source)
    if entry is None:
        return None
    binary = ptx.with_suffix(".cubin")
    remarks = _cuda_tool("ptxas", "--verbose", "--gpu-name", _find(r"\.target (\w+)", source), ptx, "-o", binary)
    if entry[3]:
        shared = _find(r"smem_scratch_bytes=(\d+)", next(ptx.parent.glob(f"{entry[1]}_*.resources.txt")).read_text())
    else:
        thunks = next(ptx.parent.glob("*.thunk_sequence.txt")).read_text()
        shared = _find(rf"kernel={entry[1]},.*shmem_bytes=(\d+)", thunks)
    return Resources(
        kernel=entry[2],
        threads=int(_find(r"\.(?:req|max)ntid (\d+)", source)),
        registers=int(_find(r"Used (\d+) registers", remarks)),
        shared_bytes=int(shared),
        spilled_bytes=int(_find(r"(\d+) bytes spill stores", remarks)),
        assembly=_cuda_tool("nvdisasm", binary) if entry[3] else "",
        remarks=remarks,
    )


def _cuda_tool(name: str, *arguments: str | Path) -> str:
    wheels: Any = importlib.util.find_spec("nvidia")
    tool = next(path for root in wheels.submodule_search_locations for path in Path(root).glob(f"*/bin/{name}"))
    return subprocess.run(
        [tool, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout


def _find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"The compiler's output has changed: it has no {pattern!r}.")
    return match[1]


def _plan(cards: list[str], candidates: bool) -> Iterator[tuple[str, str, Call, Tiling | None]]:
    if "h100" in cards and not candidates:
        yield from (("h100", "mosaic", call, None) for call in shipped_calls("mosaic"))
    for card in cards:
        for call in shipped_calls("triton"):
            yield from ((card, "triton", call, tiling) for tiling in (TRITON_CANDIDATES if candidates else [None]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--card", nargs="+", choices=KERNEL_CARDS, default=KERNEL_CARDS)
    parser.add_argument("--candidates", action="store_true", help="try other tiles for the Triton kernels")
    arguments = parser.parse_args()
    if not can_cross_compile():
        parser.error("this needs Python 3.12 and the cross-compile extra: pip install '.[cross-compile]'")
    jax.config.update("jax_platforms", "cpu")

    print("Each kernel: registers per thread / KB of shared memory / bytes spilled / blocks per multiprocessor")
    mosaic_spills = False
    for card, implementation, call, tiling in _plan(arguments.card, arguments.candidates):
        label = f"{card:5}{implementation:7}{call.dtype:9}{call.head_dim:<4}{call.features:6}{tiling or ''}"
        try:
            kernels = measure(card, implementation, call, Tilings(tiling, tiling, tiling) if tiling else None)
        except jax.errors.JaxRuntimeError as error:
            if tiling is None or "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print(label, "does not fit", flush=True)
            continue
        figures = (
            f"{k.kernel.removeprefix('backward_')} "
            f"{k.registers}/{k.shared_bytes / 1024:.0f}/{k.spilled_bytes}/{k.resident_blocks(card)}"
            for k in kernels
        )
        print(label, *figures, sep="  ", flush=True)
        mosaic_spills |= implementation == "mosaic" and any(kernel.spilled_bytes for kernel in kernels)
    return int(mosaic_spills)


if __name__ == "__main__":
    sys.exit(main())
