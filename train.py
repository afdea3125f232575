"""python train.py --config configs/enwik8.py[:VARIANT] [--workdir DIR] [--config.KEY=VALUE ...]"""

import sys

from longformer_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
