"""Compiles the kernels for cards that are not present, and reports their registers, shared memory and spills.

Needs the cross-compile extra.
"""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.target import Findings, Target
from benchmarks.tools.cards import CARDS, can_cross_compile, compile_for
from benchmarks.tools.sass import assembled, find, tile_instructions
from longformer_jax import scores
from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands, Relative, Settings, TokenArrays, describe_tokens
from longformer_jax.attention.op import attend, attend_rows_in_kernel
from longformer_jax.attention.score_mod.tracing import prepare
from longformer_jax.attention.tiles import Tiling, Tilings
from longformer_jax.devices.sharding import SequenceShard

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

_MASKS = ("padding", "segments", "global", "dilation", "causal", "dropout")
FEATURES = {
    "plain": (),
    "padding": ("padding",),
    "dropout": ("dropout",),
    "global": ("global",),
    "encoder": ("padding", "global", "dropout"),
    "projected": ("padding", "global", "dropout", "projected"),
    "masks": _MASKS,
    "bias": (*_MASKS, "bias"),
    "soft-cap": ("soft-cap",),
    "alibi": ("alibi",),
    "soft-cap-masks": ("padding", "segments", "global", "soft-cap", "lse"),
    "alibi-masks": ("padding", "segments", "causal", "alibi"),
    "scores-masks": (*_MASKS, "soft-cap", "alibi", "lse"),
    "relative": ("causal", "relative"),
    "relative-masks": ("padding", "dilation", "causal", "dropout", "relative"),
}
SCORE_MODS = {"soft-cap": scores.soft_cap(30), "alibi": scores.alibi(12)}
MOST_SPILLED_BYTES = 64  # the fastest Mosaic plans that were timed spill 8 to 32, and those over 300 were slow

_REGISTER_FILE = 65536
_RESERVED_SHARED_BYTES = 1024  # for each block


class Call(NamedTuple):
    dtype: str
    head_dim: int
    features: str  # a key of FEATURES


class Resources(NamedTuple):
    kernel: str
    threads: int
    registers: int  # for each thread, at launch
    shared_bytes: int
    spilled_bytes: int
    assembly: str  # SASS
    remarks: str  # all that ptxas said

    def tile_instructions(self) -> int | None:
        """Of a Mosaic kernel, for one tile inside the band that needs no mask: the shortest way round its loop."""
        return tile_instructions(self.assembly)

    def resident_blocks(self, card: str) -> int:
        by_registers = _REGISTER_FILE // (self.threads * -(-self.registers // 8) * 8)
        shared = CARDS[card].shared_memory + _RESERVED_SHARED_BYTES
        return min(by_registers, shared // (self.shared_bytes + _RESERVED_SHARED_BYTES))


def shipped_calls(implementation: str) -> list[Call]:
    mosaic = implementation == "mosaic"
    dtypes = ("bfloat16", "float16" if mosaic else "float32")
    features = ("plain", "masks") if mosaic else ("plain", "masks", "bias")
    calls = [Call(dtype, size, kind) for dtype in dtypes for size in (64, 128) for kind in features]
    others = ("padding", "dropout", "global", "encoder", "projected", "relative", "relative-masks") if mosaic else ()
    return calls + [
        Call("bfloat16", 64, kind) for kind in (*others, *SCORE_MODS, *(f"{x}-masks" for x in (*SCORE_MODS, "scores")))
    ]


def measure(card: str, implementation: str, call: Call, tilings: Tilings | None = None) -> list[Resources]:
    """For each kernel of a forward and backward pass."""
    function, arguments = both_passes(implementation, call, tilings)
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


def both_passes(
    implementation: str, call: Call, tilings: Tilings | None = None
) -> tuple[Callable[..., Any], list[Any]]:
    batch, length, heads = 8, 4096, 12
    features = FEATURES[call.features]
    band = Band.parse(512, 2 if "dilation" in features else 1, "causal" in features, heads)
    shape: Any = jax.ShapeDtypeStruct
    arrays = {
        "padding": {"attention_mask": shape((batch, length), bool)},
        "segments": {"segment_ids": shape((batch, length), jnp.int32)},
        "global": {"global_indices": shape((batch, 1), jnp.int32)},
        "dropout": {"dropout_seeds": shape((batch, heads, 2), jnp.uint32)},
    }
    options: dict[str, Any] = {"scale": call.head_dim**-0.5, "dropout_rate": 0.1 if "dropout" in features else 0.0}

    def run(operands: Operands, d_out: jax.Array, tokens: dict[str, Any]) -> Any:
        def op(operands: Operands) -> jax.Array:
            if "projected" in features:  # as in the models
                given = TokenArrays.named(tokens)
                described, (query, key, value) = describe_tokens(SequenceShard(length), batch, given), operands[:3]
                rows = attend_rows_in_kernel(
                    Settings(band, **options), query[:, :1], key, value, described, implementation
                )
                operands = operands._replace(global_out=rows)
            own = [SCORE_MODS[name] for name in features if name in SCORE_MODS]
            scoring = prepare(scores.chain(*own), batch, heads, *[jnp.arange(length)[None]] * 2) if own else None
            others: Any = {
                "scoring": scoring,
                "sinks": jnp.zeros(heads) if "lse" in features else None,
                "tilings": tilings,
            }
            return attend(operands, band, **tokens, **options, **others, implementation=implementation)

        out, pullback = jax.vjp(op, operands)
        return out, pullback(d_out)

    matrix = shape((batch, length, heads, call.head_dim), call.dtype)
    bias = shape((batch, heads, length, band.slots), call.dtype) if "bias" in features else None
    relative = Relative(shape((heads, band.slots, call.head_dim), call.dtype), shape((heads, call.head_dim), "float32"))
    tokens = {name: x for feature in features for name, x in arrays.get(feature, {}).items()}
    return run, [Operands(matrix, matrix, matrix, bias, relative if "relative" in features else None), matrix, tokens]


def _assemble(ptx: Path) -> Resources | None:
    if (kernel := assembled(ptx)) is None:
        return None
    name = f"banded_attention_{kernel.name}"
    if kernel.is_mosaic:
        shared = find(r"smem_scratch_bytes=(\d+)", next(ptx.parent.glob(f"{name}_[0-9]*.resources.txt")).read_text())
    else:
        shared = find(rf"kernel={name},.*shmem_bytes=(\d+)", next(ptx.parent.glob("*.thunk_sequence.txt")).read_text())
    return Resources(
        kernel=kernel.name,
        threads=int(find(r"\.(?:req|max)ntid (\d+)", ptx.read_text())),
        registers=int(find(r"Used (\d+) registers", kernel.remarks)),
        shared_bytes=int(shared),
        spilled_bytes=int(find(r"(\d+) bytes spill stores", kernel.remarks)),
        assembly=kernel.listing if kernel.is_mosaic else "",
        remarks=kernel.remarks,
    )


def _plan(cards: list[str], candidates: bool) -> Iterator[tuple[str, str, Call, Tiling | None]]:
    if "h100" in cards and not candidates:
        yield from (("h100", "mosaic", call, None) for call in shipped_calls("mosaic"))
    for card in cards:
        for call in shipped_calls("triton"):
            yield from ((card, "triton", call, tiling) for tiling in (TRITON_CANDIDATES if candidates else [None]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--card", nargs="+", choices=KERNEL_CARDS, default=KERNEL_CARDS)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=FEATURES)
    parser.add_argument("--candidates", action="store_true", help="try other tiles for the Triton kernels")


def run(arguments: argparse.Namespace) -> Findings:
    if not can_cross_compile():
        arguments.error("this needs Python 3.12 and the cross-compile extra: pip install '.[cross-compile]'")
    jax.config.update("jax_platforms", "cpu")

    print("Each kernel: registers per thread / KB of shared memory / bytes spilled / blocks per multiprocessor")
    print("and for Mosaic / instructions for one inner tile")
    spills = []
    for card, implementation, call, tiling in _plan(arguments.card, arguments.candidates):
        if call.features not in arguments.features:
            continue
        label = f"{card:5}{implementation:7}{call.dtype:9}{call.head_dim:<4}{call.features:15}{tiling or ''}"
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
            + (f"/{k.tile_instructions()}" if k.assembly else "")
            for k in kernels
        )
        print(label, *figures, sep="  ", flush=True)
        spills += [k.spilled_bytes for k in kernels if implementation == "mosaic"]
    if spills:
        yield Target("the most bytes that a Mosaic kernel spills", max(spills), "at most", MOST_SPILLED_BYTES)
