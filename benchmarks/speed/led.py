"""Summarises a long transcript with a converted bart-large-cnn, here and in transformers, and checks the speed targets.

examples/qmsum.py writes the data. Needs the compare extra and 16 GB of memory.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.target import Findings, Target
from benchmarks.tools.process import in_own_process, peak_gigabytes

LEAST_TOKENS = 8001


class Summary(NamedTuple):
    encoder_seconds: float
    decoder_seconds: float  # with the cross-attention's keys and values
    peak_gigabytes: float
    tokens: list[int]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def ours(folder: Path, ids: np.ndarray) -> Summary:
    """The two halves of `generate`. Compiling is not timed."""
    import jax

    import longformer_jax as lf
    from longformer_jax.layers.dropout import DropoutKeys

    model = lf.LEDForConditionalGeneration.from_pretrained(folder)
    tokens, context = model._read(ids, None, None, None, None, None)
    encode = jax.jit(lambda model, x: model._encode(x, context, DropoutKeys(None, context.positions)))
    encode = encode.lower(model, tokens).compile()  # type: ignore[assignment]
    encoded, encoder_seconds = timed(lambda: encode(model, tokens).block_until_ready())
    write = jax.jit(
        lambda model, x: model._decode(x, context, model._prefix(None, len(x)), model.config.generation, None)
    )
    write = write.lower(model, encoded).compile()  # type: ignore[assignment]
    written, decoder_seconds = timed(lambda: write(model, encoded)[0].tolist())
    return Summary(
        encoder_seconds, decoder_seconds, peak_gigabytes(), [x for x in written if x != model.config.pad_token_id]
    )


def theirs(folder: Path, ids: np.ndarray) -> Summary:
    import torch
    import transformers

    model, tokens = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), torch.tensor(ids)
    mask, first = torch.ones_like(tokens), (torch.arange(ids.shape[1]) == 0)[None].long()
    with torch.inference_mode():
        encoded, encoder_seconds = timed(lambda: model.led.encoder(tokens, mask, global_attention_mask=first))
        written, decoder_seconds = timed(
            lambda: model.generate(encoder_outputs=encoded, attention_mask=mask)[0].tolist()
        )
    return Summary(encoder_seconds, decoder_seconds, peak_gigabytes(), written)


def convert(folder: Path) -> None:
    import longformer_jax as lf

    print(lf.convert("facebook/bart-large-cnn", folder), flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="its shortest document of over 8,000 tokens is taken")
    parser.add_argument("--model", type=Path, help="a folder that is already converted")


def run(arguments: argparse.Namespace) -> Findings:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import transformers

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.model or Path(scratch, "model")
        if arguments.model is None:
            in_own_process(convert, folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        documents = [json.loads(line)["document"] for line in arguments.data.read_text(encoding="utf-8").splitlines()]
        ids = min((x for x in tokenizer(documents, truncation=True)["input_ids"] if len(x) >= LEAST_TOKENS), key=len)
        print(f"{len(ids):,} tokens", flush=True)
        results = []
        for name, summarize in (("ours", ours), ("transformers", theirs)):
            results.append(result := in_own_process(summarize, folder, np.array([ids])))
            print(
                f"{name}: encoder {result.encoder_seconds:.1f} s, decoding {result.decoder_seconds:.1f} s for "
                f"{len(result.tokens)} tokens, peak {result.peak_gigabytes:.1f} GB\n"
                f"  {tokenizer.decode(result.tokens, skip_special_tokens=True)!r}",
                flush=True,
            )
    own, peer = results
    yield Target("the same tokens", own.tokens == peer.tokens, "at least", 1)
    yield Target("speed-up of the encoder", peer.encoder_seconds / own.encoder_seconds, "at least", 2)
    yield Target("speed-up of decoding", peer.decoder_seconds / own.decoder_seconds, "at least", 1)
