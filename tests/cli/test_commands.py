import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.cli.overrides import with_overrides
from longformer_jax.models.pretrained import named_arrays
from tests.models import formula
from tests.needs import ROOT, needs
from tests.surface import parsers
from tests.training.commands import train, write_config
from tests.training.runs import char_lm_config, results

TEXT = b"Sliding windows \xff\x00 and dilation. " * 5


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a config, a text, and a run that stopped in its first stage."""
    home = tmp_path_factory.mktemp("home")
    (home / "mine.py").write_text(f"def get_config(variant):\n    return {char_lm_config()!r}\n")
    (home / "text").write_bytes(TEXT)
    (home / "empty").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        assert main(["train", "--config", "mine.py:a", "--config.max_steps", "3"]) == 0
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch, full_precision):
    monkeypatch.chdir(home)


def test_evaluate_reads_a_model_folder_or_an_unfinished_run(capsys, tmp_path):
    model = lf.CharLM.from_pretrained("runs/mine-a/model")
    expected = formula.bits(model.config, named_arrays(model), b" ", TEXT[:100]).mean()
    unfinished = shutil.copytree("runs/mine-a", tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    for folder in ("runs/mine-a/model", str(unfinished)):
        assert main(["evaluate", "--model", folder, "--data", "text", "--max_examples", "100"]) == 0
        scores = json.loads(capsys.readouterr().out)
        assert (scores["bytes"], scores["length"], scores["stride"]) == (100, 32_256, 512)
        assert [scores["streaming_bpc"], scores["paper_bpc"]] == pytest.approx([expected] * 2, rel=1e-5)


def test_evaluate_writes_one_split_to_a_file(tmp_path):
    arguments = f"evaluate --model runs/mine-a --data text --split test --protocol streaming --output {tmp_path}/out"
    assert main(arguments.split()) == 0
    model = lf.CharLM.from_pretrained("runs/mine-a/model")
    expected = formula.bits(model.config, named_arrays(model), b" ", TEXT[-8:]).mean()
    assert json.loads((tmp_path / "out").read_text()) == {
        "split": "test",
        "bytes": 8,
        "streaming_bpc": pytest.approx(expected, rel=1e-5),
    }


def test_generate_writes_the_prompt_and_its_continuation(capsysbinary):
    assert main(["generate", "--model", "runs/mine-a", "--prompt", "né", "--length", "40", "--temperature", "0"]) == 0
    out = capsysbinary.readouterr().out
    model = lf.CharLM.from_pretrained("runs/mine-a/model")
    likeliest = formula.logits(model.config, named_arrays(model), list(b" " + out[:-1])).argmax(1)
    assert out == "né".encode() + likeliest[3:].astype(np.uint8).tobytes()
    assert len(out) == 43


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train", "--config"),
        ("train --config enwik9", "no config enwik9"),
        ("train --config enwik8:huge", "'small', 'large', 'tiny'"),
        ("train --config quickstart:tiny", "has no variants"),
        ("train --config enwik8", "--config.data.path=FILE, or try `make quickstart`"),
        ("train --config enwik8 --config.data.path=absent", "absent does not exist"),
        ("train --config enwik8 --config.data.path=empty", "empty is empty"),
        ("train --config enwik8 --config.data.path=text", "text has 165 bytes, and sequences of 23,040 need 25,602"),
        ("train --config quickstart --config.max_step=3", "Did you mean max_steps?"),
        ("train --config quickstart --config.max_steps=soon", "max_steps must be a whole number"),
        ("train --config quickstart --config.max_steps", "needs a value"),
        ("train --config quickstart --config.mesh.sequenc=2", "Did you mean mesh.sequence?"),
        ("train --config quickstart --config.mesh.fsdp=3", "mesh.fsdp (3) x mesh.sequence (1) must divide"),
        ("train --config quickstart --config.mesh.data=8", "must be the number of devices"),
        ("train --config quickstart --process_id=1", "together"),
        ("train --config quickstart --coordinator_address=127.0.0.1 --num_processes=2 --process_id=1", "HOST:PORT"),
        ("train --config quickstart --coordinator_address=127.0.0.1:1 --num_processes=2 --process_id=2", "at least 3"),
        ("train --config quickstart stray", "Unexpected argument stray"),
        (
            "train --config quickstart --config.stages.length=1,2,3",
            "stages.length has 3 entries and stages.steps has 2",
        ),
        ("train --config quickstart --config.stages.attention_window=8,(1,2)", "2 entries for 3 layers"),
        ("train --config quickstart --config.init_from=absent", "absent is not a model folder"),
        ("train --config quickstart --workdir text", "text is a file"),
        ("train --config mine.py:a --config.seed=1", "seed was 0 and is now 1"),
        ("evaluate --model absent --data text", "absent is not a model folder"),
        ("evaluate --model runs/mine-a/model --data absent", "absent does not exist"),
        (
            "evaluate --model runs/mine-a/model --data text --length 8",
            "--length must be a whole number of at least 512",
        ),
        ("evaluate --model runs/mine-a/model --data text --output text", "is the data in"),
        ("evaluate --model runs/mine-a/model --data text --output absent/out", "a folder that exists"),
        ("evaluate --model runs/mine-a --data text --output runs/mine-a/config.json", "a part of the model"),
        ("generate --model runs/mine-a/model --temperature -1", "--temperature must be"),
        ("generate --model runs/mine-a/model --implementation mosaic", "'mosaic' cannot run"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(command, message, capsys, home):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in (home / "runs").iterdir()] == ["mine-a"]


def test_overrides():
    arguments = "--config.remat False --config.max_steps=1e3 --config.data.path 2024 --config.stages.batch_size=2"
    config = with_overrides(lf.load_config("enwik8"), [*arguments.split(), "--config.eval.max_bytes=None"])
    assert (config["remat"], config["data"]["path"], config["eval"]["max_bytes"]) == (False, "2024", None)
    assert (repr(config["max_steps"]), config["stages"]["batch_size"]) == ("1000", 2)


def test_show_config_has_the_overrides_and_trains_nothing(capsys, home):
    assert main(["train", "--config", "enwik8", "--config.remat", "False", "--show_config"]) == 0
    assert {"remat = False", "mesh.fsdp = 1"} < set(capsys.readouterr().out.splitlines())
    assert not (home / "runs" / "enwik8").exists()


def test_every_commands_help_explains_each_option_and_imports_nothing_slow():
    script = """
import contextlib, sys
from longformer_jax.cli import _COMMANDS, main
for name in _COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert not {"jax", "numpy", "transformers"} & set(sys.modules)
"""
    text = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert text.count("usage: longformer-jax") == 11
    assert "quickstart" in text
    assert all(action.help for command in parsers().values() for action in command._actions)


@needs("slow")
def test_a_second_start_compiles_nothing_slow_even_after_a_kill_in_the_cache(tmp_path):
    config, cache = write_config(tmp_path, char_lm_config(max_steps=1)), tmp_path / "cache"
    options = {"LONGFORMER_JAX_CACHE": str(cache), "JAX_LOG_COMPILES": "1"}
    hit = "cache hit for 'jit__step'"
    assert hit not in train(config, tmp_path / "first", **options)
    (other,) = cache.glob("compiled/jit__bits-*-cache")
    other.write_bytes(other.read_bytes()[:99])
    other.with_name(other.name.replace("-cache", "-atime")).unlink()
    output = train(config, tmp_path / "second", **options)
    assert hit in output
    assert "Error reading" not in output
    assert results(tmp_path / "second") == results(tmp_path / "first")
