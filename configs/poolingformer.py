"""Question answering with Poolingformer's two-level attention, which the run adds to the model that it starts from.

    python train.py --config configs/poolingformer.py --config.init_from=MODEL --config.data.path=FILE

The same `model` keys work in every other config that starts from a pretrained model. Our facts on that paper are
second-hand, and none of its results was reproduced. The rest is the recipe of qa.py.
"""

from ml_collections import ConfigDict

import longformer_jax as lf


def get_config(variant: str = "full") -> ConfigDict:
    config = lf.load_config(f"qa:{variant}")
    # 128 tokens on each side, and a second level on a quarter of the layers. Its defaults are that paper's: 512 tokens
    # on each side, kernel 5, stride 4 and LDConv.
    config.model.update(attention_window=256, pooling_layers="auto")
    return config
