"""Fine-tunes a converted distilroberta-base or bart-base on real data, and scores it on documents that it has not seen.

DIR holds hyperpartisan/ (the two XML files), covid_qa/ (the SQuAD JSON), litbank/entities/ (100 TSV files) and
qmsum/Academic/ (the JSON Lines files).
"""

import argparse
import gzip
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import longformer_jax as lf
from benchmarks.target import Findings
from longformer_jax.cli import main as command
from longformer_jax.cli.process import keep_freed_memory
from longformer_jax.files import read_json

ROOT = Path(__file__).parents[2]
PARTS = ("train", "validation", "test")


def split_hyperpartisan(data: Path, output: Path) -> list[Path]:
    files = [next((data / "hyperpartisan").glob(f"{name}-training-*")) for name in ("articles", "ground-truth")]
    subprocess.run([sys.executable, ROOT / "examples" / "hyperpartisan.py", *files, output], check=True)
    return [output / f"{part}.jsonl" for part in PARTS]


def split_covid_qa(data: Path, output: Path) -> list[Path]:
    """By article. A question costs a pass over its whole article, so only each one's first few are scored."""
    articles = json.loads(gzip.decompress(next((data / "covid_qa").glob("*.json.gz")).read_bytes()))["data"]
    random.Random(0).shuffle(articles)
    for part, own, most in zip(PARTS, (articles[20:], articles[:4], articles[4:20]), (None, 3, 4), strict=True):
        for paragraph in (paragraph for article in own for paragraph in article["paragraphs"]):
            paragraph["qas"] = paragraph["qas"][:most]
        (output / f"{part}.json").write_text(json.dumps({"data": own}), encoding="utf-8")
    return [output / f"{part}.json" for part in PARTS]


def split_litbank(data: Path, output: Path) -> list[Path]:
    books = sorted((data / "litbank" / "entities").glob("*.tsv"))
    random.Random(0).shuffle(books)
    for part, own in zip(PARTS, (books[20:], books[:10], books[10:20]), strict=True):
        (output / part).mkdir(exist_ok=True)
        for book in own:
            shutil.copyfile(book, output / part / book.name)
    return [output / part for part in PARTS]


def split_qmsum(data: Path, output: Path) -> list[Path]:
    """It is scored on its validation set."""
    for name in ("train", "val"):
        source, written = next((data / "qmsum" / "Academic").glob(f"{name}.jsonl*")), output / f"{name}.jsonl"
        if not written.exists():
            subprocess.run([sys.executable, ROOT / "examples" / "qmsum.py", source, written], check=True)
    return [output / f"{name}.jsonl" for name in ("train", "val", "val")]


class Run(NamedTuple):
    split: Callable[[Path, Path], list[Path]]
    config: str
    changes: dict[str, Any]
    scores_untrained: bool


_CUT = {"stages.length": 512, "data.truncate": True}
_LORA = {"lora.rank": 8}
RUNS = {
    "hyperpartisan": Run(split_hyperpartisan, "classification:tiny", {}, False),
    "hyperpartisan-512": Run(split_hyperpartisan, "classification:tiny", _CUT, False),
    "hyperpartisan-lora": Run(split_hyperpartisan, "classification:tiny", _LORA, False),
    "hyperpartisan-512-lora": Run(split_hyperpartisan, "classification:tiny", _LORA | _CUT, False),
    "covid-qa": Run(
        split_covid_qa,
        "qa:tiny",
        # Short windows teach the task cheaply. Long ones then teach it to pass over the rest of an article.
        {
            "stages.epochs": (0.8, 0.04),
            "stages.length": (256, 2048),
            "stages.batch_size": (8, 2),
            "stages.learning_rate": (1e-4, 2e-5),
            "data.negative_windows": 0.3,
            "data.max_answer_tokens": 64,
            "eval_every": 1000,
        },
        True,
    ),
    "litbank": Run(split_litbank, "tagging:tiny", {}, True),
    "qmsum": Run(split_qmsum, "summarization:tiny", {"stages.steps": 12, "generation.num_beams": 1}, True),
}


def with_untrained_head(trained: Path, start: Path, output: Path) -> Path:
    stored = read_json(trained / "config.json")
    shutil.copytree(trained, output, dirs_exist_ok=True)
    kind = getattr(lf, stored["architectures"][0])
    fields = {name: stored[name] for name in ("id2label",) if name in stored}
    kind.from_pretrained(start, **fields).save_pretrained(output)
    for settings in trained.glob("generation_config.json"):
        shutil.copy(settings, output)
    return output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=RUNS)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--workdir", type=Path, default=Path("runs/fine-tuning"), metavar="DIR")
    parser.add_argument("--global_tokens", choices=("special", "none"), help="in place of the converted model's")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="auto", help="of training's matmuls")
    parser.add_argument("--learning_rate", type=float, help="in place of the run's own; give each its own --workdir")


def run(arguments: argparse.Namespace) -> Findings:
    keep_freed_memory()
    recipe = RUNS[arguments.name]
    home = arguments.workdir / "-".join(filter(None, [arguments.name, arguments.global_tokens]))
    home.mkdir(parents=True, exist_ok=True)
    train, validation, test = recipe.split(arguments.data, home)
    config = lf.load_config(recipe.config)
    if not (start := arguments.workdir / Path(config.init_from).name).exists():
        lf.convert(config.init_from, start)

    paths = {"init_from": str(start), "data.path": str(train), "data.eval_path": str(validation)}
    config.update_from_flattened_dict(paths | recipe.changes | {"dtype": arguments.dtype})
    if arguments.global_tokens:
        config.model.global_tokens = arguments.global_tokens
    if arguments.learning_rate:
        config.stages.learning_rate = arguments.learning_rate
    began = time.perf_counter()
    lf.train(config, home / "run")
    print(f"Training took {(time.perf_counter() - began) / 60:.1f} minutes.", flush=True)

    models = {"Trained": home / "run" / "model"}
    if recipe.scores_untrained:
        models["Untrained"] = with_untrained_head(models["Trained"], start, home / "untrained")
    for name, model in models.items():
        yield f"{name}, on {test.name}:"
        if status := command(["evaluate", "--model", str(model), "--data", str(test)]):
            sys.exit(status)
