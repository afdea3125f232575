"""Whether a converted tagger finds easy names equally well at every position of a full pass."""

import itertools
import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import transformers
from matplotlib.figure import Figure

import longformer_jax as lf
from benchmarks.quality.converted.peer import LONGEST
from benchmarks.quality.converted.spans import TAGGER
from benchmarks.target import Findings, Target

PLOT = Path("names_by_position.svg")

_SENTENCE = "Finally {PER} flew to {LOC} to visit {ORG}."
_NAMES = {
    "PER": ("Angela Merkel", "Nelson Mandela", "Margaret Thatcher", "Boris Yeltsin"),
    "LOC": ("Buenos Aires", "Hong Kong", "Los Angeles", "Cape Town"),
    "ORG": ("Siemens", "General Motors", "Deutsche Bank", "Microsoft"),
}
_LONGEST_FILLER = 400  # characters
_MOST_MISSED = 5 / 2500


class Name(NamedTuple):
    label: str
    start: int
    end: int
    token: int


def full_passes(data: Path, count: int) -> list[tuple[str, list[Name]]]:
    """LitBank's sentences, with one of ours after about every second. Together they have `count` names."""
    files = sorted((data / "litbank" / "entities").iterdir())
    blocks = (own for file in files for own in file.read_text(encoding="utf-8").split("\n\n"))
    sentences = (" ".join(line.split("\t")[0] for line in own.splitlines()) for own in blocks)
    fillers = (own for own in sentences if len(own) < _LONGEST_FILLER and re.search(r"[.!?]$", own))
    tokenizer, random, passes = transformers.AutoTokenizer.from_pretrained(TAGGER), np.random.default_rng(0), []
    while count > 0:
        text, spans = "", []
        while len((encoded := tokenizer(text, verbose=False))["input_ids"]) < LONGEST:
            text += "".join(f"{own} " for own in itertools.islice(fillers, int(random.integers(1, 4))))
            names = {label: str(random.choice(own)) for label, own in _NAMES.items()}
            sentence = _SENTENCE.format(**names)
            spans += [(label, at := len(text) + sentence.index(x), at + len(x)) for label, x in names.items()]
            text += f"{sentence} "
        end = encoded.token_to_chars(LONGEST - 2).end
        own = [Name(*span, encoded.char_to_token(span[1])) for span in spans if span[2] < end - 1][:count]
        passes.append((text[:end], own))
        count -= len(own)
    return passes


def missed(folder: str, passes: list[tuple[str, list[Name]]]) -> list[int]:
    """The first tokens of the names that are not found whole and with their type."""
    places = []
    for (_, names), prediction in zip(passes, lf.predict(folder, [text for text, _ in passes]), strict=True):
        found = {(own["label"], own["start"], own["end"]) for own in prediction["entities"]}
        places += [name.token for name in names if name[:3] not in found]
    return places


def names(data: Path, count: int = 2500) -> Findings:
    """The peer is the same model with positions that run on through its table."""
    passes, errors = full_passes(data, count), {}
    with tempfile.TemporaryDirectory() as folder:
        lf.convert(TAGGER, folder)
        errors["Positions start again at a sentence's end"] = missed(folder, passes)
        config = Path(folder, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"restarts": None}))
        errors["Positions run on through the table"] = missed(folder, passes)
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    for axes, (title, places) in zip(figure.subplots(2, sharex=True, sharey=True), errors.items(), strict=True):
        axes.hist(places, range(0, LONGEST + 1, 32))
        axes.set(title=f"{title}: {len(places)} of {count:,}", ylabel="Names missed", xlabel="Token")
        axes.label_outer()
        yield f"{title}: {len(places)} of {count:,} names in {len(passes)} passes missed or split, at {sorted(places)}"
    figure.savefig(PLOT)
    yield f"Wrote {PLOT}"
    yield Target("names missed or split", len(next(iter(errors.values()))), "at most", _MOST_MISSED * count)
