"""A tiny encoder with a tokenizer of whole words, and short runs of the end tasks."""

import csv
import json

import numpy as np
import transformers

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.models.pretrained import named_arrays, with_arrays
from longformer_jax.training.config import resolve, split_stages, task_class
from tests.encoder.samples import randomized, small_config

FILLER = ["the", "of", "and", "to", "in", "was"]
COLOURS, NAMES, PLACES = ["red", "green", "blue"], ["Ann", "Bob"], ["Rome", "Oslo"]
WORDS = [*FILLER, *COLOURS, *NAMES, *PLACES, "who", "where", "Lee", "##s", "?"]
LENGTH = 32
TEXTS = ["the red of", "", "to " * 20 + "blue", "green " + "and " * 50, "in green"]


def word_tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer({token: n for n, token in enumerate(tokens)}, do_lower_case=False)


def tiny_config(**fields):
    special = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    sizes = {"vocab_size": len(WORDS) + 5, "max_position_embeddings": LENGTH + 1, "num_hidden_layers": 1}
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.1}
    return small_config(**special | sizes | quiet | {"attention_window": 4} | fields)


def write_model(folder, kind=lf.LongformerModel, **fields):
    model = randomized(kind, tiny_config(**fields))
    if kind is lf.LongformerModel:  # weights that large would be slow to train
        arrays = named_arrays(model)
        model = with_arrays(
            model, {name: x if "scale" in name or "word" in name else x / 3 for name, x in arrays.items()}
        )
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def text_with(random, words, shortest=4, longest=LENGTH - 2):
    """Filler with `words` somewhere in it."""
    text = list(random.choice(FILLER, random.integers(shortest, longest - len(words) + 1)))
    for word in words:
        text.insert(random.integers(len(text) + 1), word)
    return " ".join(text)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def task_config(name, start, data, **changes):
    config = lf.load_config(name)
    config.stages.update(epochs=6, batch_size=8, learning_rate=0.01)
    config.update(init_from=str(start), log_every=1)
    config.update_from_flattened_dict({"data.path": str(data)} | changes)
    return config


def started(config):
    """The task and its first stage, with no compiling."""
    task = task_class(config.task)(resolve(config))
    task.start(config.init_from)
    return task, split_stages(task.config, task)[0]


def command(capsys, name, model, data, *flags):
    """What it writes to standard output. Of `evaluate`, the scores that training logs too."""
    capsys.readouterr()
    status, captured = main([name, "--model", str(model), "--data", str(data), *flags]), capsys.readouterr()
    assert status == 0, captured.err
    if name == "evaluate":
        return {key: x for key, x in json.loads(captured.out).items() if key not in ("classes", "confusion")}
    return [json.loads(line) for line in captured.out.splitlines()]


def in_transformers(folder, auto_class):
    """The model and its tokenizer."""
    model, report = getattr(transformers, auto_class).from_pretrained(
        folder, output_loading_info=True, trust_remote_code=True
    )
    assert not report["missing_keys"]
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def classification_arguments(home, workdir):
    changes = {"init_from": home / "start", "data.path": home / "train.csv", "stages.epochs": 5, "log_every": 1}
    changes |= {"stages.batch_size": 8, "stages.learning_rate": 0.01, "model.hidden_dropout_prob": 0.05}
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    return ["train", "--config", "classification", "--workdir", str(workdir), *flags]


KEYS = [*COLOURS, *NAMES, *PLACES]


def triples(folder, count=7, **changes):
    """A query names the word after its document's, so the model has to learn that."""
    random = np.random.default_rng(0)
    rows = [
        {"query": f"{KEYS[n % 7 - 1]} {'?' * (n // 7)}", "positive": text_with(random, [KEYS[n % 7]] * 3)}
        | {"negative": text_with(random, []) if n % 2 else None}
        for n in range(count)
    ]
    start = folder / "start" if (folder / "start").exists() else write_model(folder / "start")
    data, held_out = write_lines(folder / "train.jsonl", rows), write_lines(folder / "dev.jsonl", rows[:7])
    return task_config("retrieval", start, data, **{"data.eval_path": str(held_out), "mesh.data": 1} | changes)
