"""The paper's character-level language model."""

from longformer_jax.models.char_lm.model import CharLM
from longformer_jax.models.families import Family

FAMILY = Family(name="character LM", classes={"next_byte": CharLM})
