"""Files of prose, and folders of them."""

import pytest

from longformer_jax.data.readers.documents import Corpus
from longformer_jax.data.readers.locations import Dataset, check_one_split
from longformer_jax.tasks.classification import Classifier
from longformer_jax.tasks.summarization import Summarizer
from longformer_jax.tasks.tagging import Tagger
from tests.data.reading import examples, write

PROSE = [
    "Article\n\nAnn Lee was in Rome.\nBob went to the sea.\n",
    "Text, as it was written\nby Ann, in Rome\n",
    '"An open quotation, and; more\n\tan indented line\nand a last one',
    "Ann Lee was in Rome.",
]


@pytest.mark.parametrize("kind", [Classifier, Summarizer, Tagger])
def test_a_file_is_one_document_and_a_folder_one_for_each(kind, tmp_path):
    names = ["a.txt", "b.md", "c/d.TXT", "e"]
    for name, text in zip(names, PROSE, strict=True):
        (example,) = examples(kind, write(tmp_path / name, text.replace("\n", "\r\n").encode("utf-8-sig")))
        assert (example.id, example.document) == (name.removeprefix("c/"), text)
    assert [(x.id, x.document) for x in examples(kind, tmp_path)] == list(zip(names, PROSE, strict=True))


@pytest.mark.parametrize(
    "contents", ["id\tText\n1\tone\n2\ttwo\n", "Export\nid, text\n1, one\n2, two", "text\none\ntwo"]
)
def test_a_table_named_txt_is_still_a_table(contents, tmp_path):
    path = write(tmp_path / "a.txt", contents)
    assert [x.document for x in examples(Classifier, path)] == ["one", "two"]
    assert [x.document for x in examples(Classifier, path, format="text")] == [contents]


def test_columns_under_other_names_are_not_prose(tmp_path):
    path = write(tmp_path / "a.txt", "id\tbody\n1\tone\n2\ttwo\n")
    with pytest.raises(ValueError, match=r"only \['id', 'body'\]"):
        examples(Classifier, path)
    assert len(examples(Classifier, path, settings={"text_column": "body"})) == 2


def test_a_subfolder_for_each_label_as_imdb_has(tmp_path):
    for name in ("neg/test_0.txt", "pos/training.txt", "pos/z.txt", "unsup/0_0.txt", "urls_pos.txt", "labeledBow.feat"):
        write(tmp_path / "train" / name, f"The review in {name}")
    found = [(x.document[14:], x.answer) for x in examples(Classifier, tmp_path / "train", answers=True)]
    assert found == [("neg/test_0.txt", "neg"), ("pos/training.txt", "pos"), ("pos/z.txt", "pos")]
    check_one_split(Dataset(str(tmp_path / "train")), has_label_folders=True)
    write(tmp_path / "test" / "pos" / "a.txt", "a")
    with pytest.raises(ValueError, match="holds both train and test/pos"):
        check_one_split(Dataset(str(tmp_path)), has_label_folders=True)


CLUTTER = {
    "plot.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "budget.csv": "item,cost\npens,3\n",
    "paper.pdf": b"%PDF-1.4",
    "sub/weights.bin": bytes(range(256)),
    "numbers.json": "[1, 2]",
}


@pytest.mark.parametrize("reader", ["rows", "tagger", "corpus"])
def test_what_is_no_document_is_skipped_and_named(reader, tmp_path, caplog):
    for name, contents in (CLUTTER | {"a.txt": PROSE[0], "b.md": PROSE[3]}).items():
        write(tmp_path / name, contents)
    if reader == "corpus":
        assert "".join(filter(None, Corpus(str(tmp_path)).read())) == PROSE[0] + PROSE[3]
    else:
        assert [x.id for x in examples(Classifier if reader == "rows" else Tagger, tmp_path)] == ["a.txt", "b.md"]
    assert "skipped: 5 (budget.csv, numbers.json, paper.pdf, plot.png, sub/weights.bin)" in caplog.text


def test_among_tables_one_without_the_column_is_a_mistake(tmp_path):
    for name, contents in {"README.md": "About it", "a.csv": "text\na\n", "b.csv": "body\nb\n"}.items():
        write(tmp_path / name, contents)
    with pytest.raises(ValueError, match=r"b\.csv has no column 'text'"):
        examples(Classifier, tmp_path)


@pytest.mark.parametrize(("name", "message"), [("plot.png", "only files like plot"), ("sub/weights.bin", "NUL bytes")])
def test_a_folder_with_no_document_is_a_mistake(name, message, tmp_path):
    write(tmp_path / name, CLUTTER[name])
    with pytest.raises(ValueError, match=message):
        examples(Classifier, tmp_path)
