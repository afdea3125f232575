"""How often and where a run's steps are compiled, and how the micro-batch and `remat` are chosen."""

import threading

import jax
import pytest

import longformer_jax as lf
from longformer_jax.cli.overrides import with_overrides
from longformer_jax.tasks.char_lm import CharLMTask
from longformer_jax.training import memory as micro_batch
from longformer_jax.training.config import resolve, split_stages
from longformer_jax.training.micro_batch import fit_step
from longformer_jax.training.step import StageProgram
from tests.needs import needs
from tests.training.runs import Regression, char_lm_config, one_device, regression_config


@pytest.fixture
def compilations(monkeypatch):
    """For each: whether it was in the background, and its program."""
    found, original = [], StageProgram.compile

    def noting(program, traced):
        found.append((threading.current_thread() is not threading.main_thread(), program))
        return original(program, traced)

    monkeypatch.setattr(StageProgram, "compile", noting)
    return found


class LookingAhead(Regression):
    def steps_to_compile(self, stage, step):
        return step, step + 1


def test_each_step_is_compiled_once_and_the_later_ones_in_the_background(compilations, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("concurrent.futures.Future.cancel", lambda _: False)  # so that the threads' pace cannot matter
    lf.train(regression_config(task=LookingAhead), tmp_path)
    assert [(behind, program.stage.first_step) for behind, program in compilations] == [
        (False, 0),
        (True, 0),
        (True, 5),
        (True, 5),
    ]
    assert "Waiting for the step to compile: stage 1 of 2, batches of 7 x 4." in capsys.readouterr().err


def test_nothing_is_compiled_for_steps_past_the_end(compilations, tmp_path):
    lf.train(regression_config(task=LookingAhead, max_steps=1), tmp_path)
    assert len(compilations) == 1


@needs("slow")
def test_the_callers_precision_holds_in_every_step(compilations, tmp_path):
    with jax.default_matmul_precision("highest"):
        lf.train(regression_config(task=LookingAhead), tmp_path)
    assert [behind for behind, _ in compilations] == [False] * 4


def char_lm_step(layers=1, **changes):
    stages = {"steps": 1, "length": 256, "batch_size": 6, "learning_rate": 0, "attention_window": 8}
    config = char_lm_config(stages=stages, **changes)
    config["model"].update(num_hidden_layers=layers, intermediate_size=512)
    task = CharLMTask(resolve(config))
    program = StageProgram(task, split_stages(task.config)[0], one_device())
    return program, task.batch(program.stage, 0)


@needs("slow")
@pytest.mark.parametrize("estimate", [micro_batch.estimate_memory, lambda *_: 0], ids=["estimated", "underestimated"])
def test_the_micro_batch_shrinks_to_fit(estimate, monkeypatch):
    monkeypatch.setattr(micro_batch, "estimate_memory", estimate)
    program, batch = char_lm_step(remat=False)
    whole = fit_step(program, batch, 10**10)
    fitted = fit_step(program, batch, int(0.8 * whole.memory))
    assert whole.rows_per_device == 6 > fitted.rows_per_device
    assert fitted.memory < 0.8 * whole.memory
    with pytest.raises(ValueError, match=r"One sequence of 256 tokens needs.*remat"):
        fit_step(program, batch, 1000)


@needs("slow")
def test_automatic_remat_recomputes_only_when_memory_needs_it():
    program, batch = char_lm_step(layers=6, remat="auto", micro_batch_size=6)
    roomy = fit_step(program, batch, 10**10)
    tight = fit_step(program, batch, int(0.9 * roomy.memory))
    assert (roomy.program.remat, tight.program.remat) == (False, True)
    assert tight.program.model.remat
    assert tight.memory < 0.9 * roomy.memory


@pytest.mark.parametrize(("argument", "value"), [("=True", True), ("=false", False), ("", True), ("=auto", "auto")])
@pytest.mark.parametrize("name", ["enwik8", "mlm"])
def test_remat_is_set_alike_whatever_it_was(name, argument, value):
    assert resolve(with_overrides(lf.load_config(name), [f"--config.remat{argument}"])).remat == value
