"""Longformer in JAX and Flax, on fast banded attention. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longformer_jax.attention.adapter import attention_fn
    from longformer_jax.attention.inspection import plot_attention_pattern
    from longformer_jax.attention.op import banded_attention
    from longformer_jax.conversion.convert import convert
    from longformer_jax.conversion.opening import load_model
    from longformer_jax.inference.pipeline import Pipeline, embed, predict
    from longformer_jax.models.char_lm.model import CharLM, CharLMConfig
    from longformer_jax.models.led.config import LEDConfig
    from longformer_jax.models.led.model import LEDForConditionalGeneration
    from longformer_jax.models.longformer.config import LongformerConfig
    from longformer_jax.models.longformer.encoder import (
        LongformerForMaskedLM,
        LongformerForMultipleChoice,
        LongformerForQuestionAnswering,
        LongformerForSequenceClassification,
        LongformerForTokenClassification,
        LongformerModel,
        LongformerSelfAttention,
    )
    from longformer_jax.models.modernbert.config import ModernBertConfig
    from longformer_jax.models.modernbert.encoder import (
        ModernBertForMaskedLM,
        ModernBertForMultipleChoice,
        ModernBertForQuestionAnswering,
        ModernBertForSequenceClassification,
        ModernBertForTokenClassification,
        ModernBertModel,
    )
    from longformer_jax.tasks.char_lm import CharLMTask
    from longformer_jax.tasks.classification import ClassificationTask
    from longformer_jax.tasks.mlm import MaskedLMTask
    from longformer_jax.tasks.multiple_choice import MultipleChoiceTask
    from longformer_jax.tasks.qa import QuestionAnsweringTask
    from longformer_jax.tasks.retrieval import RetrievalTask
    from longformer_jax.tasks.summarization import SummarizationTask
    from longformer_jax.tasks.tagging import TaggingTask
    from longformer_jax.tasks.task import Task
    from longformer_jax.training.config import load_config
    from longformer_jax.training.loop import train

__all__ = [
    "CharLM",
    "CharLMConfig",
    "CharLMTask",
    "ClassificationTask",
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
    "MaskedLMTask",
    "ModernBertConfig",
    "ModernBertForMaskedLM",
    "ModernBertForMultipleChoice",
    "ModernBertForQuestionAnswering",
    "ModernBertForSequenceClassification",
    "ModernBertForTokenClassification",
    "ModernBertModel",
    "MultipleChoiceTask",
    "Pipeline",
    "QuestionAnsweringTask",
    "RetrievalTask",
    "SummarizationTask",
    "TaggingTask",
    "Task",
    "attention_fn",
    "banded_attention",
    "convert",
    "embed",
    "load_config",
    "load_model",
    "plot_attention_pattern",
    "predict",
    "train",
]

# Imported on first use: the op should not wait for Orbax, nor `--help` for JAX.
_MODULES = {
    "banded_attention": "attention.op",
    "attention_fn": "attention.adapter",
    "plot_attention_pattern": "attention.inspection",
    "CharLM": "models.char_lm.model",
    "CharLMConfig": "models.char_lm.model",
    "LEDConfig": "models.led.config",
    "LEDForConditionalGeneration": "models.led.model",
    "LongformerConfig": "models.longformer.config",
    "LongformerModel": "models.longformer.encoder",
    "LongformerSelfAttention": "models.longformer.encoder",
    "LongformerForMaskedLM": "models.longformer.encoder",
    "LongformerForMultipleChoice": "models.longformer.encoder",
    "LongformerForQuestionAnswering": "models.longformer.encoder",
    "LongformerForSequenceClassification": "models.longformer.encoder",
    "LongformerForTokenClassification": "models.longformer.encoder",
    "ModernBertConfig": "models.modernbert.config",
    "ModernBertForMaskedLM": "models.modernbert.encoder",
    "ModernBertForMultipleChoice": "models.modernbert.encoder",
    "ModernBertForQuestionAnswering": "models.modernbert.encoder",
    "ModernBertForSequenceClassification": "models.modernbert.encoder",
    "ModernBertForTokenClassification": "models.modernbert.encoder",
    "ModernBertModel": "models.modernbert.encoder",
    "load_model": "conversion.opening",
    "convert": "conversion.convert",
    "Task": "tasks.task",
    "CharLMTask": "tasks.char_lm",
    "ClassificationTask": "tasks.classification",
    "MaskedLMTask": "tasks.mlm",
    "MultipleChoiceTask": "tasks.multiple_choice",
    "QuestionAnsweringTask": "tasks.qa",
    "RetrievalTask": "tasks.retrieval",
    "SummarizationTask": "tasks.summarization",
    "TaggingTask": "tasks.tagging",
    "load_config": "training.config",
    "train": "training.loop",
    "Pipeline": "inference.pipeline",
    "embed": "inference.pipeline",
    "predict": "inference.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
