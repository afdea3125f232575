"""What some tests need besides the package. They skip without it, unless REQUIRE names it."""

import importlib.util
import os
from pathlib import Path

import pytest

from benchmarks.tools.cards import can_cross_compile

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("LONGFORMER_JAX_TEST_DATA", ROOT.parent / "shared" / "data"))
REQUIRED = os.environ.get("REQUIRE", "").split()

_NEEDS = {
    "compare": (all(map(importlib.util.find_spec, ("torch", "onnxscript"))), "needs the extras compare and onnx"),
    "cross-compile": (can_cross_compile(), "needs Python 3.12 and the cross-compile extra"),
    "data": ((DATA / "enwik8").is_dir(), "needs the real texts under LONGFORMER_JAX_TEST_DATA"),
    "gate": ("slow" in REQUIRED, "is too slow for the quick tests: set REQUIRE=gate"),
    "slow": (False, "is one of the slower tests: set REQUIRE=slow"),
    "exhaustive": (False, "is one of many slow cases: set REQUIRE='slow exhaustive'"),
    "download": (False, "downloads 6.3 GB of models from the hub: set REQUIRE=download"),
}


def needs(name):
    return pytest.mark.needs(what=name)


def slow(*values):
    """One case of a test, which the quick tests leave out."""
    return pytest.param(*values, marks=needs("slow"))


def as_case(case):
    return case if isinstance(case, type(slow())) else pytest.param(case)


def slow_except(cases, *quick):
    """Each case is one value, or a `pytest.param`, which keeps its marks."""
    return [
        x
        if x.values[0] in quick or x.values in quick
        else pytest.param(*x.values, marks=[*x.marks, needs("slow")], id=x.id)
        for x in map(as_case, cases)
    ]


def why_skipped(name):
    present, reason = _NEEDS[name]
    return None if present or name in REQUIRED else reason
