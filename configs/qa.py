"""The Longformer paper's extractive question answering (its TriviaQA recipe), on SQuAD JSON or JSON Lines.

    python train.py --config configs/qa.py --config.init_from=MODEL --config.data.path=FILE
    python train.py --config configs/qa.py:tiny --config.data.path=FILE   distilroberta-base, for 2 cores

The paper reports 75.2 F1 on TriviaQA, which was not reproduced. "Ours" marks where the paper is silent.
"""

from ml_collections import ConfigDict

from longformer_jax.errors import one_of
from longformer_jax.training.config import UsualRate


def get_config(variant: str = "full") -> ConfigDict:
    one_of("The variant", variant, ("full", "tiny"))
    config = ConfigDict(type_safe=False)
    config.task = "qa"
    config.optimizer = {"weight_decay": 0.0, "clip_norm": 1.0}  # Adam. The clipping is ours.
    config.stages = {
        "epochs": 5,
        "batch_size": 32,
        "learning_rate": UsualRate(3e-5),
        "final_learning_rate": 0.0,
        "warmup_steps": 1_000,
        "warmup_share": 0.1,  # Ours: it shortens the warm-up for a small data set.
    }
    config.update(eval_every=None, checkpoint_every=200, keep_checkpoints=1)
    if variant == "tiny":
        config.init_from = "distilbert/distilroberta-base"
        config.model = {"attention_probs_dropout_prob": 0.0}
        config.stages.update(epochs=2, batch_size=4, learning_rate=UsualRate(5e-5))
        config.data = {"negative_windows": 1}
    return config
