"""The paper's whole training step, compiled for real cards."""

import re

import pytest

import longformer_jax as lf
from benchmarks.cards import card_mesh
from benchmarks.million_tokens import compile_step
from benchmarks.training_memory import fit_stage
from tests.attention.test_gpu_compilation import KERNELS, kernels_in
from tests.meshes import collectives
from tests.needs import needs

pytestmark = needs("cross-compile")


@pytest.mark.parametrize(
    ("card", "stage", "cards"),
    [("l4", 5, 1), ("h100", 2, 8), *(pytest.param(x, 1, 1, marks=needs("exhaustive")) for x in ("a100", "b200"))],
)
def test_the_enwik8_step_contains_the_kernels(card, stage, cards):
    config = lf.load_config("enwik8")
    config.micro_batch_size = 2
    if card != "l4":  # the layers differ only in their bands, and only the L4's memory is in doubt
        config.model.update(num_hidden_layers=1, attention_dilation=config.model.attention_dilation[-1:])
        config.stages.attention_window = tuple(windows[-1:] for windows in config.stages.attention_window)
    program, step = fit_stage(config, stage, card_mesh(card, cards), device_bytes=0)
    assert step.memory < 0.9 * 18e9  # JAX takes 18 GB of a 24 GB card
    text = step.run.as_text()
    assert kernels_in(text) == KERNELS
    assert program.dtype == "bfloat16"
    assert not re.search("all-gather|all-to-all", text)
    assert ("all-reduce" in text) == (cards > 1)


@needs("exhaustive")
def test_the_rotary_step_runs_on_mosaic_over_eight_cards_and_the_relative_one_cannot():
    config = lf.load_config("enwik8")
    config.update(micro_batch_size=2, implementation="mosaic")
    config.model.update(num_hidden_layers=1, attention_dilation=1, attention_probs_dropout_prob=0.1)
    config.stages.attention_window = 512
    with pytest.raises(ValueError, match="take no bias"):
        fit_stage(config, 2, card_mesh("h100", 8), device_bytes=0)
    config.model.position_embedding_type = "rotary"
    text = fit_stage(config, 2, card_mesh("h100", 8), device_bytes=0)[1].run.as_text()
    assert kernels_in(text, "mosaic") == KERNELS
    assert not re.search("all-gather|all-to-all", text)


@pytest.mark.parametrize("implementation", [pytest.param("triton", marks=needs("exhaustive")), "mosaic"])
def test_a_million_tokens_on_eight_cards_send_what_a_few_thousand_do(implementation):
    """By the arrays' sizes, not their sum: the text names an asynchronous collective's arrays twice."""
    long, short = (compile_step(length, implementation, layers=1).run for length in (2**20, 2**14))
    assert kernels_in(long.as_text(), implementation) == KERNELS
    assert set(collectives(long)) == set(collectives(short))
    halos = {("collective-permute", 256 * 768), ("collective-permute", 256)}
    assert {(kind, size) for kind, size in collectives(long) if kind != "all-reduce"} == halos


def test_a_t4_trains_in_float32_on_the_chunked_path():
    program, step = fit_stage(lf.load_config("quickstart"), 1, card_mesh("t4"), int(12e9))
    assert program.dtype == "float32"
    assert not kernels_in(step.run.as_text())
