"""What `predict` and `embed` do for any task, tried on a classifier."""

import signal
import tempfile

import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.tasks import runner
from longformer_jax.tasks.classification import Classifier
from tests.encoder.samples import call
from tests.needs import needs
from tests.tasks.samples import (
    LENGTH,
    TEXTS,
    command,
    word_tokenizer,
    write_csv,
    write_lines,
)

pytestmark = pytest.mark.usefixtures("full_precision")


@needs("slow")
def test_a_stream_keeps_its_order_and_ids_and_counts_its_long_documents(home, capsys, tmp_path, monkeypatch, caplog):
    together = lf.predict(home / "run" / "model", TEXTS)
    assert "documents read in several passes of 32 tokens: 1" in caplog.text
    monkeypatch.setattr(runner, "_CPU_TOKENS", 16)
    monkeypatch.setattr(runner, "_CALLS_PACKED_TOGETHER", 1)
    table = write_csv(tmp_path / "a.csv", [(f"00{9 - n}", text) for n, text in enumerate(TEXTS)], ("Key", "body"))
    apart = command(capsys, "predict", home / "run" / "model", table, "--id_column=key", "--text_column=body")
    assert [x["id"] for x in apart] == ["009", "008", "007", "006", "005"]
    for one, other in zip(apart, together, strict=True):
        assert one["probabilities"] == pytest.approx(other["probabilities"], abs=1e-5)


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_an_embedding_ignores_padding(home, capsys, pooling):
    lines = command(capsys, "embed", home / "start", home / "test.csv", "--max_examples=2", f"--pooling={pooling}")
    text = (home / "test.csv").read_text().splitlines()[2].partition(",")[0]
    alone = {"input_ids": np.array(word_tokenizer()([text])["input_ids"])}
    assert alone["input_ids"].size < LENGTH
    alone |= {"global_indices": np.array([[0]])} if pooling == "first" else {}
    hidden = call(lf.LongformerModel.from_pretrained(home / "start"), **alone).last_hidden_state[0]
    assert [line["id"] for line in lines] == [0, 1]
    np.testing.assert_allclose(lines[1]["embedding"], hidden[0] if pooling == "first" else hidden.mean(0), atol=1e-5)
    if pooling == "mean":
        np.testing.assert_allclose(lf.embed(home / "start", ["the", text])[1], hidden.mean(0), atol=1e-5)
        assert lf.embed(home / "start", []).shape == (0, 24)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=start"], "no task's head"),
        (["--data=body.csv"], "only ['body']. Set --text_column"),
        (["--data=broken.csv"], "Line 3 of broken.csv"),
        (["--output=test.csv", "--data=test.csv"], "is the data in"),
        (["--output=out.parquet"], "does not write .parquet"),
        (["--output=run/model/task.json"], "a part of the model"),
        (["--question_column=q"], "not for this model"),
        (["--id_column=key"], "no column 'key'"),
        (["--length=33"], "takes 32 tokens"),
    ],
)
def test_a_bad_predict_command_leaves_the_output_alone(home, capsys, monkeypatch, flags, message):
    monkeypatch.chdir(home)
    (home / "body.csv").write_text("body\nred\n")
    (home / "broken.csv").write_text("id,text\n1,red\n2,a,b\n")
    (home / "out.jsonl").write_text("earlier")
    assert main(["predict", "--model=run", "--data=test.csv", "--output=out.jsonl", *flags]) == 2
    assert message in capsys.readouterr().err
    assert (home / "out.jsonl").read_text() == "earlier"


def test_one_string_is_not_a_list_of_letters(home):
    with pytest.raises(ValueError, match="Give a list"):
        lf.predict(home / "run" / "model", "red")


def test_sigterm_cleans_up_as_ctrl_c_does(home, tmp_path, monkeypatch):
    def decide(*_):
        assert len(list(tmp_path.iterdir())) == 2  # the output's draft, and the run's model
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Classifier, "decide", decide)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(SystemExit, match="143"):
        main(["predict", f"--model={home / 'run'}", f"--data={home / 'test.csv'}", f"--output={tmp_path / 'a.jsonl'}"])
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_lack_of_memory_gets_a_short_message(home, capsys, monkeypatch):
    monkeypatch.setattr(Classifier, "pieces", lambda *_: np.empty(2**55))
    assert main(["predict", f"--model={home / 'run'}", f"--data={home / 'test.csv'}"]) == 2
    assert "ran out of memory (Unable to allocate" in capsys.readouterr().err


def test_a_row_without_an_id_does_not_get_anothers(home, capsys, tmp_path):
    rows = [{"text": "red"}, {"text": "blue", "id": 0}, {"text": "of", "id": float("nan")}]
    lines = command(capsys, "predict", home / "run", write_lines(tmp_path / "a.jsonl", rows))
    assert [line["id"] for line in lines] == [None, 0, None]
