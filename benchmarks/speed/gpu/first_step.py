"""Times the real command from its start to its first step, with empty caches and then with full ones."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.speed.gpu.workers import Figures

_DOCUMENTS, _CHARACTERS = 64, 5000  # at one token for each character, every document fills a sequence


def measure(configs: Sequence[str], deadline: float) -> dict[str, Figures]:
    """The commands run side by side, each in a share of the card's memory, as on a busy host."""
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(configs)) as pool:
        folder = Path(name)
        subprocess.run(
            [sys.executable, "-m", __name__, name, *configs], env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True
        )

        def cold_and_warm(config: str) -> Figures:
            return {start: _seconds(config, folder, start, 0.85 / len(configs), deadline) for start in ("cold", "warm")}

        figures = {f"first step of {x}": own for x, own in zip(configs, pool.map(cold_and_warm, configs), strict=True)}
    print("", *(f"{name}, in seconds: {own}" for name, own in figures.items()), sep="\n", flush=True)
    return figures


def _seconds(config: str, folder: Path, start: str, memory_share: float, deadline: float) -> float | None:
    workdir, log = folder / f"{config}-{start}", folder / f"{config}-{start}.log"
    data = folder / ("table.jsonl" if config == "classification" else "text.txt")
    settings = [f"data.path={data}", "log_every=1", *[f"init_from={folder / 'model'}"] * _needs_a_model(config)]
    command = [sys.executable, "-m", "longformer_jax", "train", "--config", config, "--workdir", str(workdir)]
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment["LONGFORMER_JAX_CACHE"] = str(folder / f"{config}-cache")
    environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{memory_share:.2f}"

    began, metrics = time.monotonic(), workdir / "metrics.jsonl"
    with log.open("w") as output:
        process = subprocess.Popen([*command, *(f"--config.{x}" for x in settings)], env=environment, stderr=output)
    try:
        while process.poll() is None and time.monotonic() < deadline:
            if metrics.exists() and metrics.stat().st_size:
                return round(time.monotonic() - began, 1)
            time.sleep(0.1)
    finally:
        process.kill()
        process.wait()
    print(f"{config} took no step from {start}. Its last words: {log.read_text()[-300:].strip()}", flush=True)
    return None


def _needs_a_model(config: str) -> bool:
    return config in ("mlm", "classification")


def _write_inputs(folder: Path, configs: Sequence[str]) -> None:
    """Python's own documentation, and a random base-size model whose tokens are bytes."""
    import json

    from longformer_jax.data.readers.corpora import load_corpus

    text = load_corpus("pydoc").tobytes().decode(errors="replace")
    (folder / "text.txt").write_text(text, encoding="utf-8")
    rows = ({"text": text[n * _CHARACTERS : (n + 1) * _CHARACTERS], "label": n % 2} for n in range(_DOCUMENTS))
    (folder / "table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if any(map(_needs_a_model, configs)):
        import transformers
        from tokenizers.pre_tokenizers import ByteLevel

        from benchmarks.tools.encoder_workloads import write_model

        write_model(folder / "model")
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), "<mask>"]
        tokenizer = transformers.RobertaTokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[])
        tokenizer.save_pretrained(folder / "model")


if __name__ == "__main__":
    _write_inputs(Path(sys.argv[1]), sys.argv[2:])
