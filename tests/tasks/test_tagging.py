import gzip
import re
import types

import numpy as np
import pytest
import transformers

import longformer_jax as lf
from longformer_jax.data.entities import find_entities
from longformer_jax.data.examples import Example, Tally
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.tasks.tagging import Tagger
from tests.encoder.samples import write_source
from tests.needs import DATA, needs
from tests.tasks.samples import (
    FILLER,
    LENGTH,
    PLACES,
    command,
    in_transformers,
    started,
    task_config,
    text_with,
    tiny_config,
    word_tokenizer,
    write_lines,
    write_model,
)

pytestmark = pytest.mark.usefixtures("full_precision")

TAGS = {"Ann": "B-PER", "Bobs": "B-PER", "Lee": "I-PER", "Rome": "B-LOC", "Oslo": "B-LOC"}
CLEAN = "Ann\tB-PER\nLee\tI-PER\n#\tO\n\nBob\tB-PER\nRomé\tB-LOC\n"


def documents(count):
    random = np.random.default_rng(count)
    texts = [text_with(random, random.choice(["Ann Lee", "Bobs", *PLACES], 4), longest=70) for _ in range(count)]
    return [{"tokens": text.split(), "tags": [TAGS.get(word, "O") for word in text.split()]} for text in texts]


def read(path, answers=True, **settings):
    tally = Tally()
    return list(Tagger.read(Dataset(str(path)), Tagger.SETTINGS().updated(settings), tally, answers)), +tally.counts


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("tagging")
    lines = ["".join(f"{x} {y}\n" for x, y in zip(*own.values(), strict=True)) for own in documents(50)]
    (home / "train.conll").write_text("\n".join(lines))
    lf.train(task_config("tagging", write_model(home / "start"), home / "train.conll"), home / "run")
    return home


def test_every_word_of_a_long_document_is_tagged_once(home, capsys, tmp_path):
    test = documents(6)
    assert max(len(own["tokens"]) for own in test) > 1.5 * LENGTH
    predictions = command(capsys, "predict", home / "run", write_lines(tmp_path / "a.jsonl", test))
    assert [own["tags"] for own in predictions] == [own["tags"] for own in test]
    scores = command(capsys, "evaluate", home / "run", tmp_path / "a.jsonl")
    assert (scores["f1"], scores["entities"], scores["examples"]) == (1, 24, 6)


def test_plain_text_gives_offsets(home):
    text = "the  Ann\nLee " + "was " * 40 + "in Rome"
    entities, nothing = (own["entities"] for own in lf.predict(home / "run", [text, ""]))
    assert nothing == []
    assert entities == [
        {"label": "PER", "start": 5, "end": 12, "text": "Ann\nLee"},
        {"label": "LOC", "start": len(text) - 4, "end": len(text), "text": "Rome"},
    ]


@needs("compare")
def test_transformers_gives_the_same_tags(tmp_path):
    write_model(tmp_path, lf.LongformerForTokenClassification, id2label=list("abcde"))
    model, tokenizer = in_transformers(tmp_path, "AutoModelForTokenClassification")
    words = ["Bobs", "was", "in", "Romes", "and", "Oslo", "?", "who", "greens"]
    encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    theirs = model(**encoded).logits[0, [encoded.word_to_tokens(n).start for n in range(len(words))]].argmax(1)
    assert len(set(theirs.tolist())) > 1
    assert lf.predict(tmp_path, [{"tokens": words}])[0]["tags"] == [model.config.id2label[n] for n in theirs.tolist()]


@pytest.mark.parametrize("overlap", [0, 1, 5, 13])
def test_windows_share_out_the_words_and_give_each_context(overlap):
    tokenizer = word_tokenizer()
    tagger = Tagger(tiny_config(), tokenizer, Tagger.SETTINGS(overlap=overlap))
    for size in range(1, 45):
        words = tuple(np.random.default_rng(size).choice([*FILLER, "Annsss", "\u200b"], size))
        pieces = tagger.pieces(Example("", 0, "", words=words), 16)
        ids = tagger.layout.pad(pieces, 16, 0)["input_ids"]
        firsts = [token for row, piece in zip(ids, pieces, strict=True) for token in row[piece.anchors.positions]]
        assert tokenizer.convert_ids_to_tokens(firsts) == [
            {"Annsss": "Ann", "\u200b": "[UNK]"}.get(x, x) for x in words
        ]
        assert all((piece.anchors.positions > overlap // 2).all() for piece in pieces[1:])


def test_entity_f1_by_hand():
    truth, guess = "B-A I-A O B-B B-B O O", "I-A I-A O B-B I-B O B-A"  # one of three is right
    tagger = Tagger(tiny_config(id2label=["O", "B-A", "I-A", "B-B", "I-B"]), word_tokenizer(), Tagger.SETTINGS())
    scores = tagger.score([(Example("", 0, "", truth.split()), {"tags": guess.split()})] * 2)
    assert scores == pytest.approx(
        {"f1": 1 / 3, "precision": 1 / 3, "recall": 1 / 3, "accuracy": 5 / 7, "entities": 6, "examples": 2}
    )


@pytest.mark.parametrize("tags", ["B-A I-A B-A B-B O", "I-A I-A B-A I-B O", "B-A E-A S-A S-B O", "B_A L_A U_A U_B O"])
def test_each_scheme_marks_the_same_entities(tags):
    assert find_entities(tags.split()) == [("A", 0, 2), ("A", 2, 3), ("B", 3, 4)]


FORMS = {
    "clean": CLEAN,
    "spaces": CLEAN.replace("\t", "  "),
    "a tab between sentences": CLEAN.replace("\n\n", "\n\t\n \n"),
    "trailing tabs and CRLF": CLEAN.replace("\n", "\t\r\n").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "a header and comments": "Token\tTag\n# text = Ann Lee\n" + CLEAN.replace("\n\n", "\n\n# second\n"),
    "tags first": "tag\tword\n" + re.sub(r"(.+)\t(.+)", r"\2\t\1", CLEAN),
    "a title and a header": "My names, 2019\nword\ttag\n" + CLEAN,
    "all quoted, as R writes": re.sub(r"([^\t\n]+)", r'"\1"', "word\ttag\n" + CLEAN),
    "as CoNLL-2003": CLEAN.replace("\t", " NNP I-NP ").replace("B-", "I-"),
    "numbered, as CoNLL-U": "# a = b\n1-2\tAnnLee\t_\t_\n1\tAnn\tB-PER\t_\n2\tLee\tI-PER\t_\n3\t#\tO\t_\n\n"
    "1\tBob\tB-PER\t_\n2\tRomé\tB-LOC\t_\n",
    "nested layers": CLEAN.replace("R\n", "R\tO\n").replace("O\n\n", "O\tB-X\n\n").replace("C\n", "C\tO\tO\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_save_conll_gives_the_same_sentences(form, tmp_path):
    contents = FORMS[form]
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress(contents if isinstance(contents, bytes) else contents.encode()))
    examples, _ = read(tmp_path / "a.tsv.gz")
    assert [(x.words, x.answer) for x in examples] == [
        (("Ann", "Lee", "#"), ["B-PER", "I-PER", "O"]),
        (("Bob", "Romé"), ["B-PER", "B-LOC"]),
    ]


@pytest.mark.parametrize(
    "header", ['"id"\t"text"', "My texts\nid\ttext", "My texts\t\n\nid\tText", "id\tsentence", "ID\tSentence"]
)
@pytest.mark.parametrize("text", ["Ann Lee was here", "Ann"])
def test_a_table_of_texts_is_not_taken_for_conll(header, text, tmp_path):
    (tmp_path / "a.tsv").write_text(f"{header}\n7\t{text}\n8\t{text}\n")
    assert [(x.id, x.document) for x in read(tmp_path / "a.tsv", answers=False)[0]] == [("7", text), ("8", text)]


def test_texts_under_another_name_and_tags_before_words_are_refused(tmp_path):
    (tmp_path / "a.tsv").write_text("id\tbody\n7\tAnn Lee was here\n")
    with pytest.raises(ValueError, match=r"only \['id', 'body'\]"):
        read(tmp_path / "a.tsv", answers=False)
    (tmp_path / "a.tsv").write_text("B-PER\tAnn\nO\twas\n")
    with pytest.raises(ValueError, match="tags where the words should be"):
        read(tmp_path / "a.tsv")


def test_offsets_count_a_cells_own_line_breaks(home, capsys, tmp_path):
    cell = "the\r\nof\r\nAnn\r\nLee was"
    (tmp_path / "a.csv").write_bytes(f'text\r\n"{cell}"\r\n'.encode())
    ((entity,),) = (line["entities"] for line in command(capsys, "predict", home / "run", tmp_path / "a.csv"))
    assert cell[entity["start"] : entity["end"]] == entity["text"] == "Ann\r\nLee"


@pytest.mark.parametrize("names", ["o b-per i-per", "O PER-B PER-I", "o per_b per_i", "o b i", "O B-PER I-PER"])
def test_every_spelling_of_the_tags_has_the_same_f1(names):
    outside, begin, inside = names.split()
    tagger = Tagger(tiny_config(id2label=names.split()), word_tokenizer(), Tagger.SETTINGS())
    example = Example("", 0, "", [begin, inside, *[outside] * 10, begin])

    def f1(*tags):
        return tagger.score([(example, {"tags": [*tags, *[outside] * (13 - len(tags))]})])["f1"]

    assert (f1(), f1(begin), f1(begin, inside)) == pytest.approx((0, 0, 2 / 3))


def test_prose_is_not_taken_for_conll(tmp_path):
    (tmp_path / "a.txt").write_text("Ann Lee was in Rome.\nBob went to the sea.\n")
    assert [x.words for x in read(tmp_path / "a.txt", answers=False)[0]] == [None]
    (tmp_path / "a.tsv").write_text("id\ttext\n7\tAnn Lee was here\n")
    assert [(x.id, x.document) for x in read(tmp_path / "a.tsv", answers=False)[0]] == [("7", "Ann Lee was here")]
    (tmp_path / "b.tsv").write_text("key\ttext\tlabel\n7\tAnn Lee was here\tnews\n")
    (example,) = read(tmp_path / "b.tsv", answers=False, id_column="key")[0]
    assert (example.id, example.document) == ("7", "Ann Lee was here")


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "bert"])
def test_the_saved_tokenizer_splits_words_as_training_did(home, tmp_path, family):
    lf.convert(write_source(tmp_path / "short", family), tmp_path / "long", max_length=64, window=8)
    task, _ = started(task_config("tagging", tmp_path / "long", home / "train.conll"))
    example = Example("", 0, "", words=("the", "target", "list", ","))
    ours = task.predictor.layout.pad(task.predictor.pieces(example, 64), 64, 2)
    task.save_assets(tmp_path)
    reopened = transformers.AutoTokenizer.from_pretrained(tmp_path / "model_files")
    assert (
        reopened(list(example.words), is_split_into_words=True)["input_ids"]
        == ours["input_ids"][ours["attention_mask"]].tolist()
    )
    assert (
        Tagger(task.predictor.config, reopened, task.settings).pieces(example, 64)[0].first.tolist()
        == ours["input_ids"][ours["attention_mask"]][1:-1].tolist()
    )


def test_marked_documents_join_their_sentences_but_no_entities(tmp_path):
    (tmp_path / "a.txt").write_text("-DOCSTART- O\n\nAnn I-PER\n\nBob I-PER\n\n-DOCSTART- O\n\nwas O\n")
    examples, _ = read(tmp_path / "a.txt")
    assert [(x.id, x.answer) for x in examples] == [("a.txt:3", ["B-PER", "B-PER"]), ("a.txt:9", ["O"])]
    assert len(read(tmp_path / "a.txt", join_sentences=False)[0]) == 3


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.conll", CLEAN + "Oslo\n", "Line 7 of .* has no tag in column 2"),
        ("a.conll", CLEAN + "\nOslo\tLOC\n", "line 8 of .* has the tag 'LOC' among"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "Line 1 of .* 2 tokens and 1 tags"),
        ("a.conll", "a X B-NP O\nb X O O\nNew York X B-NP B-LOC\n", "Line 3 of .* has 5 columns"),
        ("a.conll", "1\ta\tDET\t_\n2\tb\tNOUN\t_\n", "none holds entity tags"),
        ("a.jsonl", '{"tokens": "a b", "tags": ["O"]}', "no list as its tokens"),
        ("a.conll", "Ann\tB-PER\n", "line 1 of .*train.conll has the label 'LOC', which training has not seen"),
    ],
)
def test_a_bad_file_gets_its_line(home, tmp_path, name, contents, message):
    (tmp_path / name).write_text(contents, encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        started(
            task_config("tagging", home / "start", tmp_path / name, **{"data.eval_path": str(home / "train.conll")})
        )


@needs("slow")
@needs("data")
def test_the_real_corpora_have_their_published_sizes(caplog):
    sentences, counts = read(DATA / "wnut17" / "wnut17train.conll")
    assert (len(sentences), sum(len(x.words) for x in sentences), list(counts.values())) == (3394, 62_730, [2394])
    assert sum(len(find_entities(x.answer)) for x in sentences) == 1975

    caplog.set_level("INFO")
    books, _ = read(DATA / "litbank" / "entities")
    assert (len(books), sum(len(x.words) for x in books)) == (100, 210_532)
    assert "the tags from column 2" in caplog.text
    outer, _ = read(DATA / "litbank" / "entities", tags_column=3)
    assert 0 < sum(len(find_entities(x.answer)) for x in outer) < sum(len(find_entities(x.answer)) for x in books)


def test_a_tags_weight_scales_its_loss_and_its_count(home):
    config = task_config("tagging", home / "start", home / "train.conll")
    config.data.class_weights = {"O": 0.25}
    task, stage = started(config)
    batch = task.batch(stage, 0)
    losses, counts = task.loss(
        lambda **_: types.SimpleNamespace(logits=np.zeros((*batch["targets"].shape, 5))), batch, None
    )
    expected = 0.25 * (batch["targets"] == 0).sum(1) + (batch["targets"] > 0).sum(1)
    np.testing.assert_allclose([counts, losses], [expected, expected * np.log(5)], rtol=1e-5)
