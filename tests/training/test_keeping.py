"""Nothing that a run has is lost, or replaced by something worse."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.tasks.char_lm import CharLMTask
from longformer_jax.training.run.model import model_folder
from tests.encoder.samples import edit_tensors, weights
from tests.needs import needs
from tests.training.runs import char_lm_config


class EarliestIsBest(CharLMTask):
    """Its score falls as the weights move."""

    def deciding_metric(self):
        return "score", True

    def evaluate(self, model, final):
        return {"score": -jnp.abs(model.logit_bias[...]).sum()}


class Wrapped(CharLMTask):
    def build_model(self, stage, *, rngs, **options):
        model = super().build_model(stage, rngs=rngs, **options)
        attention = model.layers[0].attention
        attention.query = nnx.LoRA(16, 2, 16, base_module=attention.query, rngs=rngs)
        return model


def config(task="char_lm", **changes):
    stages = {"steps": 6, "length": 16, "attention_window": 4, "batch_size": 4, "learning_rate": 0.02}
    return char_lm_config(task=task, stages=stages, eval_every=2, mesh={"data": 1}) | changes


def weights_of(run):
    with model_folder(str(run)) as folder:
        return weights(lf.CharLM.from_pretrained(folder))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("keeping")
    lf.train(config(EarliestIsBest, max_steps=4), home / "best")
    (home / "train").write_text("the text to train on, " * 9)
    (home / "dev").write_text("another text")
    lf.train(config(data={"path": home / "train", "eval_path": home / "dev"}), home / "last")
    return home


@needs("slow")
@pytest.mark.parametrize(("damage", "max_steps"), [("deleted", 4), ("emptied", 6)])
def test_the_model_folder_stands_in_for_lost_best_weights(home, tmp_path, damage, max_steps):
    run, best = shutil.copytree(home / "best", tmp_path / "run"), weights_of(home / "best")
    if damage == "deleted":
        shutil.rmtree(run / "best")
    else:
        for file in (run / "best").glob("*/params/ocdbt.process_0/d/*"):
            file.write_bytes(b"")
    np.testing.assert_equal(weights_of(run), best)
    np.testing.assert_equal(weights(lf.train(config(EarliestIsBest, max_steps=max_steps), run)), best)
    for source in (run, run / "model"):
        np.testing.assert_equal(weights_of(source), best)


@needs("slow")
def test_it_stands_in_for_a_lost_last_checkpoint_too(home, tmp_path):
    run, last = shutil.copytree(home / "last", tmp_path / "run"), weights_of(home / "last")
    shutil.rmtree(run / "checkpoints" / "6")
    np.testing.assert_equal(weights_of(run), last)
    lf.train(config(data={"path": home / "train", "eval_path": home / "dev"}, max_steps=4), run)
    np.testing.assert_equal(weights_of(run / "model"), last)


@needs("slow")
def test_validation_data_may_move_but_not_change(home, tmp_path):
    run = shutil.copytree(home / "last", tmp_path / "run")
    moved = config(data={"path": home / "train", "eval_path": shutil.copy(home / "dev", tmp_path / "dev")})
    lf.train(moved, run)
    (tmp_path / "dev").write_text("a third text")
    with pytest.raises(ValueError, match=r"the validation data .* has changed"):
        lf.train(moved, run)


@needs("slow")
def test_the_training_text_cannot_validate(home, tmp_path):
    with pytest.raises(ValueError, match="holds the training text"):
        lf.train(
            config(data={"path": home / "train", "eval_path": shutil.copy(home / "train", tmp_path)}), tmp_path / "a"
        )


@needs("slow")
def test_a_task_that_wraps_its_layers_keeps_its_weights(tmp_path):
    trained = lf.train(config(Wrapped, max_steps=1, optimizer={"clip_norm": np.inf}), tmp_path)
    task = Wrapped(lf.load_config("quickstart"))
    with model_folder(str(tmp_path)) as folder:
        np.testing.assert_equal(weights(lf.Task.load_weights(task, trained, folder)), weights(trained))
    json.loads((tmp_path / "config.json").read_text(), parse_constant=pytest.fail)


@needs("slow")
@pytest.mark.parametrize("command", ["evaluate", "generate"])
def test_a_model_that_gives_nan_is_an_error(home, tmp_path, capsys, command):
    model = shutil.copytree(home / "last" / "model", tmp_path / "model")
    edit_tensors(model, lambda arrays: arrays | {"embedding": np.full_like(arrays["embedding"], 3e38)})
    assert main([command, f"--model={model}", *[f"--data={home / 'dev'}"] * (command == "evaluate")]) == 1
    assert "The model gives NaN" in capsys.readouterr().err
