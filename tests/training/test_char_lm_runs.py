import gzip
import json
import zlib

import jax
import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.data.readers.corpora import load_corpus
from longformer_jax.models.pretrained import named_arrays
from longformer_jax.tasks.char_lm import CharLMTask
from longformer_jax.training.config import resolve, split_stages
from tests.needs import DATA, needs
from tests.training.commands import train
from tests.training.runs import char_lm_config, read_metrics, results


def losses(workdir):
    return [line["loss"] for line in read_metrics(workdir)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    with jax.default_matmul_precision("highest"):
        lf.train(char_lm_config(dtype="float32"), workdir)
    return workdir


@needs("slow")
@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"micro_batch_size": 1, "mesh": {"data": 1}}, marks=needs("exhaustive")),
        {"micro_batch_size": 2, "remat": True, "mesh": {"fsdp": 2, "sequence": 2}},
    ],
)
def test_losses_do_not_depend_on_the_micro_batch_the_mesh_or_remat(changes, finished, tmp_path):
    lf.train(char_lm_config(dtype="float32", **changes), tmp_path)
    assert results(tmp_path)[-1] == pytest.approx(results(finished)[-1], rel=1e-4)
    assert losses(tmp_path) == pytest.approx(losses(finished), rel=1e-5)


@needs("slow")
def test_dropout_is_on_and_differs_between_steps_and_rows(tmp_path, monkeypatch):
    row = np.arange(17, dtype=np.int32)[None]
    monkeypatch.setattr(
        CharLMTask,
        "batch",
        lambda _, stage, step: {
            "input_ids": np.tile(row[:, :-1], (stage.batch_size, 1)),
            "labels": np.tile(row[:, 1:], (stage.batch_size, 1)),
        },
    )
    monkeypatch.setattr(CharLMTask, "evaluate", lambda *_, final: {})
    for rows in (1, 2):
        stages = {"steps": 3, "length": 16, "batch_size": rows, "learning_rate": 0.0}
        lf.train(char_lm_config(stages=stages), tmp_path / str(rows))
    assert np.diff(sorted(losses(tmp_path / "1") + losses(tmp_path / "2"))).min() > 1e-4


@needs("slow")
def test_the_final_model_has_the_last_stages_windows_and_a_test_score(finished):
    assert lf.CharLM.from_pretrained(finished / "model").config.attention_window == 8
    last = read_metrics(finished)[-1]
    assert last["eval/test_bytes"] == len(load_corpus("pydoc")) // 20
    assert 4 < last["eval/test_bpc"] < 7.5


@needs("slow")
def test_init_from_takes_a_runs_weights(finished, tmp_path):
    stages = {"steps": 2, "length": 16, "batch_size": 4, "learning_rate": 0.0, "attention_window": 3}
    model = lf.train(char_lm_config(init_from=finished, stages=stages, max_steps=1), tmp_path)
    for name, array in named_arrays(lf.CharLM.from_pretrained(finished / "model")).items():
        np.testing.assert_array_equal(named_arrays(model)[name], array)


@needs("slow")
def test_the_same_data_may_move_but_other_data_is_refused(finished, tmp_path):
    text = load_corpus("pydoc").tobytes()
    (tmp_path / "moved.gz").write_bytes(gzip.compress(text))
    config = char_lm_config(data={"path": tmp_path / "moved.gz"})
    before = results(finished)
    lf.train(config, finished)
    assert results(finished) == before
    (tmp_path / "moved.gz").write_bytes(gzip.compress(text.upper()))
    with pytest.raises(ValueError, match=r"the data has changed"):
        lf.train(config, finished)


def test_an_epoch_reads_the_training_split_once_and_nothing_else(tmp_path):
    (tmp_path / "text").write_bytes(bytes(range(200)))
    task = CharLMTask(resolve(char_lm_config(data={"path": tmp_path / "text"})))
    stage = split_stages(task.config)[0]
    batches = [task.batch(stage, step) for step in range(11)]
    inputs, labels = (np.concatenate([batch[name] for batch in batches]) for name in ("input_ids", "labels"))
    assert (labels == inputs + 1).all()
    assert labels.max() < 180
    assert [len(np.unique(epoch)) for epoch in inputs.reshape(6, -1)] == [11 * 16] * 6
    assert len({epoch.tobytes() for epoch in inputs.reshape(6, -1)}) == 6


def test_eval_path_leaves_the_whole_file_for_training(tmp_path):
    (tmp_path / "train").write_bytes(b"a" * 33)
    (tmp_path / "dev").write_bytes(b"b" * 5)
    task = CharLMTask(resolve(char_lm_config(data={"path": tmp_path / "train", "eval_path": tmp_path / "dev"})))
    assert {name: part.tobytes() for name, part in task.splits.items()} == {"train": b"a" * 33, "dev": b"b" * 5}


@needs("slow")
@needs("data")
def test_a_few_hundred_steps_on_real_enwik8_beat_a_code_for_single_bytes(tmp_path):
    path = DATA / "enwik8" / "enwik8.head.gz"
    arguments = (f"--config.data.path={path}", "--config.max_steps=200", "--config.eval.max_bytes=16384")
    train("enwik8:tiny", tmp_path, *arguments, XLA_FLAGS="")
    text = gzip.decompress(path.read_bytes())
    huffman = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    coded = huffman.compress(text[-2 * (len(text) // 20) :][:16384]) + huffman.flush()
    assert read_metrics(tmp_path)[-1]["eval/dev_bpc"] < 8 * len(coded) / 16384 - 0.75
    assert json.loads((tmp_path / "config.json").read_text())["data"]["path"] == str(path)
