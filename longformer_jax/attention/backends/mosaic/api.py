"""Every use of Mosaic GPU, whose interface still changes between releases of JAX.

A thread here is a warpgroup: 128 CUDA threads that hold a 64-row tile in their registers.
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu
from jax.experimental.pallas import mosaic_gpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, PyTree

from longformer_jax.attention.backends.mosaic.interpreter import interpreted

plgpu: Any = mosaic_gpu  # types are checked on the oldest JAX, whose interface differs
mgpu: Any = gpu
Fragments = gpu.FragmentedArray  # a tile as it lies in registers
Ref = Any  # Pallas has no public type for a kernel's references

ROWS = 64  # of one wgmma, and so of a warpgroup's tile
# The copy engine (TMA) sees an array as groups of this many rows, so lengths and offsets must be multiples of it.
ROW_GROUP = 8
_SWIZZLE_BYTES = 128

# The race detector takes copies that share a clock to be ordered, and with its default of 5 misses real races.
_COPY_CLOCKS = 251
_interpreting = contextvars.ContextVar("interpreting", default=False)  # while a kernel is traced


def matrix_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> object:
    """Shared memory in the layout that wgmma reads."""
    tile = (ROW_GROUP, _SWIZZLE_BYTES // jnp.dtype(dtype).itemsize)
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform(tile), plgpu.SwizzleTransform(_SWIZZLE_BYTES)))


def plain_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> object:
    return plgpu.SMEM(shape, dtype)


def barriers(count: int, *, arrivals: int) -> object:
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)


def arrive(barrier: Ref) -> None:
    plgpu.barrier_arrive(barrier)


def wait(barrier: Ref) -> None:
    plgpu.barrier_wait(barrier)


def start_load(source: Ref, buffer: Ref, barrier: Ref) -> None:
    """Arrives at `barrier` when done. What lies past the array's end reads as zeros."""
    plgpu.copy_gmem_to_smem(source, buffer, barrier)


def start_store(buffer: Ref, destination: Ref) -> None:
    """Rows of a matrix that lie past the array's end are dropped. A vector must lie inside its array."""
    plgpu.copy_smem_to_gmem(buffer, destination)


def wait_for_stores(*, buffers_only: bool) -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=buffers_only)


def fence() -> None:
    """Orders the reads and writes of shared memory that this thread has made or waited for before later copies."""
    plgpu.commit_smem()


def set_registers(count: int, *, more: bool) -> None:
    plgpu.set_max_registers(count, action="increase" if more else "decrease")


def full(shape: tuple[int, ...], value: float) -> Array:
    """A float32 tile, or a vector with an entry for each of a tile's rows."""
    layout = plgpu.Layout.WGMMA
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout if len(shape) == 2 else layout.reduce(1))


def first_columns(by_row: int, by_column: int) -> Array:
    """`by_row * row + by_column * column` for a tile's first 8 columns.

    A whole tile's iota would be hoisted out of the loops and spill, and so would anything made from this one alone.
    """
    row, column = (plgpu.broadcasted_iota(jnp.int32, (ROWS, 8), axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1))
    return settled(row * by_row + column * by_column)


def settled(arrays: PyTree) -> PyTree:
    """Computed by this point, and no earlier than what came before. LLVM would move arithmetic, and then spill."""
    return lax.optimization_barrier(arrays)


def read_tile(buffer: Ref, *, swizzled: bool = False) -> Array:
    return plgpu.load(buffer, layout=plgpu.Layout.WGMMA, optimized=swizzled)


def read_vector(buffer: Ref, axis: int) -> Array:
    """A vector that runs along `axis` of a tile."""
    return plgpu.load(buffer, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcast_in_dim(vector, shape, (axis,))


class Sum(NamedTuple):
    """`start` plus `left @ right` for each pair of factors. The left one is a buffer or a 16-bit tile."""

    start: Array
    factors: Sequence[tuple[Array | Ref, Ref]]


def multiply(*sums: Sum, on_first: Callable[[Array], PyTree] = lambda first: first) -> list[PyTree]:
    """Starts all the matmuls, and applies `on_first` to the first sum while the others are still running."""
    interpreting = _interpreting.get()

    def run(*accumulators: Ref) -> list[PyTree]:
        for accumulator, (start, factors) in zip(accumulators, sums, strict=True):
            if not interpreting:  # the interpreter cannot store into an accumulator
                accumulator[...] = start
            for left, right in factors:
                plgpu.wgmma(accumulator, left, right)
        results: list[PyTree] = []
        running = sum(len(factors) for _, factors in sums)
        for accumulator, (start, factors) in zip(accumulators, sums, strict=True):
            running -= len(factors)
            result = settled(plgpu.wgmma_accumulator_load(accumulator, wait_n=running))
            result = result + start if interpreting else result
            results.append(result if results else on_first(result))
        return results

    return pl.run_scoped(run, *(plgpu.ACC(start.shape, jnp.float32) for start, _ in sums))


def transposed(buffer: Ref) -> Ref:
    return buffer.transpose((1, 0))


class Places(NamedTuple):
    """Element (r, 8 * n + c) of a tile lies at `first[r, c] + step * n` in a buffer, less `back` where `wraps`."""

    first: Array
    step: int
    wraps: Array
    back: int

    def indices(self) -> Array:
        return jnp.hstack([self.first + self.step * n for n in range(ROWS // 8)]) - self.back * self.wraps


def scatter(buffer: Ref, places: Places, tile: Array) -> None:
    """Writes a float32 tile into a plain buffer of this thread's own, which Pallas can do only in rectangles."""
    if _interpreting.get():
        buffer[...] = buffer[...].reshape(-1).at[places.indices()].set(tile).reshape(buffer.shape)
        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[plgpu.Layout.WGMMA] * 3))
    def store(_: object, buffer: ir.Value, first: Fragments, wraps: Fragments, tile: Fragments) -> None:
        mgpu.warpgroup_barrier()
        for (address, offset), value in zip(_addresses(buffer, first, wraps, places), _elements(tile), strict=True):
            code = f"st.shared.f32 [$0+{offset}], $1;"
            llvm.inline_asm(ir.Type.parse("!llvm.void"), [address, value], code, "r,f,~{memory}", has_side_effects=True)
        mgpu.warpgroup_barrier()

    store(buffer, places.first, places.wraps, tile)


def gather(buffer: Ref, places: Places) -> Array:
    """The reverse of `scatter`. Each write to the buffer begins and ends with a barrier, so this needs none."""
    if _interpreting.get():
        return buffer[...].reshape(-1)[places.indices()]
    result = plgpu.ShapeDtypeStruct((ROWS, ROWS), jnp.float32, layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[plgpu.Layout.WGMMA] * 2), return_type=result)
    def load(_: object, buffer: ir.Value, first: Fragments, wraps: Fragments) -> Fragments:
        f32 = ir.F32Type.get()
        values: list[Any] = [
            llvm.inline_asm(
                f32, [address], f"ld.shared.f32 $0, [$1+{offset}];", "=f,r,~{memory}", has_side_effects=True
            )
            for address, offset in _addresses(buffer, first, wraps, places)
        ]
        pairs = [
            vector.from_elements(ir.VectorType.get((2,), f32), values[n : n + 2]) for n in range(0, len(values), 2)
        ]
        registers = np.array(pairs, object).reshape(wraps.registers.shape)
        return mgpu.FragmentedArray(_registers=registers, _layout=wraps.layout, _is_signed=None)

    return load(buffer, places.first, places.wraps)


def _addresses(buffer: ir.Value, first: Fragments, wraps: Fragments, places: Places) -> Iterator[tuple[ir.Value, int]]:
    """For each element that a CUDA thread holds, in the order of its registers: an address, and bytes to add to it."""
    base = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(buffer))
    ahead = first * 4 + mgpu.FragmentedArray.splat(base, first.shape, first.layout, is_signed=True)
    behind = ahead - 4 * places.back
    for n in range(ROWS // 8):
        for address in _elements(wraps[:, 8 * n : 8 * n + 8].select(behind, ahead)):
            yield address, 4 * places.step * n


def _elements(tile: Fragments) -> list[ir.Value]:
    """Registers hold two neighbours each, and run through a tile 8 columns at a time."""
    return [vector.extract(pair, [], [n]) for pair in tile.registers.flat for n in range(2)]


def run_kernel(
    body: Callable[[Array, Array, PyTree, PyTree, PyTree], None],
    inputs: PyTree,
    outputs: PyTree,
    scratch: PyTree,
    *,
    name: str,
    blocks: int,
    threads: int,
    interpret: bool,
) -> PyTree:
    """Calls `body(block, thread, inputs, outputs, scratch)`, each of the last three as a tree of references."""
    trees: list[Any] = [jax.tree.structure(tree) for tree in (inputs, outputs, scratch)]

    def flat_body(*refs: Ref) -> None:
        remaining = iter(refs)
        arguments = [tree.unflatten(next(remaining) for _ in range(tree.num_leaves)) for tree in trees]
        before = _interpreting.set(interpret)
        try:
            body(lax.axis_index("block"), lax.axis_index("thread"), *arguments)
        finally:
            _interpreting.reset(before)

    shapes = jax.tree.leaves(outputs)
    kernel = plgpu.kernel(
        flat_body,
        out_type=shapes,
        scratch_types=jax.tree.leaves(scratch),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=threads,
        thread_name="thread",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=_COPY_CLOCKS)
        if interpret
        else None,
    )
    with jax.named_scope(name):
        arrays = jax.tree.leaves(inputs)
        return trees[1].unflatten(interpreted(kernel, shapes, arrays) if interpret else kernel(*arrays))
