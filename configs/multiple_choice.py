"""The Longformer paper's multiple choice (its WikiHop recipe), on JSON Lines.

    python train.py --config configs/multiple_choice.py --config.init_from=MODEL --config.data.path=FILE
    python train.py --config configs/multiple_choice.py:tiny --config.data.path=FILE   distilroberta-base, for 2 cores

The paper reports 75.0 accuracy on WikiHop, which was not reproduced. It puts all candidates into one sequence; here
each has its own, as transformers' head requires. "Ours" marks where the paper is silent.
"""

from ml_collections import ConfigDict

from longformer_jax.errors import one_of
from longformer_jax.training.config import UsualRate


def get_config(variant: str = "full") -> ConfigDict:
    one_of("The variant", variant, ("full", "tiny"))
    config = ConfigDict(type_safe=False)
    config.task = "multiple_choice"
    config.optimizer = {
        "b2": 0.98,
        "weight_decay": 0.01,
        "clip_norm": 1.0,
    }  # As in the authors' code. The clipping is ours.
    config.stages = {
        "epochs": 15,
        "batch_size": 32,
        "learning_rate": UsualRate(3e-5),
        "final_learning_rate": 0.0,
        "warmup_steps": 200,
        "warmup_share": 0.1,  # Ours: it shortens the warm-up for a small data set.
    }
    config.update(eval_every=None, checkpoint_every=200, keep_checkpoints=1)
    if variant == "tiny":
        config.init_from = "distilbert/distilroberta-base"
        config.model = {"attention_probs_dropout_prob": 0.0}
        config.stages.update(epochs=2, batch_size=4)
        config.data = {"max_choices": 4}
    return config
