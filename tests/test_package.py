import doctest
import subprocess
import sys

import pytest

import longformer_jax as lf
from longformer_jax.errors import printable
from tests.needs import ROOT, needs
from tests.surface import surface


def test_importing_everything_changes_no_jax_setting_and_loads_no_peer():
    script = """
import importlib, sys, jax, longformer_jax
before = dict(jax.config.values)
for module in sorted(set(longformer_jax._MODULES.values())):  # a cycle shows only if one of its members comes first
    importlib.import_module(f"longformer_jax.{module}")
    for name in [name for name in sys.modules if name.startswith("longformer_jax.")]:
        del sys.modules[name]
from longformer_jax import *
assert {name: jax.config.values[name] for name in before} == before
assert not {"torch", "transformers", "datasets"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


@needs("slow", but="attention|load_config")
@pytest.mark.parametrize(
    "name",
    [
        "attention_fn",
        "banded_attention",
        "CharLM",
        "LEDForConditionalGeneration",
        "LongformerModel",
        "LongformerSelfAttention",
        "load_config",
    ],
)
def test_docstring_examples(name):
    example = doctest.DocTestParser().get_doctest(getattr(lf, name).__doc__, {}, name, None, None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted
    assert not results.failed


def test_a_sample_cannot_control_the_terminal():
    assert printable("a\tb\n\x1b[2J\x9b\ré") == "a\tb\n\ufffd[2J\ufffd\ufffdé"


def test_the_public_surface_only_grows_and_only_on_purpose():
    def parts(lines):
        return {(what, part) for what, _, own in (x.partition(":") for x in lines) for part in ("", *own.split())}

    now, recorded = parts(surface()), parts((ROOT / "tests" / "surface.txt").read_text().splitlines())
    assert not recorded - now, "Users' programs rely on these. Put them back."
    assert not {x for x in now - recorded if x[0] != "configs"}, (
        "These would be public for good. If that is meant, see tests/surface.py."
    )
