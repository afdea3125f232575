"""Longformer in JAX and Flax, on fast banded attention. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longformer_jax.attention.inspection import plot_attention_pattern
    from longformer_jax.attention.op import banded_attention
    from longformer_jax.models.char_lm import CharLM
    from longformer_jax.models.config import CharLMConfig
    from longformer_jax.models.conversion import convert
    from longformer_jax.models.encoder import LongformerModel
    from longformer_jax.models.encoder_config import LongformerConfig
    from longformer_jax.models.encoder_layer import LongformerSelfAttention
    from longformer_jax.models.heads import (
        LongformerForMultipleChoice,
        LongformerForQuestionAnswering,
        LongformerForSequenceClassification,
        LongformerForTokenClassification,
    )
    from longformer_jax.models.led import LEDForConditionalGeneration
    from longformer_jax.models.led_config import LEDConfig
    from longformer_jax.models.masked_lm import LongformerForMaskedLM
    from longformer_jax.tasks.task import Task
    from longformer_jax.training.config import load_config
    from longformer_jax.training.inference import embed, predict
    from longformer_jax.training.loop import train

__all__ = [
    "CharLM",
    "CharLMConfig",
    "LEDConfig",
    "LEDForConditionalGeneration",
    "LongformerConfig",
    "LongformerForMaskedLM",
    "LongformerForMultipleChoice",
    "LongformerForQuestionAnswering",
    "LongformerForSequenceClassification",
    "LongformerForTokenClassification",
    "LongformerModel",
    "LongformerSelfAttention",
    "Task",
    "banded_attention",
    "convert",
    "embed",
    "load_config",
    "plot_attention_pattern",
    "predict",
    "train",
]

# Imported on first use: the op should not wait for Orbax, nor `--help` for JAX.
_MODULES = {
    "banded_attention": "attention.op",
    "CharLM": "models.char_lm",
    "CharLMConfig": "models.config",
    "plot_attention_pattern": "attention.inspection",
    "convert": "models.conversion",
    "LEDConfig": "models.led_config",
    "LEDForConditionalGeneration": "models.led",
    "LongformerModel": "models.encoder",
    "LongformerConfig": "models.encoder_config",
    "LongformerSelfAttention": "models.encoder_layer",
    "LongformerForMaskedLM": "models.masked_lm",
    "LongformerForMultipleChoice": "models.heads",
    "LongformerForQuestionAnswering": "models.heads",
    "LongformerForSequenceClassification": "models.heads",
    "LongformerForTokenClassification": "models.heads",
    "Task": "tasks.task",
    "load_config": "training.config",
    "embed": "training.inference",
    "predict": "training.inference",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
