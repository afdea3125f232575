"""When the check at length takes a head to have stopped working. Real models are in test_real_models.py."""

import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.conversion import agreement
from tests.conversion.samples import write_bert
from tests.tasks.samples import word_tokenizer

RANDOM = np.random.default_rng(0)
HIDDEN = RANDOM.normal(size=(600, 16))


def reading(ours, theirs, hidden=HIDDEN, ids=None):
    return agreement._Reading(np.arange(600) if ids is None else ids, 602, 2, (hidden, HIDDEN), (ours, theirs))


def test_a_tagger_that_misses_what_its_source_is_sure_of():
    theirs = 9 * np.eye(2)[(np.arange(600) % 20 == 0).astype(int)]
    silent = 9 * np.eye(2)[np.zeros(600, int)]
    verdicts = [
        agreement._tags(reading(*x)).has_failed for x in ((theirs, theirs), (silent, theirs), (silent, theirs / 9))
    ]
    assert verdicts == [False, True, False]


def test_a_classifier_that_loses_a_label_on_which_all_pieces_agree():
    agreed, split = np.array([[0, 4.0], [0, 6]]), np.array([[1, 0.0], [0, 20]])
    cases = (([0, 3.0], agreed), ([0, 0.5], agreed), ([3.0, 0], split))
    assert [agreement._labels(reading(np.array(x), y)).has_failed for x, y in cases] == [False, True, False]


@pytest.mark.parametrize(("margin", "has_failed"), [(9, False), (1, True)])
def test_a_reranker_that_no_longer_reads_its_question(margin, has_failed):
    def read(question):
        return reading(*(np.array([x]) * (question != agreement._OFF_TOPIC) for x in (margin, 12)))

    assert agreement._ranking(read, None).has_failed == has_failed


def test_an_embedder_whose_passages_are_no_longer_its_sources():
    verdicts = [agreement._vectors(reading(None, None, x)).has_failed for x in (HIDDEN + 0.1, HIDDEN[::-1])]
    assert verdicts == [False, True]


@pytest.mark.parametrize(("ours", "theirs", "has_failed"), [(0, 0, False), (1, 0, True), (1, 1, False)])
def test_a_model_that_points_elsewhere_than_at_the_answers(ours, theirs, has_failed, monkeypatch):
    monkeypatch.setattr(agreement, "_QUESTIONS", {"a": "rome", "b": "rome"})
    tokenizer = word_tokenizer()
    logits = (np.eye(2)[:, [at, at]] for at in (ours, theirs))
    own = reading(*logits, ids=np.array(tokenizer.convert_tokens_to_ids(["Rome", "the"])))
    assert agreement._answers(lambda _: own, tokenizer).has_failed == has_failed


@pytest.mark.usefixtures("unchecked_conversion")
def test_it_is_written_only_for_training(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(
        "longformer_jax.conversion.convert.agreement_at_length", lambda *_: agreement.Agreement("F1 0.", True)
    )
    source = write_bert(tmp_path / "source")
    with pytest.raises(ValueError, match=r"stopped working on long text, so it was not saved. F1 0\..*--for_training"):
        lf.convert(source, tmp_path / "long", max_length=30)
    assert not (tmp_path / "long").exists()
    assert "F1 0." in lf.convert(source, tmp_path / "long", max_length=30, for_training=True)
    assert "Train it before use" in caplog.text
