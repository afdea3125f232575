"""Two real processes on the loopback address."""

import contextlib
import signal

import numpy as np
import pytest
from flax import nnx

import longformer_jax as lf
from longformer_jax.training.run.checkpoints import numbers as steps
from tests.needs import needs
from tests.tasks.samples import KEYS, triples
from tests.training.commands import PATIENCE, Training, peer_arguments, write_config
from tests.training.runs import BestCharLM, char_lm_config, results

pytestmark = pytest.mark.usefixtures("full_precision")


def long_config(**changes):
    config = char_lm_config(task=BestCharLM, checkpoint_every=4, eval_every=10_000, dtype="float32", **changes)
    config["model"]["position_embedding_type"] = "rotary"
    config["stages"] = {"steps": 10_000, "length": 16, "attention_window": 12, "batch_size": 6, "learning_rate": 1e-3}
    return config


@contextlib.contextmanager
def two_processes(config, workdir, *arguments):
    """With two devices each."""
    devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Training(config, workdir, *own, *arguments, **devices)) for own in peer_arguments(2)]


@needs("slow")
def test_a_run_passes_between_one_device_four_and_two_processes_of_which_one_dies(tmp_path):
    workdir, config = tmp_path / "run", write_config(tmp_path, long_config(), "import tests.training.runs")
    mesh = ("--config.mesh.fsdp=2", "--config.mesh.sequence=2")

    def saved():
        return max(steps(workdir / "checkpoints"), default=0)

    # The shards lie on both processes, and the halo takes three hops.
    with two_processes(config, workdir, "--config.mesh.sequence=4", "--config.max_steps=3") as (first, second):
        assert "on 4 x cpu (sequence 4)" in first.ends_with(0)
        assert "tep" not in second.ends_with(0)
    lf.train(long_config(max_steps=6, mesh={"data": 1}), workdir)

    with two_processes(config, workdir, *mesh) as (first, second):
        first.until(lambda: saved() >= 12)
        second.process.kill()
        assert first.process.wait(PATIENCE) != 0
        assert "Resuming at step 6" in first.output
    step = saved()
    with two_processes(config, workdir, *mesh) as (first, second):
        first.until(lambda: saved() > step)
        second.process.terminate()  # to one alone
        assert f"Resuming at step {step}" in first.ends_with(128 + signal.SIGTERM)
        second.ends_with(128 + signal.SIGTERM)
    assert results(workdir)[-1]["step"] == saved()

    lf.train(long_config(max_steps=saved() + 2, mesh={"fsdp": 4}), workdir)
    lf.train(long_config(max_steps=saved() + 2, mesh={"data": 1}), workdir)
    for stop in (3, saved()):
        lf.train(long_config(max_steps=stop, mesh={"data": 1}) | {"checkpoint_every": 10_000}, tmp_path / "alone")
    ours, alone = results(workdir), results(tmp_path / "alone")
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in alone], rel=1e-4)
    assert [ours[2], ours[-1]] == [pytest.approx(alone[2], rel=1e-4), pytest.approx(alone[-1], rel=1e-3)]
    assert len(list((workdir / "tensorboard").iterdir())) == 6  # one for each start


@needs("gate")
def test_retrieval_with_lora_on_two_processes_is_that_on_one_device(tmp_path):
    """Half of a query's negatives lie on the other process, and so do half of the frozen weights."""
    config = triples(tmp_path, count=14, **{"lora.rank": 2, "stages.epochs": 2, "dtype": "float32"})
    file, mesh = write_config(tmp_path, config.to_dict()), ("--config.mesh.data=2", "--config.mesh.fsdp=2")
    for stop in (["--config.max_steps=2"], []):
        with two_processes(file, tmp_path / "run", *mesh, *stop) as both:
            for training in both:
                training.ends_with(0)
    lf.train(config, tmp_path / "alone")
    ours, alone = results(tmp_path / "run"), results(tmp_path / "alone")
    assert [line["loss"] for line in ours] == pytest.approx([line["loss"] for line in alone], rel=1e-4)
    texts = [" ".join(KEYS)]
    wanted = lf.embed(tmp_path / "alone" / "model", texts)
    assert np.abs(lf.embed(tmp_path / "start", texts) - wanted).max() > 0.01
    for folder in ("model", "adapter"):
        np.testing.assert_allclose(lf.embed(tmp_path / "run" / folder, texts), wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--config.seed=1", "The processes differ in seed"),
        ("--config.init_from=other", "different weights"),
        ("--workdir=elsewhere", "not process 0's folder"),
    ],
)
@needs("slow")
def test_processes_that_differ_all_say_so(change, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = write_config(tmp_path, long_config(init_from="model"), "import tests.training.runs")
    for seed, name in enumerate(("model", "other")):
        lf.CharLM(lf.CharLMConfig(**long_config()["model"]), rngs=nnx.Rngs(seed)).save_pretrained(name)
    first, second = peer_arguments(2)
    with Training(config, "run", *first) as one, Training(config, "run", *second, change) as other:
        assert all(message in training.ends_with(2) for training in (one, other))
    assert not (tmp_path / "run").exists()
