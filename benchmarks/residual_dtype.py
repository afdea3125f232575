"""Scores a long roberta-base with bfloat16 matmuls, with its residual stream in float32 and in bfloat16.

    python -m benchmarks.residual_dtype --data wiki.valid.raw [--sequences N]

The exit status is 1 if the two differ by more than 0.01 bits per masked token.
"""

import argparse
import os
import sys
import tempfile

TOLERANCE = 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--sequences", type=int, help="of 4,096 tokens (default: the whole file)")
    arguments = parser.parse_args()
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
    difference = abs(bits["bfloat16"] - bits["float32"])
    print(f"Difference {difference:.4f}, at most {TOLERANCE}: {'met' if difference <= TOLERANCE else 'MISSED'}")
    return int(not difference <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
