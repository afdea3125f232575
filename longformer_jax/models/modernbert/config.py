"""ModernBERT's config and tensor names, and how they read and write transformers' files."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from longformer_jax.attention.band import FULL_REACH, Band
from longformer_jax.errors import UsageError, one_of, real_number, whole_number
from longformer_jax.files import Json, JsonDict
from longformer_jax.layers.config import EncoderConfig, from_fields
from longformer_jax.layers.dense import ACTIVATIONS
from longformer_jax.settings import Value
from longformer_jax.weights.folder import Arrays
from longformer_jax.weights.names import NameTable

FULL, SLIDING = "full_attention", "sliding_attention"

_DROPOUTS = ("embedding_dropout", "mlp_dropout", "classifier_dropout")
_ROLES = ("query", "key", "value")


def _derived(default: Value) -> Value:
    return dataclasses.field(default=default, init=False, repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModernBertConfig(EncoderConfig):
    """ModernBERT's architecture. The fields are transformers', and the defaults are those of ModernBERT-base.

    Attributes:
        local_attention: The window of the sliding layers, both sides together.
        global_attn_every_n_layers: Layer 0 has full attention, and so has every such layer after it.
        layer_types: In place of that, "full_attention" or "sliding_attention" for each layer.
        attention_window: Gives the full layers this window and global tokens, which makes the cost linear in the
            length. transformers opens such a model only with `trust_remote_code=True`.
        global_tokens: For those layers, as in `LongformerConfig`. The sliding layers never have any.
        max_position_embeddings: The longest input that the commands give it. A call of the model takes any length.
        classifier_pooling: "cls" or "mean".
    """

    MODEL_TYPE = "longformer_jax_modernbert"
    TORCH_CONFIG = "ModernBertJaxConfig"
    PACKS = True
    LATER_FIELDS: ClassVar = {}

    vocab_size: int = 50368
    num_hidden_layers: int = 22
    intermediate_size: int = 1152
    hidden_activation: str = "gelu"
    max_position_embeddings: int = 8192
    local_attention: int = 128
    global_attn_every_n_layers: int = 3
    layer_types: Any = None
    attention_window: Any = None
    global_tokens: str = "special"
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    decoder_bias: bool = True
    classifier_bias: bool = False
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    mlp_dropout: float = 0.0
    classifier_dropout: float = 0.0
    classifier_pooling: str = "cls"
    classifier_activation: str = "gelu"
    pad_token_id: int = 50283
    bos_token_id: int | None = 50281
    cls_token_id: int | None = 50281
    eos_token_id: int | None = 50282
    sep_token_id: int | None = 50282

    # What the shared layers read, under their names.
    attn_logit_softcapping: float | None = _derived(None)
    attention_sinks: bool = _derived(False)
    hidden_dropout_prob: float = _derived(0.0)
    attention_probs_dropout_prob: float = _derived(0.0)
    layer_norm_eps: float = _derived(1e-5)
    position_embedding_type: str = _derived("rotary")
    rope_theta: float = _derived(10_000.0)
    type_vocab_size: int = _derived(1)
    dense_length: int | None = _derived(None)

    def __post_init__(self) -> None:
        for name in (*_DROPOUTS, "attention_dropout", "norm_eps"):
            self._store(name, real_number(name, getattr(self, name), 0, below=1))
        for name in ("global_rope_theta", "local_rope_theta"):
            self._store(name, real_number(name, getattr(self, name), 1))
        self._store("hidden_dropout_prob", self.classifier_dropout)
        self._store("attention_probs_dropout_prob", self.attention_dropout)
        self._store("layer_norm_eps", self.norm_eps)
        super().__post_init__()
        whole_number("max_position_embeddings", self.max_position_embeddings, 1)
        one_of("hidden_activation", self.hidden_activation, ACTIVATIONS)
        one_of("classifier_activation", self.classifier_activation, ACTIVATIONS)
        one_of("classifier_pooling", self.classifier_pooling, ("cls", "mean"))

    def _check_bands(self) -> None:
        one_of("ModernBERT's attention_dilation", self.attention_dilation, (1,))
        self._store("local_attention", whole_number("local_attention", self.local_attention, 2))
        if self.attention_window is not None:
            self._store("attention_window", whole_number("attention_window", self.attention_window, 2))
            Band.parse(self.attention_window, 1, False, 1)
        whole_number("global_attn_every_n_layers", self.global_attn_every_n_layers, 1)
        if (given := self.layer_types) is not None:
            for kind in (types := self.per_layer("layer_types")):
                one_of("layer_types", kind, (FULL, SLIDING))
            self._store("layer_types", None)
            self._store("layer_types", None if types == self.types else tuple(given))

    @property
    def types(self) -> tuple[str, ...]:
        usual = (SLIDING if n % self.global_attn_every_n_layers else FULL for n in range(self.num_hidden_layers))
        return self.layer_types or tuple(usual)

    @property
    def bands(self) -> tuple[Band, ...]:
        sides = {FULL: (self.attention_window or 2 * FULL_REACH) // 2, SLIDING: self.local_attention // 2}
        return tuple(Band(sides[kind], sides[kind], (1,) * self.num_attention_heads, False) for kind in self.types)

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def needs_global_tokens(self) -> bool:
        return self.attention_window is not None

    def to_dict(self) -> JsonDict:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}
        del fields["attention_dilation"]
        thetas = {FULL: self.global_rope_theta, SLIDING: self.local_rope_theta}
        fields["rope_parameters"] = {kind: {"rope_type": "default", "rope_theta": x} for kind, x in thetas.items()}
        fields = self._as_stored({"format_version": 2, **fields, "layer_types": list(self.types)})
        if (window := fields.pop("attention_window")) is None:
            return {"model_type": "modernbert", **fields}
        # Our type stops transformers' `AutoModel`, and the null window its named classes.
        ours = {"local_attention": None, "local_window": self.local_attention, "layer_windows": window}
        return {"model_type": self.MODEL_TYPE, **fields, **ours}

    @classmethod
    def from_dict(cls, stored: Json, **overrides: object) -> Self:
        if stored["model_type"] not in ("modernbert", cls.MODEL_TYPE):
            raise UsageError(f"The model is a {stored['model_type']!r}, not a ModernBERT. Check the path.")
        fields = dict(cls._without_replaced_labels(stored, overrides))
        fields = {key: value for key, value in fields.items() if value is not None and key != "attention_window"}
        if stored["model_type"] == cls.MODEL_TYPE:
            fields["local_attention"] = stored.get("local_window")
        if "local_rope_theta" in stored and stored["local_rope_theta"] is None:
            fields["local_rope_theta"] = fields.get("global_rope_theta", cls.global_rope_theta)
        for kind, key in ((FULL, "global_rope_theta"), (SLIDING, "local_rope_theta")):
            rope = (fields.get("rope_parameters", {}).get(kind) or {}) | fields.get("rope_scaling", {})
            if (method := rope.get("rope_type", rope.get("type", "default"))) != "default":
                raise UsageError(f"The model scales its rotary positions by {method!r}. Only plain ones are supported.")
            fields |= {key: rope["rope_theta"]} if "rope_theta" in rope else {}
        # A run's config has the same keys for every encoder.
        if (rate := overrides.pop("hidden_dropout_prob", None)) is not None:
            overrides = dict.fromkeys(_DROPOUTS, rate) | overrides
        if (rate := overrides.pop("attention_probs_dropout_prob", None)) is not None:
            overrides = {"attention_dropout": rate} | overrides
        return from_fields(cls, fields, overrides)


class _Names(NameTable):
    """transformers joins a layer's three projections in one tensor."""

    def canonical(self, stored: Mapping[str, np.ndarray], tied: bool) -> Arrays:
        arrays = super().canonical(stored, tied)
        for name in [name for name in arrays if ".attn.Wqkv." in name]:
            parts = np.array_split(arrays.pop(name), len(_ROLES))
            arrays |= {name.replace("Wqkv", role): part for role, part in zip(_ROLES, parts, strict=True)}
        return arrays

    def as_saved(self, canonical: Mapping[str, np.ndarray]) -> Arrays:
        arrays = dict(canonical)
        for name in [name for name in arrays if re.search(r"\.attn\.query\.", name)]:
            parts = [arrays.pop(name.replace("query", role)) for role in _ROLES]
            arrays[name.replace("query", "Wqkv")] = np.concatenate(parts)
        return super().as_saved(arrays)

    def saved_name(self, ours: str) -> str:
        return re.sub(rf"\.attn\.({'|'.join(_ROLES)})\.", ".attn.Wqkv.", super().saved_name(ours))

    def place_in_joined(self, ours: str) -> int:
        return next((number for number, role in enumerate(_ROLES) if f".attention.{role}." in ours), 0)


NAMES = _Names(
    prefix="model.",
    parts=("embeddings", "layers", "final_norm"),
    shared=("head",),
    rules=(
        (r"^words$", "embeddings.tok_embeddings.weight"),
        (r"^embedding_norm\.", "embeddings.norm."),
        (r"\.attention\.", ".attn."),
        (r"\.attention_output\.", ".attn.Wo."),
        (r"\.attention_norm\.", ".attn_norm."),
        (r"\.intermediate\.", ".mlp.Wi."),
        (r"\.output\.", ".mlp.Wo."),
        (r"^lm_head\.decoder$", "decoder.weight"),
        (r"^lm_head\.bias$", "decoder.bias"),
        (r"^lm_head\.", "head."),
        (r"^classifier\.out_proj\.", "classifier."),
        (r"\.(kernel|scale)$", ".weight"),
    ),
    transposes=True,
    tied=("embeddings.tok_embeddings.weight", "decoder.weight"),
)
