"""No kernel runs unchecked, whatever the entry point."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import longformer_jax as lf
from longformer_jax.attention import backends
from longformer_jax.attention.selfcheck import children, gate, trial
from tests.needs import needs
from tests.selfcheck import faulty
from tests.selfcheck.children import PASSED, WRONG, stand_in
from tests.tasks.samples import COLOURS, command, task_config, write_lines, write_model
from tests.training.runs import results

X = np.random.default_rng(0).standard_normal((1, 16, 2, 8), np.float32)


def attend(**options):
    return jax.jit(lambda x: lf.banded_attention(x, x, x, window=4, **options))(X)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Gives a function that forgets what a new process would not know. The faulty kernel is then the best back end."""
    monkeypatch.setenv("LONGFORMER_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(children, "_COMMAND", (sys.executable, "-m", faulty.__name__))
    others = list(backends.BACKENDS)

    def start(fault):
        monkeypatch.setenv("FAULT", fault)
        unlike_any_in_a_cache = dataclasses.replace(faulty.BACKEND, refusal=lambda _: None)
        monkeypatch.setattr(backends, "BACKENDS", [unlike_any_in_a_cache, *others])
        for name, empty in (("_passed", set()), ("_failures", {}), ("_agreed", set())):
            monkeypatch.setattr(gate, name, empty)
        gate._machine.cache_clear()

    return start


@pytest.mark.parametrize(
    ("fault", "said"), [("wrong", "wrong: the"), ("crash", "crashed: signal 9"), ("hang", "timed out")]
)
def test_a_faulty_kernel_never_runs_here_and_the_op_says_why(fault, said, start, caplog, monkeypatch):
    start(fault)
    monkeypatch.setattr(children, "TIMEOUT_SECONDS", 3 if fault == "hang" else 60)
    np.testing.assert_array_equal(attend(), attend(implementation="chunked"))
    assert f"The faulty attention back end failed its check ({said}" in caplog.text
    assert "Attention uses the slower chunked back end" in caplog.text
    with pytest.raises(ValueError, match=f"failed its check \\({said}.*Leave implementation unset"):
        attend(implementation="faulty")


def test_a_sound_kernel_passes_its_real_trial_and_is_used(start, monkeypatch):
    start("none")
    right = attend()
    start("wrong")  # the pass is remembered, so now it shows which back end runs
    np.testing.assert_allclose(attend(), 2 * right, rtol=1e-6)


@needs("gate")
def test_the_trial_runs_the_users_own_function_and_a_failure_bars_that_alone(start, caplog):
    def wavy(score, batch, head, query, key):
        return jnp.sin(score) * jnp.array([3.0, 2.0])[head] + (key - query) % 2

    start("no sine")
    np.testing.assert_array_equal(attend(score_mod=wavy), attend(score_mod=wavy, implementation="chunked"))
    assert "The faulty attention back end failed its check (wrong" in caplog.text
    alibi = {"score_mod": lf.scores.alibi(2)}
    np.testing.assert_array_equal(attend(**alibi, implementation="faulty"), attend(**alibi, implementation="chunked"))


def test_a_pass_holds_for_one_kind_of_call_on_one_machine_and_a_failure_for_one_process(start, monkeypatch, tmp_path):
    def tried(answer=PASSED, **options):
        start("none")
        started = stand_in(monkeypatch, tmp_path, faulty=answer)
        for _ in range(2):
            attend(**options)
        return started()

    plain = [["faulty-float32-8-short-uneven"]]
    assert (tried(WRONG), tried(), tried()) == (plain, plain, [])
    assert tried(global_indices=[[0]]) == [["faulty-float32-8-globals-short-uneven"]]
    assert tried(causal=True, implementation="chunked") == []
    monkeypatch.setattr(gate, "_DRIVER", tmp_path / "driver")
    (tmp_path / "driver").write_text("NVRM version: 999")
    assert tried() == plain


def test_compiling_for_an_absent_card_checks_nothing(start, monkeypatch, tmp_path):
    start("wrong")
    started = stand_in(monkeypatch, tmp_path, faulty=WRONG)
    card = AbstractDevice(**dict.fromkeys(AbstractDevice.__annotations__) | {"device_kind": "NVIDIA L4"})
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("data",), abstract_device=card)):
        jax.eval_shape(lambda x: lf.banded_attention(x, x, x, window=4, implementation="faulty"), X)
    assert started() == []


@pytest.mark.parametrize("entry", ["model", "command", "pipeline", pytest.param("train", marks=needs("gate"))])
def test_every_entry_point_falls_back(entry, start, monkeypatch, tmp_path, capsys):
    folder = write_model(tmp_path / "model", lf.LongformerForSequenceClassification)
    data = write_lines(tmp_path / "a.jsonl", [{"text": f"the {x} of", "label": x} for x in COLOURS * 2])

    def run(name):
        if entry == "model":
            return jax.jit(lambda model: model([[2, 7, 8, 3]]).logits)(lf.load_model(folder, implementation=name))
        if entry == "pipeline":
            return lf.Pipeline(folder, implementation=name).embed(["the red of"])
        if entry == "command":
            return command(capsys, "predict", folder, data, *["--implementation", name] * bool(name))
        lf.train(task_config("classification", folder, data, implementation=name, max_steps=1), tmp_path / str(name))
        return results(tmp_path / str(name))

    start("wrong")
    started = stand_in(monkeypatch, tmp_path, faulty=WRONG)
    np.testing.assert_equal(jax.device_get(run(None)), jax.device_get(run("chunked")))
    assert len(started()) == 1


@pytest.mark.parametrize(("answer", "fault"), [("no device", "wrong"), ("no memory", "none")])
def test_where_a_second_process_cannot_use_the_card_the_trial_runs_in_this_one(
    answer, fault, start, monkeypatch, tmp_path, caplog
):
    start(fault)
    stand_in(monkeypatch, tmp_path, faulty=answer)
    monkeypatch.setattr(trial.Call, "of", lambda kind, _: trial.Call(kind, 1, 9, 1, 4))
    np.testing.assert_array_equal(attend(), attend(implementation="chunked"))
    assert ("failed its check (wrong" in caplog.text) == (fault == "wrong")


def test_a_failure_in_another_process_bars_the_kernel_here_too(start, monkeypatch, tmp_path):
    start("wrong")
    stand_in(monkeypatch, tmp_path, faulty=PASSED)
    right, answers = attend() / 2, iter([[["faulty", "cpu", "wrong: elsewhere"]], []])
    monkeypatch.setattr(gate.processes, "count", lambda: 2)
    monkeypatch.setattr(gate.processes, "all_gather", lambda own: [own, next(answers)])
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # later tests would compile much again
    assert [gate.share_failures(), gate.share_failures()] == [True, False]
    np.testing.assert_allclose(attend(), right, rtol=1e-6)
