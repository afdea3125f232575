"""Reading retrieval data, ranking, and the metrics."""

import itertools

import numpy as np
import pytest

from longformer_jax.data import ranking
from longformer_jax.data.examples import Example, Tally
from longformer_jax.data.passages import passage_starts
from longformer_jax.data.readers.judgements import read_collection, read_queries
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError
from tests.data.reading import CORPUS, QRELS, write_beir
from tests.needs import needs

GRADES = {"old?": {"Rome is old": 2, "Oslo is cold": 0}, "cold?": {"Oslo is cold": 1}}


def grades(path, split="train", **settings):
    collection = read_collection(Dataset(str(path), split=split), settings, Tally())
    texts = {x.id: f"{x.title} {x.document}".strip() for x in collection.documents()}
    return {x.document: {texts[id]: grade for id, grade in x.answer.items()} for x in collection.queries}


@pytest.mark.parametrize(
    ("name", "qrels"),
    [
        ("train.tsv", QRELS),
        ("train.tsv", QRELS.partition("\n")[2]),
        ("train.tsv", "\ufeff" + QRELS.replace("\n", "\r\n\r\n")),
        ("Train.csv", "Exported in May 2024\n\n" + QRELS.replace("\t", ";").replace("query-id", "Query ID")),
        ("train.txt", "q1 0 1 2\nq1 0 b 0\n\nq2  Q0 b 1\n"),
        ("train.tsv", "score\tcorpus-id\tquery-id\n2\t1\tq1\n0\tb\tq1\n1.0\t b \tq2\n1\tb\tq2\n"),
    ],
)
def test_qrels_as_people_save_them(tmp_path, name, qrels):
    assert grades(write_beir(tmp_path, qrels=qrels, name=name)) == GRADES


def test_dev_stands_for_validation(tmp_path):
    assert grades(write_beir(tmp_path, name="dev.tsv"), "validation") == GRADES


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qrels": QRELS + "q2\tb\n"}, r"Line 5 of .*train.tsv has 2 cells"),
        ({"qrels": "q1 0 1 2\nq1 b\n"}, r"Line 2 of .*train.tsv is not a query's id"),
        ({"qrels": QRELS + "q2\t1\tyes\n"}, r"Line 5 of .*train.tsv has the score 'yes'"),
        ({"qrels": QRELS + "q2\t1\tnan\n"}, r"Line 5 of .*train.tsv has the score 'nan'"),
        ({"qrels": QRELS + "q2\t\t1\n"}, r"Line 5 of .*train.tsv has no document id"),
        ({"qrels": "q2 c 1\n"}, r"Line 1 of .*train.tsv names the document 'c', which .*corpus.jsonl lacks. So it"),
        ({"qrels": "query-id;corpus-id;score\nq2;b;1,200\n"}, "has the score '1,200'"),
        ({"qrels": QRELS + "q9\tb\t1\n"}, r"Line 5 of .*train.tsv names the query 'q9', which .*queries.jsonl lacks"),
        ({"qrels": QRELS + "q2\tb\t0\n"}, r"Line 5 of .*train.tsv gives 'b' another score"),
        ({"qrels": "query-id,corpus-id\nq1,b\n"}, "no column 'score' .* Give that name to the relevance score"),
        ({"qrels": ""}, "has no query with a relevant document"),
        ({"name": "test.tsv"}, r"has no qrels/train.tsv, only \[test.tsv\]"),
        ({"corpus": []}, r"corpus.jsonl holds no documents"),
        ({"corpus": [*CORPUS, {"_id": "1", "text": "x"}]}, r"Line 3 of .*corpus.jsonl has the id '1', and so has an"),
    ],
)
def test_a_mistake_names_its_file_and_line(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        grades(write_beir(tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("triples.csv", "Query,Positive,Negative\nq,a,x\nq,b,y\n"),
        ("numbered.tsv", "anchor\tpositive\tnegative_1\tnegative_2\nq\ta\tx\ty\nq\tb\ta\t\n"),
        ("lists.jsonl", '{"query": "q", "pos": ["a", "b"], "neg": ["x", "y"]}\n'),
        ("scored.csv", "question;passage;label\nq;a;1\nq;b;true\nq;x;0\nq;y;FALSE\n"),
    ],
)
def test_pairs_and_triples_in_a_table(tmp_path, name, contents):
    (tmp_path / name).write_text(contents)
    assert grades(tmp_path / name) == {"q": {"a": 1, "b": 1, "x": 0, "y": 0}}


def test_a_text_file_has_a_query_on_each_line(tmp_path):
    (tmp_path / "queries.txt").write_text("who, then?\n\nwhere\r\n")
    queries = read_queries(Dataset(str(tmp_path / "queries.txt")), {}, Tally())
    assert [(x.id, x.document) for x in queries] == [("1", "who, then?"), ("3", "where")]


@pytest.mark.parametrize("seed", range(6))
def test_a_documents_score_is_the_mean_of_its_best_passages(seed):
    random = np.random.default_rng(seed)
    starts, count, top = np.cumsum([0, *random.integers(1, 10, 30)]), (1, 2, 4)[seed % 3], (5, 40)[seed % 2]
    scores = random.integers(-4, 5, starts[-1]).astype(np.float32)  # with ties
    own = [np.mean(sorted(scores[a:b])[-count:]) for a, b in itertools.pairwise(starts)]
    np.testing.assert_allclose(ranking.mean_of_best(scores, starts, count), own, rtol=1e-6)
    ids = list(map(str, range(30)))
    assert (
        ranking.best(dict(zip(ids, own, strict=True)), top) == sorted(ids, key=lambda x: (own[int(x)], x))[::-1][:top]
    )


def test_metrics_by_hand():
    scores = ranking.metrics([["x", "a", "b"]], [Example("", "q", "", {"a": 1, "b": 2, "c": 1, "x": 0})], True, (2,))
    wanted = (1 / np.log2(3) + 2 / 2) / (2 + 1 / np.log2(3) + 1 / 2)
    assert scores == pytest.approx({"ndcg_at_10": wanted, "mrr_at_10": 1 / 2, "recall_at_2": 1 / 3, "examples": 1})


@pytest.mark.parametrize(("shares_ids", "relevant", "wanted"), [(True, "a", 1), (False, "a", 0.5), (True, "q", 1)])
def test_a_querys_own_copy_is_left_out_unless_it_is_relevant(shares_ids, relevant, wanted):
    assert ranking.metrics([["q", "a"]], [Example("", "q", "", {relevant: 1})], shares_ids)["mrr_at_10"] == wanted


def test_a_missing_document_is_counted_and_a_decimal_comma_read(tmp_path, caplog):
    qrels = "query-id;corpus-id;score\nq1;1;0,5\nq1;gone;1\nq2;lost;1\n"
    collection = read_collection(Dataset(str(write_beir(tmp_path, qrels=qrels))), {}, Tally())
    assert [x.id for x in collection.documents()] == ["1", "b"]
    assert [x.answer for x in collection.queries] == [{"1": 0.5, "gone": 1}, {"lost": 1}]
    assert "Such documents count as missed: 2." in caplog.text


@needs("compare")
def test_metrics_equal_trec_evals_with_ties_missing_documents_and_own_copies():
    import pytrec_eval

    random, ids = np.random.default_rng(0), [f"d{number}" for number in range(150)]
    queries, vectors = (random.integers(-1, 2, (rows, 3)).astype(np.float32) for rows in (150, 140))
    judged = {
        own: {id: int(random.integers(-1, 4)) for id in random.permutation(ids)[:30].tolist() if id != own}
        for own in ids
    }
    # BEIR takes a query's own id out of the run, and gives that to trec_eval.
    run = {
        own: {id: float(score) for id, score in zip(ids, vectors @ query, strict=False) if id != own}
        for own, query in zip(ids, queries, strict=True)
    }
    results = pytrec_eval.RelevanceEvaluator(judged, {"ndcg_cut.10", "recip_rank", "recall.1,10,100"}).evaluate(run)
    names = {"ndcg_at_10": "ndcg_cut_10"} | {f"recall_at_{k}": f"recall_{k}" for k in (1, 10, 100)}
    wanted = {ours: np.mean([own[theirs] for own in results.values()]) for ours, theirs in names.items()}
    wanted["mrr_at_10"] = np.mean([own["recip_rank"] * (own["recip_rank"] >= 0.1) for own in results.values()])
    ranked = [ranking.best(dict(zip(ids, vectors @ query, strict=False)), 101) for query in queries]
    scores = ranking.metrics(ranked, [Example("", id, "", own) for id, own in judged.items()], shares_ids=True)
    assert scores == pytest.approx(wanted | {"examples": 150})


@pytest.mark.parametrize("most", [8, 9, 48])
def test_passages_keep_to_their_size_and_end_with_sentences_or_words(most):
    random = np.random.default_rng(most)
    for count in (1, most, most + 1, 500):
        tokens = random.choice(["aa", " bb", " cc", ". "], count, p=[0.3, 0.3, 0.3, 0.1])
        ends, text = np.cumsum(list(map(len, tokens))), "".join(tokens)
        offsets = np.stack([ends - list(map(len, tokens)), ends - (tokens == ". ")], axis=1)
        starts = passage_starts(text, offsets, most)
        assert (starts[0], starts[-1]) == (0, count)
        assert min(count, most // 2) <= min(np.diff(starts)) <= max(np.diff(starts)) <= most
        for start, end in itertools.pairwise(starts[:-2]):
            reach = tokens[start + most // 2 - 1 : min(start + most, count - most // 2)]
            assert tokens[end - 1] == ". " or ". " not in reach
