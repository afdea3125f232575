"""What `--output` may replace, what it keeps, and ids that stay text."""

import csv
import json
import os
import stat
from urllib.parse import unquote

import pytest
from hypothesis import given, settings, strategies as st
from pyarrow import parquet

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.cli.output import _trec_id, write_records
from longformer_jax.files import replacing_folder
from tests.data.reading import write
from tests.tasks.samples import task_config, write_lines, write_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model/config.json", "rr/config.json", "base/config.json", "notes/a.txt", "far/b.txt", "q.txt"):
        write(tmp_path / name, {"model_type": "longformer"})
    for name in ("beir/queries.jsonl", "beir/corpus.jsonl", "beir/qrels/dev.tsv", "run/metrics.jsonl"):
        write(tmp_path / name, {"_id": 1, "text": "a"})
    write(tmp_path / "adapter/adapter_config.json", {"base_model_name_or_path": str(tmp_path / "base")})
    (tmp_path / "notes" / "linked").symlink_to(tmp_path / "far")
    (tmp_path / "alias.jsonl").symlink_to("beir/corpus.jsonl")
    (tmp_path / "dangling.jsonl").symlink_to("notes/new.jsonl")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "search --model model --corpus notes --queries beir --output beir/queries.jsonl",
        "search --model model --corpus notes --queries q.txt --output ./notes/../q.txt",
        "search --model model --corpus notes --query a --rerank rr --output rr/config.json",
        "search --model model --corpus beir --query a --output alias.jsonl",
        "predict --model model --data notes --output notes/new.jsonl",
        "predict --model model --data notes --output dangling.jsonl",
        "predict --model model --data notes --output far/b.txt",
        "predict --model adapter --data notes --output base/config.json",
        "embed --model model --data notes --output model/modules.json",
        "evaluate --model run --data notes --output run/metrics.jsonl",
        "evaluate --model model --data beir --output beir/qrels/scores.json",
        "convert --model run --output run/model --overwrite",
        "train --config mlm --config.data.path=notes --workdir notes/runs/a",
    ],
)
def test_no_output_replaces_or_joins_an_input(folder, command, capsys):
    before = contents(folder)
    assert main(command.split()) == 2
    assert "Write somewhere else." in capsys.readouterr().err
    assert contents(folder) == before


def test_a_work_directory_inside_the_data_is_refused_from_python_too(folder):
    with pytest.raises(ValueError, match="would become a part of it"):
        lf.train(task_config("classification", "model", "notes"), "notes/run")


def test_a_link_and_a_mode_are_kept_and_the_draft_is_private(tmp_path):
    (target := write(tmp_path / "far" / "kept.jsonl", "old")).chmod(0o640)
    (tmp_path / "link.jsonl").symlink_to(target)

    def records():
        assert [stat.S_IMODE(x.stat().st_mode) for x in target.parent.glob(".*")] == [0o600]
        yield {"id": 1}

    write_records(records(), tmp_path / "link.jsonl")
    assert (tmp_path / "link.jsonl").is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ('{"id": 1}\n', 0o640)
    target.parent.chmod(0o700)
    with replacing_folder(target.parent):
        pass
    assert stat.S_IMODE(target.parent.stat().st_mode) == 0o700


def test_saving_over_a_linked_file_leaves_the_other_model_alone(tmp_path):
    other = write(tmp_path / "other.safetensors", "another model")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.safetensors").symlink_to(other)
    write_model(tmp_path / "model")
    assert other.read_text() == "another model"


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from([*" %a\n\x1b\u2028é", "20", "25", "%C3%A9"]), max_size=4).map("".join)))
def test_trec_ids_are_one_field_and_distinct(ids):
    written = {_trec_id(id): id for id in ids}
    assert len(written) == len(set(ids))
    assert all(x.isprintable() and " " not in x and id in (x, unquote(x)) for x, id in written.items())


def test_a_trec_id_stays_as_the_qrels_have_it():
    assert [*map(_trec_id, ["a b", "a%20b", "Caf%C3%A9", "50%"])] == ["a%20b", "a%2520b", "Caf%C3%A9", "50%"]


def test_ids_and_file_names_stay_text(tmp_path, capsys):
    model, ids = write_model(tmp_path / "model"), ["a\n  2. 0.999  fake", "\x1b[31mred", "'quoted'", "plain"]
    corpus = write_lines(tmp_path / "a.jsonl", [{"id": id, "text": "red"} for id in ids])
    assert main(["search", "--model", str(model), "--corpus", str(corpus), "--query", "red", "--no-passages"]) == 0
    shown = [line[12:] for line in capsys.readouterr().out.splitlines()[1:]]
    assert sorted(shown) == sorted([*map(repr, ids[:3]), "plain"])

    for name in (b"caf\xe9.txt", b"caf\xe8.txt"):
        write(tmp_path / "notes" / os.fsdecode(name), "red")
    arguments = ["--model", str(model), "--output"]
    assert main(["embed", "--data", str(tmp_path / "notes"), *arguments, str(tmp_path / "out.parquet")]) == 0
    assert parquet.read_table(tmp_path / "out.parquet")["id"].to_pylist() == [r"caf\xe8.txt", r"caf\xe9.txt"]
    assert main(["search", "--corpus", str(tmp_path / "notes"), "--query", "a", *arguments, f"{tmp_path}/b.csv"]) == 0
    with (tmp_path / "b.csv").open(encoding="utf-8") as file:
        assert {row["id"] for row in csv.DictReader(file)} == {r"caf\xe8.txt", r"caf\xe9.txt"}


def test_an_error_does_not_pass_an_escape_code_to_the_terminal(tmp_path, capsys):
    write(tmp_path / "config.json", json.dumps({"model_type": "longformer"}))
    assert main(["embed", "--model", str(tmp_path), "--data", "/no/\x1b[2Jsuch.csv"]) == 2
    assert "\x1b" not in capsys.readouterr().err
