"""The loop on a user's own task: its arithmetic, and what it does when a run stops."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
from tensorboardX.proto.event_pb2 import Event

import longformer_jax as lf
from longformer_jax.models.state import named_arrays, with_arrays
from longformer_jax.training.config import resolve
from longformer_jax.training.stages import learning_rate_schedule, split_stages
from longformer_jax.training.step import StageProgram
from tests.training.runs import Regression, one_device, read_metrics, regression_config, results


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
    log, checkpoints = workdir / "metrics.jsonl", workdir / "checkpoints"
    if damage == "lines after the checkpoint":
        shutil.rmtree(checkpoints / "9")
        log.write_bytes(log.read_bytes()[:-30])
    elif damage == "no evaluation yet":
        lines = [{key: value for key, value in line.items() if key != "eval/test"} for line in read_metrics(workdir)]
        log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    elif damage == "half a save":
        shutil.rmtree(checkpoints / "9" / "params")
        (checkpoints / "9").rename(checkpoints / "9.orbax-checkpoint-tmp")
    else:
        shutil.rmtree(checkpoints / "9")
        shutil.rmtree(checkpoints / "5" / "params")
        (checkpoints / "5" / "_CHECKPOINT_METADATA").unlink()
    lf.train(regression_config(), workdir)
    assert results(workdir) == results(unbroken)
    assert saved_steps(workdir)[-1] == 9
    assert (workdir / "model" / "weights.npz").exists()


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
