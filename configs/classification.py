"""The Longformer paper's document classification (its IMDB and Hyperpartisan recipe), on your own table.

    python train.py --config configs/classification.py --config.init_from=MODEL --config.data.path=FILE
    python train.py --config configs/classification.py:tiny --config.data.path=FILE   distilroberta-base, for 2 cores

The labels decide whether it is single-label, multi-label or regression. The paper reports 95.7 accuracy on IMDB and
94.8 F1 on Hyperpartisan. Neither was reproduced. "Ours" marks where the paper is silent.
"""

from ml_collections import ConfigDict

from longformer_jax.errors import one_of
from longformer_jax.training.config import UsualRate


def get_config(variant: str = "full") -> ConfigDict:
    one_of("The variant", variant, ("full", "tiny"))
    config = ConfigDict(type_safe=False)
    config.task = "classification"
    config.optimizer = {"weight_decay": 0.0, "clip_norm": 1.0}  # Adam. The clipping is ours.
    config.stages = {
        "epochs": 15,
        "batch_size": 32,
        "learning_rate": UsualRate(3e-5),
        "final_learning_rate": 0.0,
        "warmup_steps": None,
        "warmup_share": 0.1,
    }
    config.update(eval_every=None, checkpoint_every=200, keep_checkpoints=1)
    if variant == "tiny":
        config.init_from = "distilbert/distilroberta-base"
        config.model = {"attention_probs_dropout_prob": 0.0}
        config.stages.update(epochs=2, batch_size=4)
    return config
