import json
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers
from scipy import special

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.data import sequences
from longformer_jax.data.answers import read_answers, score_against_aliases, score_answer
from longformer_jax.data.examples import Example, Tally
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.tasks.qa import QuestionAnsweringPredictor
from longformer_jax.tasks.settings import AnswererSettings
from tests.data import reading
from tests.encoder.samples import TEXT, small_tokenizer
from tests.needs import DATA, needs
from tests.tasks.samples import (
    LENGTH,
    NAMES,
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
from tests.training.runs import read_metrics

pytestmark = pytest.mark.usefixtures("full_precision")


def squad(path, count):
    """Each context is up to three windows long, and has a name, a place, or both."""
    random, articles = np.random.default_rng(count), []
    for number in range(count):
        facts = {"who": f"{random.choice(NAMES)} Lee", "where": str(random.choice(PLACES))}
        known = {word: text for word, text in facts.items() if random.random() < 0.8}
        context = text_with(random, known.values(), longest=60)
        answers = {word: [{"text": text, "answer_start": context.index(text)}] for word, text in known.items()}
        qas = [{"id": f"{word}{number}", "question": f"{word} ?", "answers": answers.get(word, [])} for word in facts]
        articles.append({"title": "", "paragraphs": [{"qas": qas, "context": context}]})
    path.write_text(json.dumps({"version": "v2.0", "data": articles}, indent=1))
    return [(x, paragraph["context"]) for own in articles for paragraph in own["paragraphs"] for x in paragraph["qas"]]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("qa")
    squad(home / "train.json", 80)
    lf.train(
        task_config(
            "qa", write_model(home / "start", num_hidden_layers=2), home / "train.json", **{"stages.epochs": 3}
        ),
        home / "run",
    )
    return home


def test_it_finds_answers_in_any_window_and_knows_when_there_is_none(home, capsys, tmp_path):
    assert read_metrics(home / "run")[-1]["eval/examples"] == 16
    questions = squad(tmp_path / "test.json", 30)
    starts = []
    for ours, (question, _) in zip(
        command(capsys, "predict", home / "run", tmp_path / "test.json"), questions, strict=True
    ):
        text, start = question["answers"][0].values() if question["answers"] else ("", None)
        assert (ours["id"], ours["answer"], ours["start"]) == (question["id"], text, start)
        assert ours["end"] == (None if start is None else start + len(text))
        starts.append(start)
    assert None in starts
    assert max(filter(None, starts)) > 4 * LENGTH  # characters, and so past the first window
    assert command(capsys, "evaluate", home / "run", tmp_path / "test.json") == {
        "exact_match": 1,
        "balanced_f1": 1,
        "f1": 1,
        "examples": 60,
    }


def test_questions_are_asked_of_each_file_in_a_folder(home, capsys, tmp_path):
    texts = {"a.txt": f"the of to?\nin Ann Lee was? {'and ' * 40}Oslo", "b.txt": "to Rome of the? was Bob Lee"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    lines = command(capsys, "predict", home / "run", tmp_path, "--question=who ?", "--question=where ?")
    assert [(x["id"], x["question"], x["answer"]) for x in lines] == [
        ("a.txt", "who ?", "Ann Lee"),
        ("a.txt", "where ?", "Oslo"),
        ("b.txt", "who ?", "Bob Lee"),
        ("b.txt", "where ?", "Rome"),
    ]
    assert lines[0]["sentence"] == "in Ann Lee was?"
    assert main(["predict", f"--model={home / 'run'}", f"--data={tmp_path / 'a.txt'}"]) == 2
    assert "holds text, but no questions. Ask one with --question." in capsys.readouterr().err


def test_the_best_answers_differ_and_do_not_overlap():
    own = QuestionAnsweringPredictor(tiny_config(), word_tokenizer(), AnswererSettings(top_k=3, max_answer_tokens=2))
    example = Example("Here", 0, "Ann Lee was? in Rome? Ann Lee to Oslo", question="who")
    (piece,), logits = own.pieces(example, LENGTH), np.zeros((LENGTH, 2))
    first = own.layout.second_start(piece)
    for start, end, odds in ((0, 1, 9), (7, 8, 8), (5, 5, 7), (10, 10, 6)):
        logits[first + start, 0] = logits[first + end, 1] = odds
    logits[logits == 0], logits[0] = -20, 0
    best = own.decide(example, [piece], [logits])
    wanted = [("Ann Lee", "Ann Lee was?"), ("Rome", "in Rome?"), ("Oslo", "Ann Lee to Oslo")]
    assert [(x["answer"], x["sentence"]) for x in best["answers"]] == wanted
    assert best["answers"][0].items() <= best.items()


@needs("compare")
def test_transformers_gives_the_same_span_and_probability(tmp_path):
    """With RoBERTa's pairs, on which its default global tokens work."""
    tokenizer = small_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 66, "type_vocab_size": 1}
    write_model(tmp_path, lf.LongformerForQuestionAnswering, **sizes, pad_token_id=1, sep_token_id=2)
    tokenizer.save_pretrained(tmp_path)
    model, tokenizer = in_transformers(tmp_path, "AutoModelForQuestionAnswering")
    question, context = "What is the target?", "An assignment statement evaluates the expression list"
    encoded = tokenizer(question, context, return_tensors="pt", verbose=False)
    out, inside = model(**encoded), [0, *(at for at, owner in enumerate(encoded.sequence_ids()) if owner == 1)]
    starts, ends = (logits[0, inside].softmax(0)[1:] for logits in (out.start_logits, out.end_logits))
    first, last = np.unravel_index(np.argmax(table := np.triu(np.outer(starts, ends))), table.shape)
    (ours,) = lf.predict(tmp_path, [{"question": question, "context": context}])
    assert ours["probability"] == pytest.approx(table.max(), rel=1e-3)
    assert (
        ours["answer"]
        == context[encoded.token_to_chars(inside[1 + first]).start : encoded.token_to_chars(inside[1 + last]).end]
    )


def answerer(tokenizer):
    return QuestionAnsweringPredictor(tiny_config(), tokenizer, QuestionAnsweringPredictor.SETTINGS())


@pytest.mark.parametrize("family", ["roberta", "bert", "xlm-roberta"])
def test_a_pair_is_the_tokenizers_own_and_its_question_is_global(family):
    tokenizer, question = small_tokenizer(family), "What is the target?"
    reader = answerer(tokenizer)
    (piece,) = reader.pieces(Example("", 0, TEXT[:60], question=question), 100)
    ours, theirs = (
        reader.layout.pad([piece], 100, 32),
        tokenizer(question, TEXT[:60], padding="max_length", max_length=100),
    )
    for name in theirs:
        assert ours[name][0].tolist() == theirs[name]
    asked = [at for at, owner in enumerate(theirs.sequence_ids()) if owner == 0]
    assert [at for at in ours["global_indices"][0] if at >= 0] == [0, *asked]

    separator = tokenizer.sep_token
    (piece,) = reader.pieces(Example("", 0, f"a {separator} b {tokenizer.pad_token}", question=f"a {separator} b"), 100)
    marked = reader.layout.pad([piece], 100, 32)
    assert (marked["input_ids"] == tokenizer.sep_token_id).sum() == theirs["input_ids"].count(tokenizer.sep_token_id)
    assert ((marked["input_ids"] != tokenizer.pad_token_id) == marked["attention_mask"]).all()
    assert (marked["global_indices"] >= 0).sum() == 1 + len(piece.first)


def test_the_targets_of_every_window_decode_to_the_original_text(tmp_path):
    tokenizer, answer = small_tokenizer(), "déjà  vu\n🙂"
    write_model(tmp_path / "start", vocab_size=len(tokenizer), pad_token_id=1, max_position_embeddings=66)
    tokenizer.save_pretrained(tmp_path / "start")
    contexts = [f"{TEXT[:cut]} {answer} {TEXT[cut:300]}" for cut in range(0, 301, 7)]
    rows = [
        {"question": "What?", "context": x, "answers": {"text": [answer], "answer_start": [x.index(answer)]}}
        for x in contexts
    ]
    task, _ = started(
        task_config("qa", tmp_path / "start", write_lines(tmp_path / "a.jsonl", rows), **{"data.overlap": 20})
    )
    for example in task.data.training:
        rows = task.training_rows(example, 64, None)
        assert len(rows) > 2
        batch = task.collate(rows, 64, 16, None)
        found = task.predictor.decide(example, [x.pieces[0] for x in rows], 20.0 * batch["correct"].swapaxes(1, 2))
        assert (found["answer"], found["start"]) == (answer, example.document.index(answer))


def test_the_loss_adds_up_every_mention(home, tmp_path):
    rows = [
        {"question": "who ?", "context": "Ann Lee was in Annes of ann  Lee", "answers": ["Ann Lee", "Bob", "of"]},
        {"question": "where ?", "context": "the of", "answers": []},
    ]
    task, _ = started(
        task_config(
            "qa",
            home / "start",
            write_lines(tmp_path / "a.jsonl", rows),
            **{"data.eval_path": str(home / "train.json")},
        )
    )
    batch = task.collate([task.training_rows(example, 32, None)[0] for example in task.data.training], 32, 16, None)
    logits = np.random.default_rng(0).normal(size=(2, 2, 32))
    losses, _ = task.row_losses(lambda **_: SimpleNamespace(start_logits=logits[0], end_logits=logits[1]), batch, None)
    # [CLS] who ? [SEP] come before the context.
    starts, ends = special.softmax(logits[:, 0, [0, *range(4, 12)]], axis=1)
    none = special.softmax(logits[:, 1, [0, 4, 5]], axis=1)[:, 0]
    expected = [-np.log([starts[[1, 6, 7]].sum(), ends[[2, 6, 8]].sum()]).mean(), -np.log(none).mean()]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_a_flat_table_has_offsets_beside_its_answers(tmp_path):
    (tmp_path / "a.csv").write_text("question,context,answer,answer_start\nwho,Ann or Ann,Ann,7\nwhy,Ann,,\n")
    tally = Tally()
    assert [
        x.answer
        for x in QuestionAnsweringPredictor.read(
            Dataset(str(tmp_path / "a.csv")), QuestionAnsweringPredictor.SETTINGS(), tally, True
        )
    ] == [
        (("Ann",), ((7, 10),)),
        ((), ()),
    ]
    assert list((+tally.counts).items()) == [("questions marked as having no answer", 1)]


def test_abstaining_can_be_turned_off(home):
    (ours,) = lf.predict(home / "run" / "model", [{"question": "who ?", "context": "the of"}], may_abstain=False)
    assert ours["answer"] in ("the", "of", "the of")
    assert ours["probability"] < 0.1


def test_negative_windows_can_be_thinned(home):
    def counts(wanted):
        task, _ = started(task_config("qa", home / "start", home / "train.json", **{"data.negative_windows": wanted}))
        random = np.random.default_rng(0)
        own = [
            (bool(x.answer.texts), not row.target.any())
            for x in task.data.training
            for row in task.training_rows(x, 16, random)
        ]
        return [own.count(kind) for kind in ((True, False), (True, True), (False, True))], task

    (positive, negative, _), task = counts(None)
    answerable = sum(bool(example.answer.texts) for example in task.data.training)
    assert negative > 2 * answerable
    assert counts(0)[0] == [positive, 0, len(task.data.training) - answerable]
    assert counts(0.5)[0][1] == pytest.approx(answerable / 2, rel=0.3)


@pytest.mark.parametrize(
    ("value", "spans", "moved"),
    [
        ([{"text": "cat", "answer_start": 11}], [(11, 14)], 0),
        ([{"text": " cat ", "answer_start": "10"}], [(11, 14)], 0),
        ({"text": ["cat"], "answer_start": [12]}, [(11, 14)], 1),
        ({"text": "sat", "answer_start": 99}, [(15, 18)], 1),
        ("CAT", [(2, 5), (11, 14)], 0),
        (["at"], [], 0),
    ],
)
def test_answers_in_each_form(value, spans, moved):
    tally = Tally()
    assert list(read_answers(value, "a cat, the cat sat", "", tally).spans) == spans
    assert sum(count for what, count in tally.counts.items() if "moved" in what) == moved


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"text": "cat", "answer_start": 7}, "Here has the answer 'cat' at offset 7, but it is at 2 other offsets"),
        ({"text": "dog", "answer_start": 2}, "nowhere in the context"),
        (None, "Here has no answers"),
        ("{'text': ['cat']}", "written as code"),
    ],
)
def test_an_ambiguous_answer_is_refused(value, message):
    with pytest.raises(ValueError, match=message):
        read_answers(value, "a cat, the cat sat", "Here", Tally())


@pytest.mark.parametrize(
    ("answer", "truths", "scores"),
    [
        ("The  Cat's.", ("dog", "a cats"), (1, 1)),
        ("cat cat and an ant", ("the cat", "cat and dog"), (0, 4 / 7)),
        ("theory", ("ory",), (0, 0)),
        ("", ("cat",), (0, 0)),
        ("", (), (1, 1)),
        ("cat", (), (0, 0)),
    ],
)
def test_squads_scores_by_hand(answer, truths, scores):
    assert score_answer(answer, truths) == pytest.approx(scores)


@pytest.mark.parametrize(
    ("answer", "scores"), [("the U.S.", (1, 1)), ("Jean Paul", (1, 1)), ("Paul", (0, 2 / 3)), ("", (0, 0))]
)
def test_triviaqas_scores_by_hand(answer, scores):
    assert score_against_aliases(answer, ("u s", "Jean-Paul")) == pytest.approx(scores)


def test_triviaqas_aliases_are_scored_and_no_span_is_not_no_answer(home, tmp_path):
    qas = [{"id": "q", "question": "who ?", "answers": [], "aliases": ["ann", "ann lee"]}]
    data = {"data": [{"paragraphs": [{"context": text, "qas": qas} for text in ("the of", "to in")]}]}
    task, _ = started(task_config("qa", home / "start", reading.write(tmp_path / "a.json", data)))
    assert not task.settings.may_abstain
    assert [task.predictor.score([(task.data.validation[0], {"answer": x})])["f1"] for x in ("", "Ann Lee")] == [0, 1]


@pytest.mark.parametrize("start", [10, 8], ids=["counting CRLF as two", "as one"])
def test_offsets_into_a_cell_with_crlf(start, tmp_path):
    cell = "a\r\nb\r\ncat cat\r\nsat"
    path = reading.write(tmp_path / "a.csv", f'question,context,answer,answer_start\r\n?,"{cell}",cat,{start}\r\n')
    (example,) = reading.examples(QuestionAnsweringPredictor, path, True)
    assert example.answer.spans == ((8, 11),)
    assert example.as_written(8, 15) == (10, 18, cell[10:18])


def test_a_tokenizer_that_adds_its_own_spaces_costs_no_letter():
    backend = small_tokenizer().backend_tokenizer
    steps = [tokenizers.pre_tokenizers.WhitespaceSplit(), tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)]
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=True)
    reader = answerer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>"))
    example = Example("", 0, "in the list", question="a")
    (piece,) = reader.pieces(example, 32)
    logits = np.zeros((2, 32))
    logits[:, reader.layout.second_start(piece) + 1] = 9
    assert reader.decide(example, [piece], [logits.T])["answer"] == "the"


@pytest.mark.parametrize("family", ["roberta", "bert", "xlm-roberta"])
def test_a_users_own_special_token_is_one_id_and_a_long_text_is_read_in_parts(family, monkeypatch):
    monkeypatch.setattr(sequences, "_CHARACTERS_AT_ONCE", 200)
    tokenizer, text = small_tokenizer(family), f"{TEXT[:900]}<doc-sep>{TEXT[900:1500]}"
    tokenizer.add_special_tokens({"additional_special_tokens": ["<doc-sep>"]})
    ids, offsets = answerer(tokenizer).layout.tokens_and_offsets(text)
    theirs = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    assert ids.tolist() == theirs["input_ids"]
    assert ids.tolist().count(len(tokenizer) - 1) == 1
    assert [text[a:b].strip() for a, b in offsets] == [text[a:b].strip() for a, b in theirs["offset_mapping"]]


@needs("data")
def test_covid_qas_shifted_answers_are_repaired_and_counted():
    tally = Tally()
    examples = list(
        QuestionAnsweringPredictor.read(
            Dataset(str(DATA / "covid_qa" / "200423_covidQA.cc-by.json.gz")),
            QuestionAnsweringPredictor.SETTINGS(),
            tally,
            answers=True,
        )
    )
    assert len(examples) == 1235
    assert list((+tally.counts).values()) == [190]
    assert all(x.document[slice(*x.answer.spans[0])] == x.answer.texts[0] for x in examples)


def test_a_model_from_elsewhere_abstains_and_gives_the_score_of_no_answer():
    predictor = QuestionAnsweringPredictor(tiny_config(), word_tokenizer(), QuestionAnsweringPredictor.SETTINGS())
    example = Example("", 0, "in Rome", question="where")
    pieces = predictor.pieces(example, 16)  # [CLS] where [SEP] in Rome [SEP]

    def predict(no_answer, rome):
        return predictor.decide(example, pieces, [np.log([[no_answer, 9, 9, 0.1, rome, 9]] * 2).T])

    assert predict(0.6, 0.3) == pytest.approx(
        {"answer": "", "start": None, "end": None, "probability": 0.36, "no_answer_probability": 0.36}
    )
    assert predict(0.2, 0.7) == pytest.approx(
        {"answer": "Rome", "start": 3, "end": 7, "probability": 0.49, "no_answer_probability": 0.04}
    )


def test_never_answering_does_not_win_where_most_questions_have_no_answer(tmp_path):
    rows = [{"question": "where", "context": "in Rome" + " the" * n, "answers": ["Rome"] * (n == 0)} for n in range(10)]
    files = [write_lines(tmp_path / name, rows) for name in ("a.jsonl", "b.jsonl")]
    task, _ = started(task_config("qa", write_model(tmp_path / "start"), files[0], **{"data.eval_path": str(files[1])}))
    assert (task.deciding_metric().name, task.baseline()) == ("balanced_f1", ("never answering", 0.5))
