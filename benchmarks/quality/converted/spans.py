"""Tagging on LitBank's texts, and question answering on COVID-QA."""

import gzip
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import longformer_jax as lf
from benchmarks.quality.converted.peer import LONGEST, SHORTEST, Source, timed
from benchmarks.target import Findings, Target
from benchmarks.tools.words import word_starts
from longformer_jax.data.answers import score_answer

TAGGER, ANSWERER = "dslim/bert-base-NER", "distilbert/distilbert-base-cased-distilled-squad"

ROBERTA_ANSWERER = "deepset/tinyroberta-squad2"
_LONGEST_ANSWER = 30


def litbank_texts(data: Path, source: Source, count: int) -> list[str]:
    files = sorted((data / "litbank" / "entities").iterdir())
    lines = (file.read_text(encoding="utf-8").splitlines() for file in files)
    texts = (" ".join(line.split("\t")[0] for line in own if line) for own in lines)
    return [text for text in texts if SHORTEST <= source.count(text) <= LONGEST][:count]


def source_tags(source: Source, text: str, length: int, overlap: int | None = None) -> dict[int, str]:
    """By each token's offset, from the piece in which it is nearest to the middle."""
    best: dict[int, tuple[float, str]] = {}
    for first, offsets, output in source.on_pieces(text, length, overlap or length // 2):
        for number, start in enumerate(offsets[:, 0].tolist()):
            tag = source.model.config.id2label[output.logits[0, first + number].argmax().item()]
            best[start] = min(best.get(start, (np.inf, "")), (abs(number - length / 2), tag))
    return {start: tag for start, (_, tag) in best.items()}


def word_f1(tags: list[str], truth: list[str]) -> float:
    hits = sum(tag == right != "O" for tag, right in zip(tags, truth, strict=True))
    return 2 * hits / sum(tag != "O" for tag in (*tags, *truth))


def tagging(data: Path, count: int = 6) -> Findings:
    source, pipeline = Source(TAGGER, "ForTokenClassification"), lf.Pipeline(TAGGER)
    texts = litbank_texts(data, source, count)
    predictions, seconds = timed(lambda: pipeline.predict(texts))
    starts = [word_starts(text, own["tokens"]) for text, own in zip(texts, predictions, strict=True)]

    def theirs(length: int, overlap: int | None = None) -> list[str]:
        by_offset = (source_tags(source, text, length, overlap) for text in texts)
        return [tags[start] for tags, own in zip(by_offset, starts, strict=True) for start in own]

    truth, their_seconds = timed(lambda: theirs(256))
    yield f"{len(texts)} texts, {sum(tag != 'O' for tag in truth)} entity words by the source on pieces of 256"
    yield f"{seconds:.0f} s with compiling, and {their_seconds:.0f} s for the source"
    yield f"the source on pieces of 512: F1 {word_f1(theirs(512), truth):.3f}"
    yield f"the source on pieces of 256 that overlap by 3/8: F1 {word_f1(theirs(256, 96), truth):.3f}"
    f1 = word_f1([tag for own in predictions for tag in own["tags"]], truth)
    yield Target("F1", f1, "at least", 0.94)


def covid_questions(data: Path, source: Source, count: int) -> list[dict[str, Any]]:
    with gzip.open(next((data / "covid_qa").glob("*.json.gz")), "rt", encoding="utf-8") as file:
        articles = [own for article in json.load(file)["data"] for own in article["paragraphs"]]
    questions = [
        {"question": x["question"].strip(), "context": article["context"], "answers": [x["answers"][0]["text"]]}
        for article in articles
        if SHORTEST <= source.count(article["context"]) <= LONGEST - 64
        for x in article["qas"]
    ]
    return [questions[number] for number in np.random.default_rng(0).permutation(len(questions))[:count]]


def source_answer(source: Source, question: str, context: str) -> str:
    """With the pieces that it was trained on."""
    best = (-np.inf, 0, 0)
    for first, offsets, output in source.on_pieces(context, 384, 128, question):
        starts, ends = (x[0, first : first + len(offsets)].numpy() for x in (output.start_logits, output.end_logits))
        extra = np.arange(len(ends)) - np.arange(len(ends))[:, None]
        scores = np.where((extra >= 0) & (extra < _LONGEST_ANSWER), starts[:, None] + ends, -np.inf)
        start, end = np.unravel_index(scores.argmax(), scores.shape)
        best = max(best, (scores.max(), offsets[start, 0], offsets[end, 1]))
    return context[best[1] : best[2]]


def answer_f1(answers: list[str], questions: list[dict[str, Any]]) -> np.ndarray:
    return np.array([score_answer(x, tuple(own["answers"]))[1] for x, own in zip(answers, questions, strict=True)])


def standard_error(differences: np.ndarray) -> float:
    return float(differences.std() / np.sqrt(len(differences)))


def question_answering(data: Path, count: int = 60) -> Findings:
    source, pipeline = Source(ANSWERER, "ForQuestionAnswering"), lf.Pipeline(ANSWERER)
    questions = covid_questions(data, source, count)
    ours, seconds = timed(lambda: [own["answer"] for own in pipeline.predict(questions)])
    theirs, their_seconds = timed(lambda: [source_answer(source, x["question"], x["context"]) for x in questions])
    f1, their_f1 = answer_f1(ours, questions), answer_f1(theirs, questions)
    yield f"{len(questions)} questions: {seconds:.0f} s with compiling, and {their_seconds:.0f} s for the source"
    yield f"the difference in F1 has a standard error of {standard_error(f1 - their_f1):.3f}"
    yield f"F1 {f1.mean():.3f}, and {their_f1.mean():.3f} for the source on pieces"
    yield Target("share of the source's F1", f1.mean() / their_f1.mean(), "at least", 0.9)


def roberta_recipes(data: Path, count: int = 48) -> Findings:
    """Whether the converter's choices, which were made on BERT's kin, suit a fine-tuned RoBERTa. Both must answer."""
    source = Source(ROBERTA_ANSWERER, "ForQuestionAnswering")
    questions = covid_questions(data, source, count)
    theirs = answer_f1([source_answer(source, x["question"], x["context"]) for x in questions], questions)
    yield f"{len(questions)} questions: F1 {theirs.mean():.3f} for the source on pieces"
    recipes: dict[str, Any] = {
        "our defaults": {},
        "window 256": {"window": 256},
        "window 512": {"window": 512},
        "copied positions and window 512": {"positions": "copy", "window": 512},
    }
    for name, options in recipes.items():
        with tempfile.TemporaryDirectory() as folder:
            lf.convert(ROBERTA_ANSWERER, folder, for_training=bool(options), **options)
            f1 = answer_f1([own["answer"] for own in lf.predict(folder, questions, may_abstain=False)], questions)
        error = standard_error(f1 - theirs)
        yield f"F1 {f1.mean():.3f} with {name}, and a standard error of {error:.3f} for the difference"
        if not options:
            yield Target("share of the source's F1", f1.mean() / theirs.mean(), "at least", 0.9)
