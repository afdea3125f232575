"""The shipped configs' training steps at their real sizes, on models and batches that need no files."""

from typing import Any, cast

import numpy as np
from jax.sharding import Mesh

import longformer_jax as lf
from benchmarks.tools.encoder_workloads import LENGTH, mlm_program
from longformer_jax.layers.config import ModelConfig
from longformer_jax.tasks.char_lm import CharLMTask
from longformer_jax.tasks.classification import ClassificationTask, Classifier
from longformer_jax.tasks.predictor import Predictor
from longformer_jax.tasks.settings import ClassifierSettings
from longformer_jax.tasks.starting_model import StartingModel
from longformer_jax.training.config import split_stages
from longformer_jax.training.step import Batch, StageProgram
from longformer_jax.weights.folder import Source

STEPS = ("enwik8", "mlm", "classification")


def without_files(task: Any, config: ModelConfig, kind: type[Predictor]) -> None:
    """Gives the task as much as its step needs, which is no tokenizer."""
    task.starting_model, task.predictor = StartingModel(config, cast(Any, None), Source(".")), kind.__new__(kind)
    task.predictor.config = config


def shipped_step(name: str, mesh: Mesh, stage: int = 1, rows: int = 0, **settings: Any) -> tuple[StageProgram, Batch]:
    """`rows` takes the place of the config's batch size, and `settings` of its other keys."""
    config = lf.load_config(name)
    config.update(settings)
    if name == "mlm":
        return mlm_program(mesh, rows or config.stages.batch_size, **settings)
    if config.task == "char_lm":
        config.data.dataset = "pydoc"  # only the batches' shapes matter
        program = StageProgram(CharLMTask(config), split_stages(config)[stage - 1], mesh)
        return program, {key: x[: rows or None] for key, x in program.batch(program.stage.first_step).items()}

    config.data.path = __file__  # never read
    config.stages.update(steps=1000, length=LENGTH, warmup_steps=100)
    task, rows = ClassificationTask(config), rows or config.stages.batch_size
    task.settings = ClassifierSettings(problem_type="single_label_classification")
    without_files(task, lf.LongformerConfig(problem_type=task.problem_type), Classifier)
    ids = np.random.default_rng(0).integers(5, 50_000, (rows, LENGTH), np.int32)
    batch = {"input_ids": ids, "attention_mask": ids > 0, "global_indices": np.zeros((rows, 1), np.int32)}
    batch |= {"targets": np.eye(2, dtype=np.float32)[ids[:, 0] % 2], "is_new": np.ones(rows, bool)}
    return StageProgram(task, split_stages(config)[0], mesh), batch
