"""Describes GPUs and TPUs that are not present, so that XLA can compile for them.

For a GPU this needs the cross-compile extra. It shows that a program compiles and how much memory it takes, not that
it runs.
"""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from longformer_jax.devices.cards import COMPILER_OPTIONS
from longformer_jax.devices.mesh import arrange


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int
    # For large 16-bit matmuls and copies. The H100's were measured, and the others' are their makers' dense peaks.
    tflops: int
    terabytes_a_second: float


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 65536, 65, 0.32),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 166912, 312, 2.04),
    "l4": Card("NVIDIA L4", (8, 9), 58, 101376, 121, 0.3),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 232448, 790, 3.0),
    "b200": Card("NVIDIA B200", (10, 0), 148, 232448, 2250, 8.0),
}


def can_cross_compile() -> bool:
    return jax.__version_info__ >= (0, 11, 2) and importlib.util.find_spec("jax_cuda13_plugin") is not None


def card_mesh(card: str, count: int = 1, **axes: int) -> Mesh:
    """A mesh of such cards, with `data` taking what `axes` leave.

    Clock, bandwidth and memory size are an H100's for all.
    """
    name, (major, minor), multiprocessors, shared = CARDS[card][:4]
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = f"""
        platform_name: "CUDA" device_description_str: "{name}"
        gpu_device_info {{
          name: "{name}" cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared + 1024}
          memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
        }}"""
    jax.devices()  # loads the CUDA plugin
    topology = topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}")
    return arrange(topology.devices, **axes)


def absent_tpu() -> AbstractMesh:
    """Under this mesh, the op chooses as on a TPU. Nothing loads its library."""
    device, names = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu"), arrange(jax.devices()[:1]).axis_names
    return AbstractMesh((1,) * len(names), names, (AxisType.Auto,) * len(names), abstract_device=device)


def lowered_for_a_tpu(function: Callable[..., Any], *arguments: Any) -> str:
    with jax.sharding.use_abstract_mesh(absent_tpu()):
        return jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments).mlir_module()


def compile_for(
    card: str, function: Callable[..., Any], *arguments: Any, options: dict[str, Any] | None = None
) -> jax.stages.Compiled:
    mesh = card_mesh(card)
    sharding = NamedSharding(mesh, jax.P())
    shapes = jax.eval_shape(lambda *arrays: arrays, *arguments)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(function).lower(*shapes)
    return lowered.compile(COMPILER_OPTIONS | (options or {}))
