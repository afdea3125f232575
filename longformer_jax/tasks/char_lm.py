"""Next-byte prediction on one long text."""

import dataclasses
import hashlib
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

from longformer_jax.data.batching import sequence_starts
from longformer_jax.data.readers import corpora
from longformer_jax.data.readers.files import read_bytes
from longformer_jax.errors import UsageError, one_of
from longformer_jax.layers.dense import DType
from longformer_jax.models.char_lm import inference
from longformer_jax.models.char_lm.model import CharLM, CharLMConfig
from longformer_jax.settings import Setting
from longformer_jax.tasks.task import CHANGED_MODEL_TYPE, Batch, DeviceBatch, Stage, Task
from longformer_jax.weights.folder import Source

_PROMPT_BYTES = 64


class CharLMTask(Task[CharLM]):
    """Predicts the next byte of one long text."""

    NAME = "char_lm"
    KEYS: ClassVar = {
        **{
            f"model.{field.name}": Setting(field.default, "As in `CharLMConfig`.", object)
            for field in dataclasses.fields(CharLMConfig)
            if field.name not in ("attention_window", "vocab_size")
        },
        "stages.attention_window": Setting(CharLMConfig.attention_window, "In each stage, an int or one per layer."),
        "data.dataset": Setting(None, "enwik8, text8 or pydoc, used when there is no `data.path`."),
        "eval.max_bytes": Setting(
            None, "How much of dev is scored before the end, when all of dev and test are.", int, 1
        ),
        "eval.sample_bytes": Setting(0, "The length of a sample to print at the end.", least=0),
    }
    free_keys = ("eval.max_bytes", "eval.sample_bytes")

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        data = config.data
        if data.path is None:
            one_of("Without data.path, data.dataset", data.dataset, corpora.NAMES)
        text = corpora.load_corpus(data.dataset) if data.path is None else read_bytes(Path(data.path).expanduser())
        longest = int(np.max(config.stages.length))
        if data.eval_path is None:
            self.splits = corpora.split(text)
            needed = max(20, -(-(longest + 1) * 10 // 9))
        else:
            self.splits = {"train": text, "dev": read_bytes(Path(data.eval_path).expanduser())}
            needed = longest + 1
        if len(text) < needed:
            raise UsageError(
                f"{data.path or data.dataset} has {len(text):,} bytes, and sequences of {longest:,} need {needed:,}. "
                "Give more text, or lower --config.stages.length."
            )

    def start(self, source: str | None) -> None:
        if self.config.data.eval_path is not None and self.fingerprint() == self.eval_fingerprint():
            raise UsageError(
                "data.eval_path holds the training text, so its score would mean nothing. Leave it out, and a part "
                "of the text is held out."
            )

    def build_model(
        self, stage: Stage, *, rngs: nnx.Rngs, dtype: DType, implementation: str | None, remat: bool
    ) -> CharLM:
        config = CharLMConfig(**self.config.model.to_dict(), attention_window=stage.attention_window)
        return CharLM(config, rngs=rngs, dtype=dtype, implementation=implementation, remat=remat)

    def batch(self, stage: Stage, step: int) -> Batch:
        text = self.splits["train"]
        seed, first = self.config.seed, stage.first_step
        starts = sequence_starts(len(text) - 1, stage.length, (seed, first), step - first, stage.batch_size)
        rows = np.stack([text[start : start + stage.length + 1] for start in starts]).astype(np.int32)
        return {"input_ids": rows[:, :-1], "labels": rows[:, 1:]}

    def loss(self, model: CharLM, batch: DeviceBatch, dropout_key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model(batch["input_ids"], dropout_key=dropout_key).logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return losses.sum(axis=1), jnp.full(len(losses), losses.shape[1])

    def evaluate(self, model: CharLM, final: bool) -> dict[str, float]:
        if final:
            texts = {name: text for name, text in self.splits.items() if name != "train"}
        else:
            texts = {"dev": self.splits["dev"][: self.config.eval.max_bytes]}
        metrics: dict[str, float] = {}
        for name, text in texts.items():
            metrics[f"{name}_bpc"] = inference.bits_per_character(inference.streaming_bits(model, text))
            metrics[f"{name}_bytes"] = len(text)
        return metrics

    def load_weights(self, model: CharLM, source: str) -> CharLM:
        if (stored := CharLMConfig.read(Source(source)))["model_type"] != CHANGED_MODEL_TYPE:
            CharLMConfig.from_dict(stored)  # refuses another kind of model, by name
        return super().load_weights(model, source)

    def fingerprint(self) -> str:
        return hashlib.sha256(self.splits["train"].data).hexdigest()

    def eval_fingerprint(self) -> str:
        return hashlib.sha256(self.splits["dev"].data).hexdigest()

    def sample(self, model: CharLM) -> str:
        if not self.config.eval.sample_bytes:
            return ""
        prompt = self.splits["train"][:_PROMPT_BYTES].tobytes()
        pieces = inference.sample(
            model, prompt, self.config.eval.sample_bytes, temperature=0.7, top_k=None, seed=self.config.seed
        )
        return b"".join(pieces).decode(errors="replace")
