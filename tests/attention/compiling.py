"""Compiles a call for a card that is not present."""

import re

import jax

import longformer_jax as lf
from benchmarks.tools.cards import compile_for

KERNELS = {"forward", "backward_queries", "backward_keys"}


def compiled_text(card, case, precision=None, implementation=None):
    options = case.options() | {"implementation": implementation}

    def run(arrays, d_out, tokens):
        with jax.default_matmul_precision(precision):
            out, pullback = jax.vjp(lambda a: lf.banded_attention(**a, **tokens, **options), arrays)
        return out, pullback(d_out)

    return compile_for(card, run, *case.shapes(), case.token_arrays()).as_text()


def kernels_in(text, back_end="triton"):
    calls = [line for line in text.splitlines() if re.search(rf'custom_call_target="[^"]*{back_end}', line)]
    return {name for line in calls for name in re.findall(r"banded_attention_((?:for|back)ward\w*)/", line)}
