"""Training on sequences of 1,048,576 tokens, with rotary positions.

`run` takes a small model's real step on this machine. `compile` gives a base-size step's memory on each of 8 H100s.
It needs the cross-compile extra but no card, and runs nothing.
"""

import argparse
import resource
import sys
import time
from typing import Any

import jax
import numpy as np

import longformer_jax as lf
from benchmarks.target import Findings, Target
from benchmarks.tools.cards import card_mesh
from benchmarks.tools.encoder_workloads import mlm_program
from longformer_jax.data.readers.corpora import load_corpus
from longformer_jax.devices.mesh import arrange
from longformer_jax.models.pretrained import named_arrays, with_arrays
from longformer_jax.tasks.char_lm import CharLMTask
from longformer_jax.training.config import split_stages
from longformer_jax.training.micro_batch import FittedStep, fit_step
from longformer_jax.training.step import StageProgram

LENGTH, CARDS, CARD_GIGABYTES = 2**20, 8, 80
WINDOW, PIECE = 256, 2**14


def compile_step(length: int, implementation: str, layers: int = 12) -> FittedStep:
    """The loop's own MLM step, with dropout and AdamW, for one sequence."""
    model = lf.LongformerConfig(position_embedding_type="rotary", num_hidden_layers=layers)
    settings = {"remat": True, "micro_batch_size": 1, "implementation": implementation}
    program, batch = mlm_program(card_mesh("h100", CARDS, sequence=CARDS), 1, length, model, **settings)
    return fit_step(program, batch, device_bytes=0)


def compile_base() -> Findings:
    for implementation in ("triton", "mosaic"):
        gigabytes = compile_step(LENGTH, implementation).memory / 1e9
        yield Target(f"{implementation}: GB on each of {CARDS} cards", gigabytes, "at most", CARD_GIGABYTES)


def run_small(sequence: int) -> Findings:
    config = lf.load_config("quickstart")
    config.model.update(position_embedding_type="rotary", num_hidden_layers=2, attention_dilation=1)
    config.model.update(hidden_size=64, num_attention_heads=2, intermediate_size=256)
    config.stages.update(attention_window=WINDOW, warmup_steps=0)
    config.update(remat=True, dtype="float32")
    program = StageProgram(CharLMTask(config), split_stages(config)[0], arrange(jax.devices()[:sequence], 1, sequence))
    text = np.resize(load_corpus("pydoc"), (1, LENGTH + 1)).astype(np.int32)
    batch = {"input_ids": text[:, :-1], "labels": text[:, 1:]}
    weights = jax.device_get(named_arrays(program.new_model()))

    step, state, history = program.compile(program.trace(batch, 1)), program.first_state(weights), []
    print(f"{sum(x.size for x in weights.values()):,} parameters, {LENGTH:,} tokens, sequence {sequence}")
    for number in (1, 2, 3):
        start = time.perf_counter()
        state, metrics = step(state, *program.step_arguments(batch, 1))
        history.append([float(metrics[name]) for name in ("loss", "gradient_norm")])
        seconds = time.perf_counter() - start
        print(
            f"step {number}: loss {history[-1][0]:.6f}, gradient norm {history[-1][1]:.6f}, {seconds:.1f} s", flush=True
        )
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    print(f"peak host memory {kilobytes * 1024 / 1e9:.1f} GB")

    expected = _in_pieces(with_arrays(program.model, weights), text)
    print(f"from short pieces: loss {expected[0]:.6f}, gradient norm {expected[1]:.6f}")
    yield Target("relative error against those", np.abs(np.divide(history[0], expected) - 1).max(), "at most", 1e-4)
    yield Target("fall of the loss", history[0][0] - history[-1][0], "above", 0)


def _in_pieces(model: Any, text: np.ndarray) -> tuple[float, float]:
    """The same loss and gradient from short sequences on one device, each with all the context that it can see."""
    context = WINDOW * model.config.num_hidden_layers

    @jax.jit
    @jax.value_and_grad
    def share(model: Any, ids: jax.Array) -> jax.Array:
        chances = jax.nn.log_softmax(model(ids[None, :-1]).logits[0, -PIECE:])
        return -chances[np.arange(PIECE), ids[-PIECE:]].sum() / LENGTH

    pieces = [share(model, text[0, max(0, start - context) : start + PIECE + 1]) for start in range(0, LENGTH, PIECE)]
    loss, gradients = jax.tree.map(lambda *parts: np.sum(parts, axis=0, dtype=np.float64), *pieces)
    return float(loss), float(np.sqrt(sum((x**2).sum() for x in jax.tree.leaves(gradients))))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=("run", "compile"))
    parser.add_argument("--sequence", type=int, default=1, help="over how many devices to split it; a CPU acts as many")


def run(arguments: argparse.Namespace) -> Findings:
    jax.config.update("jax_num_cpu_devices", arguments.sequence)
    print(f"jax {jax.__version__}")
    yield from compile_base() if arguments.what == "compile" else run_small(arguments.sequence)
