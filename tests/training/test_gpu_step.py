"""The paper's whole training step, compiled for real cards."""

import re

import pytest

import longformer_jax as lf
from benchmarks.memory.million_tokens import compile_step
from benchmarks.memory.stages import fit_stage
from benchmarks.tools.cards import card_mesh
from benchmarks.tools.encoder_workloads import mlm_program
from benchmarks.tools.hlo import launches
from benchmarks.tools.steps import shipped_step
from longformer_jax.training.config import split_stages
from longformer_jax.training.step import StageProgram
from tests.attention.compiling import KERNELS, kernels_in
from tests.meshes import collectives
from tests.needs import needs

pytestmark = [needs("cross-compile"), needs("slow")]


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
    assert kernels_in(text, "mosaic" if card == "h100" else "triton") == KERNELS
    assert program.dtype == "bfloat16"
    assert not re.search("all-gather|all-to-all", text)
    assert ("all-reduce" in text) == (cards > 1)


def compiled_launches(program, batch, rows):
    return launches(program.compile(program.trace(batch, rows)).as_text())


@pytest.mark.parametrize("stage", [*(pytest.param(n, marks=needs("exhaustive")) for n in (1, 2, 3, 4)), 5])
def test_on_hopper_no_array_is_as_large_as_one_heads_band(stage):
    """In the top layer, whose window is the widest. Its feed-forward part, as wide as early bands, is narrowed."""
    program, batch = shipped_step("enwik8", card_mesh("h100"), stage)
    config, window = program.task.config, program.stage.attention_window[-1]
    config.model.update(
        num_hidden_layers=1, attention_dilation=config.model.attention_dilation[-1:], intermediate_size=64
    )
    config.stages.attention_window = window
    program, rows = (
        StageProgram(program.task, split_stages(config)[stage - 1], program.mesh),
        65_536 // program.stage.length,
    )
    found = compiled_launches(program, batch, rows)
    assert {launch.source for launch in found if launch.kind == "kernel"} == KERNELS
    assert max(shape.elements for launch in found for shape in launch.made) < rows * program.stage.length * (window + 1)
    assert {launch.dtype for launch in found if launch.kind == "matmul"} == {"bf16"}


def test_a_bfloat16_mlm_step_has_no_float32_matmul_and_its_flops_are_the_formulas():
    program, batch = mlm_program(card_mesh("h100"), 2, model=lf.LongformerConfig(num_hidden_layers=1))
    matmuls = [launch for launch in compiled_launches(program, batch, 1) if launch.kind == "matmul"]
    assert {launch.dtype for launch in matmuls} == {"bf16"}
    assert len(matmuls) == 3 * (6 + 2)  # for the layer's weights and the head's, so none is joined to another
    weights_by_tokens = 12 * 768**2 * 4096 + (768 + 50265) * 768 * 614
    assert sum(x.runs * x.flops for x in matmuls) == pytest.approx(2 * 6 * weights_by_tokens, rel=0.01)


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


@pytest.mark.parametrize("card", ["l4", "h100"])
@pytest.mark.parametrize("family", ["ModernBERT", "MPNet"])
def test_the_other_encoders_steps_contain_the_kernels(family, card):
    if family == "MPNet":
        config = lf.LongformerConfig(num_hidden_layers=1, relative_attention_num_buckets=32, global_tokens="special")
    else:
        config = lf.ModernBertConfig(num_hidden_layers=2)  # a full layer and a local one
    program, batch = mlm_program(card_mesh(card), rows=1, model=config)
    text = program.compile(program.trace(batch, 1)).as_text()
    expected = KERNELS | {"backward_global_keys"} if family == "MPNet" else KERNELS  # it alone has global tokens
    assert kernels_in(text, "mosaic" if (family, card) == ("ModernBERT", "h100") else "triton") == expected
