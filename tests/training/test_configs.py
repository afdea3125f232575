"""The shipped configs against the paper's Table 12."""

import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.devices.cards import Device
from longformer_jax.models.pretrained import named_arrays
from longformer_jax.tasks.char_lm import CharLMTask
from longformer_jax.training.config import split_stages
from longformer_jax.training.step import StageProgram
from tests.training.runs import one_device


@pytest.mark.parametrize("dataset", ["enwik8", "text8"])
@pytest.mark.parametrize(
    ("variant", "millions", "dropout", "steps", "warmup", "dilated_layers"),
    [
        ("", 41, 0.2, [430, 50, 50, 35, 5], [10_000, 5_000, 5_000, 3_500, 500], [6, 2, 2, 2]),
        (":large", 102, 0.4, [350, 25, 10, 5, 5], [10_000, 2_500, 1_000, 500, 500], [15, 5, 5, 5]),
    ],
)
def test_the_papers_recipe(dataset, variant, millions, dropout, steps, warmup, dilated_layers):
    config = lf.load_config(dataset + variant)
    stages = split_stages(config)
    assert config.data.dataset == dataset
    assert [stage.steps // 1000 for stage in stages] == steps
    assert [stage.warmup_steps for stage in stages] == warmup
    assert [stage.length for stage in stages] == [2048, 4096, 8192, 16384, 23040]
    assert [stage.batch_size for stage in stages] == [32, 32, 16, 16, 16]
    assert [stage.learning_rate for stage in stages] == [2.5e-4, 1.25e-4, 6.25e-5, 3.125e-5, 1.5625e-5]
    windows = [stage.attention_window for stage in stages]
    assert [(w[0], w[-1]) for w in windows] == [(32, 512), (64, 1024), (128, 2048), (256, 4096), (512, 8192)]
    assert np.mean(windows[0]) == pytest.approx(230, rel=0.05)
    assert (config.optimizer.weight_decay, config.optimizer.clip_norm) == (0.01, 0.25)

    config.data.dataset = "pydoc"
    model = StageProgram(CharLMTask(config), stages[-1], one_device()).model
    assert sum(x.size for x in named_arrays(model).values()) // 10**6 == millions
    assert model.config.hidden_dropout_prob == dropout
    strides = np.array([band.dilation for band in model.config.bands])
    assert (strides[:, :6] == 1).all()
    assert strides[:, 6].tolist() == strides[:, 7].tolist() == np.repeat([1, 2, 3, 4], dilated_layers).tolist()


@pytest.mark.parametrize(("name", "count"), [("enwik8:tiny", 5), ("text8:tiny", 5), ("quickstart", 2)])
def test_the_small_configs_build_with_growing_windows(name, count):
    config = lf.load_config(name)
    config.data.dataset = "pydoc"
    task = CharLMTask(config)
    windows = [StageProgram(task, stage, one_device()).model.config.attention_window for stage in split_stages(config)]
    assert len(windows) == count
    assert (np.diff(windows, axis=0) > 0).all()


def test_bfloat16_is_for_accelerators_that_have_it():
    kinds = ("cpu", "Tesla T4", "NVIDIA L4", "TPU v5 lite")
    assert [Device(kind).usual_dtype for kind in kinds] == ["float32"] * 2 + ["bfloat16"] * 2
