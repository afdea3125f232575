"""LED's config and its generation settings, and how they read and write transformers' files."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from longformer_jax.errors import UsageError, one_of, real_number, suggestion, whole_number
from longformer_jax.files import JsonDict
from longformer_jax.layers.config import FORMAT_VERSION, ModelConfig, from_fields, refused_by_transformers
from longformer_jax.models.longformer.config import POOLING_FIELDS, LongformerConfig, PoolingFields
from longformer_jax.weights.folder import Json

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


# What a key that a config.json leaves out means to transformers, where that is not our default.
_TRANSFORMERS_DEFAULTS = {"d_model": 1024, "attention_window": 512} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 12), ("attention_heads", 16), ("ffn_dim", 4096))
}
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """The lengths count the start token. `kept` has a checkpoint's other settings, each as JSON."""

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
    bad_words_ids: Any = ()
    suppress_tokens: Any = ()
    begin_suppress_tokens: Any = ()
    kept: tuple[tuple[str, str], ...] = ()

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
            if name in GENERATION_KEYS or value != _NOT_FOLLOWED.get(name, value)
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
            for name in given.keys() - {*GENERATION_KEYS, *_TOKEN_IDS, "transformers_version", "_from_model_config"}
            if "model_type" not in stored or name in (*_NOT_FOLLOWED, "num_return_sequences", "diversity_penalty")
        ]
        settings = cls()
        for name in (name for name in GENERATION_KEYS if name in given):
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

    def changed(self, changes: Mapping[str, Any], prefix: int = 1) -> Self:
        """New tokens are counted after a `prefix` of that length."""
        kept = tuple(pair for pair in self.kept if pair[0] not in changes)
        changes = {
            name: x
            for name, x in changes.items()
            if x is not None or name in GENERATION_KEYS or name not in self.others
        }
        for name in changes.keys() - GENERATION_KEYS:
            raise UsageError(f"There is no generation setting {name}. {suggestion(name, GENERATION_KEYS)}")
        for end in ("min", "max"):
            if (count := changes.pop(f"{end}_new_tokens", None)) is not None:
                changes[f"{end}_length"] = whole_number(f"{end}_new_tokens", count, int(end == "max")) + prefix
        return dataclasses.replace(self, **changes, kept=kept)


def _ids(name: str, given: Any) -> tuple[int, ...]:
    if not isinstance(given, list | tuple | None):
        raise UsageError(f"{name} must be a list of token ids, not {given!r}.")
    return tuple(whole_number(name, id, 0) for id in given or ())


GENERATION_KEYS = (
    *(field.name for field in dataclasses.fields(GenerationSettings) if field.name != "kept"),
    "min_new_tokens",
    "max_new_tokens",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LEDConfig(PoolingFields, ModelConfig):
    """The encoder-decoder's architecture. The defaults are those of led-base-16384.

    `attention_window`, `attention_dilation` and the `pooling_` fields are the encoder's, as in `LongformerConfig`.

    Attributes:
        generation: The defaults of `generate`, as a dict of its settings.
    """

    MODEL_TYPE: ClassVar[str] = "longformer_jax_led"
    EXTRA_FILES: ClassVar[Mapping[str, str]] = {"generation": "generation_config.json"}
    tie_word_embeddings: ClassVar[bool] = True

    vocab_size: int = 50265
    d_model: int = 768
    encoder_layers: int = 6
    encoder_attention_heads: int = 12
    encoder_ffn_dim: int = 3072
    decoder_layers: int = 6
    decoder_attention_heads: int = 12
    decoder_ffn_dim: int = 3072
    max_encoder_position_embeddings: int = 16384
    max_decoder_position_embeddings: int = 1024
    attention_window: Any = 1024
    attention_dilation: Any = 1
    activation_function: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    init_std: float = 0.02
    pad_token_id: int = 1
    bos_token_id: int = 0
    eos_token_id: int = 2
    decoder_start_token_id: int = 2
    generation: Any = None

    def __post_init__(self) -> None:
        values: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            if field.type is int:
                values[field.name] = whole_number(
                    field.name, getattr(self, field.name), int(field.name not in _TOKEN_IDS)
                )
            elif field.type is float:
                values[field.name] = real_number(field.name, getattr(self, field.name), 0, below=1)
        for name in ("encoder_attention_heads", "decoder_attention_heads"):
            if self.d_model % getattr(self, name):
                raise UsageError(f"d_model ({self.d_model}) must be a multiple of {name} ({getattr(self, name)}).")
        given, encoder = self.generation, self.encoder
        values["generation"] = (
            given if isinstance(given, GenerationSettings) else GenerationSettings().changed(given or {})
        )
        values |= {
            name: getattr(encoder, name) for name in ("attention_window", "attention_dilation", "pooling_layers")
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)
        for name in _TOKEN_IDS:
            if getattr(self, name) >= self.vocab_size:
                raise UsageError(f"{name} ({getattr(self, name)}) must be below vocab_size ({self.vocab_size}).")

    @property
    def encoder(self) -> LongformerConfig:
        """For the encoder's layers, which are Longformer's."""
        return LongformerConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.d_model,
            num_hidden_layers=self.encoder_layers,
            num_attention_heads=self.encoder_attention_heads,
            intermediate_size=self.encoder_ffn_dim,
            attention_window=self.attention_window,
            attention_dilation=self.attention_dilation,
            hidden_act=self.activation_function,
            hidden_dropout_prob=self.dropout,
            attention_probs_dropout_prob=self.attention_dropout,
            initializer_range=self.init_std,
            **self.pooling_fields(),
        )

    @property
    def initializer_range(self) -> float:
        return self.init_std

    @property
    def max_length(self) -> int:
        """The longest input."""
        return self.max_encoder_position_embeddings

    def to_dict(self) -> JsonDict:
        """What config.json holds, and under "generation" what generation_config.json does."""
        fields = dataclasses.asdict(self) | {"format_version": FORMAT_VERSION, "is_encoder_decoder": True}
        fields["generation"] = self.generation.to_dict() | {name: getattr(self, name) for name in _TOKEN_IDS}
        if self.attention_dilation != 1 or self.pooling_layers:
            return refused_by_transformers(self.MODEL_TYPE, fields)
        fields = {name: x for name, x in fields.items() if name not in ("attention_dilation", *POOLING_FIELDS)}
        return fields | {"model_type": "led", "attention_window": list(self.encoder.per_layer("attention_window"))}

    @classmethod
    def from_dict(cls, stored: Json, **overrides: object) -> Self:
        kind = stored["model_type"]
        if kind == "bart" and "attention_window" in stored:
            raise UsageError("The model is a BART that other code made long. Use a copy in transformers' LED layout.")
        if kind not in LED_MODEL_TYPES:
            cure = "Make it one with convert_roberta.py or lf.convert" if kind == "bart" else "Check the path"
            raise UsageError(f"The model is a {kind!r}, not an LED. {cure}.")
        if stored.get("tie_word_embeddings") is False:
            raise UsageError("The model's embeddings are not tied to its output layer, as BART's and LED's are.")
        decoding = stored.get("generation", stored)
        if "generation" in stored and decoding.get("decoder_start_token_id") is None:
            decoding = {**decoding, "decoder_start_token_id": decoding.get("bos_token_id")}  # as transformers does
        # transformers decodes with the generation settings' tokens, and trains with the config's.
        for name in ("eos_token_id", "decoder_start_token_id"):
            if decoding.get(name) not in (None, own := stored.get(name, getattr(cls, name)), [own]):
                raise UsageError(f"The model's config and its generation settings differ in {name}. Make them agree.")
        generation: Any = overrides.pop("generation", None)
        if not isinstance(generation, GenerationSettings):
            generation = GenerationSettings.from_dict(decoding).changed(generation or {})
        # Checkpoints from the authors' code keep a key of this name, which transformers ignores.
        ours = {} if kind == cls.MODEL_TYPE else {"attention_dilation": 1}
        return from_fields(cls, _TRANSFORMERS_DEFAULTS | dict(stored) | ours | {"generation": generation}, overrides)


LED_MODEL_TYPES = ("led", LEDConfig.MODEL_TYPE)
