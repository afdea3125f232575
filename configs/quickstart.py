"""A small staged character LM on Python's own documentation: about two minutes on 2 cores, and no download.

python train.py --config configs/quickstart.py
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict(type_safe=False)
    config.task = "char_lm"
    config.data = {"dataset": "pydoc"}
    config.model = {
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "hidden_size": 128,
        "intermediate_size": 384,
        "attention_dilation": (1, 1, (1, 1, 2, 2)),
        "hidden_dropout_prob": 0.0,
    }
    config.optimizer = {"b2": 0.98, "weight_decay": 0.1, "clip_norm": 1.0}
    config.stages = {
        "steps": (1200, 300),
        "length": (128, 512),
        "attention_window": ((8, 16, 32), (16, 32, 64)),
        "batch_size": (8, 4),
        "learning_rate": (4e-3, 2e-3),
        "final_learning_rate": (2e-3, 0.0),
        "warmup_steps": (50, 10),
    }
    config.eval_every = 600
    config.checkpoint_every = 600
    config.eval = {"sample_bytes": 400}
    return config
