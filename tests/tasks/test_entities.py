"""A tagger's scheme, entities as spans, and scripts without spaces."""

import itertools

import numpy as np
import pytest
import transformers
from hypothesis import given, settings, strategies as st

import longformer_jax as lf
from longformer_jax.data.entities import Entity, Scheme, find_entities
from longformer_jax.data.examples import Example
from longformer_jax.tasks.tagging import Tagger
from tests.data.reading import examples, write
from tests.tasks.samples import started, task_config, tiny_config, word_tokenizer, write_lines, write_model

BIO = ["B-LOC", "I-LOC", "I-LOC", "O", "B-PER", "B-PER"]
SCHEMES = {
    "O I-LOC I-PER": "I-LOC I-LOC I-LOC O I-PER I-PER",
    "O LOC PER": "LOC LOC LOC O PER PER",
    "O I-LOC B-PER I-PER": "I-LOC I-LOC I-LOC O B-PER B-PER",
    "O B-LOC I-LOC E-LOC S-LOC B-PER I-PER E-PER S-PER": "B-LOC I-LOC E-LOC O S-PER S-PER",
    "o b-loc i-loc l-loc u-loc b-per i-per l-per u-per": "b-loc i-loc l-loc o u-per u-per",
    "O LOC-B LOC-I PER-B PER-I": "LOC-B LOC-I LOC-I O PER-B PER-B",
}


@pytest.mark.parametrize("names", SCHEMES)
def test_tags_are_rewritten_in_the_models_scheme(names):
    assert [names.split()[n] for n in Scheme(names.split()).numbers(BIO, "")] == SCHEMES[names].split()


@settings(max_examples=100)
@given(st.lists(st.tuples(st.sampled_from(["LOC", "PER"]), st.integers(1, 4))), st.sampled_from(list(SCHEMES)))
def test_entities_that_lie_apart_survive_every_scheme(parts, names):
    ends, scheme = list(itertools.accumulate(size + 1 for _, size in parts)), Scheme(names.split())
    entities = [Entity(label, end - size, end) for (label, size), end in zip(parts, ends, strict=True)]
    found = find_entities([scheme.usual[n] for n in scheme.marking(entities, max(ends, default=0), "")])
    assert [x._replace(label=x.label.upper()) for x in found] == entities


def by_token(names, tokenizer, tags, **own):
    """Runs a tagger as if its model gave each token a fixed tag."""
    tagger = Tagger(tiny_config(id2label=names), tokenizer, Tagger.SETTINGS().updated(own))

    def predict(example):
        pieces = tagger.pieces(example, 32)
        tokens = [["", *tokenizer.convert_ids_to_tokens(piece.first.tolist())] for piece in pieces]
        return tagger.decide(example, pieces, [np.array([names.index(tags.get(x, "O")) for x in y]) for y in tokens])

    return tagger, predict


def spans(prediction):
    return [(x["label"], x["text"], x["start"], x["end"]) for x in prediction["entities"]]


def test_bare_labels_beside_an_o_join_and_parts_of_speech_do_not():
    tagger, predict = by_token(["O", "PER", "LOC"], word_tokenizer(), {"Ann": "PER", "Lee": "PER", "Rome": "LOC"})
    assert spans(predict(Example("", 0, "Ann Lee Rome in"))) == [("PER", "Ann Lee", 0, 7), ("LOC", "Rome", 8, 12)]
    example = Example("", 0, "", ["PER", "PER", "O"], words=("Ann", "Lee", "in"))
    assert tagger.score([(example, predict(example))])["entities"] == 1
    assert Scheme(["NOUN", "VERB"]).entities_in(["NOUN", "NOUN"], "") == [("NOUN", 0, 1), ("NOUN", 1, 2)]


@pytest.mark.parametrize("own", [{}, {"reads_whole_text": True}, {"words_are_characters": True}])
@pytest.mark.parametrize(("text", "place"), [("我住在北京。", "北京"), ("Annはパリに", "パリ"), ("ไปลาวมา", "ลาว")])
def test_a_script_without_spaces_has_the_entities_of_its_tokens(text, place, own):
    letters = [*dict.fromkeys(text)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    tokenizer = transformers.BertTokenizer({x: n for n, x in enumerate(tokens)}, do_lower_case=False)
    tags = {mark + x: "I-LOC" for x in place for mark in ("", "##")}
    found = spans(by_token(["O", "I-LOC"], tokenizer, tags, **own)[1](Example("", 0, text)))
    assert found[0] == ("LOC", place, text.index(place), text.index(place) + len(place))


def test_a_token_of_several_characters_is_one_word():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁我", "住在", "北京", "▁", "。", "<mask>"]
    tokenizer = transformers.XLMRobertaTokenizer([(x, -1.0) for x in pieces])
    prediction = by_token(["O", "B-LOC"], tokenizer, {"北京": "B-LOC"})[1](Example("", 0, "我住在北京。"))
    assert (prediction["tokens"], spans(prediction)) == (["我", "住在", "北京", "。"], [("LOC", "北京", 3, 5)])


@pytest.mark.parametrize("tag", ["B-LOC,B-ORG", "O|I-LOC", "B-LOC; I-PER"])
def test_two_tags_in_one_cell_are_refused_by_their_line(tag, tmp_path):
    with pytest.raises(ValueError, match=r"Line 3 of .*a\.conll has the tags"):
        examples(Tagger, write(tmp_path / "a.conll", f"Ann\tB-PER\nin\tO\nRome\t{tag}\n"), answers=True)
    with pytest.raises(ValueError, match=r"Line 1 of .*a\.jsonl has the tags"):
        examples(Tagger, write(tmp_path / "a.jsonl", {"tokens": ["Rome"], "tags": [tag]}), answers=True)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        (
            "a.jsonl",
            {"text": "in\r\nAnn Lee", "entities": [{"label": "PER", "start": 4, "end": 11, "text": "Ann Lee"}]},
        ),
        ("a.jsonl", {"text": "in\r\nAnn Lee", "label": [[3, 11, "PER"]]}),
        ("a.csv", 'text,spans\r\n"in\r\nAnn Lee","[(4, 11, \'PER\')]"\r\n'),
    ],
)
def test_entities_may_be_spans_of_characters(name, contents, tmp_path):
    (example,) = examples(Tagger, write(tmp_path / name, contents), answers=True)
    tagger, predict = by_token(["O", "B-PER", "I-PER"], word_tokenizer(), {"Ann": "B-PER", "Lee": "I-PER"})
    assert tagger.target(example).tolist() == [0, 1, 2]
    assert tagger.score([(example, predict(example))])["f1"] == 1
    assert (
        tagger.score([(example, by_token(["O", "B-PER"], word_tokenizer(), {"Ann": "B-PER"})[1](example))])["f1"] == 0
    )


@pytest.mark.parametrize(
    ("entities", "message"),
    [
        ([{"label": "PER", "start": 0, "end": 2, "text": "Ann Lee"}], "Count its offsets in characters"),
        ([[0, 99, "PER"]], "its start and end in the text"),
        ([[0, 7, "PER"], [4, 7, "LOC"]], "two entities at character 4"),
    ],
)
def test_a_bad_span_is_refused(entities, message, tmp_path):
    with pytest.raises(ValueError, match=f"Line 1 of .*{message}"):
        examples(Tagger, write(tmp_path / "a.jsonl", {"text": "Ann Lee", "entities": entities}), answers=True)


@pytest.mark.parametrize(
    "row",
    [
        {"tokens": ["in", "Rome", "Oslo"], "tags": ["O", "I-LOC", "I-LOC"]},
        {"text": "in Rome Oslo", "spans": [[3, 12, "LOC"]]},
    ],
)
def test_a_head_is_trained_further_in_its_own_scheme(row, tmp_path):
    start = write_model(tmp_path / "start", lf.LongformerForTokenClassification, id2label=("I-LOC", "O"))
    data = write_lines(tmp_path / "a.jsonl", [row])
    task, stage = started(
        task_config("tagging", start, data, **{"data.eval_path": str(write_lines(tmp_path / "b.jsonl", [row]))})
    )
    assert "classifier.weight" in task.starting_model.arrays
    assert task.predictor.config.label_names == ("I-LOC", "O")
    assert task.batch(stage, 0)["targets"][0, 1:4].tolist() == [1, 0, 0]
    assert task.baseline() == ("tagging every word I-LOC", 0)
