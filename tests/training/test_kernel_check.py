"""The check before training. A script stands in for the child process, and a named scope for a kernel's call."""

import contextlib
import json

import jax
import pytest

import longformer_jax as lf
from longformer_jax.attention.call import CallKind
from longformer_jax.selfcheck import kernel_check
from longformer_jax.training.step import StageProgram
from tests.needs import needs
from tests.selfcheck.children import PASSED, WRONG, stand_in
from tests.training.runs import Regression, regression_config, results


class Attending(Regression):
    """Its loss shows which back end the step was traced with."""

    def build_model(self, stage, *, implementation, **options):
        model = super().build_model(stage, implementation=implementation, **options)
        model.back_end = self.config.get("insists_on") or implementation or "mosaic"
        return model

    def loss(self, model, batch, dropout_key):
        with jax.named_scope(CallKind(model.back_end, "bfloat16", 64, self.config.get("features", ("dropout",))).name):
            losses, counts = super().loss(model, batch, dropout_key)
        return 0 * losses + counts * len(model.back_end), counts

    def evaluate(self, model, final):
        return {"letters": len(model.back_end)}


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_check, "_has_gpu", lambda: True)
    monkeypatch.setenv("LONGFORMER_JAX_CACHE", str(tmp_path / "cache"))
    return lambda **answers: stand_in(monkeypatch, tmp_path, **answers)


def train(workdir, **changes):
    lf.train(regression_config(task=Attending, max_steps=1) | changes, workdir)
    return json.loads((workdir / "attention.json").read_text())


def test_only_the_steps_own_calls_are_tried_and_only_once_on_a_machine(card, tmp_path, monkeypatch):
    started = card()
    record = train(tmp_path / "first", max_steps=7)
    assert started() == [["attend-mosaic-bfloat16-64-dropout", "attend-mosaic-bfloat16-64-forward-padding"]]
    assert (record["implementation"], record["trials"]["mosaic"]["status"]) == (None, "passed")

    started = card()
    train(tmp_path / "second")
    assert started() == []
    train(tmp_path / "third", features=("dropout", "globals", "padding"))
    assert [len(kinds) for kinds in started()] == [2]

    started = card()
    monkeypatch.setattr(kernel_check, "_DRIVER", tmp_path / "driver")
    (tmp_path / "driver").write_text("NVRM version: 999")
    train(tmp_path / "fourth")
    assert len(started()) == 1


def test_a_dilated_call_covers_its_plain_twin():
    plain, dilated = (CallKind("mosaic", "bfloat16", 64, x) for x in (("relative",), ("dilation", "relative")))
    assert {x.features for x in kernel_check._worth_trying({plain, dilated})} == {
        ("dilation", "relative"),
        ("dilation", "forward", "padding", "relative"),
    }


@needs("slow", but="chunked")
@pytest.mark.parametrize(("triton", "used"), [({}, "triton"), ({"triton": "raise"}, "chunked")])
def test_a_run_falls_back_and_says_so_and_no_step_runs_on_a_failed_kernel(triton, used, card, tmp_path, capsys):
    started = card(mosaic=WRONG, **triton)
    record = train(tmp_path / "run", max_steps=7)
    assert record["implementation"] == used
    assert {line.get("loss") or line["eval/letters"] for line in results(tmp_path / "run")} == {len(used)}
    said = capsys.readouterr().err
    assert "mosaic attention back end failed its check (wrong: the output is off by 0.5)" in said
    assert f"uses the slower {used} back end" in said
    assert len(started()) == 2

    started = card()
    assert train(tmp_path / "run", max_steps=8)["implementation"] is None  # a failure is not remembered
    assert len(started()) == 1


@pytest.mark.parametrize("answer", ["raise", PASSED])
def test_an_error_in_compiling_is_the_kernels_if_its_check_fails_too(answer, card, tmp_path, monkeypatch):
    def compile_unless_mosaic(program, traced, original=StageProgram.compile):
        if program.implementation is None:
            raise RuntimeError("ptxas is too old")
        return original(program, traced)

    card(mosaic=answer)
    monkeypatch.setattr(StageProgram, "compile", compile_unless_mosaic)
    with pytest.raises(RuntimeError, match="too old") if answer == PASSED else contextlib.nullcontext():
        assert train(tmp_path / "run")["implementation"] == "triton"


def test_a_step_is_checked_although_the_child_of_an_abandoned_one_is_still_there(card):
    def traced(*features):
        return jax.jit(jax.named_call(jax.numpy.sin, name=CallKind("mosaic", "bfloat16", 64, features).name)).trace(1.0)

    started, check = card(), kernel_check.KernelCheck()
    check.begin(traced())
    check.begin(traced("uneven"))
    assert check.failures(print) == {}
    assert ["attend-mosaic-bfloat16-64-uneven" in names for names in started()] == [False, True]


def test_an_evaluation_that_a_resumed_run_owes_waits_for_the_check(card, tmp_path):
    card(mosaic=WRONG)
    train(tmp_path / "run")
    log = tmp_path / "run" / "metrics.jsonl"
    log.write_text(log.read_text().splitlines()[0] + "\n")
    train(tmp_path / "run")
    assert results(tmp_path / "run")[-1]["eval/letters"] == len("triton")


@pytest.mark.parametrize(
    ("changes", "cure"),
    [({"implementation": "triton"}, "Leave implementation unset"), ({"insists_on": "triton"}, "on to every")],
)
def test_a_failed_kernel_that_cannot_be_avoided_stops_the_run(changes, cure, card, tmp_path):
    card(triton="kill")
    with pytest.raises(ValueError, match=f"triton attention back end failed its check.*{cure}"):
        train(tmp_path / "run", **changes)
    assert not results(tmp_path / "run")


@needs("slow")
@pytest.mark.parametrize("answer", ["no device", "no memory"])
def test_where_a_second_process_cannot_use_the_card_the_check_runs_in_this_one(answer, card, tmp_path, monkeypatch):
    card(mosaic=answer)
    monkeypatch.setattr(kernel_check.trial, "try_calls", lambda kinds: WRONG)
    record = train(tmp_path / "run")
    assert (record["implementation"], record["trials"]["mosaic"]["status"]) == ("triton", "wrong")


def test_the_chunked_path_is_not_tried(card, tmp_path):
    started = card()
    assert train(tmp_path / "run", implementation="chunked")["trials"] == {}
    assert started() == []
