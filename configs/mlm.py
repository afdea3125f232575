"""The Longformer paper's continued MLM pretraining (its section 5), on your own text.

    python train.py --config configs/mlm.py --config.data.path=FILE                  65K steps from roberta-base
    python train.py --config configs/mlm.py:positions_only --config.data.path=FILE   only the new position rows
    python train.py --config configs/mlm.py:tiny --config.data.path=FILE             distilroberta-base, for 2 cores

--config.init_from names any other model, long or short. The paper reports 1.705 bits per masked token, and 1.850 with
positions only. Neither was reproduced: its corpus is not public. "Ours" marks where the paper is silent.
"""

from ml_collections import ConfigDict

from longformer_jax.errors import one_of
from longformer_jax.training.config import UsualRate


def get_config(variant: str = "full") -> ConfigDict:
    one_of("The variant", variant, ("full", "positions_only", "tiny"))
    config = ConfigDict(type_safe=False)
    config.task = "mlm"
    # A short model is converted with copied positions and a window of 512. The paper found that dilation hurt here.
    config.init_from = "FacebookAI/roberta-base"
    # The paper takes the rest from RoBERTa: these, no clipping, and the model's own dropout of 0.1.
    config.optimizer = {"b1": 0.9, "b2": 0.98, "eps": 1e-6, "weight_decay": 0.01, "decay_power": 3.0}
    config.stages = {
        "steps": 65_000,  # Ours for positions_only, where the paper gives no number.
        "length": 4_096,
        "batch_size": 64,
        "learning_rate": UsualRate(3e-5),
        "final_learning_rate": 0.0,  # Ours.
        "warmup_steps": 500,
    }
    config.positions_only = variant == "positions_only"
    config.eval = {"max_tokens": 262_144}
    if variant == "tiny":
        config.init_from = "distilbert/distilroberta-base"
        config.optimizer.decay_power = 1.0
        config.stages.update(steps=54, batch_size=1, learning_rate=UsualRate(1e-4), warmup_steps=5)
        config.log_every = 1
        config.checkpoint_every = 30
        config.keep_checkpoints = 1
    return config
