"""What a researcher can change without editing the package."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import longformer_jax as lf
from longformer_jax.cli import main
from tests.needs import needs
from tests.training.runs import Regression, read_metrics, regression_config, results

STAGES = {"steps": 6, "length": 4, "batch_size": 8, "learning_rate": 0.1}


class Small(Regression):
    """One shape of batch, and a score that is best at the second evaluation."""

    def batch(self, stage, step):
        return super().batch(stage, 2 * step)

    def loss(self, model, batch, dropout_key):
        losses, counts = super().loss(model, batch, dropout_key)
        return losses, counts, {"twice": 2 * losses, "share": (counts, jnp.full(len(counts), 4))}


class Contrastive(Regression):
    def batch(self, stage, step):
        return {"x": np.random.default_rng(step).normal(size=(stage.batch_size, 3)).astype(np.float32)}

    def loss(self, model, batch, dropout_key):
        vectors = model.layers[0](batch["x"])
        losses = optax.softmax_cross_entropy_with_integer_labels(vectors @ vectors.T, jnp.arange(len(vectors)))
        return losses, jnp.ones(len(vectors))


class Declared(Contrastive):
    needs_whole_batch = True


class MeanInEveryRow(Contrastive):
    """Coupled in form, but the same loss on any micro-batches."""

    def loss(self, model, batch, dropout_key):
        rows = len(batch["x"])
        return jnp.full(rows, (model(batch["x"]) ** 2).mean()), jnp.ones(rows)


class Plateau(Small):
    def deciding_metric(self):
        return "score", True

    def evaluate(self, model, final):
        self.calls = getattr(self, "calls", 0) + 1
        return {"score": min(self.calls, 2)}


def config(task=Small, **changes):
    return regression_config(task=task, stages=STAGES, mesh={"data": 2}, eval_every=3, optimizer={}) | changes


@needs("slow")
@pytest.mark.parametrize(
    "transform", [optax.scale_by_lion(), optax.sgd(1.0, momentum=0.9)], ids=["lion", "with a rate"]
)
def test_any_optimizer_takes_optaxs_own_steps_and_resumes(transform, tmp_path):
    own = config(optimizer={"transform": transform, "weight_decay": 0})
    start = lf.train(own | {"stages": STAGES | {"learning_rate": 0}, "max_steps": 1}, tmp_path / "start")
    lf.train(own | {"max_steps": 3}, tmp_path / "run")
    trained = lf.train(own, tmp_path / "run")

    task, expected = Small(lf.load_config("quickstart")), nnx.state(start)
    theirs = optax.lion(0.1, weight_decay=0) if "lion" in transform.init.__qualname__ else optax.sgd(0.1, momentum=0.9)
    state = theirs.init(expected)

    @jax.jit
    def step(params, state, batch):
        def loss(params):
            losses, counts, _ = task.loss(nnx.merge(nnx.graphdef(start), params), batch, None)
            return losses.sum() / counts.sum()

        gradients = jax.grad(loss)(params)
        gradients["layers"][1]["kernel"] = jax.tree.map(jnp.zeros_like, gradients["layers"][1]["kernel"])  # frozen
        updates, state = theirs.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    for number in range(6):
        expected, state = step(expected, state, task.batch(type("Stage", (), STAGES), number))
    for ours, want in zip(jax.tree.leaves(trained), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, want, atol=1e-4)
    with pytest.raises(ValueError, match=r"optimizer\.transform has changed"):
        lf.train(own | {"optimizer": {"transform": optax.sgd(1.0, momentum=0.5), "weight_decay": 0}}, tmp_path / "run")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run, lines = tmp_path_factory.mktemp("experiments") / "$cosine$", []
    stages = STAGES | {"schedule": "cosine", "warmup_steps": 2}
    lf.train(config(stages=stages, micro_batch_size=1, profile_steps=(2, 3)), run, callbacks=[lines.append])
    return run, lines


def test_a_cosine_schedule(run):
    expected = [0.05, 0.1, *(0.05 * (1 + np.cos(np.pi * np.arange(4) / 4)))]
    assert [line["learning_rate"] for line in run[1]] == pytest.approx(expected)


def test_callbacks_get_each_line_once_with_the_losss_own_figures(run):
    assert run[1] == read_metrics(run[0])
    assert [line["step"] for line in run[1] if "eval/dev" in line or "eval/test" in line] == [3, 6]
    first = Small(lf.load_config("quickstart")).batch(type("Stage", (), STAGES), 0)
    assert (run[1][0]["twice"], run[1][0]["share"]) == pytest.approx((2 * run[1][0]["loss"], first["scored"].mean()))


def test_a_profile_has_the_chosen_steps(run):
    (file,) = run[0].glob("tensorboard/plugins/profile/*/*.xplane.pb")
    events = (
        x for plane in jax.profiler.ProfileData.from_file(str(file)).planes for line in plane.lines for x in line.events
    )
    assert sorted(dict(event.stats)["step_num"] for event in events if event.name == "train") == [2, 3]


def test_compare_shows_what_differs_and_the_last_scores(run, tmp_path, capsys):
    lf.train(config(max_steps=3), tmp_path / "plain")
    assert main(["compare", str(run[0]), str(tmp_path / "plain"), f"--output={tmp_path / 'a.svg'}"]) == 0
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    table = {row[0]: row[1:] for row in rows}
    assert header == ["$cosine$", "plain"]
    assert (table["stages.schedule"], table["step"], "seed" in table) == (
        ['"cosine"', '"polynomial"'],
        ["6", "3"],
        False,
    )
    assert table["eval/test"] == [f"{run[1][-1]['eval/test']:.5g}", "-"]
    assert "<!-- $cosine$ -->" in (tmp_path / "a.svg").read_text()
    assert main(["compare", str(tmp_path)]) == 2


def test_early_stopping_counts_from_the_last_improvement_and_holds_on_resuming(tmp_path):
    for _ in range(2):
        lf.train(config(Plateau, eval_every=1, patience=2), tmp_path)
        assert [line["eval/score"] for line in read_metrics(tmp_path)] == [1, 2, 2, 2]
    with pytest.raises(ValueError, match="patience needs a score"):
        lf.train(config(patience=2), tmp_path / "other")


def test_a_loss_that_couples_rows_gets_its_whole_batch_or_is_caught(tmp_path):
    long_rows = {"stages": STAGES | {"steps": 1}, "micro_batch_size": 1}
    with pytest.raises(ValueError, match=r"depends on the other rows.*needs_whole_batch"):
        lf.train(config(Contrastive, **long_rows), tmp_path / "caught")
    assert not (tmp_path / "caught").exists()
    with pytest.raises(ValueError, match="needs its whole batch of 8 rows"):
        lf.train(config(Declared, **long_rows), tmp_path / "split")
    lf.train(config(MeanInEveryRow, **long_rows), tmp_path / "harmless")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longformer_jax.training.micro_batch._SMALL_TOKENS", 1)
        model = lf.train(config(Declared, stages=STAGES | {"steps": 1, "learning_rate": 0}), tmp_path / "whole")
    task = Declared(None)
    losses, _ = task.loss(model, task.batch(type("Stage", (), STAGES), 0), None)
    assert results(tmp_path / "whole")[0]["loss"] == pytest.approx(losses.mean().item(), rel=1e-4)
