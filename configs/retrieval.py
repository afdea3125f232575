"""Trains an embedder for search, on pairs or triples in a table or on a folder in BEIR's layout.

    python train.py --config configs/retrieval.py --config.init_from=MODEL --config.data.path=FILE_OR_FOLDER
    python train.py --config configs/retrieval.py:tiny --config.data.path=FILE_OR_FOLDER   all-MiniLM-L6-v2, for 2 cores

The loss and its temperature are those of sentence-transformers' own embedders. Any batch fits any card, as only the
vectors of the whole batch are ever held at once.
"""

from ml_collections import ConfigDict

from longformer_jax.errors import one_of
from longformer_jax.training.config import UsualRate


def get_config(variant: str = "full") -> ConfigDict:
    one_of("The variant", variant, ("full", "tiny"))
    config = ConfigDict(type_safe=False)
    config.task = "retrieval"
    config.optimizer = {"weight_decay": 0.0, "clip_norm": 1.0}
    config.stages = {
        "epochs": 3,
        "batch_size": 256,
        "learning_rate": UsualRate(2e-5),
        "final_learning_rate": 0.0,
        "warmup_share": 0.1,
    }
    config.update(eval_every=None, checkpoint_every=200, keep_checkpoints=1)
    if variant == "tiny":
        config.init_from = "sentence-transformers/all-MiniLM-L6-v2"
        config.model = {"attention_window": 128, "attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}
        # It trains on parts of documents. What a narrow window learns there holds at any length, if positions stay.
        config.freeze = "embeddings"
        config.data = {"queries_per_document": 4, "spans": 4, "max_query_tokens": 32, "random_start": True}
        config.stages.update(steps=70, length=512, batch_size=16, learning_rate=UsualRate(1e-4))
        config.update(eval_every=1000, micro_batch_size=16)  # all at once, which saves a forward pass
    return config
