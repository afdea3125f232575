"""A converted model's positions start again at the text's own breaks."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.layers.plan import Restarts
from longformer_jax.models.longformer.restarts import restarts_for
from tests.conversion.samples import TAGS, with_positions
from tests.encoder.samples import TEXT, call, edit_tensors, small_tokenizer
from tests.tasks.samples import started, task_config, write_lines

pytestmark = pytest.mark.usefixtures("full_precision", "unchecked_conversion")

STOP, COMMA, DOCTOR = 5, 6, 7
RESTARTS = Restarts(3, 43, ((STOP,), (COMMA,)), (DOCTOR,))
TABLE = "longformer.embeddings.position_embeddings.weight"


def by_hand(ids, own):
    """One stretch after another. The latest of the best breaks in each wins."""

    def merit(at):
        kinds = [rank for rank, kind in enumerate(own.after) if ids[at - 1] in kind]
        return -min((x for x in kinds if x or ids[at - 2] not in own.abbreviations), default=len(own.after)), at

    stretch, positions = own.stretch, np.arange(len(ids))
    for begin in range(own.end - stretch + 1, len(ids), own.end - own.first - stretch + 1):
        at = max(range(begin, min(begin + stretch, len(ids))), key=merit)
        positions[at:] = own.first + np.arange(len(ids) - at)
    return positions


@pytest.mark.parametrize("share", [0, 0.02, 0.3])
def test_texts_in_one_row_get_the_positions_of_a_loop_over_each(share):
    random = np.random.default_rng(0)
    texts = [random.choice([STOP, COMMA, DOCTOR, 9], n, p=[*[share] * 3, 1 - 3 * share]) for n in range(1, 150, 2)]
    ids, offsets = np.concatenate([*texts, [0] * 9]), np.concatenate([*map(np.arange, map(len, texts)), [0] * 9])
    got = jax.jit(RESTARTS.positions)(ids[None], offsets[None], ids[None] > 0)[0]
    np.testing.assert_equal(np.asarray(got[:-9]), np.concatenate([by_hand(own, RESTARTS) for own in texts]))
    assert got.max() < RESTARTS.end


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_the_breaks_are_the_tokenizers_own_marks(family):
    tokenizer = small_tokenizer(family)
    sentences, clauses, _ = restarts_for(tokenizer.backend_tokenizer, 8, 255).after
    assert tokenizer("a list.", add_special_tokens=False)["input_ids"][-1] in sentences
    assert tokenizer("a list,", add_special_tokens=False)["input_ids"][-1] in clauses
    assert not any(letter.isalpha() for id in (*sentences, *clauses) for letter in tokenizer.decode([id]))


@pytest.fixture
def tagger(tmp_path):
    source, _ = with_positions(tmp_path / "source", "ForTokenClassification", 300)
    lf.convert(source, tmp_path / "long", max_length=700)
    return tmp_path / "long"


def test_a_full_pass_keeps_to_the_rows_that_the_head_was_trained_on(tagger):
    model, tokenizer = lf.load_model(tagger), small_tokenizer("bert")
    ids = tokenizer(TEXT * 9, truncation=True, max_length=700, return_tensors="np")["input_ids"]
    positions = by_hand(ids[0], model.config.restarts)
    breaks = ids[0, :-1][np.diff(positions) < 0]
    assert (ids.size, len(breaks) >= 2, set(breaks) <= set().union(*model.config.restarts.after)) == (700, True, True)
    assert positions.max() < 256
    wanted = call(model, input_ids=ids, position_ids=1 + positions[None]).logits
    np.testing.assert_allclose(call(model, input_ids=ids).logits, wanted, atol=1e-5)


def test_a_stored_folder_gets_them_unless_it_was_trained_since(tagger):
    wanted, stored = lf.load_model(tagger).config, json.loads((tagger / "config.json").read_text())
    assert stored.pop("restarts")
    del stored["auto_map"]
    (tagger / "config.json").write_text(json.dumps(stored | {"format_version": 2}))
    assert lf.load_model(tagger).config == wanted
    steps = np.random.default_rng(0).normal(0, 1e-4, (701, 24)).astype(np.float32)
    edit_tensors(tagger, lambda arrays: arrays | {TABLE: arrays[TABLE] + steps})
    assert lf.load_model(tagger).config == dataclasses.replace(wanted, restarts=None)


@pytest.mark.parametrize("global_tokens", ["special", "none"])
def test_training_never_reaches_the_rows_that_were_moved(tagger, global_tokens, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"tokens": TEXT.split()[n : n + 3], "tags": TAGS} for n in range(9)])
    start = started(task_config("tagging", tagger, data, **{"model.global_tokens": global_tokens}))[0].starting_model
    table = start.arrays[TABLE.removeprefix("longformer.")][1:]
    assert (start.config.restarts is None) == (global_tokens == "none")
    assert start.config.restarts or {x.tobytes() for x in table} == {x.tobytes() for x in table[:256]}


@pytest.mark.parametrize("given", [{"first": 1}, "often", {"first": 0, "end": 701, "after": [], "abbreviations": []}])
def test_damaged_restarts_are_refused(tagger, given):
    with pytest.raises(ValueError, match="restarts is damaged"):
        lf.load_model(tagger, restarts=given)
