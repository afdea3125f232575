import json
import shutil

import numpy as np
import pytest
import transformers
from flax import nnx
from scipy import special

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.data.masking import Masker
from longformer_jax.tasks.mlm import MaskedLMTask
from longformer_jax.training.config import resolve
from tests.encoder.samples import SOURCE_LENGTH, TEXT, call, edit_tensors, weights, write_source
from tests.needs import needs
from tests.training.runs import results

pytestmark = pytest.mark.usefixtures("full_precision")

POSITIONS = "longformer.embeddings.position"
TRAINED_GLOBAL = "longformer.encoder.layer.0.attention.self.key_global.bias"


def mlm_config(home, variant="full", **changes):
    config = lf.load_config(f"mlm:{variant}")
    config.stages.update(steps=8, length=48, batch_size=4, learning_rate=0.02, warmup_steps=1)
    config.data.update(path=str(home / "train.txt"), eval_path=str(home / "dev.txt"), document_separator="\n\n")
    config.update(init_from=str(home / "long"), log_every=1, eval_every=4, checkpoint_every=4)
    config.optimizer.update(weight_decay=0.5, decay_power=0.5)
    config.update_from_flattened_dict(changes)
    return config


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A short model, a long one with one trained global projection, two texts, and a finished run."""
    home = tmp_path_factory.mktemp("mlm")
    (home / "train.txt").write_text(TEXT[1500:], encoding="utf-8")
    (home / "dev.txt").write_text(TEXT[:1500].replace("\n\n", "\n"), encoding="utf-8")
    lf.convert(write_source(home / "short"), home / "long", max_length=48, window=8)
    edit_tensors(home / "long", lambda arrays: arrays | {TRAINED_GLOBAL: arrays[TRAINED_GLOBAL] + 1})
    lf.train(mlm_config(home), home / "run")
    return home


def evaluate(capsys, model, data):
    assert main(["evaluate", "--model", str(model), "--data", str(data)]) == 0
    return json.loads(capsys.readouterr().out)


@needs("gate")
def test_training_lowers_the_score_and_evaluate_agrees_with_the_formula(home, capsys):
    model = lf.LongformerForMaskedLM.from_pretrained(home / "run" / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(home / "run" / "model")
    assert tokenizer.model_max_length == 48
    ids = np.array(tokenizer((home / "dev.txt").read_text(encoding="utf-8"), add_special_tokens=False)["input_ids"])
    batch = Masker(tokenizer, 0.15, True).evaluation_batch(ids, range(0, len(ids), 46), 48)
    logits = call(model, input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    rows, slots = np.nonzero(batch["labels"] >= 0)
    nats = -special.log_softmax(np.asarray(logits, float), axis=-1)[
        rows, batch["positions"][rows, slots], batch["labels"][rows, slots]
    ]

    scores = evaluate(capsys, home / "run", home / "dev.txt")
    assert (scores["tokens"], scores["masked_tokens"]) == (len(ids), len(nats))
    logged = results(home / "run")[-1]["eval/bits_per_masked_token"]
    assert [scores["bits_per_masked_token"], logged] == pytest.approx([nats.mean() / np.log(2)] * 2, rel=1e-5)
    assert logged < evaluate(capsys, home / "long", home / "dev.txt")["bits_per_masked_token"] - 0.5


def assert_global_projections_are_refreshed(home, model, has_global_tokens=False):
    before, after = weights(lf.LongformerForMaskedLM.from_pretrained(home / "long")), weights(model)
    for name in (name for name in after if "_global" in name):
        local = name.replace("_global", "")
        assert not np.array_equal(after[local], before[local]) or name.endswith("key_global.bias")
        if "layers.0.attention.key_" not in name:
            np.testing.assert_equal(after[name], after[local])
        elif name.endswith("kernel"):  # it is its own, so it learns only where a token is global
            assert not np.array_equal(after[name], after[local])
            assert np.array_equal(after[name], before[name]) != has_global_tokens


def test_only_the_global_projections_that_were_copies_are_refreshed(home):
    assert_global_projections_are_refreshed(home, lf.LongformerForMaskedLM.from_pretrained(home / "run" / "model"))


@needs("slow")
def test_with_global_tokens_their_own_projections_learn(home, tmp_path):
    model = lf.train(mlm_config(home, **{"model.global_tokens": "special"}), tmp_path)
    assert_global_projections_are_refreshed(home, model, has_global_tokens=True)


@needs("slow")
def test_a_run_resumes_without_its_first_model_and_an_unfinished_one_opens(home, tmp_path):
    config = mlm_config(home, init_from=str(shutil.copytree(home / "long", tmp_path / "start")), max_steps=4)
    lf.train(config, tmp_path / "run")
    for folder in (tmp_path / "start", tmp_path / "run" / "model"):
        shutil.rmtree(folder)
    assert main(f"convert --model {tmp_path}/run --output {tmp_path}/half --max_length 48".split()) == 0
    assert_global_projections_are_refreshed(home, lf.LongformerForMaskedLM.from_pretrained(tmp_path / "half"))

    config.max_steps = None
    model = lf.train(config, tmp_path / "run")
    assert results(tmp_path / "run") == results(home / "run")
    np.testing.assert_equal(weights(model), weights(lf.LongformerForMaskedLM.from_pretrained(home / "run" / "model")))
    config.data.path = __file__
    with pytest.raises(ValueError, match=r"Cannot resume .* data\.path was"):
        lf.train(config, tmp_path / "run")


@needs("slow")
def test_positions_only_changes_the_new_rows_alone_from_a_short_model(home, tmp_path):
    changes = {"model.attention_window": 8, "data.eval_path": None, "data.attend_across_documents": False}
    config = mlm_config(home, "positions_only", init_from=str(home / "short"), max_steps=2, **changes)
    after = weights(lf.train(config, tmp_path))
    before = weights(lf.LongformerForMaskedLM.from_pretrained(home / "long"))
    changed = (after.pop(POSITIONS) != before.pop(POSITIONS)).any(axis=1)
    assert changed.tolist() == [False] * (2 + SOURCE_LENGTH) + [True] * (48 - SOURCE_LENGTH)
    differing = [name for name in after if not np.array_equal(after[name], before[name])]
    assert differing == ["longformer.layers.0.attention.key_global.bias"]  # the fixture's own change
    assert 0 < results(tmp_path)[-1]["eval/masked_tokens"] < 0.01 * len(TEXT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.path": None}, "Pass --config.data.path"),
        ({"data.eval_path": "absent.txt"}, "absent.txt does not exist"),
        ({"data.path": __file__, "data.eval_path": __file__}, "in both data.path and data.eval_path"),
        ({"data.split": "test"}, "Only a hub dataset has splits"),
        ({"init_from": None}, "Pass --config.init_from"),
        ({"convert.max_length": 47}, "convert.max_length must be a whole number of at least 48"),
        ({"model.attention_window": 3}, "must be even"),
        ({"positions_only": True, "stages.length": SOURCE_LENGTH}, "nothing to train"),
        ({"data.mask_rate": 15}, "data.mask_rate must be"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(home, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        lf.train(mlm_config(home, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_training_on_short_sequences_keeps_the_sources_positions(home):
    task = MaskedLMTask(resolve(mlm_config(home, **{"stages.length": 8})))
    task.start(str(home / "short"))
    assert task.starting_model.config.max_length == SOURCE_LENGTH


def test_too_little_text_is_named(home, tmp_path):
    (tmp_path / "text").write_text("Too short.")
    with pytest.raises(ValueError, match="too few for one sequence of 48"):
        lf.train(mlm_config(home, **{"data.path": str(tmp_path / "text")}), tmp_path / "run")


def test_the_config_has_the_papers_recipe():
    config = lf.load_config("mlm")
    stages, optimizer = config.stages, config.optimizer
    assert (stages.steps, stages.batch_size * stages.length) == (65_000, 2**18)
    assert (stages.learning_rate, stages.warmup_steps, optimizer.decay_power) == (3e-5, 500, 3)
    assert (optimizer.b2, optimizer.eps, optimizer.weight_decay, optimizer.clip_norm) == (0.98, 1e-6, 0.01, None)


@needs("slow")
@pytest.mark.parametrize("is_first_release", [False, True])
def test_a_run_with_an_added_special_token_resumes_exactly(is_first_release, tmp_path):
    """The first release read such a token as text, and recorded neither that nor an eval_fingerprint."""
    model = lf.load_model(write_source(tmp_path / "short"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "short")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<doc-sep>"]})
    model.resize_token_embeddings(len(tokenizer), rngs=nnx.Rngs(0))
    model.save_pretrained(tmp_path / "long")
    tokenizer.save_pretrained(tmp_path / "long")
    for name, text in (("train", TEXT[1500:]), ("dev", TEXT[:1500])):
        (tmp_path / f"{name}.txt").write_text(text.replace(". ", " <doc-sep> "), encoding="utf-8")
    own = {"data.split_special_tokens": is_first_release or None}
    lf.train(mlm_config(tmp_path, **own), tmp_path / "whole")
    lf.train(mlm_config(tmp_path, max_steps=4, **own), tmp_path / "run")
    stored = json.loads((tmp_path / "run" / "config.json").read_text())
    del stored["data"]["split_special_tokens"]
    if is_first_release:
        del stored["eval_fingerprint"]
    (tmp_path / "run" / "config.json").write_text(json.dumps(stored))
    for _ in range(2):  # the first rewrites config.json
        lf.train(mlm_config(tmp_path), tmp_path / "run")
    assert results(tmp_path / "run") == results(tmp_path / "whole")
