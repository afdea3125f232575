"""The Longformer paper's Table 4: how the windows are spread over the layers, and whether two heads are dilated.

    python train.py --config configs/ablation.py:rising        windows from 32 to 512; the paper reports 1.21 on text8
    python train.py --config configs/ablation.py:falling       from 512 to 32; 1.24
    python train.py --config configs/ablation.py:fixed         230 in every layer; 1.23
    python train.py --config configs/ablation.py:dilated       rising, with dilation on two heads; 1.20
    python train.py --config configs/ablation.py:rising-tiny   each also has a toy size, for 2 cores

The paper's row without dilation is `rising`. Each run is the small model's first stage, cut to 150,000 steps. None of
the paper's figures was reproduced; docs/results.md has the toy runs.
"""

from ml_collections import ConfigDict

import longformer_jax as lf
from longformer_jax.errors import one_of

PATTERNS = ("rising", "falling", "fixed", "dilated")


def get_config(variant: str = "dilated") -> ConfigDict:
    one_of("The variant", variant, (*PATTERNS, *(f"{pattern}-tiny" for pattern in PATTERNS)))
    pattern, _, tiny = variant.partition("-")
    config = lf.load_config("text8:tiny" if tiny else "text8")
    first_stage = {key: value[0] for key, value in config.stages.items() if isinstance(value, tuple)}
    config.stages.update(first_stage, steps=150_000)
    rising, fixed = first_stage["attention_window"], 230
    if tiny:
        rising, fixed = (2, 4, 10, 32), 12  # the same mean, as in the paper
        config.model.update(hidden_size=64, intermediate_size=256, attention_dilation=(1, 1, *[(1, 1, 2, 2)] * 2))
        config.stages.update(steps=1_000, batch_size=8, final_learning_rate=0.0)
        config.update(eval_every=200, log_every=20)
        config.eval.max_bytes = 32_768
    config.stages.steps = (config.stages.steps,)
    config.stages.attention_window = ({"falling": rising[::-1], "fixed": fixed}.get(pattern, rising),)
    if pattern != "dilated":
        config.model.attention_dilation = 1
    return config
