"""What `predict` and `embed` would run on a card with no flags, compiled for one."""

import argparse

import jax
import numpy as np
import pytest

import longformer_jax as lf
from benchmarks.tools.cards import card_mesh, compile_for
from longformer_jax.cli.options import add_model_options, load_options
from longformer_jax.data.examples import Example
from longformer_jax.data.packing import Packer
from longformer_jax.inference.trained import TrainedModel
from tests.attention.compiling import kernels_in
from tests.needs import needs
from tests.tasks.samples import write_model

pytestmark = needs("cross-compile")


@pytest.mark.parametrize(
    ("card", "dtype", "kernel"),
    [("h100", "bfloat16", "mosaic"), ("a100", "bfloat16", "triton"), ("t4", "float32", None)],
)
def test_the_default_predict_holds_the_cards_kernels(card, dtype, kernel, tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 4097, "attention_window": 256}
    write_model(tmp_path, lf.LongformerForTokenClassification, global_tokens="special", dense_length=512, **sizes)
    add_model_options(parser := argparse.ArgumentParser())
    with jax.sharding.use_abstract_mesh(card_mesh(card).abstract_mesh):
        assert load_options(parser.parse_args(["--model", "any"]))["dtype"] == dtype
        trained = TrainedModel(str(tmp_path))  # as a Pipeline opens it
    job, model, lengths = trained.predicting({}), trained.model("token_classification"), np.array([300, 900, 2000] * 9)
    assert model.dtype == dtype
    shapes = {shape for shape, _ in Packer(job.runner._limits, set()).calls(lengths, 0 * lengths + 2, is_last=True)}
    assert len(shapes) == 2
    for shape in shapes:
        inputs = job.predictor.call_inputs([job.predictor.pieces(Example("Here", 0, "the"), 4096)] * shape.rows, shape)
        text = compile_for(card, job.predictor.results, model, inputs).as_text()
        assert [name for name in ("mosaic", "triton") if "forward" in kernels_in(text, name)] == [kernel] * bool(kernel)
