"""Longformer: RoBERTa's or BERT's encoder with sliding windows and global tokens."""

from longformer_jax.models.families import Family
from longformer_jax.models.longformer import encoder
from longformer_jax.models.longformer.lengthen import EncoderLengthener

FAMILY = Family(
    name="Longformer",
    classes={
        "encoder": encoder.LongformerModel,
        "masked_lm": encoder.LongformerForMaskedLM,
        "sequence_classification": encoder.LongformerForSequenceClassification,
        "token_classification": encoder.LongformerForTokenClassification,
        "question_answering": encoder.LongformerForQuestionAnswering,
        "multiple_choice": encoder.LongformerForMultipleChoice,
    },
    model_types=("longformer",),
    lengthener=EncoderLengthener(),
)
