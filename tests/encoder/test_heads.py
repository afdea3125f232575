import jax
import numpy as np
import pytest

import longformer_jax as lf
from tests.encoder.samples import INPUTS, call, randomized, small_config, tensors, theirs, weights
from tests.needs import needs

pytestmark = pytest.mark.usefixtures("full_precision")

LABELS = ("no", "yes", "déjà")
ONE_LAYER = {"num_hidden_layers": 1, "attention_window": 4}
CHOICES = {name: np.stack([array, array[::-1]]) for name, array in INPUTS.items()}
WITHOUT_GLOBALS = {name: array for name, array in INPUTS.items() if name != "global_attention_mask"}


@needs("compare")
@pytest.mark.parametrize(
    ("name", "inputs", "labels"),
    [
        ("SequenceClassification", WITHOUT_GLOBALS, LABELS),
        ("TokenClassification", WITHOUT_GLOBALS, LABELS),
        ("QuestionAnswering", INPUTS, None),
        ("MultipleChoice", CHOICES, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_head_matches_transformers_and_goes_there_and_back(name, inputs, labels, tmp_path):
    kind = getattr(lf, f"LongformerFor{name}")
    model = randomized(kind, small_config(**ONE_LAYER, id2label=labels))
    peer = theirs(model, tmp_path / "ours")
    got, expected = call(model, **inputs, max_global_tokens=3), peer(**tensors(inputs))
    for field in ("start_logits", "end_logits") if name == "QuestionAnswering" else ("logits",):
        np.testing.assert_allclose(getattr(got, field), expected[field].detach(), atol=1e-4)

    peer.save_pretrained(tmp_path / "theirs")
    reopened = kind.from_pretrained(tmp_path / "theirs")
    np.testing.assert_equal(weights(reopened), weights(model))
    if labels:
        assert tuple(peer.config.id2label.values()) == reopened.config.id2label == labels


def test_a_new_head_on_a_pretrained_encoder(tmp_path, caplog):
    pretrained = randomized(lf.LongformerForMaskedLM, small_config(**ONE_LAYER, attention_dilation=2, id2label=LABELS))
    pretrained.save_pretrained(tmp_path)
    assert lf.LongformerForMaskedLM.from_pretrained(tmp_path).config == pretrained.config
    model = lf.LongformerForSequenceClassification.from_pretrained(tmp_path, num_labels=5)
    assert "has no classifier" in caplog.text
    np.testing.assert_equal(weights(model.longformer), weights(pretrained.longformer))
    assert jax.eval_shape(lambda: model([[0, 7, 2]]).logits).shape == (1, 5)


@needs("slow")
def test_a_rows_dropout_depends_on_its_own_key_and_differs_between_choices():
    model = randomized(lf.LongformerForMultipleChoice, small_config(**ONE_LAYER, hidden_dropout_prob=0.5))
    ids, places, keys = np.full((2, 2, 5), 7), np.zeros((2, 2, 1), int), jax.random.split(jax.random.key(0))
    logits = call(model, input_ids=ids, global_indices=places, dropout_key=keys).logits
    swapped = call(model, input_ids=ids, global_indices=places, dropout_key=keys[::-1]).logits
    np.testing.assert_allclose(logits, swapped[::-1], atol=1e-5)
    assert len(np.unique(logits)) == 4


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        (lf.LongformerForQuestionAnswering, WITHOUT_GLOBALS, "make the question's tokens global"),
        (lf.LongformerForMultipleChoice, INPUTS, r"must start with \[batch, choices\]"),
        (lf.LongformerForMultipleChoice, CHOICES | {"attention_mask": np.ones((3, 2, 37))}, "attention_mask has shape"),
    ],
)
def test_a_wrong_call_is_refused(kind, inputs, message):
    with pytest.raises(ValueError, match=message):
        randomized(kind, small_config(**ONE_LAYER))(**inputs)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_labels": 2, "id2label": LABELS}, "id2label has 3 names"),
        ({"id2label": {1: "a", 2: "b"}}, "from 0 with no gap"),
        ({"id2label": "ab"}, "a list of names"),
        ({"problem_type": "ranking"}, "problem_type must be one of"),
    ],
)
def test_bad_labels_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        small_config(**fields)


@pytest.mark.parametrize("name", ["SequenceClassification", "MultipleChoice"])
def test_padding_on_the_left_gives_the_unpadded_texts_logits(name):
    model = randomized(getattr(lf, f"LongformerFor{name}"), small_config(**ONE_LAYER))
    text = np.random.default_rng(0).integers(3, 50, 20)
    ids = np.stack([np.pad(text, widths, constant_values=1) for widths in ((0, 9), (9, 0), (4, 5))])
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).astype(int)}
    if name == "MultipleChoice":
        inputs = {key: x[:, None] for key, x in (inputs | {"global_indices": np.array([[0], [9], [4]])}).items()}
    right, *others = call(model, **inputs).logits
    np.testing.assert_allclose(others, [right] * 2, atol=1e-5)


@pytest.mark.parametrize("name", ["attention_mask", "global_attention_mask"])
def test_a_2_in_a_mask_gives_nan_under_jit(name):
    model = randomized(lf.LongformerForTokenClassification, small_config(**ONE_LAYER))
    marks = np.array([[1, 1, 0, 0], [2, 1, 0, 0]]).repeat([1, 1, 9, 9], axis=1)
    logits = call(model, input_ids=np.full((2, 20), 5), max_global_tokens=2, **{name: marks}).logits
    assert np.isfinite(logits[0]).all()
    assert np.isnan(logits[1]).all()
