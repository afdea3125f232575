"""Every task gives one device's losses and scores on a mesh."""

import numpy as np
import pytest

import longformer_jax as lf
from tests.encoder.samples import TEXT, write_source
from tests.led.samples import write_bart
from tests.needs import needs
from tests.tasks.samples import COLOURS, task_config, text_with, write_lines, write_model
from tests.training.runs import results

pytestmark = [needs("slow"), pytest.mark.usefixtures("full_precision")]


def rows():
    """With the columns of every task."""
    random = np.random.default_rng(0)
    for colour in COLOURS * 4:
        text = text_with(random, [colour], longest=20)
        words = {"tokens": text.split(), "tags": ["B-X" if word == colour else "O" for word in text.split()]}
        answers = {"label": colour, "answers": [colour], "summary": colour, "choices": COLOURS}
        yield {"text": text, "question": "who ?", **words, **answers}


def two_steps(name, folder):
    data = write_lines(folder / "rows.jsonl", rows())
    if name == "mlm":
        (folder / "text").write_text(TEXT[:4000], encoding="utf-8")
        config = lf.load_config("mlm")
        config.update(init_from=str(write_source(folder / "start")), log_every=1)
        config.data.path, config.model.attention_window = str(folder / "text"), 8
    elif name == "summarization":
        config = task_config(name, write_bart(folder / "start"), data, remat=False, **{"model.attention_window": 8})
    else:
        config = task_config(name, write_model(folder / "start", hidden_dropout_prob=0.1), data)
    config.stages.update(steps=2, length=32, batch_size=6, learning_rate=0.01, warmup_steps=0)
    return config


TASKS = ("mlm", "classification", "qa", "multiple_choice", "tagging", "summarization")
ROWS, TOKENS = {"data": 2, "fsdp": 2}, {"fsdp": 2, "sequence": 2}


@pytest.mark.parametrize(
    ("name", "mesh"),
    [*((name, ROWS) for name in TASKS), *(pytest.param(name, TOKENS, marks=needs("exhaustive")) for name in TASKS)],
    ids=str,
)
def test_a_mesh_gives_one_devices_results(name, mesh, tmp_path):
    config = two_steps(name, tmp_path)
    for label, sizes in (("one", {"data": 1}), ("mesh", mesh)):
        config.mesh.update(sizes)
        lf.train(config, tmp_path / label)
    assert results(tmp_path / "mesh") == [pytest.approx(line, rel=2e-4) for line in results(tmp_path / "one")]
    assert any(key.startswith("eval/") for key in results(tmp_path / "one")[-1])
