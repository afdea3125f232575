import numpy as np
import optax
import pytest
import transformers

import longformer_jax as lf
from longformer_jax.data.examples import Example
from longformer_jax.tasks.summarization import Summarizer
from tests.encoder.samples import TEXT, call, small_tokenizer, weights, write_source
from tests.led.samples import led_config, write_bart
from tests.needs import needs
from tests.tasks.samples import command, started, task_config, write_lines
from tests.training.runs import read_metrics

pytestmark = pytest.mark.usefixtures("full_precision")

SUMMARIES = {"for": "the target list", "try": "an exception is raised in the clause"}


def rows(count):
    return [
        {"id": f"d{n}", "document": f"{word} {n} " + "the " * (n % 7), "summary": SUMMARIES[word]}
        for n, word in enumerate(np.random.default_rng(count).choice(list(SUMMARIES), count))
    ]


def config(home, **changes):
    usual = {"stages.length": 24, "stages.epochs": 10, "eval_every": 1000, "remat": False, "model.attention_window": 8}
    return task_config("summarization", home / "bart", home / "train.jsonl", **usual | changes)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("summarization")
    write_bart(home / "bart", dropout=0.0)
    write_lines(home / "train.jsonl", rows(70))
    lf.train(config(home, **{"generation.num_beams": 2}), home / "run")
    return home


@needs("slow")
def test_a_bart_is_converted_and_learns_to_summarise(home, capsys, tmp_path):
    assert read_metrics(home / "run")[-1]["eval/rouge2"] == 1
    test = rows(5)
    predictions = command(capsys, "predict", home / "run", write_lines(tmp_path / "a.jsonl", test))
    assert [(x["id"], x["summary"]) for x in predictions] == [(row["id"], row["summary"]) for row in test]
    assert {own["read"]["share"] for own in predictions} == {1}
    model = lf.LEDForConditionalGeneration.from_pretrained(home / "run" / "model")
    assert (model.config.generation.num_beams, model.config.generation.forced_bos_token_id) == (2, 0)
    assert not weights(model)["final_logits_bias"].any()

    test[0]["summary"] = "the list of targets"
    scores = command(
        capsys, "evaluate", home / "run" / "model", write_lines(tmp_path / "a.jsonl", test), "--num_beams=1"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(home / "run" / "model")
    inputs = tokenizer([row["document"] for row in test], padding=True, return_tensors="np")
    labels = tokenizer([row["summary"] for row in test], padding=True, return_tensors="np")["input_ids"]
    losses = optax.softmax_cross_entropy_with_integer_labels(call(model, **inputs, labels=labels).logits, labels)
    assert scores["loss"] == pytest.approx(losses[labels != 1].mean().item(), rel=1e-4)
    assert (scores["rouge2"], scores["examples"]) == (0.8, 5)


def test_a_summary_says_how_much_of_its_document_was_read():
    own = Summarizer(led_config(), small_tokenizer(), Summarizer.SETTINGS().updated({"max_new_tokens": 5}))
    own.decide, example = lambda *_: {}, Example("Here", 0, TEXT[:500])
    (piece,) = own.pieces(example, 12)
    end = len(small_tokenizer().decode(piece.first))
    read = own.prediction(example, [piece], [None])["read"]
    assert (len(piece.first), read["start"], TEXT[end : read["end"]].strip()) == (10, 0, "")
    assert read["share"] == read["end"] / 500


def test_rouge_by_hand():
    tokenizer = small_tokenizer()
    summarizer = Summarizer(led_config(generation={"max_length": 9}), tokenizer, Summarizer.SETTINGS())
    scores = summarizer.score(
        [(Example("", 0, "", "The cat sat down"), {"summary": "sat, the cat", "loss": 6, "scored": 4})]
    )
    rouge = {"rouge1": 6 / 7, "rouge2": 2 / 5, "rougeL": 4 / 7, "rougeLsum": 4 / 7}
    assert scores == pytest.approx(rouge | {f"{x}_stemmed": rouge[x] for x in rouge} | {"loss": 1.5, "examples": 1})
    swapped = {"summary": "Birds sing. The cat sits.", "loss": 0, "scored": 1}
    scores = summarizer.score([(Example("", 0, "", "The cats sit. Birds sing."), swapped)])
    assert [scores[name] for name in ("rougeL", "rougeLsum", "rougeL_stemmed", "rougeLsum_stemmed")] == pytest.approx(
        [2 / 5, 3 / 5, 3 / 5, 1]
    )


def test_it_takes_every_setting_of_generate_and_counts_empty_summaries():
    settings = Summarizer.SETTINGS().updated({"repetition_penalty": 1.3, "max_new_tokens": 5})
    summarizer = Summarizer(led_config(), small_tokenizer(), settings)
    assert (summarizer.generation.repetition_penalty, summarizer.generation.max_length) == (1.3, 6)
    assert summarizer.decide(Example("", 0, ""), [], [{"tokens": np.array([2, 0, 2, 1, 1, 1])}]) == {"summary": ""}
    assert +summarizer.tally.counts == {"summaries that came out empty": 1}


@needs("slow")
def test_limits_and_families_are_checked_before_training(home, tmp_path):
    with pytest.raises(ValueError, match="max_summary_tokens is 21, past the decoder's limit of 20"):
        started(config(home, init_from=str(home / "run" / "model"), **{"data.max_summary_tokens": 21}))
    with pytest.raises(ValueError, match="Give a BART or an LED"):
        started(config(home, init_from=str(write_source(tmp_path))))


def test_the_sources_limits_on_the_length_take_in_the_training_summaries(tmp_path):
    write_bart(tmp_path / "bart", min_length=12, max_length=13)
    write_lines(tmp_path / "train.jsonl", rows(20))
    task, _ = started(config(tmp_path))
    sizes = [len(task.predictor.pieces(x, 24)[0].anchors) + 1 for x in task.data.training]  # with the start token
    assert (task.predictor.generation.min_length, task.predictor.generation.length) == (min(sizes) - 1, max(13, *sizes))
    assert started(config(tmp_path, **{"generation.min_length": 11}))[0].predictor.generation.min_length == 11


@pytest.mark.parametrize(("truth", "guess"), [("Кошка спит дома", "кошка ест дома"), ("猫睡觉。", "猫吃觉")])
def test_rouge_reads_any_script(truth, guess):
    summarizer = Summarizer(led_config(generation={"max_length": 8}), small_tokenizer(), Summarizer.SETTINGS())
    scores = summarizer.score([(Example("", 0, "", truth), {"summary": guess, "loss": 1, "scored": 1})])
    assert (scores["rouge1"], scores["rouge2"]) == pytest.approx((2 / 3, 0))
