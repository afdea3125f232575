"""Writes the fixtures of a new format version: python -m tests.formats.write tests/formats/NUMBER

A version's folder is written once, by the release that brings it, and never changed.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import longformer_jax as lf
from longformer_jax.layers.plan import Restarts
from tests.encoder.samples import randomized, small_config
from tests.led.samples import led_config
from tests.tasks.samples import COLOURS, text_with, write_lines, write_model
from tests.training.runs import char_lm_config, results

IDS = [[5, 7, 3, 9, 4, 8, 6, 11, 10, 3, 5, 2]]
TEXTS = ["the red of", "to blue and"]
SMALL = {"hidden_size": 8, "intermediate_size": 8}
SCORES = {"attn_logit_softcapping": 1.5, "attention_sinks": True}


def logits(kind, folder):
    """Always with the window, which is how every release so far has recorded them."""
    model = getattr(lf, kind).from_pretrained(folder, **{"dense_length": None} if kind.startswith("Longformer") else {})
    labels = {"labels": np.array(IDS)} if kind.startswith("LED") else {}
    return np.ravel(jax.jit(lambda model: model(np.array(IDS), **labels).logits)(model))[-8:].tolist()


def probabilities(source):
    return [list(prediction["probabilities"].values()) for prediction in lf.predict(source, TEXTS)]


def write_runs():
    random = np.random.default_rng(0)
    Path("text.txt").write_text(text_with(random, COLOURS, 200, 300))
    write_lines(Path("rows.jsonl"), [{"text": text_with(random, [x]), "label": x} for x in COLOURS * 6])
    characters = char_lm_config(data={"path": "text.txt"}, keep_checkpoints=1)
    characters["model"] |= SMALL | SCORES | {"position_embedding_type": "alibi"}
    stages = {"steps": 4, "length": 32, "batch_size": 4, "learning_rate": 0.01}
    labels = {"task": "classification", "init_from": "start", "data": {"path": "rows.jsonl"}, "stages": stages}
    write_model(Path("start"), num_attention_heads=2, hidden_dropout_prob=0.1, global_tokens="special", **SMALL)
    runs = {}
    labels["log_every"] = 1
    for name, config in {
        "char-lm": characters,
        "classification": labels,
        "lora": labels | {"lora": {"rank": 2}},
    }.items():
        lf.train(config | {"max_steps": 2}, name)
        shutil.rmtree(Path(name, "tensorboard"))
        for mark in Path(name).rglob("commit_success.txt"):
            mark.write_text("Checkpoint commit was successful.\n")  # Orbax adds the absolute path
        Path(name, ".lock").unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            lf.train(config | {"max_steps": 4}, copy := shutil.copytree(Path(name), Path(scratch, name)))
            runs[name] = {"config": config | {"max_steps": 4}, "losses": [line["loss"] for line in results(copy)]}
    shutil.rmtree("start")
    settings = Path("lora/adapter/adapter_config.json")
    settings.write_text(settings.read_text().replace(str(Path.cwd().resolve()), "/elsewhere"))
    tensors = Path("lora/adapter/adapter_model.safetensors")
    with safetensors.safe_open(tensors, "numpy") as file:
        record = file.metadata() | {"base_name": "/elsewhere/lora/base"}
    tensors.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(tensors), record))
    return runs


def write_index():
    index = lf.Index("index", "classification/model", passage_tokens=8)
    index.update(
        {"id": x, "text": text_with(np.random.default_rng(n), COLOURS[: n + 1], 20)} for n, x in enumerate(COLOURS)
    )
    Path("index/.lock").unlink(missing_ok=True)
    return {mode: {hit.id: hit.score for hit in index.search("red", mode=mode)} for mode in ("vector", "text")}


def write_models():
    tiny = SMALL | {"num_attention_heads": 2, "vocab_size": 12, "num_hidden_layers": 1, "attention_window": 4}
    ours = {"position_embedding_type": "rotary", "attention_dilation": 2, "pooling_layers": 0, "pooling_window": 8}
    randomized(lf.LongformerForMaskedLM, small_config(**tiny | ours | SCORES)).save_pretrained("pooled")
    sizes = {"d_model": 6, "encoder_layers": 1, "decoder_layers": 1, "attention_window": 4}
    randomized(lf.LEDForConditionalGeneration, led_config(**sizes)).save_pretrained("led")
    converted = {"global_tokens": "special", "dense_length": 12, "source_max_length": 8, "moved_positions": 4}
    converted |= {"restarts": Restarts(1, 9, ((4,),), (3,))}
    converted |= {"classifier_activation": "relu", "embedding_size": 4, "relative_attention_num_buckets": 32}
    randomized(lf.LongformerForSequenceClassification, small_config(**tiny | converted)).save_pretrained("converted")
    modern = tiny | {"num_hidden_layers": 2, "local_attention": 2, "pad_token_id": 1, "sep_token_id": 2}
    randomized(lf.ModernBertForMaskedLM, lf.ModernBertConfig(**modern)).save_pretrained("modernbert")
    kinds = {
        "converted": "LongformerForSequenceClassification",
        "modernbert": "ModernBertForMaskedLM",
        "char-lm/model": "CharLM",
        "classification/model": "LongformerForSequenceClassification",
        "lora/adapter": "LongformerForSequenceClassification",
        "pooled": "LongformerForMaskedLM",
        "led": "LEDForConditionalGeneration",
    }
    return {folder: {"class": kind, "logits": logits(kind, folder)} for folder, kind in kinds.items()}


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]), jax.default_matmul_precision("highest"):
        expected = {"runs": write_runs(), "models": write_models(), "probabilities": probabilities("classification")}
        Path("expected.json").write_text(json.dumps(expected | {"hits": write_index()}, indent=1) + "\n")
        for code in Path().rglob("*.py"):  # we never read it
            code.unlink()
