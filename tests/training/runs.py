"""Small runs for the tests of the loop."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import longformer_jax as lf
from longformer_jax.devices.mesh import arrange
from longformer_jax.tasks.char_lm import CharLMTask


def one_device():
    return arrange(jax.local_devices()[:1])


def read_metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def results(workdir):
    """The log without its timings."""
    return [{key: value for key, value in line.items() if key != "tokens_per_second"} for line in read_metrics(workdir)]


def char_lm_config(**changes):
    """Two stages with both kinds of dropout. Four devices do not divide the first batch."""
    return {
        "task": "char_lm",
        "data": {"dataset": "pydoc"},
        "model": {
            "num_hidden_layers": 1,
            "hidden_size": 16,
            "num_attention_heads": 2,
            "intermediate_size": 32,
            "hidden_dropout_prob": 0.3,
            "attention_probs_dropout_prob": 0.3,
            "initializer_range": 0.3,
        },
        "stages": {
            "steps": (6, 6),
            "length": (16, 32),
            "attention_window": (4, 8),
            "batch_size": (6, 4),
            "learning_rate": (0.02, 0.01),
        },
        "eval": {"max_bytes": 2048},
        "log_every": 1,
        "checkpoint_every": 2,
        "eval_every": 4,
    } | changes


class BestCharLM(CharLMTask):
    def deciding_metric(self):
        return "dev_bpc", False


class Regression(lf.Task):
    """A user's own task: cheap to compile, with uneven counts, two batch shapes and a frozen parameter."""

    def build_model(self, stage, *, rngs, dtype, implementation, remat):
        return nnx.Sequential(nnx.Linear(3, 5, rngs=rngs), nnx.Linear(5, 1, rngs=rngs))

    def batch(self, stage, step):
        random = np.random.default_rng(step)
        x = random.normal(size=(stage.batch_size, stage.length + step % 2, 3)).astype(np.float32)
        target = x.sum(-1) * np.float32(np.nan if step + 1 == self.config.get("poisoned_step") else 1)
        return {"x": x, "target": target, "scored": random.random(target.shape) < 0.6}

    def loss(self, model, batch, dropout_key):
        errors = (model(batch["x"])[..., 0] - batch["target"]) ** 2
        return (errors * batch["scored"]).sum(1), batch["scored"].sum(1)

    def is_trainable(self, name):
        return name != "layers.1.kernel"

    def evaluate(self, model, final):
        return {"test" if final else "dev": model(jnp.ones(3))[0]}

    def save_model(self, model, folder):
        folder.mkdir(exist_ok=True)
        np.savez(folder / "weights.npz", *jax.tree.leaves(model))


def regression_config(**changes):
    return {
        "task": Regression,
        "stages": {
            "steps": (5, 4),
            "length": 4,
            "batch_size": (7, 3),
            "learning_rate": (0.09, 0.04),
            "final_learning_rate": (None, 0.0),
            "warmup_steps": (3, 0),
        },
        "optimizer": {"b1": 0.8, "b2": 0.9, "weight_decay": 0.5, "clip_norm": 3.0, "decay_power": 2.0},
        "log_every": 1,
        "checkpoint_every": 3,
    } | changes
