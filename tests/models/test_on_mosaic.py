"""The models' own calls, with remat and dropout, on the interpreted Mosaic kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.attention.op import attend
from longformer_jax.layers import self_attention
from longformer_jax.models.pretrained import named_arrays
from tests.attention.cases import INTERPRET, slow_mosaic
from tests.encoder.samples import randomized

pytestmark = slow_mosaic

SIZES = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 16}
SHARED = SIZES | {"attention_window": 20, "attention_dilation": 2, "attention_probs_dropout_prob": 0.3}
NAMES = (*(f"{x}{y}.kernel" for x in ("query", "key", "value") for y in ("", "_global")), "position.kernel", "shifts")
IDS = np.random.default_rng(0).integers(3, 50, (1, 90))


@pytest.mark.parametrize(
    ("kind", "config", "inputs"),
    [
        (
            lf.LongformerForMaskedLM,
            lf.LongformerConfig(**SHARED, vocab_size=50, position_embedding_type="rotary"),
            {"attention_mask": np.arange(90)[None] < 80, "global_indices": np.array([[0, 41]])},
        ),
        (lf.CharLM, lf.CharLMConfig(**SHARED), {}),
    ],
    ids=["encoder whose global rows are a kernel's", "char-LM"],
)
def test_gradients_match_the_reference(kind, config, inputs, monkeypatch):
    monkeypatch.setattr(self_attention, "attend", functools.partial(attend, interpret=INTERPRET))
    monkeypatch.setattr(self_attention, "Settings", functools.partial(self_attention.Settings, interpret=INTERPRET))

    def loss(model):
        return jnp.sin(model(IDS, **inputs, dropout_key=jax.random.key(0)).logits[:, :80] / 10).sum()

    def projections_gradients(implementation):
        model = randomized(kind, config, dtype="bfloat16", remat=True, implementation=implementation)
        gradients = named_arrays(jax.jit(jax.grad(loss))(model))
        return [x for name, x in gradients.items() if name.endswith(NAMES)]

    got, expected = projections_gradients("mosaic"), projections_gradients("reference")
    assert len(got) >= 5
    for ours, theirs in zip(got, expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)
