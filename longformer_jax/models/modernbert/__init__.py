"""ModernBERT: a pre-LN encoder with rotary positions, whose layers are sliding windows with a full one in between."""

from longformer_jax.models.families import Family
from longformer_jax.models.modernbert import encoder
from longformer_jax.models.modernbert.lengthen import ModernBertLengthener

FAMILY = Family(
    name="ModernBERT",
    classes={
        "encoder": encoder.ModernBertModel,
        "masked_lm": encoder.ModernBertForMaskedLM,
        "sequence_classification": encoder.ModernBertForSequenceClassification,
        "token_classification": encoder.ModernBertForTokenClassification,
        "question_answering": encoder.ModernBertForQuestionAnswering,
        "multiple_choice": encoder.ModernBertForMultipleChoice,
    },
    model_types=("modernbert",),
    lengthener=ModernBertLengthener(),
)
