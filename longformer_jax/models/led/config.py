"""LED's config, and how it reads and writes transformers' files."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from longformer_jax.errors import UsageError, real_number, whole_number
from longformer_jax.files import Json, JsonDict
from longformer_jax.layers.config import FORMAT_VERSION, ModelConfig, PerLayer, from_fields, refused_by_transformers
from longformer_jax.models.longformer.config import POOLING_FIELDS, LongformerConfig, PoolingFields
from longformer_jax.weights.generation import TOKEN_IDS, GenerationSettings

# What a key that a config.json leaves out means to transformers, where that is not our default.
_TRANSFORMERS_DEFAULTS = {"d_model": 1024, "attention_window": 512} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 12), ("attention_heads", 16), ("ffn_dim", 4096))
}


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
    attention_window: PerLayer = 1024
    attention_dilation: PerLayer = 1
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
        values: dict[str, object] = {}
        for field in dataclasses.fields(self):
            if field.type is int:
                values[field.name] = whole_number(
                    field.name, getattr(self, field.name), int(field.name not in TOKEN_IDS)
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
        for name in TOKEN_IDS:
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
        fields["generation"] = self.generation.to_dict() | {name: getattr(self, name) for name in TOKEN_IDS}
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
