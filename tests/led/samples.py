"""Small LEDs, and a small BART laid out as bart-large-cnn is."""

import json

import numpy as np
import safetensors.numpy

import longformer_jax as lf
from tests.encoder.samples import SOURCE_LENGTH, small_tokenizer

SIZES = {"d_model": 24, "encoder_attention_heads": 3, "decoder_attention_heads": 2, "encoder_layers": 2}
SIZES |= {"decoder_layers": 2, "encoder_ffn_dim": 40, "decoder_ffn_dim": 32}


def led_config(**fields):
    lengths = {"max_encoder_position_embeddings": 40, "max_decoder_position_embeddings": 16}
    return lf.LEDConfig(**SIZES | lengths | {"vocab_size": 12, "attention_window": (4, 8)} | fields)


def sources(vocab_size=12, rows=6, length=24):
    """Ids and a mask, padded on the right."""
    random = np.random.default_rng(0)
    mask = np.arange(length) < np.linspace(length, 3, rows).astype(int)[:, None]
    return np.where(mask, random.integers(3, vocab_size, (rows, length)), 1), mask.astype(int)


def write_bart(folder, **config):
    """It has one copy of the embeddings, no bias for the logits, and no row for the tokenizer's last token."""
    tokenizer = small_tokenizer()
    vocabulary = tokenizer.get_vocab()
    last = max(vocabulary, key=vocabulary.get)
    tokenizer.save_pretrained(folder)
    rules = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    rules["model"]["vocab"] |= {last: vocabulary["<mask>"], "<mask>": vocabulary[last]}
    next(token for token in rules["added_tokens"] if token["content"] == "<mask>")["id"] = vocabulary[last]
    (folder / "tokenizer.json").write_text(json.dumps(rules), encoding="utf-8")

    settings = {"model_type": "bart", "vocab_size": len(tokenizer) - 1, "max_position_embeddings": SOURCE_LENGTH}
    (folder / "config.json").write_text(json.dumps(SIZES | settings | config))
    shapes = {"decoder.embed_tokens.weight": (len(tokenizer) - 1, 24)}
    for side, wide, attentions in (("encoder", 40, ["self_attn"]), ("decoder", 32, ["self_attn", "encoder_attn"])):
        parts = {"layernorm_embedding": (24,)}
        for layer in ("layers.0", "layers.1"):
            parts |= {f"{layer}.{x}.{y}_proj": (24, 24) for x in attentions for y in ("q", "k", "v", "out")}
            parts |= {f"{layer}.{name}_layer_norm": (24,) for name in (*attentions, "final")}
            parts |= {f"{layer}.fc1": (wide, 24), f"{layer}.fc2": (24, wide)}
        shapes[f"{side}.embed_positions.weight"] = (SOURCE_LENGTH + 2, 24)
        for name, shape in parts.items():
            shapes |= {f"{side}.{name}.weight": shape, f"{side}.{name}.bias": shape[:1]}
    random = np.random.default_rng(1)
    arrays = {
        f"model.{name}": random.normal("norm" in name and "weight" in name, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
