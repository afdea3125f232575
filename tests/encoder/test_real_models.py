import os

import nbclient
import nbformat
import pytest

import longformer_jax as lf
from longformer_jax.data.readers.documents import Corpus
from longformer_jax.inference.trained import TrainedModel
from tests.conversion.samples import assert_transformers_agrees
from tests.needs import DATA, ROOT, needs

pytestmark = [needs("download"), pytest.mark.usefixtures("full_precision")]

VALIDATION = DATA / "wikitext" / "wiki.valid.raw"


@needs("compare")
@needs("data")
@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-cased"]
)
def test_a_real_model_keeps_its_outputs(name, tmp_path):
    lf.convert(name, tmp_path / "long", max_length=1100)
    assert_transformers_agrees(name, tmp_path / "long", VALIDATION.read_text(encoding="utf-8")[:20_000], 1e-3)


@needs("data")
def test_converted_roberta_scores_as_it_does_in_transformers(tmp_path):
    """transformers gives 2.63 on these tokens, under other random masks."""
    lf.convert("FacebookAI/roberta-base", tmp_path / "long")
    scores = TrainedModel(str(tmp_path / "long")).score_masked(Corpus(str(VALIDATION)), sequences=8)
    assert scores["bits_per_masked_token"] == pytest.approx(2.63, abs=0.15)


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(ROOT / "examples" / "long_documents.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    filled, found = ("".join(x.get("text", "") for x in notebook.cells[number].outputs) for number in (-3, -1))
    assert filled.split("'")[1] in (" true", " satisfied", " met")
    assert "break" in found
