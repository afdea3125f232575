import json

import pandas as pd
import pytest

from longformer_jax.data.readers import files as text_files, json_files
from longformer_jax.tasks.classification import Classifier
from longformer_jax.tasks.qa import QuestionAnsweringPredictor
from longformer_jax.tasks.summarization import Summarizer
from tests.data.reading import examples, write

RECORDS = [{"id": 2**64 - 1, "text": 'Déjà "vu"', "score": float("nan")}, {"id": 7, "text": None, "score": 1.5}]
FRAME = pd.DataFrame(RECORDS)
FORMS = {
    "lines": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "lines of joined files": b"".join((json.dumps(record) + "\r\n").encode("utf-8-sig") for record in RECORDS),
    "indented objects": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "a list": RECORDS,
    "under data": {"version": 1, "data": RECORDS, "tags": ["a"]},
    "a list for each column": FRAME.to_dict("list"),
    **{f"pandas' {x}": FRAME.to_json(orient=x) for x in ("columns", "index", "split", "table", "records")},
}


@pytest.mark.parametrize("block", [3, 2**20])
@pytest.mark.parametrize("form", FORMS)
def test_each_layout_gives_the_same_rows(form, block, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK", block)
    found = examples(Classifier, write(tmp_path / "a.json", FORMS[form]))
    assert [(x.id, x.document) for x in found] == [(2**64 - 1, 'Déjà "vu"'), (7, "")]


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (["a", None, "b"], [(None, "a"), (None, ""), (None, "b")]),
        ({"data": ["a", "b"]}, [(None, "a"), (None, "b")]),
        ({"text": "a", "authors": [{"name": "Ann"}]}, [(None, "a")]),
        ({"d1": {"text": "a"}, "d2": {"text": "b"}}, [("d1", "a"), ("d2", "b")]),
        ([{"_id": "7", "title": "t", "text": "a"}], [("7", "a")]),
        ([{"id": float("nan"), "text": 2020}], [(None, "2020")]),
        ([{"text": ["One.", "Two.", " Three."]}], [(None, "One. Two. Three.")]),
        ([{"text": [["One.", "Two."], ["Three."]]}], [(None, "One. Two.\n\nThree.")]),
    ],
)
def test_other_shapes(contents, expected, tmp_path):
    assert [(x.id, x.document) for x in examples(Classifier, write(tmp_path / "a.json", contents))] == expected


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"train": RECORDS, "test": RECORDS}, r"records under \['train', 'test'\]. Set data.subset"),
        ({"text": ["a", "b"]}, "many texts, or one in parts"),
        ([{"text": "a"}, {"body": "b"}], "Record 2 of .* no column 'text'"),
        ([["a", "b"]], "Record 1 of .* not a JSON object"),
        ('{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "Line 2 of .* not valid JSON"),
        ('[{"text": "a"} {"text": "b"}]', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_an_unclear_layout_is_refused(contents, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        examples(Classifier, write(tmp_path / "a.json", contents))


def test_subset_names_the_records(tmp_path):
    path = write(tmp_path / "a.json", {"train": RECORDS[:1], "test": RECORDS[1:]})
    assert [x.id for x in examples(Classifier, path, subset="test")] == [7]


def test_a_column_like_an_id_is_pointed_out(tmp_path, caplog):
    examples(Classifier, write(tmp_path / "a.json", [{"doc_id": 7, "valid": 1, "text": "a"}]))
    assert "To use 'doc_id', set data.id_column" in caplog.text


def test_a_file_that_is_one_value_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "_LONGEST_VALUE", 100)
    assert len(examples(Classifier, write(tmp_path / "a.json", FORMS["lines"] * 9))) == 18
    with pytest.raises(ValueError, match=r"over 100 characters, and no whole record on line 1. Save it as JSON Lines"):
        examples(Classifier, write(tmp_path / "a.json", json.dumps(RECORDS * 9, indent=1)))


def test_one_title_may_hold_more_than_a_record_may(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "LONGEST_RECORD", 300)
    monkeypatch.setattr(text_files, "_BLOCK", 50)
    paragraphs = [
        {"qas": [{"id": n, "question": "?", "answers": [n]}], "context": f"in {n}"} for n in range(1990, 2020)
    ]
    path = write(tmp_path / "a.json", {"data": [{"title": "t", "paragraphs": paragraphs}] * 2, "version": "1"})
    found = [x.answer for x in examples(QuestionAnsweringPredictor, path, True)]
    assert found == [((str(n),), ((3, 7),)) for n in range(1990, 2020)] * 2


@pytest.mark.parametrize(
    "context",
    [
        [["Rome", ["A city.", " It is old."]], ["Oslo", ["Another."]]],
        {"title": ["Rome", "Oslo"], "sentences": [["A city.", " It is old."], ["Another."]]},
    ],
)
def test_hotpotqas_context_is_joined(context, tmp_path):
    path = write(tmp_path / "a.json", [{"_id": "x", "question": "?", "context": context, "answer": "Oslo"}])
    (example,) = examples(QuestionAnsweringPredictor, path, True)
    assert example.document == "Rome\n\nA city. It is old.\n\nOslo\n\nAnother."
    assert example.answer.spans == ((26, 30),)


def test_a_summary_in_sentences_is_joined(tmp_path):
    path = write(tmp_path / "a.jsonl", {"article": ["A.", "B."], "abstract": ["C.", "D."]})
    assert [(x.document, x.answer) for x in examples(Summarizer, path, True)] == [("A. B.", "C. D.")]
