"""python convert_roberta.py --model ID_OR_FOLDER --output DIR [--max_length 4096] [--window 512]"""

import sys

from longformer_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
