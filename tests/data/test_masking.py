import numpy as np
import pytest

from longformer_jax.data.masking import Masker
from tests.encoder.samples import small_tokenizer

STREAM = np.random.default_rng(0).integers(5, 400, 100_000)
STREAM[::50] = 2  # separators
MASK = 4


@pytest.fixture(scope="module")
def masker():
    return Masker(small_tokenizer(), 0.15, attend_across_documents=False)


def chosen_tokens(batch, starts):
    """From each chosen token's place in the stream, to what the model sees there."""
    rows, slots = np.nonzero(batch["labels"] >= 0)
    positions = batch["positions"][rows, slots]
    places = np.array(starts)[rows] + positions - 1
    np.testing.assert_equal(batch["labels"][rows, slots], STREAM[places])
    return dict(zip(places.tolist(), batch["input_ids"][rows, positions].tolist(), strict=True))


@pytest.mark.parametrize("training", [True, False])
def test_the_shares_are_15_and_80_10_10_and_nothing_else_changes(masker, training):
    starts = range(0, 100_000, 500)
    batch = (
        masker.training_batch(STREAM, starts, 502, (0, 0)) if training else masker.evaluation_batch(STREAM, starts, 502)
    )
    places, seen = np.array(list(chosen_tokens(batch, starts).items())).T
    assert len(places) / 98_000 == pytest.approx(0.15, abs=0.004)
    assert [(seen == MASK).mean(), (seen == STREAM[places]).mean()] == pytest.approx([0.8, 0.1], abs=0.012)
    assert STREAM[places].min() > MASK
    assert seen.min() == MASK
    np.testing.assert_equal(np.delete(batch["input_ids"][:, 1:-1], places), np.delete(STREAM, places))
    assert (batch["input_ids"][:, [0, -1]] == [0, 2]).all()


def test_training_masks_follow_the_seed(masker):
    first, again, other = (masker.training_batch(STREAM, [7], 99, seed)["positions"] for seed in ([1], [1], [2]))
    assert first.tolist() == again.tolist() != other.tolist()


def test_evaluation_masks_are_the_same_at_every_length(masker):
    short, long = (
        chosen_tokens(masker.evaluation_batch(STREAM[:1000], starts, step + 2), starts)
        for step, starts in ((30, range(0, 1000, 30)), (777, range(0, 3000, 777)))
    )
    assert short == long
    assert len(short) > 100


def test_segments_end_at_separators(masker):
    batch = masker.evaluation_batch(np.array([9, 9, 2, 9, 2, 9]), [0], 10)
    assert batch["segment_ids"][0, :8].tolist() == [0, 0, 0, 0, 1, 1, 2, 2]
    assert batch["attention_mask"][0].tolist() == [True] * 8 + [False] * 2
