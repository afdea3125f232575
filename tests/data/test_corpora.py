"""Downloads, against a server on the loopback address."""

import hashlib
import http.server
import socket
import threading

import numpy as np
import pytest

from longformer_jax.data.readers import corpora
from tests.data.reading import CONTENTS, zipped

WAYS_OUT = r"--config\.data\.path.*quickstart"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGFORMER_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(corpora.MD5, "enwik8", hashlib.md5(CONTENTS).hexdigest())
    return tmp_path / "cache"


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.body = [], 200, zipped({"enwik8": CONTENTS})
        monkeypatch.setenv("LONGFORMER_JAX_MIRROR", f"http://127.0.0.1:{server.server_port}/dc/")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_downloads_once(cache, server):
    assert [corpora.load_corpus("enwik8").tobytes() for _ in range(2)] == [CONTENTS] * 2
    assert server.requests == ["/dc/enwik8.zip"]
    assert [path.name for path in cache.iterdir() if path.suffix != ".lock"] == ["enwik8.zip"]


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (404, b"", "404"),
        (503, b"", "503"),
        (200, b"<html>Log in to use this network</html>", "not a zip file"),
        (200, zipped({"enwik8": CONTENTS})[:200], "not a zip file"),
        (200, zipped({"enwik8": b"other text"}), "unpacks to MD5"),
    ],
    ids=["missing", "busy", "login page", "cut short", "other data"],
)
def test_a_bad_download_is_refused_and_not_kept(cache, server, status, body, message):
    server.status, server.body = status, body
    with pytest.raises(ValueError, match=f"{message}.*{WAYS_OUT}"):
        corpora.load_corpus("enwik8")
    assert all(path.suffix == ".lock" for path in cache.iterdir())


def test_a_damaged_copy_is_not_kept(cache, server):
    cache.mkdir()
    (cache / "enwik8.zip").write_bytes(zipped({"enwik8": CONTENTS[:-1]}))
    with pytest.raises(ValueError, match="unpacks to MD5"):
        corpora.load_corpus("enwik8")
    assert corpora.load_corpus("enwik8").tobytes() == CONTENTS


def test_a_refused_connection_names_the_ways_out(cache):
    with pytest.raises(ValueError, match=f"Could not download.*{WAYS_OUT}"):
        corpora.load_corpus("enwik8")


def test_a_server_that_never_answers_is_given_up_on(cache, monkeypatch):
    monkeypatch.setattr(corpora, "_STALL_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("LONGFORMER_JAX_MIRROR", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(ValueError, match=f"timed out.*{WAYS_OUT}"):
            corpora.load_corpus("enwik8")


def test_the_split_is_contiguous_90_5_5():
    parts = corpora.split(np.arange(1000))
    assert {name: (part[0], part[-1]) for name, part in parts.items()} == {
        "train": (0, 899),
        "dev": (900, 949),
        "test": (950, 999),
    }
