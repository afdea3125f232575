import csv
import gzip
import io
import json

import openpyxl
import pytest
from hypothesis import given, settings, strategies as st

from longformer_jax.data.examples import Tally
from longformer_jax.data.readers import files as text_files
from longformer_jax.data.readers.columns import Preferring
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.data.readers.tables import read_rows
from tests.data.reading import write, zipped

COLUMNS = {"text": "text", "label": "label"}
ROWS = [['"Quoted," he said;\nand\twent', "007"], ["Déjà vu: a “second”", "NA"], [" text", "label"]]


def saved(rows=ROWS, header=("text", "label"), **options):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return file.getvalue()


def read(folder, contents, name="a.csv", columns=COLUMNS, **options):
    data = Dataset(str(write(folder / name, contents)), **options)
    return [list(row.values.values()) for row in read_rows(data, columns, {}, Tally())]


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
    "Excel's exports joined": b"".join(
        saved(x, quoting=csv.QUOTE_ALL).encode("utf-8-sig") for x in (ROWS[:1], ROWS[1:])
    ),
    "joined with their titles": "Reviews,\n" + saved(ROWS[:1]) + "Reviews,\n" + saved(ROWS[1:], ("Text", "Label")),
    "joined in another order": saved(ROWS[:1]) + saved([row[::-1] for row in ROWS[1:]], ("label", "text")),
    "a line break in the header": saved([["x", *row] for row in ROWS], ("Date of\nwriting", "text\n", "label")),
    "facts above the header": "Exported by,Ann\nRows,3\n" + saved(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_save_a_table_gives_the_same_rows(form, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK", 7)
    assert read(tmp_path, FORMS[form]) == ROWS


def test_compression_and_a_named_encoding(tmp_path):
    assert read(tmp_path, gzip.compress(saved().encode("cp1252")), "a.CSV.gz", encoding="cp1252") == ROWS
    assert read(tmp_path, zipped({"a.csv": saved()}), "a.csv.zip") == ROWS


@settings(max_examples=150)
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")))
def test_valid_unicode_is_read_as_such(tmp_path_factory, text):
    path, text = tmp_path_factory.mktemp("unicode") / "a.txt", f"ab{text}"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert "".join(text_files.read_text(write(path, text.encode(encoding)), None)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("start", range(2**20 - 3, 2**20 + 2))
def test_the_first_letter_that_is_not_ascii_may_come_anywhere(start, encoding, tmp_path):
    text = ("a" * 63 + "\n") * (start // 64) + "a" * (start % 64) + "東京\nnaïve"
    assert "".join(text_files.read_text(write(tmp_path / "a.txt", text.encode(encoding)), None)) == text


@pytest.mark.parametrize(
    "title", ["Text, as exported on Monday", "Text,as exported on Monday", "text", "Report;Q1", '"Two\nlines",']
)
@pytest.mark.parametrize("header", ["id,text", "name,text"])
def test_a_title_is_not_the_header(title, header, tmp_path):
    contents = f"{title}\n{header}\n1,one\n2,two\n"
    if (title, header) == ("Text,as exported on Monday", "name,text"):
        with pytest.raises(ValueError, match=r"Line 1 or 2 of .* Set data.header_line"):
            read(tmp_path, contents, columns={"text": "text"})
    else:
        assert read(tmp_path, contents, columns={"text": "text"}) == [["one"], ["two"]]
    assert read(tmp_path, contents, columns={"text": "text"}, header_line=title.count("\n") + 2) == [["one"], ["two"]]


@pytest.mark.parametrize(
    "contents",
    [
        "id,body,type\n1,a,image\n2,b,text\n3,c,video\n",
        "id,body,type\n\n2,b,text\n3,c,video\n",
        "body;type\nb;Text\nc;video\n",
        "body,type\n\nb,text\n\nc,video\n",
        'id,body\n1,"a\ntext\nb"\n',
    ],
)
def test_a_row_that_holds_a_columns_name_is_not_the_header(contents, tmp_path):
    with pytest.raises(
        ValueError, match=r"no column 'text', only \[.*'body'.*Set data.text_column, or data.header_line"
    ):
        read(tmp_path, contents, columns={"text": "text"})


def test_one_line_says_what_was_read(tmp_path, caplog):
    caplog.set_level("INFO")
    read(tmp_path, "My reviews\nLabel;Text\n1;first\n0;second\n")
    assert caplog.messages == [
        f"Read {tmp_path / 'a.csv'} as CSV with semicolons under line 2 (text from 'Text', label from 'Label'): "
        "2 rows, starting with 'first'."
    ]


def test_two_usual_names_for_one_role_are_both_named(tmp_path):
    contents, usual = "document,text\na.pdf,words\n", ("document", "text")
    with pytest.raises(ValueError, match=r"the columns 'document' and 'text' for the text. Set data\.text_column"):
        read(tmp_path, contents, columns={"text": usual})
    assert read(tmp_path, contents, columns={"text": Preferring(("text",), usual)}) == [["words"]]
    assert read(tmp_path, contents, columns={"text": usual}, is_verified=True) == [["a.pdf"]]


BY_NUMBER = {"text": "2", "label": "1"}


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        ("1\tgood, very\n0\tbad\n", {}),
        ("\n1;good, very\n\n0;bad\n", {}),
        ('1,"good, very"\n0,bad\n', {"header_line": 0}),
        ("Label\tText\n1\tgood, very\n0\tbad\n", {}),
        ("Export\nmood\tbody\n1\tgood, very\n0\tbad\n", {"header_line": 2}),
        ("0\t1\t2\nx\t1\tgood, very\ny\t0\tbad\n", {}),  # as pandas names them
    ],
)
def test_columns_by_number_need_no_header(contents, options, tmp_path):
    assert read(tmp_path, contents, "a.tsv", BY_NUMBER, **options) == [["good, very", "1"], ["bad", "0"]]


def test_a_first_row_that_has_those_numbers_may_be_a_header(tmp_path):
    with pytest.raises(ValueError, match=r"may be a header with the column '2'.*or to 0"):
        read(tmp_path, "2\tgood\n3\tbad\n", columns={"text": "2"})
    assert read(tmp_path, "1\t2\n2\t1\n", columns=BY_NUMBER, header_line=0) == [["2", "1"], ["1", "2"]]
    with pytest.raises(ValueError, match=r"no header, so set data\.text_column and data\.label_column"):
        read(tmp_path, "1\tgood\n", header_line=0)


def test_tabs_that_fit_with_and_without_quoting_must_be_settled(tmp_path):
    rows = [["a", "0"], ['"b', "1"], ["c", "2"], ["d", "3"], ['e"', "4"]]
    contents = "text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows)
    with pytest.raises(ValueError, match=r"has 2 rows if .* and 5 if .* Set data.quoting"):
        read(tmp_path, contents, "a.tsv")
    assert read(tmp_path, contents, "a.tsv", quoting=False) == rows
    assert read(tmp_path, contents, "a.tsv", quoting=True) == [["a", "0"], ["b\t1\nc\t2\nd\t3\ne", "4"]]


def test_a_workbook(tmp_path):
    def workbook(**sheets):
        book, file = openpyxl.Workbook(), io.BytesIO()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append([None, *row])
        book.save(file)
        return file.getvalue()

    rows = [["My reviews"], [], ["Text", "label"], *ROWS[:2], [], [2020, 1.0], ["a", 0.5]]
    expected = [*ROWS[:2], ["2020", "1"], ["a", "0.5"]]
    assert read(tmp_path, workbook(notes=[["Read me"]], reviews=rows), "a.xlsx") == expected
    with pytest.raises(ValueError, match=r"sheets \['train', 'test'\]. Set data.subset"):
        read(tmp_path, workbook(train=rows[:4], test=rows), "a.xlsx")
    assert read(tmp_path, workbook(train=rows[:4], test=rows), "a.xlsx", subset="test") == expected


def test_a_guessed_encoding_is_said_once_and_can_be_overridden(tmp_path, caplog):
    assert read(tmp_path, saved().encode("cp1252"), "western.csv") == ROWS
    contents = "text,label\nčaj,1\n".encode("cp1250")
    assert read(tmp_path, contents) == [["èaj", "1"]]
    assert caplog.text.count("a.csv is not UTF-8, so it is read as Windows-1252") == 1
    assert read(tmp_path, contents, encoding="cp1250") == [["čaj", "1"]]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_in_one_list_gives_the_same_rows(indent, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK", 7)
    contents = json.dumps([dict(zip(COLUMNS, row, strict=True)) for row in ROWS], indent=indent, ensure_ascii=False)
    assert read(tmp_path, contents.encode("utf-8-sig") if indent is None else contents, "a.json") == ROWS
    with pytest.raises(ValueError, match=r"Line \d+ of .* is not valid JSON"):
        read(tmp_path, contents[:-9], "a.json")
    monkeypatch.setattr(text_files, "LONGEST_RECORD", 20)
    with pytest.raises(ValueError, match="limit of 20 characters"):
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
        ("Text,label,TEXT\na,1,b\n", "2 columns named 'text'"),
        ('title\ntext,label\n"a\nb",1\nc, d,2\n', "Line 5 .* has 3 cells, and the header has 2"),
        ("text,label\nan unquoted\nbreak,1\n", "Line 2 .* has 1 cells"),
        ('text,label\na,1\n"open,2\nb,3\n', "Line 3 .* not closed"),
        ('text,label\n"a "b" c",1\n', "Line 2 .* not closed"),
        ('text\tlabel\n"a" b\t1\nc\n', "Line 2 .* not closed"),
        ("text,label\na,1\nこれは報告です,2\n".encode("cp932"), "not utf-8 text at line 3.*data.encoding"),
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
    monkeypatch.setattr(text_files, "_BLOCK", 100)
    with pytest.raises(ValueError, match=r"record at line 2 .* limit of 1,000 characters"):
        read(tmp_path, (start + filler * 300).encode() + b" " * 20_000 + b"\xff", name, encoding="utf-8")


@pytest.mark.parametrize("name", ["Text Pair", "text-pair", "TEXT_PAIR"])
def test_the_words_of_a_columns_name_may_be_joined_in_any_way(tmp_path, name):
    (tmp_path / "pairs.csv").write_text(f"Text,{name}\nfirst,second\n")
    (row,) = read_rows(
        Dataset(str(tmp_path / "pairs.csv")), {"text": ("text",)}, {"text_pair": ("text_pair",)}, Tally()
    )
    assert row.values == {"text": "first", "text_pair": "second"}
