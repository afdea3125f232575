"""`doctor`, and the check before training. A script stands in for the child process where a card would be needed."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import longformer_jax as lf
from longformer_jax.attention import chunked, trial
from longformer_jax.cli import main
from longformer_jax.training import kernel_check, trials
from tests.needs import ROOT, needs
from tests.training.runs import Regression, regression_config

CHILD = """
import json, os, signal, sys, time
answers, log, *name = sys.argv[1:]
open(log, "a").write(f"{name[0] if name else 'devices'} ")
answer = json.loads(answers)[name[0] if name else "devices"]
print("a library's chatter")
if answer == "hang":
    time.sleep(60)
if answer == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
if answer == "raise":
    raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS\\nand some context")
print(json.dumps(answer))
"""
WRONG = {"status": "wrong", "detail": "the output is off by 0.5"}


def passed(milliseconds):
    return {"status": "passed", "detail": "close", "milliseconds": milliseconds}


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Sets what each child answers, and gives a function that lists the children started since."""

    def install(kind="NVIDIA H100", obstacles=None, **answers):
        obstacles = {"chunked": None, "triton": None, "mosaic": None} | (obstacles or {})
        devices = {"platform": "gpu", "runtime": "cuda 13", "kinds": [kind] * 2, "obstacles": obstacles}
        answers = {"devices": devices, "chunked": passed(9), "triton": passed(2), "mosaic": passed(1)} | answers
        log = tmp_path / "children"
        log.write_text("")
        monkeypatch.setattr(trials, "_COMMAND", (sys.executable, "-c", CHILD, json.dumps(answers), str(log)))
        monkeypatch.setattr(kernel_check, "_may_have_gpu", lambda: True)
        monkeypatch.setattr(kernel_check, "_seen_by_this_process", {})
        return lambda: log.read_text().split()

    return install


class Recording(Regression):
    """Notes the back end of the step that runs, and has a call that Mosaic refuses if the config says so."""

    def build_model(self, stage, *, implementation, **options):
        Recording.implementation = implementation
        return super().build_model(stage, implementation=implementation, **options)

    def loss(self, model, batch, dropout_key):
        if self.config.get("float32_attention") and Recording.implementation == "mosaic":
            lf.banded_attention(*jnp.zeros((3, 1, 8, 1, 64)), window=2, implementation="mosaic")
        return super().loss(model, batch, dropout_key)


def train(workdir, **changes):
    lf.train(regression_config(task=Recording, max_steps=1) | changes, workdir)
    record = json.loads((workdir / "attention.json").read_text())
    assert record["implementation"] == Recording.implementation
    return record


def test_training_takes_the_fastest_that_passed_and_does_not_check_again_on_resuming(card, tmp_path, capsys):
    card(mosaic=passed(3))
    assert train(tmp_path / "run")["implementation"] == "triton"
    assert "uses the triton back end" in capsys.readouterr().err
    started = card(mosaic=passed(1))
    assert train(tmp_path / "run", max_steps=2)["implementation"] == "triton"
    assert started() == ["devices"]
    card("NVIDIA H200")
    assert train(tmp_path / "run", max_steps=3)["implementation"] == "mosaic"


def test_a_second_run_in_one_process_repeats_only_the_trials_that_failed(card, tmp_path):
    started = card(mosaic="kill")
    for name in ("first", "second"):
        kernel_check.check_kernels(None, tmp_path / name)
    assert started() == ["devices", "chunked", "triton", "mosaic", "devices", "mosaic"]


def test_training_warns_about_failed_kernels_and_records_them(card, tmp_path, caplog):
    card(mosaic=WRONG, triton="raise")
    record = train(tmp_path / "run")
    assert record["implementation"] == "chunked"
    assert [result["status"] for result in record["trials"].values()] == ["passed", "crashed", "wrong"]
    assert "mosaic attention back end failed its check (wrong: the output is off by 0.5)" in caplog.text
    assert "(crashed: exit status 1, RuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS)" in caplog.text


def test_a_model_that_the_fastest_cannot_take_gets_the_next(card, tmp_path, capsys):
    card()
    assert train(tmp_path / "run", float32_attention=True)["implementation"] == "triton"
    assert "cannot use the mosaic back end" in capsys.readouterr().err


def test_a_t4_gets_the_chunked_path_without_a_trial(card, tmp_path, caplog):
    started = card("Tesla T4", {"triton": "too old", "mosaic": "too old"})
    assert train(tmp_path / "run")["implementation"] == "chunked"
    assert started() == ["devices"]
    assert not caplog.text


def test_no_unchecked_kernel_runs_when_a_child_cannot_reach_the_card(card, tmp_path, caplog):
    card(devices="kill")
    assert train(tmp_path / "run")["implementation"] == "chunked"
    assert "cannot be checked" in caplog.text


@pytest.mark.parametrize("answer", [WRONG, "kill"])
def test_a_named_kernel_is_checked_alone_and_refused_if_it_fails(answer, card, tmp_path):
    started = card(triton=answer)
    with pytest.raises(ValueError, match="triton attention back end failed its check"):
        train(tmp_path / "run", implementation="triton")
    assert not (tmp_path / "run").exists()
    assert started() == ["devices", "triton"]


@pytest.mark.parametrize("contents", ["{", "[]", '{"trials": {"triton": 3}}'])
def test_a_damaged_record_means_checking_again(contents, card, tmp_path):
    started = card()
    (tmp_path / "record").write_text(contents)
    kernel_check.check_kernels(None, tmp_path / "record")
    assert started() == ["devices", "chunked", "triton", "mosaic"]


def test_the_command_starts_no_device_before_the_check(tmp_path):
    script = f"""
import sys
from jax._src import xla_bridge
from longformer_jax.cli import main
from longformer_jax.training import kernel_check, trials
kernel_check._may_have_gpu = lambda: True
trials.describe_devices = lambda: sys.exit(f"started: {{xla_bridge.backends_are_initialized()}}")
main(["train", "--config", "quickstart", "--workdir", {str(tmp_path)!r}])
"""
    assert (
        "started: False"
        in subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True).stderr.decode()
    )


def test_doctor_outlives_a_hang_and_a_crash(card, capsys):
    card(triton="hang", mosaic="kill")
    assert main(["doctor", "--timeout", "4"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    for expected in ("2 x NVIDIA H100", "triton timed out", "mosaic crashed signal 9", "passed is chunked"):
        assert expected in report


@needs("slow")
def test_doctor_on_this_machine(capsys, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    assert main(["doctor"]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert f"jax {jax.__version__}" in report
    assert "chunked passed" in report


@pytest.mark.parametrize("fault", [1.05, float("nan")])
def test_a_trial_catches_one_wrong_gradient(fault, monkeypatch):
    def backward(*arguments):
        gradients = chunked.backward(*arguments)
        return gradients._replace(key=gradients.key.at[0, 9:20].multiply(fault))

    monkeypatch.setattr(chunked, "PASSES", chunked.PASSES._replace(backward=backward))
    # A length of its own keeps the faulty program out of other tests' caches.
    monkeypatch.setattr(trial, "CHECKED", [trial.Call("float32", 8, 43 if fault > 1 else 47, 8, heads=1)])
    result = trial.try_backend("chunked")
    assert (result["status"], result["detail"].split(" has ")[0]) == ("wrong", "the key's gradient")
