"""Converts roberta-base in each way, and scores it against the figures that Longformer's authors published.

The file is the validation set of WikiText-103 (raw).
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import longformer_jax as lf
from benchmarks.target import Findings, Target
from longformer_jax.data.readers.documents import Corpus
from longformer_jax.inference.trained import TrainedModel

TOLERANCE = 0.06

# A window of 1,024 over 512 tokens is full attention, so the first row is the source model itself. As in the paper,
# no token is global.
ROWS: dict[str, tuple[dict[str, Any], float, float]] = {
    "roberta-base, 512": ({"max_length": 512, "window": 1024}, 2.536 - TOLERANCE, 2.536 + TOLERANCE),
    "4,096, copy": ({"positions": "copy"}, 2.652 - TOLERANCE, 2.652 + TOLERANCE),
    "4,096, random": ({"positions": "random"}, 9, math.inf),
    "4,096, interpolate": ({"positions": "interpolate"}, 0, math.inf),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True)


def run(arguments: argparse.Namespace) -> Findings:
    print("model                 bits per masked token  masked tokens")
    for name, (options, lowest, highest) in ROWS.items():
        with tempfile.TemporaryDirectory() as scratch:
            lf.convert("FacebookAI/roberta-base", Path(scratch, "model"), global_tokens="none", **options)
            scores = TrainedModel(f"{scratch}/model").score_masked(Corpus(arguments.data))
        bits = scores["bits_per_masked_token"]
        yield f"{name:22}{bits:21.3f}{scores['masked_tokens']:15,}"
        yield from [Target(name, bits, "at least", lowest)] * (lowest > 0)
        yield from [Target(name, bits, "at most", highest)] * (highest < math.inf)
