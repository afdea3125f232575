"""Scores a long roberta-base with bfloat16 matmuls, with its residual stream in float32 and in bfloat16."""

import argparse
import os
import tempfile

from benchmarks.target import Findings, Target

TOLERANCE = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True)
    parser.add_argument("--sequences", type=int, help="of 4,096 tokens (default: the whole file)")


def run(arguments: argparse.Namespace) -> Findings:
    # Or XLA may skip the very roundings that are in question.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_allow_excess_precision=false"
    import longformer_jax as lf
    from longformer_jax.data.readers.documents import Corpus
    from longformer_jax.inference.trained import TrainedModel

    bits = {}
    with tempfile.TemporaryDirectory() as scratch:
        lf.convert("FacebookAI/roberta-base", f"{scratch}/model", global_tokens="none")
        for residual in ("float32", "bfloat16"):
            model = TrainedModel(f"{scratch}/model", dtype="bfloat16", residual_dtype=residual)
            scores = model.score_masked(Corpus(arguments.data), sequences=arguments.sequences)
            bits[residual] = scores["bits_per_masked_token"]
            print(f"{residual:9}{bits[residual]:.4f} bits on {scores['masked_tokens']:,} masked tokens", flush=True)
    yield Target("difference in bits", abs(bits["bfloat16"] - bits["float32"]), "at most", TOLERANCE)
