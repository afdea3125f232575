"""Every use of Mosaic GPU, whose interface still changes between releases of JAX.

A thread here is a warpgroup: 128 CUDA threads that hold a 64-row tile in their registers.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array

from longformer_jax.errors import UsageError

plgpu: Any = mosaic_gpu  # types are checked on the oldest JAX, whose interface differs
Ref = Any  # Pallas has no public type for a kernel's references

ROWS = 64  # of one wgmma, and so of a warpgroup's tile
# The copy engine (TMA) sees an array as groups of this many rows, so lengths and offsets must be multiples of it.
ROW_GROUP = 8
_SWIZZLE_BYTES = 128

# The race detector takes copies that share a clock to be ordered, and with its default of 5 misses real races.
_COPY_CLOCKS = 251
_one_interpreter_at_a_time = threading.Lock()  # its state is global


def matrix_buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in the layout that wgmma reads."""
    tile = (ROW_GROUP, _SWIZZLE_BYTES // jnp.dtype(dtype).itemsize)
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform(tile), plgpu.SwizzleTransform(_SWIZZLE_BYTES)))


def plain_buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    return plgpu.SMEM(shape, dtype)


def barriers(count: int, *, arrivals: int) -> Any:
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
    """Orders this thread's reads and writes of shared memory before later copies."""
    plgpu.commit_smem()


def set_registers(count: int, *, more: bool) -> None:
    plgpu.set_max_registers(count, action="increase" if more else "decrease")


def full(shape: tuple[int, ...], value: float) -> Array:
    """A float32 tile, or a vector with an entry for each of a tile's rows."""
    layout = plgpu.Layout.WGMMA
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout if len(shape) == 2 else layout.reduce(1))


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def read_vector(buffer: Ref, axis: int) -> Array:
    """A vector that runs along `axis` of a tile."""
    return plgpu.load(buffer, layout=plgpu.Layout.WGMMA.reduce(1 - axis))


def spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcast_in_dim(vector, shape, (axis,))


def dots(*factors: tuple[Ref, Ref]) -> list[Array]:
    """`rows @ columns.T` for each pair of buffers. All are started before any is awaited."""

    def multiply(*accumulators: Ref) -> list[Array]:
        for accumulator, (rows, columns) in zip(accumulators, factors, strict=True):
            plgpu.wgmma(accumulator, rows, columns.transpose((1, 0)))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(multiply, *(plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32) for a, b in factors))


def add_products(*terms: tuple[Array, Array, Ref]) -> list[Array]:
    """`total + tile @ buffer` for each triple."""
    rounded = [tile.astype(buffer.dtype) for _, tile, buffer in terms]

    def multiply(accumulators: list[Ref]) -> None:
        for accumulator, tile, (_, _, buffer) in zip(accumulators, rounded, terms, strict=True):
            plgpu.wgmma(accumulator, tile, buffer)

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total, _, _ in terms])


def run_kernel(
    body: Callable[[Array, Array, Any, Any, Any], None],
    inputs: Any,
    outputs: Any,
    scratch: Any,
    *,
    name: str,
    blocks: int,
    threads: int,
    interpret: bool,
) -> Any:
    """Calls `body(block, thread, inputs, outputs, scratch)`, each of the last three as a tree of references."""
    trees: list[Any] = [jax.tree.structure(tree) for tree in (inputs, outputs, scratch)]

    def flat_body(*refs: Ref) -> None:
        remaining = iter(refs)
        arguments = [tree.unflatten(next(remaining) for _ in range(tree.num_leaves)) for tree in trees]
        body(lax.axis_index("block"), lax.axis_index("thread"), *arguments)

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
            approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True, num_tma_threads_per_device=_COPY_CLOCKS)
        if interpret
        else None,
    )
    with jax.named_scope(name):
        arrays = jax.tree.leaves(inputs)
        return trees[1].unflatten(_interpreted(kernel, shapes, arrays) if interpret else kernel(*arrays))


def _interpreted(kernel: Callable[..., Any], shapes: Sequence[Any], arrays: Sequence[Array]) -> Any:
    """The interpreter has side effects, which `checkpoint`, `vmap` and `shard_map` refuse. A callback hides them."""
    from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import reset_gpu_interpret_mode_state

    # It runs programs from inside this one, and XLA may have no more threads than devices.
    if jax.sharding.get_abstract_mesh().size >= max(2, jax.local_device_count()):
        raise UsageError("Interpreting the Mosaic kernels can hang on a mesh of all devices. Leave one device out.")
    compiled = jax.jit(kernel)

    def on_the_host(*arrays: Any) -> list[np.ndarray]:
        with _one_interpreter_at_a_time, jax.no_tracing(False):
            reset_gpu_interpret_mode_state()  # an earlier kernel may have failed
            results = [np.asarray(result) for result in compiled(*map(np.asarray, arrays))]
            jax.effects_barrier()
            return results

    return jax.pure_callback(on_the_host, shapes, *arrays, vmap_method="sequential")
