"""The implementations that run in JAX: ours, the peers, and the paper's loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.speed.attention.workload import CAP, Workload, dropout_key
from longformer_jax import scores
from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands
from longformer_jax.attention.dropout import draw_seeds, row_keys
from longformer_jax.attention.op import attend
from longformer_jax.attention.score_mod.tracing import prepare
from longformer_jax.attention.tiles import Tilings
from longformer_jax.devices.cards import COMPILER_OPTIONS
from longformer_jax.training.micro_batch import device_memory

Attention = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class CannotRunError(Exception):
    pass


class Runner(NamedTuple):
    start: Callable[[], Any]  # may return before the device has finished
    wait: Callable[[Any], Any]
    probe: Callable[[], list[np.ndarray]]  # the output, then any gradients for the workload's probe
    total_bytes: int | None = None
    scratch_bytes: int | None = None


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def ours(implementation: str, work: Workload, tilings: Tilings | None = None) -> Attention:
    def attention(*projections: jax.Array) -> jax.Array:
        # The barrier keeps XLA from working out at compile time what a real call must at run time.
        tokens = lax.optimization_barrier(jax.tree.map(jnp.asarray, work.token_arrays()))
        score_mod = {"soft cap": scores.soft_cap(CAP), "ALiBi": scores.alibi(work.heads), None: None}[work.scores]
        return attend(
            Operands(*projections),  # type: ignore[arg-type]
            Band.parse(work.sides, work.dilation, work.causal, work.heads),
            scale=work.head_dim**-0.5,
            **tokens,
            dropout_rate=work.dropout,
            dropout_seeds=draw_seeds(row_keys(dropout_key(), work.batch), work.heads),
            scoring=score_mod and prepare(score_mod, work.batch, work.heads, *[jnp.arange(work.length)[None]] * 2),
            implementation=implementation,
            tilings=tilings,
        )

    return attention


def jax_nn(implementation: Any, work: Workload) -> Attention:
    if implementation == "cudnn" and not on_gpu():
        raise CannotRunError("cuDNN needs an NVIDIA card")
    window = None if work.window is None else work.sides
    return functools.partial(
        jax.nn.dot_product_attention, is_causal=work.causal, local_window_size=window, implementation=implementation
    )


def dense(work: Workload) -> Attention:
    """The device's best full attention."""
    return jax_nn("cudnn" if on_gpu() else "xla", work)


def tokamax(work: Workload) -> Attention:
    import tokamax
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # or tokamax reads our command line as its own
    return functools.partial(tokamax.dot_product_attention, is_causal=work.causal, local_window_size=work.sides)


def diagonal_loop(work: Workload) -> Attention:
    """The paper's Longformer-loop: one diagonal of the scores at a time."""
    left, right = work.sides
    slots = jnp.arange(left + right + 1)

    def attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        key, value = (jnp.pad(x, ((0, 0), (left, right), (0, 0), (0, 0))) for x in (key, value))

        def shifted(array: jax.Array, slot: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, slot, work.length, axis=1).astype(jnp.float32)

        @jax.checkpoint
        def diagonal(slot: jax.Array) -> jax.Array:
            j = jnp.arange(work.length)[:, None] + slot - left
            scores = (query * shifted(key, slot)).sum(-1) * work.head_dim**-0.5
            return jnp.where((j >= 0) & (j < work.length), scores, -jnp.inf)

        @jax.checkpoint
        def term(weights: jax.Array, slot: jax.Array) -> jax.Array:
            return weights[..., None] * shifted(value, slot)

        weights = jax.nn.softmax(lax.map(diagonal, slots), axis=0)
        out, _ = lax.scan(lambda out, x: (out + term(*x), None), jnp.zeros(query.shape), (weights, slots))
        return out.astype(query.dtype)

    return attention


def passes(attention: Attention, work: Workload) -> Callable[..., list[jax.Array]]:
    def run(query: jax.Array, key: jax.Array, value: jax.Array, d_out: jax.Array) -> list[jax.Array]:
        if not work.backward:
            return [attention(query, key, value)]
        out, pullback = jax.vjp(attention, query, key, value)
        return [out, *pullback(d_out)]

    return run


def in_jax(make: Callable[[Workload], Attention], work: Workload) -> Runner:
    shape = jax.ShapeDtypeStruct(work.shape, work.dtype)
    compiled = jax.jit(passes(make(work), work)).lower(*[shape] * 4).compile(COMPILER_OPTIONS)
    memory: Any = compiled.memory_analysis()
    total = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    # A CPU that runs out of memory kills the process, so this is decided beforehand.
    if total > 0.7 * device_memory(jax.local_devices()[0]):
        raise CannotRunError(f"out of memory: it needs {total / 1e9:.1f} GB")
    arrays = jax.device_put(list(work.inputs()))
    return Runner(
        start=lambda: compiled(*arrays),
        wait=jax.block_until_ready,
        probe=lambda: jax.device_get(compiled(*arrays[:3], work.probe())),
        total_bytes=total,
        scratch_bytes=memory.temp_size_in_bytes,
    )
