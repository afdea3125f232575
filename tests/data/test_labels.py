import datasets
import pytest

from longformer_jax.data import labels
from longformer_jax.data.examples import Example, Tally, split_off
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import read_rows
from longformer_jax.tasks.classification import Classifier
from tests.data import reading


def examples(values, separator=None):
    return [Example("", n, f"text {n}", labels.parse_label(value, "", separator)) for n, value in enumerate(values)]


@pytest.mark.parametrize(
    ("spellings", "label"),
    [
        ([1, 1.0, "1", " 1.0 "], "1"),
        ([True, "TRUE", "true"], "true"),
        ([None, "", float("nan")], ""),
        ([["a", "b c"], "['a', 'b c']", '["a", "b c"]', "['a' 'b c']"], ("a", "b c")),
        ([["a", "b"], "['a'\n 'b']", "[a, b]"], ("a", "b")),
        ([[8, 20], "[ 8 20]", "[8, 20]", "[ 8. 20.]"], ("8", "20")),
        (["007"], "007"),
        (["NA"], "NA"),
        (["[deleted]"], "[deleted]"),
    ],
)
def test_one_label_has_one_spelling(spellings, label):
    assert {example.answer for example in examples(spellings)} == {label}


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ([0, 1.0, "2"], labels.SINGLE),
        (["Arts, crafts", "Arts", "1.5"], labels.SINGLE),
        ([*range(30)] * 20, labels.SINGLE),
        ([1, 2.5, "1e3"], labels.REGRESSION),
        (["1.5", "#DIV/0!", "(3.0)"], labels.REGRESSION),  # and then the odd ones are refused
        ([[0.5, 1], [1, 2]], labels.REGRESSION),
        ([["a"], []], labels.MULTIPLE),
    ],
)
def test_the_labels_decide_the_problem(values, problem):
    assert labels.guess_problem_type(examples(values)) == problem


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (range(1990, 2020), "amounts or classes"),
        ([f"${n}" for n in range(30)] * 3, "amounts or classes"),
        (["1,5", "2"], "one number or two"),
        (["a", "b", "a; b"], "several"),
    ],
)
def test_an_unclear_problem_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        labels.guess_problem_type(examples(values))


def test_a_comma_that_may_separate_thousands_is_refused():
    assert [labels.number_in(text, "") for text in ("1,5", "0,125", "1\xa0200,5")] == [1.5, 0.125, 1200.5]
    with pytest.raises(ValueError, match="needs a number"):
        labels.number_in("1,500", "")


def test_names_are_ordered_and_merged_by_letter_case(caplog):
    assert labels.collect_names(["10", "9", "-1"]) == ("-1", "9", "10")
    assert labels.collect_names(["pos", "Pos", "Pos", "neg"]) == ("neg", "Pos")
    assert "'pos' read as 'Pos': 1" in caplog.text
    assert [labels.LabelNumbers(["a", "A", "b"]).of(name, "") for name in "aAB"] == [0, 1, 2]


def test_an_accent_is_one_letter_however_it_is_encoded():
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    assert labels.collect_names([composed, composed, decomposed, "bar"]) == ("bar", composed)
    assert labels.LabelNumbers(["bar", composed]).of(decomposed.upper(), "") == 1


@pytest.mark.parametrize("mark", ["NA", "n/a", "NaN", "NULL", "None", "#N/A", "#DIV/0!", "<NA>", "?", "-"])
@pytest.mark.parametrize("others", [[0, 1], [True, False]])
def test_a_missing_value_is_no_class_beside_numbers(mark, others):
    with pytest.raises(ValueError, match=r"may mark a missing value.*data\.labels"):
        labels.check_for_missing(examples([*others, mark]))


def test_beside_words_it_may_be_a_class_so_the_user_is_asked():
    labels.check_for_missing(examples(["EU", "None", "other"]))
    with pytest.raises(ValueError, match=r"'NA', which may mark a missing value.*data\.labels"):
        labels.check_for_missing(examples(["EU", "NA"]))


@pytest.mark.parametrize(
    ("delimiter", "cells", "mark", "values"),
    [
        (";", ["1.200", "950"], ",", [1200, 950]),
        (";", ["1.200", "1.000", "3,5"], ",", [1200, 1000, 3.5]),
        (";", ["1.200", "950"], ".", [1.2, 950]),
        (";", ["1,200", "0.5"], ".", [1200, 0.5]),
        (";", ["1.200", "0.5"], None, [1.2, 0.5]),
        (";", ["1.234,56", "1,234.56"], None, [1234.56, 1234.56]),
        (",", ["1.200", "950"], None, [1.2, 950]),
        (";", ["1.200", "950"], None, None),
        (";", ["1.000", "950"], None, None),
        ("\t", ["1.200", "3,5"], None, None),
    ],
)
def test_a_point_that_may_separate_thousands(delimiter, cells, mark, values, tmp_path):
    path = reading.write(tmp_path / "a.csv", "".join(f"text{delimiter}{cell}\n" for cell in ["label", *cells]))
    if values is None:
        with pytest.raises(ValueError, match=r"Line 2 .* may mark thousands\. Set data\.decimal_mark"):
            reading.examples(Classifier, path, True)
    else:
        found = reading.examples(Classifier, path, True, {"decimal_mark": mark})
        assert [labels.number_in(x.answer, "") for x in found] == values


def test_a_lone_label_is_pointed_out(caplog):
    labels.collect_names(["good", "bad"] * 20 + ["good."])
    assert "may be mistyped: 1, such as ['good.']" in caplog.text


def test_indicator_lists_are_told_from_lists_of_class_numbers():
    assert labels.is_indicator_list([("0", "1", "0"), ("1", "1", "0")])
    assert labels.is_indicator_list([("0", "1"), ("1", "0")])
    assert not labels.is_indicator_list([("0", "1"), ("1",)])


def test_a_datasets_class_names_replace_their_numbers(tmp_path):
    kind = datasets.ClassLabel(names=["bad", "good"])
    features = datasets.Features(label=kind, tags=datasets.List(kind))
    datasets.Dataset.from_dict({"label": [1, -1], "tags": [[0, 1], []]}, features).to_parquet(tmp_path / "a.parquet")
    rows = read_rows(Dataset(str(tmp_path / "a.parquet")), {"label": "label", "tags": "tags"}, {}, Tally())
    assert [list(row.values.values()) for row in rows] == [["good", ["bad", "good"]], [None, []]]


def test_a_split_keeps_copies_together_and_each_labels_share():
    originals = examples(["a"] * 80 + ["b"] * 20)
    copies = [Example("", x.id, f" {x.document.upper()}", x.answer) for x in originals]
    training, validation = split_off(originals + copies, 0.1, 0, lambda example: example.answer)
    assert not {x.id for x in training} & {x.id for x in validation}
    assert (len(training), "".join(sorted(x.answer for x in validation))) == (180, "a" * 16 + "b" * 4)


@pytest.mark.parametrize("value", [{"a": 1, "b": 0, "c": True}, '{"a": 1.0, "b": null, "c": 1}', "{'a': 1, 'c': True}"])
def test_a_dict_of_0_and_1_names_several_labels(value):
    assert labels.parse_label(value, "", None) == ("a", "c")


def test_a_dict_of_other_numbers_is_refused():
    with pytest.raises(ValueError, match=r"Line 2 has '0\.7' for the label 'a'"):
        labels.parse_label({"a": 0.7}, "Line 2", None)
