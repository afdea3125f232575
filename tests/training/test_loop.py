"""The loop on a user's own task: its arithmetic, and what it does when a run stops."""

import json
import shutil
import signal
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from orbax.checkpoint import v1 as ocp
from tensorboardX.proto.event_pb2 import Event

import longformer_jax as lf
from longformer_jax.models.pretrained import named_arrays, with_arrays
from longformer_jax.tasks.char_lm import CharLMTask
from longformer_jax.training.config import resolve, split_stages
from longformer_jax.training.optimizer import learning_rate_schedule
from longformer_jax.training.step import StageProgram
from tests.meshes import mesh_of
from tests.needs import slow
from tests.training.runs import Regression, char_lm_config, one_device, read_metrics, regression_config, results


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    lf.train(regression_config(), workdir)
    return workdir


def saved_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir() if path.name.isdigit())


@pytest.mark.usefixtures("full_precision")
def test_stages_are_one_optax_adamw_run_on_whole_batches(tmp_path):
    trained = lf.train(regression_config(micro_batch_size=1), tmp_path)

    task = Regression(resolve(regression_config()))
    stages = split_stages(task.config)
    model = StageProgram(task, stages[0], one_device()).new_model()
    params = named_arrays(model)
    frozen = {"layers.1.kernel": params.pop("layers.1.kernel")}
    rates = [0.03, 0.06, 0.09, 0.09, 0.09] + [0.04 * (1 - step / 4) ** 2 for step in range(4)]
    decayed = {name: name.endswith("kernel") for name in params}
    adamw = optax.adamw(lambda step: rates[step], b1=0.8, b2=0.9, weight_decay=0.5, mask=decayed)
    optimizer = optax.chain(optax.clip_by_global_norm(3.0), adamw)
    state, losses = optimizer.init(params), []

    @jax.jit
    @jax.value_and_grad
    def mean_loss(params, batch):
        sums, counts = task.loss(with_arrays(model, params | frozen), batch, None)
        return sums.sum() / counts.sum()

    for step in range(9):
        loss, gradients = mean_loss(params, task.batch(stages[step >= 5], step))
        updates, state = optimizer.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        losses.append(float(loss))

    lines = read_metrics(tmp_path)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)
    assert [line["learning_rate"] for line in lines] == pytest.approx(rates, rel=1e-5)
    assert min(line["gradient_norm"] for line in lines) < 3.0 < max(line["gradient_norm"] for line in lines)
    for name, array in named_arrays(trained).items():
        np.testing.assert_allclose(array, (params | frozen)[name], atol=1e-5, err_msg=name)


def test_the_work_directory(unbroken):
    lines = read_metrics(unbroken)
    assert [line["step"] for line in lines] == list(range(1, 10))
    assert [(line["step"], key) for line in lines for key in line if "eval" in key] == [
        (5, "eval/dev"),
        (9, "eval/test"),
    ]
    assert saved_steps(unbroken) == [5, 6, 9]
    stored = json.loads((unbroken / "config.json").read_text())
    assert (stored["format_version"], stored["task"], stored["optimizer"]["eps"]) == (1, "Regression", 1e-8)


def test_tensorboard_has_the_same_figures(unbroken):
    (events,) = (unbroken / "tensorboard").iterdir()
    records, found = events.read_bytes(), {}
    while records:  # a length and its checksum, the event, and its checksum
        size = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        found |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    expected = {
        (line["step"], key): value for line in read_metrics(unbroken) for key, value in line.items() if key != "step"
    }
    assert found == pytest.approx(expected, rel=1e-6)


def test_a_warm_up_of_one_step_leaves_the_last_step_a_learning_rate():
    stages = {"steps": 5, "length": 1, "batch_size": 1, "learning_rate": 1, "final_learning_rate": 0, "warmup_steps": 1}
    (stage,) = split_stages(resolve(regression_config(stages=stages)))
    schedule = learning_rate_schedule(stage, decay_power=0.5)
    assert [float(schedule(step)) ** 2 for step in range(5)] == pytest.approx([1, 1, 0.75, 0.5, 0.25])


def test_stopping_in_a_stage_or_at_its_end_changes_nothing(unbroken, tmp_path):
    for max_steps in (2, 5, None, 1):
        lf.train(regression_config(max_steps=max_steps), tmp_path)
    resumed = results(tmp_path)
    del resumed[1]["eval/dev"]  # a stop is evaluated
    assert resumed == results(unbroken)


@pytest.mark.parametrize(
    "damage", ["lines after the checkpoint", "no evaluation yet", "half a save", "half a deletion"]
)
def test_resumes_from_what_a_kill_can_leave(damage, unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(workdir / "model")
    log, saved = workdir / "metrics.jsonl", workdir / "checkpoints"
    if damage == "lines after the checkpoint":
        shutil.rmtree(saved / "9")
        log.write_bytes(log.read_bytes()[:-30])
    elif damage == "no evaluation yet":
        lines = [{key: value for key, value in line.items() if key != "eval/test"} for line in read_metrics(workdir)]
        log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    elif damage == "half a save":
        shutil.rmtree(saved / "9" / "params")
        (saved / "9").rename(saved / "9.orbax-checkpoint-tmp")
    else:
        shutil.rmtree(saved / "9")
        shutil.rmtree(saved / "5" / "params")
        (saved / "5" / "_CHECKPOINT_METADATA").unlink()
    lf.train(regression_config(), workdir)
    assert results(workdir) == results(unbroken)
    assert saved_steps(workdir)[-1] == 9
    assert (workdir / "model" / "weights.npz").exists()


def flip_bytes(checkpoint):
    for file in checkpoint.glob("params/**/d/*"):
        contents = bytearray(file.read_bytes())
        contents[len(contents) // 2] ^= 1
        file.write_bytes(contents)


@pytest.mark.parametrize(
    "damage",
    [
        flip_bytes,
        lambda checkpoint: shutil.rmtree(checkpoint / "optimizer"),
        lambda checkpoint: (checkpoint / "_CHECKPOINT_METADATA").unlink(),
        lambda checkpoint: [path.write_bytes(b"") for path in checkpoint.rglob("*") if path.is_file()],
    ],
    ids=["changed bytes", "no optimizer", "no metadata", "empty files"],
)
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(damage, unbroken, tmp_path, caplog, capsys):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    damage(workdir / "checkpoints" / "9")
    lf.train(regression_config(), workdir)
    assert "checkpoints/9 is damaged" in caplog.text
    assert "Resuming at step 6" in capsys.readouterr().err
    assert results(workdir) == results(unbroken)
    assert len(list(workdir.glob("damaged/checkpoints-*/9"))) == 1


def test_a_checksum_notices_what_orbax_does_not(unbroken, tmp_path, caplog, monkeypatch):
    load = ocp.load_checkpointables

    def misread(path, wanted):
        items = load(path, wanted)
        items["optimizer"]["nu"]["layers.0.bias"] *= 1 + (path.name == "9") * 1e-6
        return items

    monkeypatch.setattr(ocp, "load_checkpointables", misread)
    lf.train(regression_config(max_steps=6), shutil.copytree(unbroken, tmp_path / "run"))
    assert "checkpoints/9 is damaged (its checksum differs)" in caplog.text


@pytest.mark.parametrize(
    ("error", "message"),
    [(ValueError("DATA_LOSS"), "No checkpoint in .* can be read"), (OSError(24, "Too many open files"), "read now")],
)
def test_nothing_is_moved_unless_an_earlier_checkpoint_takes_over(error, message, unbroken, monkeypatch):
    monkeypatch.setattr(ocp, "load_checkpointables", mock.Mock(side_effect=error))
    with pytest.raises(ValueError, match=message):
        lf.train(regression_config(), unbroken)
    assert (saved_steps(unbroken), len(read_metrics(unbroken))) == ([5, 6, 9], 9)


@pytest.mark.parametrize("during", ["batch", slow("evaluate")])
def test_a_signal_saves_the_step_and_cuts_an_evaluation_short(during, unbroken, tmp_path, monkeypatch):
    own, calls, before = getattr(Regression, during), [], signal.getsignal(signal.SIGTERM)

    def signalling(task, *arguments, **options):
        if during == "evaluate" or arguments[1] == 3:
            signal.raise_signal(signal.SIGTERM)
        if during == "evaluate" or 0 < arguments[1] < 5:  # a stage's first batch is also asked for early
            calls.append(during)
        return own(task, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):  # noqa: PT012
        patch.setattr(Regression, during, signalling)
        lf.train(regression_config(), tmp_path)
    assert (saved_steps(tmp_path), len(calls)) == (([3, 4], 3) if during == "batch" else ([3, 5], 0))
    assert signal.getsignal(signal.SIGTERM) == before
    lf.train(regression_config(), tmp_path)
    assert results(tmp_path) == results(unbroken)


def test_weights_and_optimizer_are_born_in_shards():
    config = resolve(char_lm_config())
    program = StageProgram(CharLMTask(config), split_stages(config)[0], mesh_of(data=1, fsdp=4, sequence=1))
    drawn = named_arrays(program.draw_model())
    loaded = program.first_state(jax.device_get(drawn))
    for array in jax.tree.leaves((drawn, loaded)):
        assert array.addressable_data(0).size == array.size // (4 if array.ndim > 1 else 1)
    for name, array in named_arrays(program.new_model()).items():
        np.testing.assert_allclose(drawn[name], array, rtol=1e-6)


@pytest.mark.parametrize("step", [4, 5])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(step, tmp_path):
    with pytest.raises(FloatingPointError, match=f"loss is nan at step {step}. The checkpoint of step 3 is kept"):
        lf.train(regression_config(poisoned_step=step), tmp_path)
    assert saved_steps(tmp_path) == [3]
    assert read_metrics(tmp_path)[-1]["step"] == step - 1
    assert not (tmp_path / "model").exists()
    kept = lf.train(regression_config(poisoned_step=step, max_steps=3), tmp_path)
    assert all(np.isfinite(array).all() for array in named_arrays(kept).values())


def test_weights_that_blow_up_are_not_saved(tmp_path):
    config = regression_config(checkpoint_every=1)
    config["stages"]["learning_rate"] = 1e30
    with pytest.raises(FloatingPointError, match=r"parameter norm is inf at step 1\. No checkpoint"):
        lf.train(config, tmp_path)
    assert saved_steps(tmp_path) == []


def test_an_incompatible_config_is_named_and_changes_nothing(unbroken):
    def contents():
        return {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()}

    before, config = contents(), regression_config(log_every=5)
    config["optimizer"]["b2"] = 0.95
    with pytest.raises(ValueError, match=r": optimizer\.b2 was 0\.9 and is now 0\.95\. Undo"):
        lf.train(config, unbroken)
    assert contents() == before


@pytest.mark.parametrize(("name", "contents"), [("config.json", '{"model_type": "bert"}'), ("metrics.jsonl", "{}")])
def test_someone_elses_folder_is_refused(name, contents, tmp_path):
    (tmp_path / name).write_text(contents)
    with pytest.raises(ValueError, match=f"has a {name} but is not a run's folder"):
        lf.train(regression_config(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [contents]


def test_a_model_without_checkpoints_is_not_trained_over(unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(ValueError, match=r"a model but no checkpoint.*init_from"):
        lf.train(regression_config(), workdir)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 2, "data_fingerprint": ""}')
    with pytest.raises(ValueError, match="format version 2"):
        lf.train(regression_config(), tmp_path)
