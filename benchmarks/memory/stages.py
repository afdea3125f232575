"""Compiles each stage of a config for a device, and shows the micro-batch that training would choose and its memory.

A card needs the cross-compile extra but not the card itself. Nothing is run.
"""

import argparse

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

import longformer_jax as lf
from benchmarks.target import Findings
from benchmarks.tools.cards import CARDS, card_mesh
from longformer_jax.devices.mesh import arrange
from longformer_jax.training.config import split_stages, task_class
from longformer_jax.training.micro_batch import FittedStep, device_memory, fit_step
from longformer_jax.training.step import StageProgram

JAX_SHARE_OF_A_CARD = 0.75  # its default XLA_PYTHON_CLIENT_MEM_FRACTION


def fit_stage(config: ConfigDict, number: int, mesh: Mesh, device_bytes: int) -> tuple[StageProgram, FittedStep]:
    config.data.dataset = "pydoc"  # only the batches' shapes matter
    task, stage = task_class(config.task)(config), split_stages(config)[number - 1]
    program = StageProgram(task, stage, mesh)
    step = fit_step(program, program.batch(stage.first_step), device_bytes)
    return step.program, step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", default="enwik8")
    parser.add_argument("--card", choices=[*CARDS, "local"], default="l4", help="local is this machine's devices")
    parser.add_argument("--gigabytes", type=float, default=24, help="the card's memory")
    parser.add_argument("--stages", type=int, nargs="+", help="counted from 1 (default: all)")


def run(arguments: argparse.Namespace) -> Findings:
    if arguments.card == "local":
        mesh, device_bytes = arrange(jax.local_devices()), device_memory(jax.local_devices()[0])
    else:
        mesh, device_bytes = card_mesh(arguments.card), int(JAX_SHARE_OF_A_CARD * arguments.gigabytes * 1e9)

    print(f"jax {jax.__version__}, {mesh.devices.flat[0].device_kind}, {device_bytes / 1e9:.1f} GB for JAX")
    print("stage  length  batch  micro-batch     GB  remat  dtype")
    config = lf.load_config(arguments.config)
    for number in arguments.stages or range(1, len(split_stages(config)) + 1):
        program, step = fit_stage(config, number, mesh, device_bytes)
        sizes = f"{program.stage.length:8,}{program.stage.batch_size:7}{step.rows_per_device:13}"
        yield f"{number:5}{sizes}{step.memory / 1e9:7.1f}  {program.remat!s:7}{program.dtype}"
