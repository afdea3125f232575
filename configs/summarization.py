"""Summarisation with LED, on your own table of documents and summaries.

    python train.py --config configs/summarization.py --config.init_from=MODEL --config.data.path=FILE
    python train.py --config configs/summarization.py:tiny --config.data.path=FILE   bart-base, for 2 cores

The paper gives no hyperparameters, so these are the defaults of the authors' script. It reports 46.63 ROUGE-1 on arXiv
for LED-large, which was not reproduced. "Ours" marks where that script is not followed.
"""

from ml_collections import ConfigDict

from longformer_jax.errors import one_of
from longformer_jax.training.config import UsualRate


def get_config(variant: str = "full") -> ConfigDict:
    one_of("The variant", variant, ("full", "tiny"))
    config = ConfigDict(type_safe=False)
    config.task = "summarization"
    config.model = {"attention_dropout": 0.1}
    config.optimizer = {"weight_decay": 0.0, "clip_norm": 1.0}  # Adam. The clipping is ours.
    config.stages = {
        "epochs": 5,
        "batch_size": 16,
        "learning_rate": UsualRate(3e-5),
        "final_learning_rate": 0.0,
        "warmup_steps": 1_000,
        "warmup_share": 0.1,  # Ours: it shortens the warm-up for a small data set.
    }
    config.update(eval_every=None, checkpoint_every=200, keep_checkpoints=1)
    if variant == "tiny":
        config.init_from = "facebook/bart-base"
        config.model.attention_dropout = 0.0
        config.stages.update(epochs=1, length=2048, batch_size=1, learning_rate=UsualRate(5e-5))
        config.data = {"max_summary_tokens": 128}
    return config
