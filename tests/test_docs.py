"""Runs the manual's examples, in one folder that has stand-ins for the hub's models and the user's files."""

import csv
import hashlib
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import longformer_jax as lf
from longformer_jax.cli import _COMMANDS, main
from longformer_jax.data.readers import corpora
from longformer_jax.files import shipped_configs
from longformer_jax.training.config import flatten
from tests.conversion.samples import write_bert
from tests.data.reading import write_beir
from tests.encoder.samples import TEXT, write_source
from tests.led.samples import write_bart
from tests.needs import ROOT, needs
from tests.tasks.samples import COLOURS, FILLER, word_tokenizer, write_lines

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = {"python train.py": "train", "python convert_roberta.py": "convert", "longformer-jax": ""}

ONE_STEP = {"max_steps": 1, "stages.batch_size": 2, "stages.length": 32, "remat": False}
SMALL_CHAR_LM = {"model.num_hidden_layers": 1, "model.hidden_size": 16, "model.attention_dilation": 1}
SMALL_CHAR_LM |= {"stages.attention_window": 4, "eval.max_bytes": 256, "model.intermediate_size": 16}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(block):
    """The arguments of each of our commands in it."""
    for line in block.replace("\\\n", "").replace("$RANK", "0").splitlines():
        for start, name in COMMANDS.items():
            if line.removeprefix("srun ").startswith(start):
                words = shlex.split(name + line.partition(start)[2], comments=True)
                yield [str(ROOT / word) if word.startswith("configs/") else word for word in words]


def shortened(arguments):
    if arguments[0] != "train":
        return arguments
    keys = ONE_STEP | (SMALL_CHAR_LM if re.search("enwik8|quickstart", arguments[2]) else {})
    keys |= {} if any("mesh" in word for word in arguments) else {"mesh.data": 1}
    return [*arguments, *(f"--config.{key}={value}" for key, value in keys.items())]


def write_stand_ins(monkeypatch):
    for name in ("distilbert/distilroberta-base", "FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"):
        write_source(Path(name))
    write_bert(Path("dslim/bert-base-NER"), "ForTokenClassification")
    write_bert(Path("cross-encoder/ms-marco-MiniLM-L6-v2"), labels=["relevance"])
    write_bart(Path("facebook/bart-large-cnn"), max_length=12)
    for name in ("book.txt", "held_out.txt", "enwik8"):
        Path(name).write_text(TEXT[:3000], encoding="utf-8")
    with zipfile.ZipFile("enwik8.zip", "w") as archive:
        archive.write("enwik8")
    monkeypatch.setenv("LONGFORMER_JAX_CACHE", str(Path.cwd()))
    monkeypatch.setitem(corpora.MD5, "enwik8", hashlib.md5(Path("enwik8").read_bytes()).hexdigest())

    words = list(dict.fromkeys(TEXT.split()))[:12]
    rows = [{"text": f"The {word} statement", "label": len(word) % 2, "summary": word} for word in words]
    for name in ("train.csv", "new.csv", "documents.csv"):
        with Path(name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    write_lines(Path("train.jsonl"), rows)
    Path("manual").mkdir()
    Path("manual/book.txt").write_text(TEXT[:300], encoding="utf-8")
    texts = [{"_id": n, "text": row["text"]} for n, row in enumerate(rows)]
    for name in ("train.tsv", "dev.tsv"):
        write_beir(Path("stories"), texts, texts[:3], "0 0 1\n1 1 1\n2 2 1\n", name)
    for name in ("squad.json", "questions.json"):
        write_lines(Path(name), [{"question": "Which?", "context": x["text"], "answers": [x["summary"]]} for x in rows])


@pytest.mark.parametrize(
    ("pages", "others"),
    [
        pytest.param(
            [ROOT / "docs" / "tutorial.md"],
            {"embed", "export", "generate", "index"},
            marks=needs("gate"),
            id="tutorial",
        ),
        pytest.param(PAGES, set(), marks=needs("slow"), id="all"),
    ],
)
def test_the_examples_run(pages, others, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stand_ins(monkeypatch)
    ran = set()
    for page in pages:
        for arguments in (arguments for block in blocks(page, "sh") for arguments in commands(block)):
            if tuple(arguments) not in ran and arguments != ["doctor"]:  # that has its own test
                assert main(shortened(arguments)) == 0, f"{page.name}: {arguments}"
                ran.add(tuple(arguments))
    assert {arguments[0] for arguments in ran} == _COMMANDS.keys() - {"compare", "doctor", *others}
    for page in pages:
        for example in blocks(page, "python"):
            exec(compile(example, page.name, "exec"), {"__name__": "example"})


@needs("gate")
def test_a_new_task_and_a_new_family_need_no_other_edit_than_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "longformer_jax", "longformer_jax")
    for page in ("add-a-task.md", "add-a-family.md"):
        for name, code in re.findall(r'```py title="(.*?)"\n(.*?)```', (ROOT / "docs" / page).read_text(), re.DOTALL):
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(code)
    table = Path("longformer_jax/models/families.py")
    table.write_text(table.read_text().replace('FAMILIES = ("', 'FAMILIES = ("toy", "'))
    word_tokenizer().save_pretrained("runs/long")
    write_lines(
        Path("a.jsonl"), [{"review": f"{x} {y}", "stars": 1 + 3 * (x == "red")} for x in COLOURS for y in FILLER]
    )
    Path("book.txt").write_text("the red of blue " * 99)
    script = """
import try_toy, longformer_jax as lf
from longformer_jax.cli import main
start = ["--config.init_from=runs/toy", "--config.stages.learning_rate=0.02", "--config.stages.length=16"]
data = ["--config.data.path=a.jsonl", "--config.stages.epochs=40"]
assert not main(["train", "--config=configs/rating.py", *start, *data])
assert not main(["train", "--config=mlm:tiny", *start, "--config.data.path=book.txt", "--config.max_steps=1"])
assert type(lf.load_model("runs/mlm-tiny/model")).__name__ == "ToyForMaskedLM"
assert lf.embed("runs/rating", ["red"]).shape == (1, 24)
import numpy as np, transformers
from longformer_jax.data.examples import Example
from longformer_jax.tasks.marking import Marker
marker = Marker(try_toy.config, transformers.AutoTokenizer.from_pretrained("runs/long"), Marker.SETTINGS())
pieces = marker.pieces(example := Example("Here", 0, "the red of blue", question="red"), 16)
is_red = marker.inputs(pieces, 16, 8)["input_ids"][0] == pieces[0].first[0]
assert marker.decide(example, pieces, [np.eye(2)[is_red.astype(int)]]) == {"marked": ["red"]}
assert marker.prediction(example, pieces, [np.zeros((16, 2))])["read"]["share"] == 1
assert not main(["evaluate", "--model=runs/rating", "--data=a.jsonl", "--highest", "2", "--rating_column=stars"])
"""
    shutil.copy(ROOT / "configs" / "mlm.py", "configs")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["mae"] == pytest.approx(2 / 3, abs=0.15)  # each 4 is held to 2


def test_the_reference_is_current():
    pages = runpy.run_path(ROOT / "docs/reference/generate.py")["pages"]()
    assert {path: path.read_text(encoding="utf-8") for path in pages} == pages, "Run docs/reference/generate.py."
    keys = (ROOT / "docs/reference/keys.md").read_text(encoding="utf-8")
    assert all(f"| `{key}`" in keys for name in shipped_configs() for key in flatten(lf.load_config(name)))


def test_the_cluster_recipes_have_valid_flags(capsys):
    recipes = [arguments for page in PAGES for block in blocks(page, "bash") for arguments in commands(block)]
    assert [main([*arguments, "--show_config"]) for arguments in recipes] == [0, 0]


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], anchor
