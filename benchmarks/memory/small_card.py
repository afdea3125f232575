"""Compiles the steps that a small card should fit, and checks their memory.

Needs the cross-compile extra but not the card. Nothing is run.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import longformer_jax as lf
from benchmarks.target import Findings, Target
from benchmarks.tools.cards import CARDS, card_mesh
from benchmarks.tools.steps import shipped_step, without_files
from longformer_jax.tasks.embedding import Embedder
from longformer_jax.training.config import split_stages
from longformer_jax.training.micro_batch import fit_step
from longformer_jax.training.step import Batch, StageProgram
from longformer_jax.weights.sentence_modules import SentenceModules

_LORA: dict[str, Any] = {"lora": {"rank": 8}, "remat": True, "micro_batch_size": 1}
_LARGE_LED: dict[str, Any] = {
    "d_model": 1024,
    "max_encoder_position_embeddings": 16_384,
    "attention_window": 1024,
    **{f"{part}_{key}": x for part in ("encoder", "decoder") for key, x in (("layers", 12), ("attention_heads", 16))},
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 4096),
}


def encoder_with_lora(mesh: Mesh) -> tuple[StageProgram, Batch]:
    return shipped_step("classification", mesh, **_LORA)


def led_with_lora(mesh: Mesh) -> tuple[StageProgram, Batch]:
    """With summaries of 1,024 tokens, the most that it writes."""
    config = _config("summarization", 16_384, _LORA)
    task, rows = lf.SummarizationTask(config), config.stages.batch_size
    without_files(task, lf.LEDConfig(**_LARGE_LED), task.PREDICTOR)
    batch = _texts(rows, 16_384) | {"global_indices": np.zeros((rows, 1), np.int32), "is_new": np.ones(rows, bool)}
    return StageProgram(task, split_stages(config)[0], mesh), batch | {"labels": _texts(rows, 1024)["input_ids"]}


def retrieval(mesh: Mesh) -> tuple[StageProgram, Batch]:
    """All weights are trained. The loop chooses the micro-batch."""
    config = _config("retrieval", 4096, {})
    task, rows = lf.RetrievalTask(config), config.stages.batch_size
    without_files(task, lf.LongformerConfig(), Embedder)
    embedder = task.predictor
    embedder.modules, embedder.poolings = SentenceModules(), ("mean",)
    embedder.size, embedder.has_global_tokens = embedder.config.hidden_size, False
    batch: Batch = {}
    for side, length in (("document", 4096), ("query", 128)):
        inputs = _texts(rows, length) | {"skipped": np.zeros((rows, 1), np.int32)}
        batch |= {f"{side}_{name}": array for name, array in inputs.items()}
    batch |= {"is_query": np.ones((rows, 1), bool), "is_candidate": np.ones((rows, 1, rows), bool)}
    return StageProgram(task, split_stages(config)[0], mesh), batch


STEPS: dict[str, tuple[Callable[[Mesh], tuple[StageProgram, Batch]], float]] = {
    "mlm": (functools.partial(shipped_step, "mlm", rows=4, remat=False, micro_batch_size=4), 12),
    "mlm-remat": (functools.partial(shipped_step, "mlm", rows=4, remat=True, micro_batch_size=4), 6),
    "lora": (encoder_with_lora, 1.5),
    "led": (led_with_lora, 8),
    "retrieval": (retrieval, 16),
}


def _config(name: str, length: int, settings: dict[str, Any]) -> Any:
    config = lf.load_config(name)
    config.update(settings)
    config.data.path = __file__  # never read
    config.stages.update(steps=1000, length=length, warmup_steps=100)
    return config


def _texts(rows: int, length: int) -> Batch:
    return {"input_ids": np.full((rows, length), 5, np.int32), "attention_mask": np.ones((rows, length), bool)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--card", choices=CARDS, default="l4")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))


def run(arguments: argparse.Namespace) -> Findings:
    mesh = card_mesh(arguments.card)
    print(f"jax {jax.__version__}, {mesh.devices.flat[0].device_kind}")
    for name in arguments.steps:
        make, most = STEPS[name]
        program, batch = make(mesh)
        step = fit_step(program, batch, device_bytes=int(most * 1e9))
        rows, length = next(iter(batch.values())).shape
        sizes = f"{rows} x {length:,} tokens, {step.rows_per_device} at a time{', with remat' * step.program.remat}"
        yield Target(f"{name}: {sizes}, {program.dtype}, in GB", step.memory / 1e9, "at most", most)
