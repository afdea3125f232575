"""The Longformer paper's character LM on text8. The recipe, and our choices in it, are those of enwik8.py.

    python train.py --config configs/text8.py          41M parameters; the paper reports 1.10 bits per character
    python train.py --config configs/text8.py:large    102M; the paper did not train it on text8
    python train.py --config configs/text8.py:tiny     the same five stages in under 20 minutes on 2 cores

The paper's result was not reproduced: it took 16 days on 4 GPUs.
"""

from ml_collections import ConfigDict

import longformer_jax as lf


def get_config(variant: str = "small") -> ConfigDict:
    config = lf.load_config(f"enwik8:{variant}")
    config.data.dataset = "text8"
    return config
