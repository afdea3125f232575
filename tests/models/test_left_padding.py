"""Every head gives a text the same result, on whichever side it is padded."""

import jax
import numpy as np
import pytest

import longformer_jax as lf
from tests.encoder.samples import call, randomized, small_config
from tests.led.samples import led_config
from tests.needs import needs, slow_except

pytestmark = pytest.mark.usefixtures("full_precision")

TEXT, PADDING = np.array([0, 7, 9, 2, 2, 11, 6, 5, 10, 8, 3, 4, 7, 2]), 5
HEADS = ("MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice")
CONVERTED = {"global_tokens": "special", "dense_length": 16, "source_max_length": 8, "moved_positions": 8}
CONFIGS = {
    "converted": lambda: small_config(num_hidden_layers=1, attention_window=4, **CONVERTED),
    "banded": lambda: small_config(
        global_tokens="special", attention_dilation=2, pooling_layers=(1,), pooling_window=8
    ),
    "ModernBert": lambda: lf.ModernBertConfig(
        vocab_size=20, pad_token_id=1, hidden_size=24, num_hidden_layers=2, intermediate_size=16, local_attention=4
    ),
}


def both_sides(filler=1):
    ids = np.array([np.pad(TEXT, pads, constant_values=filler) for pads in ((0, PADDING), (PADDING, 0))])
    return ids, np.array([np.pad(np.ones_like(TEXT), pads) for pads in ((0, PADDING), (PADDING, 0))])


def assert_same(results, has_tokens):
    right, left = np.asarray(results)
    np.testing.assert_allclose(*((left[PADDING:], right[:-PADDING]) if has_tokens else (left, right)), atol=1e-4)


@pytest.mark.parametrize("name", slow_except(CONFIGS, "converted"))
@pytest.mark.parametrize("head", slow_except(HEADS, "QuestionAnswering"))
def test_an_encoders_head(head, name):
    model = randomized(getattr(lf, f"{name if name == 'ModernBert' else 'Longformer'}For{head}"), CONFIGS[name]())
    ids, mask = (x[:, None] if head == "MultipleChoice" else x for x in both_sides())
    out = call(model, input_ids=ids, attention_mask=mask)
    logits = out.start_logits if head == "QuestionAnswering" else out.logits
    assert_same(logits, head not in ("SequenceClassification", "MultipleChoice"))


@pytest.mark.parametrize("given", ["input_ids", "inputs_embeds"])
def test_the_mask_tells_where_the_positions_start(given):
    model, (ids, mask) = randomized(lf.LongformerModel, CONFIGS["converted"]()), both_sides(filler=0)
    words = ids if given == "input_ids" else np.asarray(model.word_embeddings)[ids]
    assert_same(call(model, attention_mask=mask, **{given: words}).last_hidden_state, True)


def test_led():
    model, (ids, mask) = randomized(lf.LEDForConditionalGeneration, led_config(decoder_layers=1)), both_sides()
    out = call(model, input_ids=ids, attention_mask=mask, labels=np.tile(TEXT[:4], (2, 1)))
    assert_same(out.encoder_last_hidden_state, True)
    assert_same(out.logits, False)


@needs("slow")
@pytest.mark.parametrize("positions", ["relative", "rotary"])
def test_the_character_lm(positions):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    model = randomized(lf.CharLM, lf.CharLMConfig(**sizes, attention_window=4, position_embedding_type=positions))
    assert_same(jax.jit(lambda ids, mask: model(ids, attention_mask=mask).logits)(*both_sides()), True)
