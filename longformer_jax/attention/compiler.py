"""How our own programs are compiled. It is said for each program, so that no setting of the process changes."""

import functools
from collections.abc import Callable
from typing import Any

import jax

COMPILER_OPTIONS: dict[str, Any] = {
    # cuBLAS was as fast on an H100, and tuning XLA's Triton matmuls took most of each compilation there.
    "xla_gpu_enable_triton_gemm": False,
    # Joined, the projections' matmuls were no faster, and their results are then copied apart for the kernels.
    "xla_gpu_dot_merger_threshold_mb": 1,
}


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` with our options. Inside another program, whose options hold, JAX would refuse them."""
    alone, nested = jax.jit(function, compiler_options=COMPILER_OPTIONS, **options), jax.jit(function, **options)

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        is_nested = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((arguments, named)))
        return (nested if is_nested else alone)(*arguments, **named)

    return call
