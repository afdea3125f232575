import jax
import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.data.examples import Tally
from longformer_jax.data.readers.tables import Row
from longformer_jax.tasks.multiple_choice import MultipleChoicePredictor
from tests.data import reading
from tests.encoder.samples import small_tokenizer
from tests.needs import DATA, needs
from tests.tasks.samples import (
    COLOURS,
    NAMES,
    PLACES,
    command,
    in_transformers,
    started,
    task_config,
    text_with,
    write_lines,
    write_model,
)

pytestmark = pytest.mark.usefixtures("full_precision")


def wikihop(count):
    """The answer is the one candidate that is a colour. There are two to five."""
    random, rows = np.random.default_rng(count), []
    for number in range(count):
        answer = str(random.choice(COLOURS))
        candidates = random.permutation([answer, *random.choice([*NAMES, *PLACES], random.integers(1, 5), False)])
        supports = [text_with(random, [], longest=20) for _ in range(2)]
        rows.append(
            {
                "id": f"WH_{number}",
                "query": "who",
                "answer": answer,
                "candidates": candidates.tolist(),
                "supports": supports,
            }
        )
    return rows


@needs("slow")
def test_it_trains_on_a_few_choices_and_is_scored_on_all(tmp_path, capsys):
    data = write_lines(tmp_path / "train.jsonl", wikihop(60))
    config = task_config("multiple_choice", write_model(tmp_path / "start"), data, **{"data.max_choices": 3})
    lf.train(config, tmp_path / "run")
    test = wikihop(15)
    predictions = command(capsys, "predict", tmp_path / "run", write_lines(tmp_path / "test.jsonl", test))
    for ours, row in zip(predictions, test, strict=True):
        assert (ours["id"], ours["answer"], ours["index"]) == (
            row["id"],
            row["answer"],
            row["candidates"].index(row["answer"]),
        )
        assert len(ours["probabilities"]) == len(row["candidates"])
    test[0]["answer"] = next(x for x in test[0]["candidates"] if x not in COLOURS)
    assert command(capsys, "evaluate", tmp_path / "run", write_lines(tmp_path / "test.jsonl", test)) == {
        "accuracy": 14 / 15,
        "examples": 15,
    }


@needs("compare")
def test_transformers_gives_the_same_probabilities_and_loss(tmp_path):
    """With RoBERTa's pairs, on which its default global tokens work."""
    import torch

    tokenizer, folder = small_tokenizer(), tmp_path / "model"
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 66, "type_vocab_size": 1}
    write_model(folder, lf.LongformerForMultipleChoice, **sizes, pad_token_id=1, sep_token_id=2, num_hidden_layers=2)
    tokenizer.save_pretrained(folder)
    model, tokenizer = in_transformers(folder, "AutoModelForMultipleChoice")
    row = {
        "context": "An assignment statement evaluates it",
        "question": "What?",
        "choices": ["the list", "a name"],
        "label": 1,
    }
    pairs = [(row["context"], f"What? {choice}") for choice in row["choices"]]
    theirs = model(
        **{name: x[None] for name, x in tokenizer(pairs, padding=True, return_tensors="pt", verbose=False).items()},
        labels=torch.tensor([1]),
    )
    np.testing.assert_allclose(lf.predict(folder, [row])[0]["probabilities"], theirs.logits.softmax(1)[0], atol=1e-5)

    rows = [row, row | {"context": "other", "choices": list("abc"), "label": 0}]  # the first then has an empty place
    task, _ = started(task_config("multiple_choice", folder, write_lines(tmp_path / "a.jsonl", rows)))
    example = next(x for x in (*task.data.training, *task.data.validation) if len(x.choices) == 2)
    batch = task.collate(task.training_rows(example, 64, None), 64, 16, np.random.default_rng(0))
    assert batch["is_choice"].tolist() == [[True, True, False]]
    losses, _ = jax.jit(task.row_losses)(lf.LongformerForMultipleChoice.from_pretrained(folder), batch, None)
    assert losses[0] == pytest.approx(theirs.loss.item(), abs=1e-5)


def right_choice(label, choices, kind=None):
    values = {"id": None, "context": "", "question": "", "choices": choices, "label": label}
    return MultipleChoicePredictor.example(
        Row("Here", values), MultipleChoicePredictor.SETTINGS(label_kind=kind), Tally()
    ).answer


@pytest.mark.parametrize("label", ["no", " No", 1, "1", 1.0, "B"])
def test_a_label_is_a_text_a_number_or_a_letter(label):
    assert right_choice(label, ["yes", "no"]) == 1


QUESTION = {"context": "c", "question": "q"}
FORMS = {
    "endings.csv": "context,question,ending0,ending1,ending2,label\nc,q,x,y's,z,2\nc,q,x,y's,z,0\n",
    "options.csv": "context,question,Option_1,Option_2,Option_3,label\nc,q,x,y's,z,3\nc,q,x,y's,z,1\n",
    "named.csv": "context,question,option_0,option_1,option_2,label\nc,q,x,y's,z,option_2\nc,q,x,y's,z,Option_0\n",
    "letters.csv": "context,question,A,B,C,D,answer\nc,q,x,y's,z,,c\nc,q,x,y's,z,,(A)\n",
    "lists.csv": """context,question,choices,label\nc,q,"['x', ""y's"", 'z']",2\nc,q,"['x' ""y's"" 'z']",0\n""",
    "from 1.json": [QUESTION | {"choices": ["x", "y's", "z"], "label": n} for n in (3, 1)],
    "dicts.json": [QUESTION | {"choices": {"A": "x", "B": "y's", "C": "z"}, "answer": x} for x in "CA"],
    "arc.json": [
        QUESTION | {"choices": {"text": ["x", "y's", "z"], "label": list(marks)}, "answerKey": key}
        for marks, key in (("ABC", "C"), ("123", "1"))
    ],
    "nested.jsonl": {
        "article": "c",
        "questions": [{"question": "q", "options": ["x", "y's", "z"], "gold_label": n} for n in (3, 1)],
    },
    "race.json": {"article": "c", "questions": ["q"] * 2, "options": [["x", "y's", "z"]] * 2, "answers": ["C", "A"]},
}


@pytest.mark.parametrize("name", FORMS)
def test_each_layout_gives_the_same_questions(name, tmp_path):
    found = reading.examples(MultipleChoicePredictor, reading.write(tmp_path / name, FORMS[name]), True)
    assert [(x.document, x.question, x.choices, x.answer) for x in found] == [
        ("c", "q", ("x", "y's", "z"), answer) for answer in (2, 0)
    ]


def test_labels_that_do_not_show_where_they_start(tmp_path):
    def answers(*labels, **settings):
        path = reading.write(tmp_path / "a.json", [QUESTION | {"choices": list("xyz"), "label": n} for n in labels])
        return [x.answer for x in reading.examples(MultipleChoicePredictor, path, True, settings)]

    assert answers(1, 2, first_label=1) == answers(1, 2, label_kind="number") == [0, 1]
    assert answers(1, 2, label_kind="index") == [1, 2]
    with pytest.raises(ValueError, match=r"may count its labels from 0 or from 1. Set data\.label_kind"):
        answers(1, 2)
    with pytest.raises(ValueError, match=r"Record 2 .* none of its 3 choices"):
        answers(3, 0)


@needs("data")
def test_quality_has_its_questions_under_their_stories():
    found = reading.examples(MultipleChoicePredictor, DATA / "quality" / "dev.jsonl.gz", True)
    assert (len(found), len({x.document for x in found}), {x.answer for x in found}) == (437, 25, {0, 1, 2, 3})


def test_the_kind_settles_an_unclear_label():
    assert [right_choice(2, ["2", "4", "6"], kind) for kind in ("text", "index")] == [0, 2]


@pytest.mark.parametrize(
    ("label", "choices", "message"),
    [
        (2, ["a", "b"], "index from 0"),
        (None, ["none", "b"], "none of its 2"),
        (1, [1, 2], "data.label_kind"),
        ("A", ["the", "a"], "text and another's letter"),
        (0, "ab", "no list"),
    ],
)
def test_an_unclear_label_is_refused(label, choices, message):
    with pytest.raises(ValueError, match=f"Here .*{message}"):
        right_choice(label, choices)
