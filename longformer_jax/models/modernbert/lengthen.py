"""Raises a ModernBERT's limit, or gives its full layers a window. Its positions are rotary, so no weight changes."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from longformer_jax.devices import cards
from longformer_jax.errors import UsageError
from longformer_jax.files import Json
from longformer_jax.models.dense_formula import DenseLayers, dense_activation
from longformer_jax.models.lengthen import Compared, Encoding, Lengthener, Original, Plan, Request, as_float32, left_out
from longformer_jax.models.modernbert import encoder
from longformer_jax.models.modernbert.config import FULL, NAMES, ModernBertConfig
from longformer_jax.models.pretrained import Checkpoint, assemble, read_checkpoint
from longformer_jax.weights.folder import Source
from longformer_jax.weights.tokenizer import Tokenizer


class ModernBertLengthener(Lengthener[ModernBertConfig, Original[ModernBertConfig]]):
    def as_long_config(self, stored: Json, tokenizer: Tokenizer | None) -> tuple[ModernBertConfig, bool]:
        return ModernBertConfig.from_dict(stored), False

    def check(self, name: str, config: ModernBertConfig, request: Request) -> None:
        if request.positions not in (None, "copy"):
            raise UsageError("ModernBERT has rotary positions, and so no table to extend. Leave out the positions.")
        dataclasses.replace(config, **request.changes)

    def read(self, source: Source, stored: Json, tokenizer: Tokenizer, encoder_only: bool) -> Original:
        config, arrays, named = read_checkpoint(encoder.ModernBertModel, source, {})
        keeps_head = not encoder_only and any(hasattr(encoder, name) for name in named)
        dropped = [] if keeps_head else list(filter(NAMES.is_head, arrays))
        head = " or ".join(named) or "a class that config.json does not name"
        return Original(
            name=source.name,
            config=config,
            is_short=False,
            arrays={name: as_float32(x) for name, x in arrays.items() if name not in dropped},
            architectures=named if keeps_head else ("ModernBertModel",),
            left_out=left_out(dropped, f"the head of {head}"),
            lost_head=head if dropped and not encoder_only else None,
        )

    def plan(self, original: Original, request: Request) -> Plan[ModernBertConfig]:
        length = request.length or original.config.max_length
        return Plan(dataclasses.replace(original.config, max_position_embeddings=length, **request.changes))

    def apply(self, original: Original, plan: Plan) -> Checkpoint:
        return Checkpoint(plan.config, original.arrays, original.architectures)

    def as_original(self, original: Original, plan: Plan, long: Checkpoint) -> tuple[Checkpoint, int] | None:
        is_changed = long.config.attention_window != original.config.attention_window
        return (long._replace(config=original.config), original.config.max_length) if is_changed else None

    def notes(self, original: Original, plan: Plan) -> list[str]:
        if plan.config.attention_window is not None:
            return ["transformers has no window in the full layers, so open it there with trust_remote_code=True."]
        return ["It keeps its full attention, whose cost is quadratic in the length. --window makes it linear."]

    def outputs(self, original: Original, plan: Plan, long: Checkpoint, encoding: Encoding) -> Compared:
        config = long.config
        ids = np.array(encoding["input_ids"][: min(64, 1 + (config.attention_window or 128) // 2)])
        headless = Checkpoint(config, {name: x for name, x in long.arrays.items() if not NAMES.is_head(name)})
        model = assemble(encoder.ModernBertModel, headless, original.name, {"implementation": "chunked"})
        with jax.default_matmul_precision("highest"):
            hidden = cards.jit(lambda model: model(ids[None]).last_hidden_state[0])(model)
        return len(ids), [hidden], [_dense_encoder(original.arrays, original.config, ids)]


def _dense_encoder(arrays: Mapping[str, np.ndarray], config: ModernBertConfig, ids: np.ndarray) -> np.ndarray:
    net, places = DenseLayers(arrays, config.hidden_activation, config.norm_eps), np.arange(len(ids))
    window = np.where(np.abs(places - places[:, None]) <= config.local_attention // 2, 0, -np.inf)
    x = net.norm(arrays["embeddings.tok_embeddings.weight"][ids].astype(np.float64), "embeddings.norm")
    for number, kind in enumerate(config.types):
        layer = f"layers.{number}"
        normed = net.norm(x, f"{layer}.attn_norm") if number else x
        names = [f"{layer}.attn.{name}" for name in ("query", "key", "value", "Wo")]
        bias, theta = (0 * places, config.global_rope_theta) if kind == FULL else (window, config.local_rope_theta)
        x = x + net.attend(normed, normed, names, config.num_attention_heads, bias=bias, rope_theta=theta)
        wide, gate = np.split(net.linear(net.norm(x, f"{layer}.mlp_norm"), f"{layer}.mlp.Wi"), 2, axis=1)
        x = x + net.linear(dense_activation(config.hidden_activation, wide) * gate, f"{layer}.mlp.Wo")
    return net.norm(x, "final_norm")
