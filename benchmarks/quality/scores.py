"""Trains the character LM with a soft cap, with sinks and with ALiBi, and tests each at four times its length."""

import argparse
import dataclasses
from pathlib import Path
from typing import cast

import jax
import numpy as np
import optax

import longformer_jax as lf
from benchmarks.target import Findings
from longformer_jax.cli.process import keep_freed_memory
from longformer_jax.data.readers import corpora
from longformer_jax.data.readers.files import read_bytes
from longformer_jax.models.pretrained import named_arrays, with_arrays

VARIANTS = {
    "as shipped": {},
    "soft cap": {"attn_logit_softcapping": 5.0},
    "sinks": {"attention_sinks": True},
    "rotary": {"position_embedding_type": "rotary"},
    "ALiBi": {"position_embedding_type": "alibi"},
}
LONGER = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="a text, such as the start of enwik8")
    parser.add_argument("--config", default="enwik8:tiny", help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=Path("runs/scores"), help="for the runs, which resume")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)


def run(arguments: argparse.Namespace) -> Findings:
    keep_freed_memory()
    text = corpora.split(read_bytes(arguments.data))["test"].astype(np.int32)
    yield f"Bits per character at the last stage's length, at {LONGER} times that, and with the windows widened too"
    for name in arguments.variants:
        config = lf.load_config(arguments.config)
        config.data.path = str(arguments.data)
        config.model.update(VARIANTS[name])
        model = cast(lf.CharLM, lf.train(config, arguments.output / name.replace(" ", "-")))
        windows = tuple(LONGER * x for x in model.config.per_layer("attention_window"))
        wider = lf.CharLM.abstract(dataclasses.replace(model.config, attention_window=windows))
        length = int(np.max(config.stages.length))
        scored = text[: (len(text) - 1) // (LONGER * length) * LONGER * length + 1]
        tests = (model, length), (model, LONGER * length), (with_arrays(wider, named_arrays(model)), LONGER * length)
        yield f"{name:12}" + "".join(f"{_bits(own, scored, size):8.3f}" for own, size in tests)


def _bits(model: lf.CharLM, text: np.ndarray, length: int) -> float:
    """In sequences that do not overlap."""
    rows = zip(text[:-1].reshape(-1, 1, length), text[1:].reshape(-1, 1, length), strict=True)
    return float(np.mean([_nats(model, *row) for row in rows]) / np.log(2))


@jax.jit
def _nats(model: lf.CharLM, ids: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(ids).logits, labels).mean()
