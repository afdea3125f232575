"""The paper's character-level language model: a pre-LN decoder on dilated sliding windows."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from longformer_jax.attention import checks
from longformer_jax.attention.band import Band
from longformer_jax.devices.sharding import by_token, gathered
from longformer_jax.errors import UsageError
from longformer_jax.files import Json, JsonDict
from longformer_jax.layers import inputs
from longformer_jax.layers.config import BandedConfig
from longformer_jax.layers.dense import DType, Linear, look_up, vocabulary_logits
from longformer_jax.layers.dropout import DropoutKeys
from longformer_jax.layers.self_attention import Context, LayerCache, SelfAttention, call_layer
from longformer_jax.models.pretrained import Pretrained


@dataclasses.dataclass(frozen=True, kw_only=True)
class CharLMConfig(BandedConfig):
    """The character LM's architecture. The defaults have the size of the paper's small model.

    Attributes:
        attention_window: How many earlier tokens a token sees: an int, or one per layer.
        attention_dilation: The stride between them: an int, or one entry per layer, each an int or one per head.
        position_embedding_type: "relative" (Transformer-XL's, as in the paper), "rotary" or "alibi".
        rope_theta: The base of the rotary positions' wavelengths.
        attn_logit_softcapping: The soft cap on every score, or None.
        attention_sinks: Whether each layer learns a sink for each head.
    """

    MODEL_TYPE = "longformer_jax_char_lm"
    CAUSAL = True
    POSITION_TYPES = ("relative", "rotary", "alibi")

    vocab_size: int = 256
    hidden_size: int = 512
    num_attention_heads: int = 8
    intermediate_size: int = 2048
    position_embedding_type: str = "relative"
    hidden_dropout_prob: float = 0.2
    attention_probs_dropout_prob: float = 0.0

    @classmethod
    def from_dict(cls, stored: Json, **overrides: object) -> Self:
        if stored["model_type"] != cls.MODEL_TYPE:
            raise UsageError(f"The model is a {stored['model_type']!r}, not a character LM. Check the path.")
        return super().from_dict(stored, **overrides)


class Cache(NamedTuple):
    position: Array
    layers: tuple[LayerCache, ...]


class CharLMOutput(NamedTuple):
    logits: Float[Array, "batch length vocabulary"]  # for the next token, in float32
    cache: Cache | None


class Layer(nnx.Module):
    def __init__(
        self, config: CharLMConfig, band: Band, *, dtype: DType, implementation: str | None, rngs: nnx.Rngs
    ) -> None:
        size, wide = config.hidden_size, config.intermediate_size
        linear = functools.partial(Linear, spread=config.initializer_range, dtype=dtype, rngs=rngs)
        self.dropout_rate = config.hidden_dropout_prob
        self.attention_norm = _layer_norm(config, dtype, rngs)
        self.attention = SelfAttention(
            config, band, dtype=dtype, implementation=implementation, rngs=rngs, use_bias=False
        )
        self.attention_output = linear(size, size, use_bias=False)
        self.feed_forward_norm = _layer_norm(config, dtype, rngs)
        self.intermediate = linear(size, wide, use_bias=True)
        self.output = linear(wide, size, use_bias=True)

    def __call__(
        self,
        hidden: Float[Array, "batch length hidden"],
        context: Context,
        dropout: DropoutKeys,
        cache: LayerCache | None,
    ) -> tuple[Float[Array, "batch length hidden"], LayerCache | None]:
        with jax.named_scope("attention"):
            result = self.attention(self.attention_norm(hidden), context, dropout.at(0), cache)
            attended, cache = (result, None) if cache is None else result
            hidden += dropout.at(1).drop(self.attention_output(attended), self.dropout_rate)
        with jax.named_scope("feed_forward"):
            wide = jax.nn.gelu(self.intermediate(self.feed_forward_norm(hidden)), approximate=True)
            hidden += dropout.at(2).drop(self.output(dropout.at(3).drop(wide, self.dropout_rate)), self.dropout_rate)
        return by_token(hidden), cache


class CharLM(Pretrained):
    """Predicts the next byte.

    Args:
        config: The architecture.
        rngs: Draws the initial weights. The model keeps no random state.
        dtype: The dtype of matmuls; float32 by default. Weights, the residual stream and logits stay float32.
        implementation: The attention back end, as in `banded_attention`.
        remat: Recompute each layer in the backward pass instead of keeping its activations.
        residual_dtype: Only float32.

    Example:
        >>> import longformer_jax as lf, numpy as np
        >>> from flax import nnx
        >>> config = lf.CharLMConfig(hidden_size=64, num_hidden_layers=2, attention_window=(16, 64))
        >>> lf.CharLM(config, rngs=nnx.Rngs(0))(np.array([list(b"Longformer")])).logits.shape
        (1, 10, 256)
    """

    CONFIG = CharLMConfig
    PER_TOKEN = ("embedding", "logit_bias")

    config: CharLMConfig

    def __init__(
        self,
        config: CharLMConfig,
        *,
        rngs: nnx.Rngs,
        dtype: DType = None,
        implementation: str | None = None,
        remat: bool = False,
        residual_dtype: DType = None,
    ) -> None:
        if jnp.dtype(residual_dtype or "float32") != jnp.float32:
            raise UsageError("The character LM keeps its hidden states in float32. Leave out residual_dtype.")
        dtype = inputs.compute_dtype(dtype, implementation)
        self.config, self.dtype, self.remat = config, dtype, remat
        normal = nnx.initializers.normal(config.initializer_range)
        self.embedding = nnx.Param(normal(rngs.params(), (config.vocab_size, config.hidden_size), jnp.float32))
        shifts = (2, config.num_attention_heads, config.head_dim)
        relative = config.position_embedding_type == "relative"
        self.query_shifts = nnx.Param(normal(rngs.params(), shifts, jnp.float32)) if relative else None
        self.layers = nnx.List(
            [Layer(config, band, dtype=dtype, implementation=implementation, rngs=rngs) for band in config.bands]
        )
        self.final_norm = _layer_norm(config, dtype, rngs)
        self.logit_bias = nnx.Param(jnp.zeros(config.vocab_size, jnp.float32))

    def __call__(
        self,
        input_ids: ArrayLike,
        *,
        attention_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        dropout_key: Array | None = None,
        cache: Cache | None = None,
    ) -> CharLMOutput:
        """Gives `logits`, and the `cache` to continue from if one was passed.

        Args:
            input_ids: `[batch, length]` byte values. One out of range is an error, and gives NaN under `jit`.
            attention_mask: `[batch, length]`, false at padding.
            segment_ids: `[batch, length]`, for packed documents.
            dropout_key: One PRNG key, or one per row. Without it there is no dropout.
            cache: From `init_cache`, or from the previous call on the same text.
        """
        config = self.config
        input_ids = inputs.indices("input_ids", input_ids, config.vocab_size, "Encode text as bytes first.")
        batch, length = input_ids.shape
        if cache is not None:
            self._check_cache(cache, batch, masked=attention_mask is not None or segment_ids is not None)
        positions = jnp.arange(length, dtype=jnp.int32) + (0 if cache is None else cache.position)
        context = Context(
            positions,
            checks.attention_mask(attention_mask, (batch, length)),
            checks.segment_ids(segment_ids, (batch, length)),
            None if self.query_shifts is None else (self.query_shifts[0], self.query_shifts[1]),
        )
        dropout = inputs.dropout_keys(dropout_key, batch, positions)

        embedding = self.embedding[...]
        hidden = by_token(look_up(gathered(embedding), input_ids)) * config.hidden_size**0.5
        hidden = dropout.at(0).drop(hidden, config.hidden_dropout_prob)
        layer_caches: list[LayerCache] = []
        per_layer = dropout.for_layers(2, len(self.layers), sites=4, heads=config.num_attention_heads)
        for number, layer in enumerate(self.layers):
            own = cache and cache.layers[number]
            hidden, layer_cache = call_layer(layer, hidden, context, per_layer[number], own, remat=self.remat)
            layer_caches.append(layer_cache)
        hidden = dropout.at(1).drop(self.final_norm(hidden), config.hidden_dropout_prob)
        logits = vocabulary_logits(hidden, embedding, self.logit_bias[...], self.dtype)
        return CharLMOutput(logits, cache and Cache(cache.position + length, tuple(layer_caches)))

    def init_cache(self, batch_size: int = 1) -> Cache:
        """The state before any text, for feeding a text in pieces. Its size is fixed by the windows."""
        return Cache(jnp.zeros((), jnp.int32), tuple(layer.attention.empty_cache(batch_size) for layer in self.layers))

    def stored_config(self) -> JsonDict:
        """What config.json holds."""
        return self.config.to_dict()

    def _check_cache(self, cache: Cache, batch: int, masked: bool) -> None:
        if masked:
            raise UsageError("A cache continues one unpadded text per row. Leave out attention_mask and segment_ids.")
        if [layer.key.shape[:2] for layer in cache.layers] != [(batch, band.reach) for band in self.config.bands]:
            raise UsageError(f"The cache is for another model or batch size. Start from model.init_cache({batch}).")


def _layer_norm(config: CharLMConfig, dtype: DType, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(config.hidden_size, epsilon=config.layer_norm_eps, dtype=dtype, rngs=rngs)
