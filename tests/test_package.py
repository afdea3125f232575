import doctest
import inspect
import re
import subprocess
import sys

import pytest

import longformer_jax as lf
from longformer_jax.errors import printable
from tests.needs import ROOT, slow
from tests.surface import surface


def test_importing_everything_changes_no_jax_setting_and_loads_no_peer():
    script = """
import importlib, sys, jax, longformer_jax
before = dict(jax.config.values)
for module in sys.argv[1:]:  # a cycle shows only if one of its members comes first
    importlib.import_module(module)
    for name in [name for name in sys.modules if name.startswith("longformer_jax.")]:
        del sys.modules[name]
from longformer_jax import *
assert {name: jax.config.values[name] for name in before} == before
assert not {"torch", "transformers", "datasets"} & set(sys.modules)
"""
    modules = sorted({inspect.getmodule(getattr(lf, name)).__name__ for name in lf.__all__})
    assert subprocess.run([sys.executable, "-c", script, *modules], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    "name",
    [
        "attention_fn",
        "banded_attention",
        slow("CharLM"),
        slow("LEDForConditionalGeneration"),
        slow("LongformerModel"),
        slow("LongformerSelfAttention"),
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


def test_the_public_surface_changes_only_on_purpose():
    assert list(surface()) == (ROOT / "tests" / "surface.txt").read_text().splitlines(), (
        "What is added becomes public, and what goes needs an upgrade step in CHANGELOG.md. See tests/surface.py."
    )


def test_no_test_imports_another_tests_module():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not re.search(r"^ *from tests\S*\.test_", path.read_text(encoding="utf-8"), re.MULTILINE), path
