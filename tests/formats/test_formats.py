"""What every release has stored must open, and resume to the figures that its own release got."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.layers import config as model_config
from longformer_jax.tasks import predictor
from longformer_jax.training.config import resolve
from longformer_jax.training.run import workdir
from tests.formats.write import logits, probabilities
from tests.needs import needs, slow
from tests.training.runs import results

pytestmark = pytest.mark.usefixtures("full_precision")

NEWEST = max(workdir.FORMAT_VERSION, model_config.NEWEST_VERSION, predictor.SETTINGS_VERSION)


@pytest.fixture(params=range(1, NEWEST + 1))
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / str(request.param), tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_model_folders_give_the_same_outputs(expected):
    for folder, model in expected["models"].items():
        assert logits(model["class"], folder) == pytest.approx(model["logits"], abs=1e-5), folder


def test_a_run_predicts_from_its_best_weights_and_from_its_model(expected):
    np.testing.assert_allclose(probabilities("classification/model"), expected["probabilities"], atol=1e-5)
    shutil.rmtree("classification/model")
    np.testing.assert_allclose(probabilities("classification"), expected["probabilities"], atol=1e-5)


@pytest.mark.parametrize(
    ("expected", "name"),
    [
        (1, "char-lm"),
        *(pytest.param(n, "classification", marks=needs("gate")) for n in (1, 2)),
        *(slow(3, name) for name in ("char-lm", "classification", "lora")),
        slow(2, "char-lm"),
        slow(2, "lora"),
    ],
    indirect=["expected"],
)
def test_runs_resume(name, expected, capsys, caplog):
    run = expected["runs"][name]
    lf.train(run["config"] | {"dtype": "float32"}, name)
    assert "Resuming at step 2" in capsys.readouterr().err
    assert "damaged" not in caplog.text
    assert [line["loss"] for line in results(Path(name))] == pytest.approx(run["losses"], rel=1e-4)


@pytest.mark.parametrize("expected", [2], indirect=True)
def test_a_run_stored_before_rows_were_packed_keeps_its_batches(expected):
    config, folder = resolve(expected["runs"]["classification"]["config"]), workdir.Workdir(Path("classification"))
    assert config.data.pack is None
    folder.keep_own_values(config, lf.ClassificationTask)
    assert config.data.pack is False
    config.data.pack = True
    with pytest.raises(ValueError, match=r"data\.pack was false and is now true"):
        lf.train(config, "classification")


@needs("slow")
@pytest.mark.parametrize("expected", [1], indirect=True)
def test_a_run_stored_without_residual_dtype_keeps_float32_and_a_new_one_takes_the_matmuls(expected):
    config = expected["runs"]["classification"]["config"] | {"dtype": "bfloat16", "max_steps": 2}
    for _ in range(2):  # the first rewrites config.json
        assert lf.train(config, "classification").longformer.layers[0].output_norm.dtype == "float32"
    new = config | {"init_from": "classification/model", "max_steps": 1}
    for _ in range(2):
        assert lf.train(new, "new").longformer.layers[0].output_norm.dtype == "bfloat16"
