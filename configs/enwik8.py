"""The Longformer paper's character LM on enwik8 (its Table 12).

    python train.py --config configs/enwik8.py          41M parameters; the paper reports 1.00 bits per character
    python train.py --config configs/enwik8.py:large    102M; the paper reports 0.99
    python train.py --config configs/enwik8.py:tiny     the same five stages in under 20 minutes on 2 cores

Neither of the paper's results was reproduced: they took 16 days on 4 GPUs and 13 days on 8.
Comments that start with "Ours" mark where the paper is silent or garbled. docs/models.md lists such choices
inside the model.
"""

from ml_collections import ConfigDict

from longformer_jax.errors import one_of


def get_config(variant: str = "small") -> ConfigDict:
    one_of("The variant", variant, ("small", "large", "tiny"))
    large = variant == "large"
    layers = 30 if large else 12

    # Ours: the paper gives 32 at the bottom, 512 at the top and a mean of 230. These average 229.
    # Its table prints 8,192 as the first stage's top window; that can only be the last stage's.
    # A window counts earlier tokens. The large model shards the same list over its 30 layers.
    profile = (32, 32, 64, 64, 128, 128, 256, 256, 256, 512, 512, 512)
    windows = [profile[layer * len(profile) // layers] for layer in range(layers)]

    # Ours: the paper's dilations 0 to 3 are read as gaps, so the strides are 1 to 4, on the last two heads.
    strides = (1,) * (layers // 2) + (2,) * (layers // 6) + (3,) * (layers // 6) + (4,) * (layers // 6)

    config = ConfigDict(type_safe=False)
    config.task = "char_lm"
    config.data = {"dataset": "enwik8"}
    config.model = {
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
        "hidden_size": 512,
        "intermediate_size": 2048,  # Ours: this gives the paper's parameter counts.
        "attention_dilation": tuple((1,) * 6 + (stride,) * 2 for stride in strides),
        "position_embedding_type": "relative",
        "hidden_dropout_prob": 0.4 if large else 0.2,
        "attention_probs_dropout_prob": 0.0,  # Ours: Transformer-XL's default.
    }
    # Ours: Adam's usual betas and epsilon, decay on matrices only, and its state carried from stage to stage.
    config.optimizer = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.01, "clip_norm": 0.25}

    # Each stage doubles the length and the windows, and halves the learning rate.
    steps = (350_000, 25_000, 10_000, 5_000, 5_000) if large else (430_000, 50_000, 50_000, 35_000, 5_000)
    config.stages = {
        "steps": steps,
        "length": (2_048, 4_096, 8_192, 16_384, 23_040),
        "attention_window": _doubling(windows),
        "batch_size": (32, 32, 16, 16, 16),
        # Ours: the last rate is printed as "000015625"; the halving rule puts its decimal point.
        "learning_rate": tuple(2.5e-4 / 2**stage for stage in range(5)),
        "warmup_steps": tuple(min(count // 10, 10_000) for count in steps),
    }
    # Ours: the paper ran attention in float32 because float16 overflowed. bfloat16 has float32's range.
    config.dtype = "auto"
    config.log_every = 10
    config.eval_every = 5_000
    config.checkpoint_every = 1_000
    config.eval = {"max_bytes": 262_144}
    if variant == "tiny":
        _shrink(config)
    return config


def _shrink(config: ConfigDict) -> None:
    """Keeps the design and the five stages. The sizes and rates are tuned for a short run, not the paper's."""
    config.model.update(
        num_hidden_layers=4,
        num_attention_heads=4,
        hidden_size=128,
        intermediate_size=512,
        attention_dilation=(1, 1, 1, (1, 1, 2, 2)),
        hidden_dropout_prob=0.0,
    )
    config.optimizer.update(b2=0.98, weight_decay=0.1, clip_norm=1.0)
    config.stages.update(
        steps=(2_000, 2_000, 1_500, 700, 350),
        length=(128, 256, 512, 1_024, 2_048),
        attention_window=_doubling([8, 8, 16, 32]),
        batch_size=(16, 8, 4, 4, 2),
        learning_rate=(4e-3, 4e-3, 3e-3, 1.8e-3, 6e-4),
        final_learning_rate=(4e-3, 3e-3, 1.8e-3, 6e-4, 0.0),
        warmup_steps=(100, 10, 10, 10, 10),
    )
    config.eval_every = 2_000
    config.eval.max_bytes = 65_536


def _doubling(windows: list[int]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(window * 2**stage for window in windows) for stage in range(5))
