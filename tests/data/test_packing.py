import types

import numpy as np
import pytest

from longformer_jax.data.batching import Epochs, choose_buckets
from longformer_jax.data.packed_epochs import PackedEpochs
from longformer_jax.data.packing import Limits, Packer, TokenCost

RANDOM = np.random.default_rng(0)
STREAMS = {
    "articles": RANDOM.lognormal(6.3, 0.8, 1200),
    "sentences": RANDOM.lognormal(3.2, 0.6, 20_000),
    "any length": RANDOM.uniform(0, 4096, 400),
    "just over half the limit": RANDOM.uniform(2100, 2400, 400),
    "short, and then long": np.r_[RANDOM.uniform(5, 60, 20_000), RANDOM.lognormal(6.3, 0.8, 900)],
}
MODELS = {
    "converted": {"dense_length": 512, "covered_length": 512, "token_cost": TokenCost((128,), 768, 0, 512)},
    "trained": {"token_cost": TokenCost((256,), 768, 12)},
    "with full layers": {"covered_length": 4096, "token_cost": TokenCost((2**30, 64, 64), 768)},
    "on four cards": {"token_cost": TokenCost((256,), 768, 12), "devices": 4},
}


def limits(model="converted", **fields):
    return Limits(**{"longest": 4096, "packs": True, "call_tokens": 2048, "most_rows": 512} | MODELS[model] | fields)


def packed(sizes, own, globals_each=2, compiled=None):
    """The calls of a stream that comes in groups, as the runner makes them, with each row's sizes."""
    sizes, packer, calls = np.clip(sizes, 3, 4096).astype(int), Packer(own, set() if compiled is None else compiled), []
    group_of = sizes.cumsum() // (128 * 2048 * own.devices)
    for number in np.unique(group_of):
        group = sizes[group_of == number]
        found = packer.calls(group, np.minimum(group, globals_each), number == group_of[-1])
        assert sorted(n for _, rows in found for row in rows for n in row) == list(range(len(group)))
        calls += [(shape, [group[row] for row in rows]) for shape, rows in found]
    return calls


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_needs_three_shapes_and_little_padding(stream, model):
    calls = packed(STREAMS[stream], own := limits(model))
    for shape, rows in calls:
        assert len(rows) <= shape.rows
        assert shape.rows == 1 or shape.rows % own.devices == 0
        for row in rows:
            assert row.sum() <= shape.length
            assert len(row) <= shape.documents
            assert shape.shortest <= row.min() <= row.max() <= shape.longest
            assert shape.longest <= own.covered_length or 2 * len(row) <= shape.global_count
            assert shape.longest <= own.dense_length or shape.shortest > own.dense_length or not own.dense_length
    assert len({shape for shape, _ in calls}) <= 3
    real = sum(row.sum() for _, rows in calls for row in rows)
    # Under full attention, padding long texts costs less than the longer rows that would hold two.
    least = 0.7 if model == "with full layers" and STREAMS[stream].mean() > 2000 else 0.9
    assert real >= least * sum(shape.rows * shape.length for shape, _ in calls)


@pytest.mark.parametrize(("model", "most_globals"), [("converted", 0), ("trained", 16)])
def test_short_texts_among_long_ones_get_short_rows(model, most_globals):
    calls = packed(
        RANDOM.permutation(np.r_[RANDOM.uniform(10, 40, 5000), RANDOM.uniform(600, 4096, 40)]), limits(model)
    )
    shapes = {shape for shape, rows in calls if min(map(min, rows)) < 40}
    assert max(shape.length for shape in shapes) <= 192
    assert max(shape.global_count for shape in shapes) <= most_globals


@pytest.mark.parametrize("size", [3, 33, 65, 129, 513, 1025, 4096])
def test_one_text_is_not_padded_much_whatever_was_compiled_before(size):
    packed(STREAMS["articles"], limits(), compiled=(compiled := set()))
    ((shape, _),) = packed(np.array([size]), limits(), compiled=compiled)
    assert shape.rows * shape.length <= max(64, 1.5 * size)


def test_later_calls_of_a_pipeline_mostly_take_shapes_that_are_compiled():
    compiled = set()
    for sizes in np.split(STREAMS["articles"], 60):
        packed(sizes, limits(), compiled=compiled)
    assert len(compiled) <= 8


def test_texts_that_need_no_global_tokens_take_no_earlier_shape_with_room_for_some():
    own, compiled = limits("trained", covered_length=257), set()
    packed(np.full(2, 380), own, compiled=compiled)
    assert {shape.global_count for shape, _ in packed(np.full(10, 52), own, compiled=compiled)} == {0}


def test_a_later_pair_with_more_global_tokens_gets_room():
    packer, sizes = Packer(limits(), set()), np.array([900, 900])
    packer.calls(sizes, np.array([9, 9]), is_last=False)
    assert min(shape.global_count for shape, _ in packer.calls(sizes, np.array([9, 200]), is_last=True)) >= 200


def test_without_packing_each_sequence_has_a_row():
    calls = packed(STREAMS["articles"], limits(packs=False, covered_length=0))
    assert all(len(row) == 1 and max(32, 2 * row[0]) >= shape.length for shape, x in calls for row in x)


@pytest.mark.parametrize(("stream", "batch_size"), [("articles", 32), ("articles", 7), ("sentences", 64)])
def test_a_packed_epoch_has_every_sequence_once_in_batches_of_the_usual_size(stream, batch_size):
    sizes = np.clip(STREAMS[stream][:1000], 3, 4096).astype(int)
    padded = Epochs(choose_buckets(sizes, 4096, 6), 0)
    epochs = PackedEpochs(sizes, 0 * sizes + 2, 4096, padded, TokenCost((256,), 768, 12), 0)
    steps = -(-1000 // batch_size)
    stage = types.SimpleNamespace(batch_size=batch_size, first_step=5, epoch_steps=steps, steps=3 * steps)
    assert epochs.saves_work(stage)
    seen = []
    for epoch in range(3):
        drawn = [epochs.draw(stage, 5 + epoch * steps + n) for n in range(steps)]
        seen.append(batches := [sorted(n for row in rows for n in row) for _, rows in drawn])
        assert sorted(n for own in batches for n in own) == list(range(1000))
        assert sorted(map(len, batches))[1:] == [batch_size] * (steps - 1)
        for shape, rows in drawn:
            assert max(sizes[row].sum() for row in rows) <= shape.length <= 4096
            assert max(map(len, rows)) <= min(shape.documents, shape.global_count // 2)
        assert sum(shape.rows * shape.length for shape, _ in drawn) < padded.buckets.sum()
    assert sum(own in seen[1] for own in seen[0]) < steps / 10
    assert len(epochs.steps_with_new_shapes(stage, 5)) <= 3


def test_sequences_of_one_length_keep_their_own_rows():
    sizes = np.full(100, 4000)
    epochs = PackedEpochs(sizes, 0 * sizes, 4096, Epochs(choose_buckets(sizes, 4096, 6), 0), TokenCost(), 0)
    assert not epochs.saves_work(types.SimpleNamespace(batch_size=8, first_step=0))
