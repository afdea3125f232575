"""`lf.Index` and the command `index`: results, updates, and what may befall one."""

import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.search import store
from longformer_jax.search.scoring import Query, Scorer, Weights
from tests.conversion.samples import add_sentence_modules, write_bert
from tests.needs import ROOT, needs, slow
from tests.tasks.samples import COLOURS, NAMES, PLACES, text_with, write_lines, write_model

RANDOM = np.random.default_rng(0)
WORDS = [*COLOURS, *NAMES, *PLACES]
DOCUMENTS = [{"id": f"d{n}", "text": text_with(RANDOM, RANDOM.choice(WORDS, 1 + n % 3), 12, 26)} for n in range(30)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """With the pipeline of its model, which has moved since."""
    home = tmp_path_factory.mktemp("built")
    index = lf.Index(home / "index", write_model(home / "model"), passage_tokens=8)
    index.update(DOCUMENTS)
    return index, lf.Pipeline((home / "model").rename(home / "moved"), passage_tokens=8)


@pytest.fixture
def index(built, tmp_path):
    """A copy, which shares the compiled model."""
    copy = lf.Index(shutil.copytree(built[0].path, tmp_path / "an index %20#?"))
    copy._encoders = built[0]._encoders
    return copy


def scores(index, query, mode, top=99):
    return {hit.id: hit.score for hit in index.search(query, top, mode)}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def bm25(texts, word):
    """Of our words, only those in WORDS are no stop words."""
    words = [[x for x in text.split() if x in WORDS] for text in texts]
    holding, usual = sum(word in x for x in words), np.mean(list(map(len, words)))
    rarity = math.log(1 + (len(words) - holding + 0.5) / (holding + 0.5))
    return [rarity * 2.2 * x.count(word) / (x.count(word) + 1.2 * (0.25 + 0.75 * len(x) / usual)) for x in words]


def test_a_fresh_index_gives_the_best_passages_cosine_bm25_and_their_fusion(built):
    index, (asked,) = lf.Index(built[0].path), unit(built[1].embed(["red"]))
    ids, texts = zip(*map(dict.values, DOCUMENTS), strict=True)
    passages = dict(zip(ids, built[1].embed_passages(texts), strict=True))
    near = {id: unit(np.array([x["embedding"] for x in own])) @ asked for id, own in passages.items()}
    for hit in index.search("red", 99, "vector"):
        best = passages[hit.id][near[hit.id].argmax()]
        assert hit == lf.Hit(
            hit.id, pytest.approx(near[hit.id].max(), abs=1e-5), best["text"], best["start"], best["end"]
        )

    words = {id: x for id, x in zip(ids, bm25(texts, "red"), strict=True) if x}
    assert scores(index, "red", "text") == pytest.approx(words, rel=1e-4)
    for hit in index.search("RED", 99, "text") + index.search("red", 3):
        assert "red" in hit.text.split()
        assert texts[ids.index(hit.id)][hit.start : hit.end] == hit.text

    best = np.array([near[id].max() for id in ids])
    vector = (best - np.sort(best)[-20]) / np.ptp(np.sort(best)[-20:])
    for id, own in zip(ids, np.maximum(vector, vector / 100), strict=True):
        rest = scores(index, "red", "hybrid")[id] - Weights().vector * own
        rest -= Weights().document_words * words.get(id, 0) / max(words.values())
        assert 0.01 < rest / Weights().passage_words < 1.001 if id in words else rest == pytest.approx(0, abs=1e-3)


def test_an_update_embeds_and_writes_only_what_changed(index, caplog):
    before, reader = scores(index, "red", "vector"), lf.Index(index.path)
    files = {path: path.read_bytes() for path in index.path.glob("tables/*/data/*")}
    assert len(reader) == 30
    with caplog.at_level("INFO"):
        index.update(
            [*DOCUMENTS[2:], {"id": "d0", "title": "Lee", "text": "who"}, {"id": 7, "text": DOCUMENTS[1]["text"]}]
        )
    assert "embedding 2, replacing 1" in caplog.text
    index.remove(["d1"])

    assert {path: path.read_bytes() for path in files} == files
    after = scores(index, "red", "vector")
    assert after.pop("d0") != pytest.approx(before.pop("d0"))
    assert after == pytest.approx({"7" if id == "d1" else id: x for id, x in before.items()}, abs=1e-5)
    assert [(hit.id, hit.text) for hit in reader.search("lee", mode="text")] == [("d0", "who")]


def test_a_corpus_takes_back_only_its_own_documents(index, tmp_path):
    index.update(write_lines(tmp_path / "a.jsonl", DOCUMENTS[:5]))
    index.update(write_lines(tmp_path / "a.jsonl", DOCUMENTS[:2]))
    assert scores(index, "red", "vector").keys() == {x["id"] for x in DOCUMENTS[:2] + DOCUMENTS[5:]}
    index.remove(scores(index, "red", "vector"))
    assert (len(index), index.search("red")) == (0, [])
    index.update(DOCUMENTS[:1])
    assert [hit.id for hit in index.search("red")] == ["d0"]


def test_each_part_of_one_file_is_a_corpus_of_its_own(index, tmp_path):
    (tmp_path / "parts.json").write_text(json.dumps({"first": DOCUMENTS[:2], "second": DOCUMENTS[2:4]}))
    for subset in ("first", "second"):
        assert (
            main(["index", f"--corpus={tmp_path / 'parts.json'}", f"--subset={subset}", f"--output={index.path}"]) == 0
        )
    assert len(index) == len(DOCUMENTS)


def test_ids_and_queries_stay_text(index):
    ids = ["x' OR '1'='1", "a\\'b", '"; DROP TABLE passages; --', "%", "北京\0"]
    index.update({"id": id, "text": f"where 我住在北京。{n}"} for n, id in enumerate(ids))
    assert scores(index, "北京", "text").keys() == set(ids)
    index.remove(ids[:4])
    assert len(index) == 31
    for query in ('"red" AND NOT blue*', "-red +blue", "red' OR (blue", 'red" blue\\'):
        assert scores(index, query, "text") == pytest.approx(scores(index, "red blue", "text"))
    assert index.search("the ?", mode="text") == []
    assert len(index.search("the ?")) == 10


@pytest.mark.parametrize("failing", ["Writer.add", "_build_indices", "write_json"])
def test_a_full_disk_leaves_the_last_whole_index_and_no_litter(index, failing, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in index.path.rglob("*") if path.is_file() and "hint" not in path.name}

    def fail(*_):
        raise RuntimeError(f"lance error: LanceError(IO): {os.strerror(errno.ENOSPC)} (os error 28)")

    before, change = contents(), [{"id": "d0", "text": "Lee"}]
    with monkeypatch.context() as patch:
        patch.setattr(f"{store.__name__}.{failing}", fail)
        with pytest.raises(OSError, match="No space left"):
            index.update(change)
    assert contents() == before
    index.update(change)
    assert (len(index), scores(index, "Lee", "text").keys()) == (30, {"d0"})


_KILLED = """
import os, signal, sys, numpy as np, pathlib
from longformer_jax.search import store
usual, calls = store.write_json, iter(range(9))
store.write_json = lambda *x: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == int(sys.argv[2]) else usual(*x)
with store.updating(pathlib.Path(sys.argv[1])) as writer:
    writer.remove(f"d{n}" for n in range(9))
    writer.add([store.Document("new", "", "", "Lee", [(0, 3, "Lee")], np.ones((1, 24)))])
"""


@pytest.mark.parametrize(("commits", "count"), [(0, 30), slow(1, 22)])
def test_a_kill_leaves_the_last_whole_index(index, commits, count):
    """The second comes while the tables are tidied."""
    assert subprocess.run([sys.executable, "-c", _KILLED, index.path, str(commits)]).returncode == -signal.SIGKILL
    assert len(index) == len(scores(index, "red", "hybrid")) == count
    index.update([{"id": "later", "text": "Lee"}])
    assert len(scores(index, "red", "vector")) == count + 1
    store.check_files(index.path)


def test_a_large_index_is_approximate_and_finds_nearly_the_same(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    vectors = unit(random.normal(size=(300, 1, 16)) + random.normal(size=(300, 20, 16))).astype("f")
    spans = [(n, n + 1, "red") for n in range(20)]
    documents = [store.Document(str(n), "", "", f"word{n}", spans, own) for n, own in enumerate(vectors)]
    monkeypatch.setattr(store, "EXACT_UP_TO", 5000)
    store.create(tmp_path, 16)
    for part, is_exact in ((documents[:200], True), (documents[200:290], False), (documents[290:], False)):
        with store.updating(tmp_path) as writer:
            writer.add(part)
        scorer = Scorer(store.Snapshot(tmp_path, store.read_record(tmp_path)))
        assert scorer.snapshot.is_exact == is_exact

    found = 0
    for counted, query in enumerate(unit(random.normal(size=(12, 16))).astype("f")):
        exact = np.sort(vectors @ query)[:, -1 - counted % 2 :].mean(axis=1)
        hits = scorer.hits(Query("", query, 1 + counted % 2), 10, "vector")
        assert [hit.score for hit in hits] == pytest.approx([exact[int(hit.id)] for hit in hits], abs=1e-5)
        found += len({int(hit.id) for hit in hits} & {*np.argsort(exact)[-10:]})
    assert found >= 0.95 * 120
    every = Scorer(scorer.snapshot, is_exact=True).hits(Query("", query, 2), 300, "vector")
    assert [int(hit.id) for hit in every] == np.argsort(-exact).tolist()
    assert "295" in [hit.id for hit in scorer.hits(Query("word295", query), 21, "hybrid")]
    assert [hit.id for hit in scorer.hits(Query("word7"), 10, "text")] == ["7"]


@pytest.mark.parametrize("is_short", [False, slow(True)])
def test_it_refuses_another_models_vectors(is_short, tmp_path):
    if is_short:
        model = add_sentence_modules(write_bert(tmp_path / "model", "Model"), {}, "Dense", prompts={"query": "for "})
    else:
        model = write_model(tmp_path / "model")
    lf.Index(tmp_path / "index", model)
    lf.Index(tmp_path / "index", shutil.copytree(model, tmp_path / "the same"), passages=True)
    other = lf.load_model(tmp_path / "index" / "model")
    other.layers[0].output.bias[...] += 1e-3
    other.save_pretrained(model)
    with pytest.raises(ValueError, match="holds the vectors of another model"):
        lf.Index(tmp_path / "index", model)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_it_refuses_to_use_its_own_model_once_that_has_changed(name, index):
    file = index.path / "model" / name
    held = file.read_bytes()
    file.write_bytes(held.replace(b'"red"', b'"rod"') if name == "tokenizer.json" else held[:-4] + b"\0\0\0@")
    for use in (lambda own: own.search("red"), lambda own: own.update([{"id": "new", "text": "red"}])):
        with pytest.raises(ValueError, match="no longer the model that filled the index"):
            use(lf.Index(index.path))
    file.write_bytes(held)
    (index.path / "model" / "notes.txt").write_text("what a user adds is no part of it")
    assert scores(lf.Index(index.path), "red", "vector") == pytest.approx(scores(index, "red", "vector"), abs=1e-5)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda x: lf.Index(x.path / "none"), "There is no index in"),
        (lambda x: lf.Index(x.path.parent, x.path / "model"), "is not an index, and holds something else"),
        (lambda x: lf.Index(x.path, passage_tokens=9), "was made with passage_tokens=8"),
        (lambda x: lf.Index(x.path, passage_token=9), "passage_tokens"),
        (lambda x: x.update([{"text": "red"}]), "id"),
        (lambda x: x.update(["red"]), "Give dicts with an id and a text"),
        (lambda x: x.update(DOCUMENTS[0]), "Give a list of dicts"),
        (lambda x: x.update([{"id": "new", "text": "red"}] * 2), "so has an earlier row"),
        (lambda x: x.update(x.path.parent), "would become a part of it"),
        (lambda x: x.remove("d0"), "Give a list of ids"),
        (lambda x: x.remove(["d0", "d99"]), "has no document 'd99', so none was removed"),
        (lambda x: x.search(" "), "not empty"),
        (lambda x: x.search("red", mode="fast"), "mode must be one of"),
    ],
)
def test_mistakes_change_nothing(index, act, message):
    with pytest.raises(ValueError, match=message):
        act(index)
    assert len(index) == 30


def test_damage_and_a_later_format_are_named(index, tmp_path):
    record = store.read_record(index.path)
    (data,) = index.path.glob("tables/passages.lance/data/*")
    data.write_bytes(data.read_bytes()[:-99])
    for act in (lambda: index.search("red"), lambda: index.update(write_lines(tmp_path / "a.jsonl", DOCUMENTS))):
        with pytest.raises(ValueError, match=r"is damaged.*build it again"):
            act()
    later = record | {"format_version": 2}
    (index.path / store.RECORD).write_text(json.dumps(later | {"checksum": store._checksum(later)}))
    with pytest.raises(ValueError, match="Upgrade longformer-jax"):
        lf.Index(index.path)


@needs("gate")
def test_the_commands_need_neither_the_corpus_nor_the_model_again(tmp_path, capsys):
    model, corpus = write_model(tmp_path / "model"), write_lines(tmp_path / "a.jsonl", DOCUMENTS)
    given, asked = ["--model", str(model), "--corpus", str(corpus)], ["--query", "red Rome", "--top", "4"]
    assert main(["index", *given, "--output", str(tmp_path / "index")]) == 0
    assert "holds 30 documents" in capsys.readouterr().out
    assert main(["search", *given, *asked]) == 0
    expected = capsys.readouterr().out
    shutil.rmtree(model)
    assert main(["index", *given[2:], "--output", str(tmp_path / "index")]) == 0
    assert "nothing has changed" in capsys.readouterr().err
    corpus.unlink()
    assert main(["search", "--index", str(tmp_path / "index"), *asked]) == 0
    assert capsys.readouterr().out == expected
    assert (
        main(["search", "--index", str(tmp_path / "index"), *asked, "--output", str(tmp_path / "index/index.json")])
        == 2
    )


def test_a_stored_index_opens_and_takes_updates(tmp_path):
    home = ROOT / "tests" / "formats" / "3"
    index, expected = (
        lf.Index(shutil.copytree(home / "index", tmp_path / "index")),
        json.loads((home / "expected.json").read_text()),
    )
    for mode, wanted in expected["hits"].items():
        assert scores(index, "red", mode) == pytest.approx(wanted, abs=1e-4)
    index.update(write_lines(tmp_path / "a.jsonl", [{"id": "new", "text": "Lee"}]))
    assert scores(index, "Lee", "text").keys() == {"new"}
