"""How a sequence is decoded. The names and defaults are those of transformers' generation_config.json."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any, Self

from longformer_jax.errors import UsageError, one_of, real_number, suggestion, whole_number

logger = logging.getLogger(__name__)

_USUAL_LENGTH = 21
# Settings of transformers that would change its output, with the values at which they do nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "min_p", "top_h")),
    **dict.fromkeys(("exponential_decay_length_penalty", "force_words_ids", "penalty_alpha", "stop_strings")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "num_beam_groups", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("renormalize_logits", "remove_invalid_values", "token_healing"), False),
    **{"num_return_sequences": 1, "forced_decoder_ids": None, "max_time": None},
}
# Those of a generation_config.json that are kept elsewhere, or that change no token.
_HARMLESS = re.compile(
    r"(pad|bos|eos|decoder_start)_token_id|_.*|transformers_version|(output|return|cache|use)_.*|.*compile.*|low_memory"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """The lengths count the start token."""

    max_length: int | None = None
    min_length: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0

    def __post_init__(self) -> None:
        least = {"max_length": 2, "min_length": 0, "num_beams": 1, "no_repeat_ngram_size": 0, "top_k": 0}
        for name, minimum in (least | {"forced_bos_token_id": 0, "forced_eos_token_id": 0}).items():
            if getattr(self, name) is not None or getattr(type(self), name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), minimum))
        for name, lowest in (
            ("length_penalty", -100),
            ("repetition_penalty", 1e-6),
            ("temperature", 1e-6),
            ("top_p", 0),
        ):
            object.__setattr__(self, name, real_number(name, getattr(self, name), lowest))
        one_of("early_stopping", self.early_stopping, (True, False, "never"))
        one_of("do_sample", self.do_sample, (True, False))

    @property
    def length(self) -> int:
        return self.max_length or _USUAL_LENGTH

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """From generation_config.json, or from an older config.json. It opens whatever transformers opens."""
        given = {name: x for name, x in stored.items() if x not in (None, [], _UNSUPPORTED.get(name))}
        is_config = "model_type" in stored
        dropped = [x for x in given if x in _UNSUPPORTED or not (is_config or x in NAMES or _HARMLESS.fullmatch(x))]
        settings = cls()
        for name in (name for name in NAMES if name in given):
            value = given[name]
            if name.startswith("forced_") and isinstance(value, list) and len(value) == 1:
                (value,) = value
            change = {name: int(value) if isinstance(value, float) and value.is_integer() else value}
            if name == "temperature" and value == 0:  # as other programs say "do not sample"
                change = {"do_sample": False}
            elif name == "top_k" and value == -1:
                change = {"top_k": 0}
            try:
                settings = settings.changed(change)
            except UsageError:
                dropped.append(name)
        if dropped:
            listed = " and ".join(f"{name}={given[name]!r:.40}" for name in dropped)
            logger.warning("The model's generation settings have %s, which decoding ignores and saving drops.", listed)
        return settings

    def to_dict(self) -> dict[str, Any]:
        """What differs from the defaults: transformers warns of a setting that the others make idle."""
        return {name: x for name, x in dataclasses.asdict(self).items() if x != getattr(type(self), name)}

    def changed(self, changes: Mapping[str, Any]) -> Self:
        changes = dict(changes)
        for name in changes.keys() - NAMES:
            raise UsageError(f"There is no generation setting {name}. {suggestion(name, NAMES)}")
        for end in ("min", "max"):
            if (count := changes.pop(f"{end}_new_tokens", None)) is not None:
                changes[f"{end}_length"] = whole_number(f"{end}_new_tokens", count, int(end == "max")) + 1
        return dataclasses.replace(self, **changes)


NAMES = (*(field.name for field in dataclasses.fields(GenerationSettings)), "min_new_tokens", "max_new_tokens")
