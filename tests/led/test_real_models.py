import numpy as np
import pytest
import transformers

import longformer_jax as lf
from tests.encoder.samples import TEXT, call
from tests.needs import needs

pytestmark = [needs("download"), needs("compare"), pytest.mark.usefixtures("full_precision")]


@pytest.mark.parametrize("name", ["facebook/bart-base", "facebook/bart-large-cnn"])
def test_a_real_bart_keeps_its_logits(name, tmp_path):
    import torch

    lf.convert(name, tmp_path / "led")
    old, new = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (name, tmp_path / "led"))
    inputs = dict(
        new([TEXT[:600], TEXT[600:700]], text_target=["It binds names.", "A list"], padding=True, return_tensors="np")
    )
    assert inputs["input_ids"][0].tolist() == old(TEXT[:600])["input_ids"]
    ours = call(lf.LEDForConditionalGeneration.from_pretrained(tmp_path / "led"), **inputs).logits
    with torch.no_grad():
        peer = transformers.BartForConditionalGeneration.from_pretrained(name, dtype=torch.float64)
        np.testing.assert_allclose(ours, peer(**{key: torch.tensor(x) for key, x in inputs.items()}).logits, atol=1e-3)
