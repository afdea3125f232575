"""LED: BART with Longformer's attention in its encoder."""

from longformer_jax.models.families import Family
from longformer_jax.models.led.lengthen import BartLengthener
from longformer_jax.models.led.model import LEDForConditionalGeneration

FAMILY = Family(
    name="LED",
    classes={"generation": LEDForConditionalGeneration},
    model_types=("led",),
    lengthener=BartLengthener(),
    refused_heads=("Classification", "QuestionAnswering"),
)
