"""Token classification, on CoNLL files or JSON Lines.

    python train.py --config configs/tagging.py --config.init_from=MODEL --config.data.path=FILE
    python train.py --config configs/tagging.py:tiny --config.data.path=FILE   distilroberta-base, for 2 cores

The Longformer paper has no such task. As in its coreference model no token is global, and the rest is its recipe for
classification. "Ours" marks where the paper is silent.
"""

from ml_collections import ConfigDict

from longformer_jax.errors import one_of
from longformer_jax.training.config import UsualRate


def get_config(variant: str = "full") -> ConfigDict:
    one_of("The variant", variant, ("full", "tiny"))
    config = ConfigDict(type_safe=False)
    config.task = "tagging"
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
        config.stages.update(epochs=1, batch_size=1, learning_rate=UsualRate(1e-4))
    return config
