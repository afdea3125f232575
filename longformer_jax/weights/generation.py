"""How a model decodes, as its generation_config.json says."""

import dataclasses
import json
from typing import Literal, Self

from longformer_jax.errors import UsageError, suggestion, whole_number
from longformer_jax.files import Json, JsonDict
from longformer_jax.settings import Checked, Setting, setting

TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
_USUAL_LENGTH = 21
# Settings of transformers that would change its output, with the values at which they do nothing.
_ONLY_IN_SAMPLING = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_NOT_FOLLOWED = {
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "force_words_ids", "constraints")),
    **dict.fromkeys(("stop_strings", "forced_decoder_ids", "max_time", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "num_beam_groups", "guidance_scale"), 1),
    **dict.fromkeys(("renormalize_logits", "token_healing"), False),
    **_ONLY_IN_SAMPLING,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationSettings(Checked):
    """The lengths count the start token. `kept` has a checkpoint's other settings, each as JSON."""

    max_length: int | None = setting(None, "Of a summary in tokens, with the start token.", 2)
    min_length: int = setting(0, "Likewise.", 0)
    num_beams: int = setting(1, "1 is greedy.", 1)
    length_penalty: float = setting(1.0, "A higher one favours longer summaries.", -100)
    early_stopping: bool | Literal["never"] = setting(False, "For beams.")
    no_repeat_ngram_size: int = setting(0, "No run of so many tokens occurs twice.", 0)
    repetition_penalty: float = setting(1.0, "Above 1, it discourages repeats.", 1e-6)
    forced_bos_token_id: int | None = setting(None, "A summary's first token.", 0)
    forced_eos_token_id: int | None = setting(None, "Its last, at `max_length`.", 0)
    do_sample: bool = setting(False, "Whether a summary is drawn at random.")
    temperature: float = setting(1.0, "For sampling.", 1e-6)
    top_k: int = setting(50, "For sampling. 0 keeps every token.", 0)
    top_p: float = setting(1.0, "For sampling.", 0)
    bad_words_ids: tuple[tuple[int, ...], ...] = setting((), "Runs of token ids never to write.")
    suppress_tokens: tuple[int, ...] = setting((), "Token ids never to write.")
    begin_suppress_tokens: tuple[int, ...] = setting((), "Token ids not to write first.")
    kept: tuple[tuple[str, str], ...] = ()

    @staticmethod
    def spelled(name: str) -> str:
        return name

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            object.__setattr__(self, name, _ids(name, getattr(self, name)))
        words = self.bad_words_ids or ()
        words = tuple(_ids("Each of bad_words_ids", x) for x in (words if isinstance(words, list | tuple) else [words]))
        object.__setattr__(self, "bad_words_ids", tuple(filter(None, words)))

    @property
    def others(self) -> JsonDict:
        return {name: json.loads(value) for name, value in self.kept}

    def not_followed(self) -> list[str]:
        """Those of the others that would change transformers' output, and our own whose values we cannot use."""
        return [
            name
            for name, value in self.others.items()
            if name in GENERATION_CHANGES or value != _NOT_FOLLOWED.get(name, value)
            if self.do_sample or name not in (*_ONLY_IN_SAMPLING, "temperature", "top_k", "top_p")
        ]

    @property
    def length(self) -> int:
        return self.max_length or _USUAL_LENGTH

    @classmethod
    def from_dict(cls, stored: Json) -> Self:
        """From generation_config.json, or from an older config.json. It opens whatever transformers opens."""
        given = {name: x for name, x in stored.items() if x not in (None, [], _NOT_FOLLOWED.get(name))}
        kept = [
            name
            for name in given.keys() - {*GENERATION_CHANGES, *TOKEN_IDS, "transformers_version", "_from_model_config"}
            if "model_type" not in stored or name in (*_NOT_FOLLOWED, "num_return_sequences", "diversity_penalty")
        ]
        settings = cls()
        for name in (name for name in GENERATION_CHANGES if name in given):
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
            except (UsageError, TypeError):
                kept.append(name)
        return dataclasses.replace(settings, kept=tuple((name, json.dumps(given[name])) for name in sorted(kept)))

    def to_dict(self) -> JsonDict:
        """What differs from the defaults: transformers warns of a setting that the others make idle."""
        own = {name: x for name, x in dataclasses.asdict(self).items() if x != getattr(type(self), name)}
        return json.loads(json.dumps({name: x for name, x in own.items() if name != "kept"})) | self.others

    def changed(self, changes: Json, prefix: int = 1) -> Self:
        """New tokens are counted after a `prefix` of that length."""
        kept = tuple(pair for pair in self.kept if pair[0] not in changes)
        changes = {
            name: x
            for name, x in changes.items()
            if x is not None or name in GENERATION_CHANGES or name not in self.others
        }
        for name in changes.keys() - GENERATION_CHANGES:
            raise UsageError(f"There is no generation setting {name}. {suggestion(name, GENERATION_CHANGES)}")
        for end in ("min", "max"):
            if (count := changes.pop(f"{end}_new_tokens", None)) is not None:
                changes[f"{end}_length"] = whole_number(f"{end}_new_tokens", count, int(end == "max")) + prefix
        return dataclasses.replace(self, **changes, kept=kept)


def _ids(name: str, given: object) -> tuple[int, ...]:
    if not isinstance(given, list | tuple | None):
        raise UsageError(f"{name} must be a list of token ids, not {given!r}.")
    return tuple(whole_number(name, id, 0) for id in given or ())


# What `changed` takes.
GENERATION_CHANGES = {name: own._replace(default=None) for name, own in GenerationSettings.settable().items()} | {
    f"{end}_new_tokens": Setting(
        None, f"`{end}_length`, without the start token.", int, least, commands=("predict", "evaluate")
    )
    for end, least in (("min", 0), ("max", 1))
}
