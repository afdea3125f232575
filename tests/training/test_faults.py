"""The real command, when it is killed, signalled or starved. Each run must end as an unbroken one does."""

import hashlib
import http.server
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.training.run.checkpoints import numbers as steps
from tests.data.reading import zipped
from tests.encoder.samples import TEXT, write_source
from tests.needs import needs
from tests.training.commands import Training, train, write_config
from tests.training.runs import char_lm_config, read_metrics, results

KILLS = int(os.environ.get("RANDOM_KILLS", "8"))
STEPS = 1000
RARELY = "--config.checkpoint_every=10000"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = char_lm_config(checkpoint_every=5, eval_every=STEPS // 4, keep_checkpoints=1)
    config["stages"] |= {"steps": (20, STEPS - 20), "length": 16, "attention_window": 4, "batch_size": 2}
    return write_config(tmp_path_factory.mktemp("config"), config)


@pytest.fixture(scope="module")
def unbroken(config):
    train(config, config.parent / "run", RARELY, "--config.keep_checkpoints=2")
    return config.parent / "run"


def assert_same_end(workdir, unbroken):
    assert results(workdir) == results(unbroken)
    assert len({(run / "model" / "model.safetensors").read_bytes() for run in (workdir, unbroken)}) == 1


def logged(workdir):
    log = workdir / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


@needs("slow")
def test_kill_9_at_many_moments(config, unbroken, tmp_path):
    draw, saved, cut_saves = random.Random(0), 0, 0
    for kill in range(KILLS):
        with Training(config, tmp_path) as training:
            if kill % 4 == 0:  # while it takes the folder over
                training.until(lambda: "parameters" in training.output or (tmp_path / "config.json").exists())
                time.sleep(draw.random() * 5 * bool(kill))
            else:
                training.until_it_trains()
                time.sleep(draw.random() / 2)
            if kill % 2:
                training.until(lambda: any(tmp_path.glob("checkpoints/*.*")))
                time.sleep(draw.random() / 100)
            training.process.kill()
            output = training.ends_with(-signal.SIGKILL)
        assert "damaged" not in output
        assert "parameters" not in output or (f"Resuming at step {saved} " if saved else "Starting") in output
        newest = max(steps(tmp_path / "checkpoints"), default=0)
        assert saved <= newest >= logged(tmp_path) - 10  # the next one may have been on its way
        saved, cut_saves = newest, cut_saves + any(tmp_path.glob("checkpoints/*.*"))
    assert cut_saves
    train(config, tmp_path, RARELY)
    assert_same_end(tmp_path, unbroken)
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.glob("checkpoints/*.*")]


@needs("gate")
def test_sigterm_and_ctrl_c_save_and_a_second_run_is_refused(config, unbroken, tmp_path, capsys):
    for number in (signal.SIGTERM, signal.SIGINT):
        target = max(logged(tmp_path), 20) + 10
        with Training(config, tmp_path, RARELY) as training:
            training.until(lambda target=target: logged(tmp_path) > target)
            training.process.send_signal(signal.SIGSTOP)
            before = {path: path.stat().st_size for path in tmp_path.rglob("*")}
            assert main(["train", "--config", str(config), "--workdir", str(tmp_path)]) == 2
            assert "Another run is using" in capsys.readouterr().err
            assert {path: path.stat().st_size for path in tmp_path.rglob("*")} == before
            training.process.send_signal(number)
            training.process.send_signal(signal.SIGCONT)
            output = training.ends_with(128 + number)
        assert target < logged(tmp_path) == steps(tmp_path / "checkpoints")[-1] < STEPS
        assert f"Stopped at step {logged(tmp_path)}, which is saved" in output
    train(config, tmp_path, RARELY)
    assert_same_end(tmp_path, unbroken)


@needs("gate")
def test_a_damaged_newest_checkpoint(config, unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    largest = max((workdir / "checkpoints" / str(STEPS)).rglob("d/*"), key=lambda path: path.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)
    output = train(config, workdir, RARELY)
    assert f"checkpoints/{STEPS} is damaged" in output
    assert "Resuming at step 20 " in output
    assert_same_end(workdir, unbroken)


@pytest.fixture
def small_disk(tmp_path):
    """A disk of 8 MB at `tmp_path` for the commands that are started with its launcher, and its path from here."""
    script = 'mount -t tmpfs -o size=8m disk "$0" && echo ready && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare"):
        pytest.skip("needs Linux's unshare")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("may not mount a small disk in a namespace of its own")
        launcher = ("nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials")
        yield launcher, Path(f"/proc/{holder.pid}/root{tmp_path}")


@pytest.mark.parametrize(("free", "checkpoint_every"), [(40_000, 200), (0, 10_000)], ids=["in a save", "in the log"])
@needs("slow")
def test_a_full_disk(free, checkpoint_every, config, unbroken, small_disk, tmp_path):
    (launcher, disk), workdir = small_disk, small_disk[1] / "run"
    interval = f"--config.checkpoint_every={checkpoint_every}"
    with Training(config, tmp_path / "run", interval, launcher=launcher) as training:
        training.until(lambda: logged(workdir) > 150 and steps(workdir / "checkpoints"))
        training.process.send_signal(signal.SIGSTOP)
        (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free - free))
        training.process.send_signal(signal.SIGCONT)
        output = training.ends_with(2)
    assert f"is full. The checkpoint of step {steps(workdir / 'checkpoints')[-1]} is kept" in output.splitlines()[-1]
    (disk / "other").unlink()
    assert "damaged" not in train(config, tmp_path / "run", RARELY, launcher=launcher)
    assert_same_end(workdir, unbroken)


@needs("gate")
def test_a_download_that_a_kill_cut_short(tmp_path):
    contents = random.Random(0).randbytes(300_000)
    archive, requests = zipped({"enwik8": contents}), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(archive[: 200_000 if len(requests) == 1 else None])
            self.rfile.read(len(requests) == 1)  # stalls until the client is gone

    digest = hashlib.md5(contents).hexdigest()
    preamble = f"from longformer_jax.data.readers import corpora\ncorpora.MD5['enwik8'] = {digest!r}"
    config = write_config(tmp_path, char_lm_config(data={"dataset": "enwik8"}, max_steps=1), preamble)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cache = tmp_path / "cache"
        places = {"LONGFORMER_JAX_MIRROR": f"http://127.0.0.1:{server.server_port}", "LONGFORMER_JAX_CACHE": str(cache)}
        with Training(config, tmp_path / "run", **places) as training:
            training.until(lambda: any(path.stat().st_size for path in cache.glob("*.partial")))
        train(config, tmp_path / "run", **places)
        server.shutdown()
    assert (len(requests), (cache / "enwik8.zip").read_bytes(), list(cache.glob("*.partial"))) == (2, archive, [])


@needs("slow")
def test_a_token_cache_that_a_kill_cut_short(tmp_path, monkeypatch):
    lf.convert(write_source(tmp_path / "short"), tmp_path / "long", max_length=24, window=4)
    (tmp_path / "text").write_text(TEXT * (2_000_000 // len(TEXT)), encoding="utf-8")
    (tmp_path / "dev").write_text(TEXT[:400], encoding="utf-8")
    keys = {"init_from": tmp_path / "long", "data.path": tmp_path / "text", "data.eval_path": tmp_path / "dev"}
    flags = [f"--config.{key}={value}" for key, value in (keys | {"stages.length": 24, "max_steps": 1}).items()]
    tokens = tmp_path / "cache" / "tokens"
    with Training("mlm:tiny", tmp_path / "run", *flags, LONGFORMER_JAX_CACHE=str(tokens.parent)) as training:
        training.until(lambda: any(path.stat().st_size for path in tokens.glob("*.partial")))
    assert not any(tokens.glob("*.bin"))
    monkeypatch.setenv("LONGFORMER_JAX_CACHE", str(tokens.parent))
    assert main(["train", "--config", "mlm:tiny", "--workdir", str(tmp_path / "run"), *flags]) == 0
    assert not any(tokens.glob("*.partial"))
    assert max(path.stat().st_size for path in tokens.glob("*.bin")) > 1_000_000
    assert read_metrics(tmp_path / "run")[-1]["step"] == 1


@needs("slow")
def test_running_out_of_memory_names_the_settings_that_help(tmp_path, capsys):
    """Dense attention here asks for more than any address space holds."""
    (tmp_path / "text").write_bytes(bytes(3_000_000))
    config = char_lm_config(data={"path": str(tmp_path / "text")}, implementation="reference", micro_batch_size=2)
    config["model"] |= {"num_attention_heads": 8, "position_embedding_type": "rotary"}
    config["stages"] |= {"length": 2**21, "batch_size": 2}
    arguments = ["--workdir", str(tmp_path / "run"), "--config.mesh.data=1"]
    assert main(["train", "--config", str(write_config(tmp_path, config)), *arguments]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: The device ran out of memory")
    assert all(f"--config.{key}" in message for key in ("micro_batch_size", "remat", "mesh.sequence", "stages.length"))
