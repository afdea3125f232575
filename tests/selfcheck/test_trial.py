"""The trial of a back end, its NumPy formula, and `doctor`."""

import functools
import time

import jax
import numpy as np
import pytest

from benchmarks.tools.cards import CARDS, compile_for
from longformer_jax.attention import op
from longformer_jax.attention.backends import chunked
from longformer_jax.attention.band import Band
from longformer_jax.attention.call import CallKind
from longformer_jax.attention.selfcheck import children, formula, trial
from longformer_jax.cli import main
from longformer_jax.devices.cards import Device
from tests.attention.cases import INTERPRET, Case, slow_mosaic
from tests.attention.compiling import kernels_in
from tests.needs import needs, slow
from tests.selfcheck.children import stand_in


@pytest.fixture
def short_calls(monkeypatch):
    def shortened(kind, sample=None, usual=trial.Call.of):
        return usual(kind, sample)._replace(batch=4, length=43, window=8)

    monkeypatch.setattr(trial.Call, "of", shortened)


@pytest.mark.parametrize(("causal", "global_rows"), [(False, True), (True, False)])
def test_the_formula_equals_the_float64_oracle(causal, global_rows):
    tokens = {"real": ((4, 80),), "segments": 2, "globals": ((5, 60),)}
    case = Case(90, (11, 6), batch=1, heads=1, dilation=2, causal=causal, bias="bhl", dropout=0.3, **tokens)
    (arrays, d_out), tokens = case.arrays(), case.token_arrays()
    head = formula.Head(
        *(x[0, :, 0] for x in (arrays["query"], arrays["key"], arrays["value"], d_out)),
        *(arrays["bias"][0, 0], None, None),
        np.where(tokens["attention_mask"][0], 1 + tokens["segment_ids"][0], -1),
        np.isin(np.arange(90), case.globals),
        np.asarray(case.seeds())[0, 0],
    )
    got = formula.attention(head, Band(11, 6, (2,), causal), 2, dropout_rate=0.3, global_rows=global_rows)
    for name, want in case.expected(global_rows=global_rows).items():
        np.testing.assert_allclose(got["output" if name == "out" else name], want.squeeze(), atol=2e-5, err_msg=name)


@pytest.mark.usefixtures("short_calls", "full_precision")
@pytest.mark.parametrize(
    "features",
    [
        ("causal", "dilation", "offset", "relative"),
        ("dropout", "global_keys", "offset", "padding"),
        ("globals", "padding", "poisoned"),
        slow(("causal", "globals", "grouped", "lse", "offset", "padding", "scores_chained")),
        ("dropout", "globals", "padding", "vmapped"),
    ],
)
def test_a_right_back_end_passes(features):
    errors = trial.relative_errors(trial.Call.of(CallKind("chunked", "float32", 8, features)))
    assert len(errors) == 4 + 2 * ("relative" in features) + ("lse" in features)
    assert max(errors.values()) < 1e-5


@pytest.mark.usefixtures("short_calls")
@pytest.mark.parametrize("fault", [1.05, float("nan")])
def test_a_trial_catches_one_wrong_gradient(fault, monkeypatch, request):
    def backward(*arguments):
        gradients, terms = chunked.backward(*arguments)
        return gradients._replace(key=gradients.key.at[1, 9:20].multiply(fault)), terms

    monkeypatch.setattr(chunked, "PASSES", chunked.PASSES._replace(backward=backward))
    op._run.clear_cache()
    request.addfinalizer(op._run.clear_cache)
    result = trial.try_calls([CallKind("chunked", "float32", 8)])
    assert (result["status"], result["detail"].split(" has ")[0]) == ("wrong", "the key's gradient")


def reads_past_a_row(gradients, operands):
    return gradients._replace(query=gradients.query + 0 * jax.numpy.roll(operands.value, 1, axis=0))


def spoils_a_middle_heads_table(gradients, _):
    return gradients._replace(bias=gradients.bias.at[:, 1].multiply(1.1))


@pytest.mark.usefixtures("short_calls")
@pytest.mark.parametrize(
    ("fault", "feature"), [(reads_past_a_row, "poisoned"), (spoils_a_middle_heads_table, "relative")]
)
def test_a_trial_catches_what_the_interpreter_may_not_show(fault, feature, monkeypatch, request):
    passes = chunked.PASSES._replace(backward=lambda *given: (fault(chunked.backward(*given)[0], given[1]), None))
    monkeypatch.setattr(chunked, "PASSES", passes)
    op._run.clear_cache()
    request.addfinalizer(op._run.clear_cache)
    assert trial.try_calls([CallKind("chunked", "float32", 8, (feature,))])["status"] == "wrong"


def test_a_short_trial_with_many_global_tokens_still_has_a_band():
    call = trial.Call.of(CallKind("chunked", "float32", 8, ("globals", "many_globals", "short")))
    indices = trial._inputs(call)[1]["global_indices"]
    assert indices.shape[1] > 64
    assert max(len(set(row) - {-1}) for row in indices) < call.length / 2


@pytest.mark.usefixtures("short_calls")
def test_the_time_limit_is_on_running_and_not_on_compiling(monkeypatch):
    events, compiled = [], trial._compiled
    monkeypatch.setattr(trial.faulthandler, "dump_traceback_later", lambda *_, **__: events.append("limit"))
    monkeypatch.setattr(trial.faulthandler, "cancel_dump_traceback_later", lambda: events.append("no limit"))

    def noting(*arguments):
        run = compiled(*arguments)
        events.append("compiled")
        return lambda: events.append("run") or run()

    monkeypatch.setattr(trial, "_compiled", noting)
    trial.try_calls([CallKind("chunked", "float32", 8)], 5)
    assert events == ["compiled", "limit", "run", "run", "run", "no limit"]


def test_a_slow_child_is_not_taken_for_a_wrong_one(monkeypatch, tmp_path):
    stand_in(monkeypatch, tmp_path)
    child = children.Child(["mosaic"], timeout=0.001)
    time.sleep(0.01)
    assert child.trial().status == "passed"


def test_doctor_outlives_a_hang_and_a_crash(monkeypatch, tmp_path, capsys):
    stand_in(monkeypatch, tmp_path, triton="hang", mosaic="raise")
    assert main(["doctor", "--timeout", "1"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    crash = "mosaic crashed exit status 1, RuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS"
    for expected in ("2 x NVIDIA H100", "triton timed out", crash, "passed is chunked"):
        assert expected in report


@needs("slow")
def test_doctor_and_a_real_child_on_this_machine(capsys, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    child = children.Child([CallKind("chunked", "float32", 8, ("padding",)).name])
    assert main(["doctor"]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert f"jax {jax.__version__}" in report
    assert "chunked passed" in report
    assert "splash unavailable the kernels need a TPU" in report
    assert child.trial().status == "passed"


@pytest.mark.parametrize(
    "features", [pytest.param(("dropout", "padding", "projected_rows", "uneven"), marks=slow_mosaic)]
)
def test_the_projected_rows_on_mosaic_pass(features, monkeypatch):
    for name in ("attend", "Settings"):
        monkeypatch.setattr(trial, name, functools.partial(getattr(trial, name), interpret=INTERPRET))
    monkeypatch.setattr(trial, "_REPEATS", 1)
    errors = trial.relative_errors(trial.Call(CallKind("mosaic", "float16", 64, features), 1, 581, 1, 8))
    assert max(errors.values()) < trial.TOLERANCE["float16"]


@needs("cross-compile")
@needs("slow")
@pytest.mark.parametrize(("card", "name"), [("h100", "mosaic"), ("a100", "triton")])
def test_doctors_calls_compile_for_a_card(card, name, monkeypatch):
    monkeypatch.setattr(trial, "target_device", lambda: Device(CARDS[card].name))
    for kind in trial.every_feature(name)[-3:]:  # the suite compiles the other features
        call = trial.Call.of(kind)
        assert "forward" in kernels_in(compile_for(card, trial._program(call), *trial._inputs(call)).as_text(), name)
