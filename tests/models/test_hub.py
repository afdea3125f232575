"""A hub that fails, on the loopback address."""

import hashlib
import http.server
import json
import threading

import huggingface_hub.constants
import pytest

from longformer_jax.models.led.config import LEDConfig
from longformer_jax.weights.folder import Source

FILES = {"config.json": {"model_type": "led"}, "generation_config.json": {"num_beams": 4}}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Its `answers` for the generation settings come first, and then the file."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            status = server.answers.pop(0) if server.answers and name == "generation_config.json" else 200
            if status == "silence":
                return self.rfile.read(1)  # until the client is gone
            status, body = status if name in FILES else 404, json.dumps(FILES.get(name)).encode()
            self.send_response(status)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for key, value in headers.items():
                self.send_header(key, str(value))
            self.end_headers()
            return self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answers", "settings"), [([], {"num_beams": 4}), ([503, 503], {"num_beams": 4}), ([404], None)]
)
def test_a_failed_request_is_tried_again(hub, answers, settings):
    hub.answers = list(answers)
    assert LEDConfig.read(Source("someone/led")).get("generation") == settings


@pytest.mark.parametrize("answer", [503, 429, "silence"])
def test_no_answer_is_not_taken_for_no_file(hub, answer, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    monkeypatch.setattr("huggingface_hub.file_download._ETAG_RETRY_TIMEOUT", 0.05)
    hub.answers = [answer] * 99
    with pytest.raises(ValueError, match=r"hub did not give it.*HF_HUB_OFFLINE"):
        LEDConfig.read(Source("someone/led"))
    assert len(hub.answers) < 98
