"""Fine-tuning on Hyperpartisan, with packed rows and with a padded row for each article."""

import time
from pathlib import Path

import jax

import longformer_jax as lf
from benchmarks.speed.commands.jobs import JOBS, articles
from benchmarks.target import Findings
from longformer_jax.devices.mesh import arrange
from longformer_jax.training.config import resolve, split_stages
from longformer_jax.training.micro_batch import device_memory, fit_step
from longformer_jax.training.step import StageProgram

_ARTICLES = 128


class _Run:
    """Its steps, without compiling and evaluation."""

    def __init__(self, folder: Path, pack: bool, batch_size: int) -> None:
        config = lf.load_config("classification:tiny")
        config.data.update(path=str(folder / "part.jsonl"), eval_path=str(folder / "validation.jsonl"), pack=pack)
        config.stages.update(epochs=1, batch_size=batch_size)
        task, source = lf.ClassificationTask(resolve(config)), JOBS["documents"].source
        task.start(source)
        self.program = StageProgram(task, split_stages(task.config, task)[0], arrange(jax.local_devices()[:1]))
        self.state = self.program.first_state(self.program.starting_weights(source))
        self.batches = [self.program.batch(step) for step in range(self.program.stage.steps)]
        shapes, memory = {x["input_ids"].shape: x for x in self.batches}, device_memory(jax.local_devices()[0])
        self.steps = {shape: fit_step(self.program, batch, memory) for shape, batch in shapes.items()}
        self.seconds = 0.0

    def step(self, number: int) -> None:
        step, start = self.steps[self.batches[number]["input_ids"].shape], time.perf_counter()
        arguments = self.program.step_arguments(self.batches[number], step.rows_per_device)
        self.state = jax.block_until_ready(step.run(self.state, *arguments))[0]
        self.seconds += time.perf_counter() - start


def fine_tuning(data: Path, work: Path, batch_size: int = 8) -> Findings:
    """One epoch of a long MiniLM, in which the two runs' steps take turns."""
    folder = articles(data, work)
    lines = (folder / "train.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
    (folder / "part.jsonl").write_text("".join(lines[:_ARTICLES]), encoding="utf-8")
    runs = {name: _Run(folder, name == "packed", batch_size) for name in ("buckets", "packed")}
    for number in range(_ARTICLES // batch_size):
        for run in runs.values():
            run.step(number)
    for name, run in runs.items():
        masks = [batch["attention_mask"] for batch in run.batches]
        real = sum(mask.sum() for mask in masks)
        share = f"{real / sum(mask.size for mask in masks):.0%} of those computed, in {len(run.steps)} programs"
        yield f"{name}: {real / run.seconds:,.0f} real tokens a second, {share}"
