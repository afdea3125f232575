import csv
import gzip
import io
import json

import pytest

from longformer_jax.data import text_files
from longformer_jax.data.tables import read_file

COLUMNS = {"text": "text", "label": "label"}
ROWS = [['"Quoted," he said;\nand\twent', "007"], ["Déjà vu: a “second”", "NA"], [" text", "label"]]


def saved(rows=ROWS, header=("text", "label"), **options):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return file.getvalue()


def read(folder, contents, name="a.csv", columns=COLUMNS, encoding=None):
    (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return [list(row.values.values()) for row in read_file(folder / name, columns, encoding)]


FORMS = {
    "clean": saved(),
    "BOM and CRLF": saved().replace("\n", "\r\n").encode("utf-8-sig"),
    "no last newline": saved().rstrip(),
    "UTF-16 with tabs": saved(delimiter="\t").encode("utf-16"),
    "semicolons after Excel's hint": "sep=;\n" + saved(delimiter=";"),
    "pipes, all quoted": saved(delimiter="|", quoting=csv.QUOTE_ALL),
    "case and spaces": saved(header=(" Text", "LABEL ")),
    "a title": 'Reviews, 2019; the "text" one\ntext\n\n' + saved(),
    "blank rows": saved([[], ["", " "], *ROWS[:1], [], *ROWS[1:], ["", ""]]),
    "empty cells at the end": saved([[*row, "", ""] for row in ROWS], ("text", "label", "")),
    "an index, and another order": saved([[n, b, a] for n, (a, b) in enumerate(ROWS)], ("", "label", "text")),
    "a near name beside the exact one": saved([["x", *row] for row in ROWS], ("Text ", "text", "label")),
    "two files joined": saved(ROWS[:1]) + saved(ROWS[1:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_save_a_table_gives_the_same_rows(form, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 7)
    assert read(tmp_path, FORMS[form]) == ROWS


def test_compression_and_a_named_encoding(tmp_path):
    assert read(tmp_path, gzip.compress(saved().encode("cp1252")), "a.CSV.gz", encoding="cp1252") == ROWS


def test_a_guessed_encoding_is_said_once_and_can_be_overridden(tmp_path, caplog):
    assert read(tmp_path, saved().encode("cp1252"), "western.csv") == ROWS
    contents = "text,label\nčaj,1\n".encode("cp1250")
    assert read(tmp_path, contents) == [["èaj", "1"]]
    assert caplog.text.count("read as Windows-1252. If 'èaj,1' is wrong") == 1
    assert read(tmp_path, contents, encoding="cp1250") == [["čaj", "1"]]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_in_one_list_gives_the_same_rows(indent, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 7)
    contents = json.dumps([dict(zip(COLUMNS, row, strict=True)) for row in ROWS], indent=indent, ensure_ascii=False)
    assert read(tmp_path, contents.encode("utf-8-sig") if indent is None else contents, "a.json") == ROWS
    with pytest.raises(ValueError, match="not valid JSON after record 2"):
        read(tmp_path, contents[:-9], "a.json")
    monkeypatch.setattr(text_files, "LONGEST_RECORD", 20)
    with pytest.raises(ValueError, match=r"Record 1 of .* limit of 20 characters"):
        read(tmp_path, contents, "a.json")


def test_tabs_without_quoting_keep_their_quotation_marks(tmp_path):
    rows = [['"Open, never closed', "a"], ['"Yes," he said', "b"], ['"whole"', "c"]]
    assert read(tmp_path, "text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows), "a.tsv") == rows


def test_a_space_after_each_comma_is_not_text(tmp_path):
    assert read(tmp_path, 'label, "text"\na, "b, c"\nd, e\n') == [["b, c", "a"], ["e", "d"]]


def test_one_column_needs_no_quotes(tmp_path):
    contents = 'text\na, b; c\ntext\n"d\ne"\n'
    assert read(tmp_path, contents, columns={"text": "text"}) == [["a, b; c"], ["text"], ["d\ne"]]


def test_an_empty_text_in_one_column_keeps_its_place(tmp_path):
    assert read(tmp_path, 'text\na\n""\n\nc\n', columns={"text": "text"}) == [["a"], [""], ["c"]]


def test_a_5_mb_cell_leaves_the_csv_modules_limit_as_it_was(tmp_path):
    rows, limit = [["word, " * 900_000, "a"]], csv.field_size_limit()
    assert read(tmp_path, saved(rows)) == rows
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            "My data\nid;body;label\n1;a, b, c, d;x\n",
            r"no column 'text', only \['id', 'body', 'label'\]. Set data.text_",
        ),
        ("My data\nid,body\n1,a\n", r"only \['id', 'body'\]"),
        ("Text,label,TEXT\n", "2 columns named 'text'"),
        ('title\ntext,label\n"a\nb",1\nc, d,2\n', "Line 5 .* has 3 cells, and the header has 2"),
        ("text,label\nan unquoted\nbreak,1\n", "Line 2 .* has 1 cells"),
        ('text,label\na,1\n"open,2\nb,3\n', "Line 3 .* not closed"),
        ('text,label\n"a "b" c",1\n', "Line 2 .* not closed"),
        ('text\tlabel\n"a" b\t1\nc\n', "Line 2 .* not closed"),
        (("text,label\n" + "Длинный документ,1\n" * 9).encode("cp1251"), "not utf-8 text at line 2.*data.encoding"),
        ("text,label\ndéjà,1\n".encode() + "déjà,2\n".encode("cp1252"), "not utf-8 text at line 3"),
        ("text,label\ndéjà,1\n".encode("cp1252") + "déjà,2\n".encode(), "not utf-8 text at line 2"),
    ],
)
def test_an_ambiguous_table_gets_its_cause_and_line(contents, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.csv", "text,label\n", "word "), ("a.csv", 'text,label\n"', "line\n"), ("a.jsonl", '\n{"text": "', "word ")],
)
def test_a_record_past_the_limit_is_refused_before_the_rest_is_read(name, start, filler, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "LONGEST_RECORD", 1000)
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 100)
    with pytest.raises(ValueError, match=r"record at line 2 .* limit of 1,000 characters"):
        read(tmp_path, (start + filler * 300).encode() + b"\xff", name)
