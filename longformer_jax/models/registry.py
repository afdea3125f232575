"""Which class a stored config belongs to."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from longformer_jax.models import heads
from longformer_jax.models.char_lm import CharLM
from longformer_jax.models.config import CharLMConfig
from longformer_jax.models.encoder import LongformerModel
from longformer_jax.models.led import LEDForConditionalGeneration
from longformer_jax.models.loading import why_unlike_its_class
from longformer_jax.models.masked_lm import LongformerForMaskedLM

_PRETRAINED = {
    model.__name__: model
    for model in (
        LEDForConditionalGeneration,
        LongformerModel,
        LongformerForMaskedLM,
        heads.LongformerForMultipleChoice,
        heads.LongformerForQuestionAnswering,
        heads.LongformerForSequenceClassification,
        heads.LongformerForTokenClassification,
    )
}


def describe(model: Any) -> dict[str, Any] | None:
    """A config from which `abstract_model` rebuilds `model`, or None for a class of the user's."""
    if type(model) is LongformerModel and model.pooler is None:
        return None
    is_ours = type(model) in (CharLM, *_PRETRAINED.values()) and not why_unlike_its_class(model)
    return model.stored_config() if is_ours else None


def abstract_model(stored: Mapping[str, Any]) -> Any:
    if stored["model_type"] == CharLMConfig.MODEL_TYPE:
        return nnx.eval_shape(lambda: CharLM(CharLMConfig.from_dict(stored), rngs=nnx.Rngs(0)))
    kind: Any = _PRETRAINED[stored["architectures"][0]]
    return nnx.eval_shape(lambda: kind(kind.CONFIG.from_dict(stored), rngs=nnx.Rngs(0)))
