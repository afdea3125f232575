import gzip
import json
import tracemalloc

import numpy as np
import pytest

from longformer_jax.data import token_cache
from longformer_jax.data.readers import files as text_files
from longformer_jax.data.readers.documents import Corpus
from longformer_jax.data.token_cache import tokenize
from tests.encoder.samples import TEXT, small_tokenizer

DOCUMENTS = ["The first one,\nin two lines.", "Déjà vu: a “second”.", "for x in y"]
LINES = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(DOCUMENTS))
JOINED = "\n--\n".join(DOCUMENTS)


@pytest.fixture(scope="module")
def tokenizer():
    return small_tokenizer()


def packed(tokenizer, documents):
    rows = tokenizer(documents, add_special_tokens=False, verbose=False)["input_ids"]
    return [token for row in rows for token in (tokenizer.sep_token_id, *row)][1:]


@pytest.mark.parametrize(
    ("name", "contents", "options"),
    [
        ("a.txt", JOINED.encode(), {}),
        ("a.txt", f"\n--\n{JOINED}\n--\n \n--\n".encode(), {}),
        ("a.txt", JOINED.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        ("a.txt", JOINED.encode("utf-16"), {}),
        ("a.txt", JOINED.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.txt.gz", gzip.compress(JOINED.encode(), mtime=0), {}),
        ("a.csv", "".join(f'{n},"{x}"\r\n' for n, x in enumerate(["Text", *DOCUMENTS])).encode(), {}),
        ("a [1].jsonl", LINES.encode(), {}),
        ("a.jsonl", (LINES + '\n{"id": 3, "text": null}\n').replace("\n", "\r\n").encode("utf-8-sig"), {}),
        ("a.jsonl.1", (LINES + '{"id": {"changed": "type"}}').encode("utf-16"), {}),
        ("a.jsonl", LINES.replace('"text"', '"Text "').encode(), {}),
        ("a.jsonl.gz", gzip.compress(LINES.replace("text", "body").encode(), mtime=0), {"text_column": "body"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_of_a_corpus_gives_the_same_tokens(tokenizer, tmp_path, monkeypatch, name, contents, options):
    monkeypatch.setattr(text_files, "_BLOCK", 5)  # cuts through separators, line endings and characters
    (tmp_path / name).write_bytes(contents)
    corpus = Corpus(str(tmp_path / name), document_separator=r"\n--\n", **options)
    assert tokenize(corpus, tokenizer).ids.tolist() == packed(tokenizer, DOCUMENTS)


def test_folders_parquet_and_hub_datasets(tokenizer, tmp_path, monkeypatch):
    import datasets

    for name, text in zip(("a.txt", "b/c.md", "d", ".git/e"), [*DOCUMENTS, "hidden"], strict=True):
        (tmp_path / "texts" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "texts" / name).write_text(text, encoding="utf-8")
    (tmp_path / "texts" / "b").symlink_to((tmp_path / "texts" / "b").rename(tmp_path / "linked"))
    (tmp_path / "linked" / "cycle").symlink_to(tmp_path / "texts")
    (tmp_path / "tables").mkdir()
    datasets.Dataset.from_dict({"text": DOCUMENTS}).to_parquet(tmp_path / "tables" / "validation-[1].parquet")
    load = datasets.load_dataset
    hub = {("someone/corpus", "raw"): str(tmp_path / "tables")}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, **options: load(hub[name], **options))
    for corpus in (
        Corpus(str(tmp_path / "texts")),
        Corpus(str(tmp_path / "tables")),
        Corpus("someone/corpus", subset="raw", split="validation"),
    ):
        assert tokenize(corpus, tokenizer).ids.tolist() == packed(tokenizer, DOCUMENTS)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "bert"])
def test_a_text_in_pieces_has_the_tokens_of_one_string(family, tmp_path, monkeypatch):
    monkeypatch.setattr(token_cache, "_PIECE_CHARACTERS", 300)
    monkeypatch.setattr(token_cache, "_BATCH_CHARACTERS", 3000)
    tokenizer = small_tokenizer(family)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    assert tokenize(Corpus(str(tmp_path / "text")), tokenizer).ids.tolist() == packed(tokenizer, [TEXT])

    special = f"a {tokenizer.mask_token} b{tokenizer.sep_token}{tokenizer.pad_token}"
    (tmp_path / "special").write_text(special)
    control = (tokenizer.mask_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id)
    assert not np.isin(tokenize(Corpus(str(tmp_path / "special")), tokenizer).ids, control).any()


def test_memory_does_not_grow_with_the_corpus(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK", 2**14)
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 2**14)
    monkeypatch.setattr(token_cache, "_BATCH_CHARACTERS", 2**14)
    peaks = []
    for copies in (4, 40):
        (tmp_path / "text").write_text(TEXT * copies, encoding="utf-8")
        tracemalloc.start()
        tokenize(Corpus(str(tmp_path / "text")), tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_the_cache_serves_only_the_same_text_and_tokenizer(tokenizer, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("one text")
    corpus = Corpus(str(tmp_path / "text"))
    first = tokenize(corpus, tokenizer)
    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "read", None)
        assert tokenize(corpus, small_tokenizer()).digest == first.digest
    tokens = first.ids.filename
    for file, damage in ((tokens, b"12"), (tokens, bytes(first.ids.nbytes)), (tokens.with_suffix(".json"), b'{"sha')):
        file.write_bytes(damage)
        assert tokenize(corpus, tokenizer).ids.tolist() == packed(tokenizer, ["one text"])
    bert = small_tokenizer("bert")
    assert tokenize(corpus, bert).ids.tolist() == packed(bert, ["one text"])
    (tmp_path / "text").write_text("two text")
    assert tokenize(corpus, tokenizer).ids.tolist() == packed(tokenizer, ["two text"])


def test_the_cache_tells_the_parts_of_one_file_apart(tokenizer, tmp_path):
    parts = {"first": [{"text": "one", "title": "two"}], "second": [{"text": "three", "title": "four"}]}
    (tmp_path / "parts.json").write_text(json.dumps(parts))
    for subset, (record,) in parts.items():
        for column, text in record.items():
            corpus = Corpus(str(tmp_path / "parts.json"), subset=subset, text_column=column)
            assert tokenize(corpus, tokenizer).ids.tolist() == packed(tokenizer, [text])


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "naïve\n".encode() + b"\x81", "not utf-8 text at line 2.*data.encoding"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "cannot be read"),
        ("a.docx", b"PK", "is a .docx file"),
        ("a.xlsx", b"PK", "cannot be read"),
        ("a.jsonl", b'{"body": "a", "id": 1}', r"no column 'text', only \['body', 'id'\]"),
        ("a.jsonl", b'{"text": [1]}', "Line 1 .* has 1 in its text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "Line 2 .* not valid JSON"),
        ("a.jsonl", b"", "holds no text"),
        ("a.parquet", b"PAR1", "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_a_clear_error(tokenizer, tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        tokenize(Corpus(str(tmp_path / name)), tokenizer)


@pytest.mark.parametrize(
    ("path", "message"), [("absent.txt", "does not exist"), ("someone/absent", "hub did not give it as a dataset")]
)
def test_a_missing_corpus_gets_a_clear_error(tokenizer, path, message):
    with pytest.raises(ValueError, match=message):
        tokenize(Corpus(path), tokenizer)
