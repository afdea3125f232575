"""Converts roberta-base in each way, and scores it against the figures that Longformer's authors published.

    python -m benchmarks.mlm_table --data wiki.valid.raw

The file is the validation set of WikiText-103 (raw). The exit status is 1 if a target is missed.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import longformer_jax as lf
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    arguments = parser.parse_args()
    missed = False
    print("model                 bits per masked token  masked tokens")
    for name, (options, lowest, highest) in ROWS.items():
        with tempfile.TemporaryDirectory() as scratch:
            lf.convert("FacebookAI/roberta-base", Path(scratch, "model"), global_tokens="none", **options)
            scores = TrainedModel(f"{scratch}/model").score_masked(Corpus(arguments.data))
        bits = scores["bits_per_masked_token"]
        met = lowest <= bits <= highest
        verdict = f"{lowest:.3f} to {highest:.3f}: {'met' if met else 'MISSED'}" if lowest else ""
        print(f"{name:22}{bits:21.3f}{scores['masked_tokens']:15,}  {verdict}", flush=True)
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
