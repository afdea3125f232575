"""What some tests need besides the package. They skip without it, unless REQUIRE names it."""

import importlib.util
import os
from pathlib import Path

import pytest

from benchmarks.cards import can_cross_compile

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("LONGFORMER_JAX_TEST_DATA", ROOT.parent / "shared" / "data"))
REQUIRED = os.environ.get("REQUIRE", "").split()

_NEEDS = {
    "compare": (importlib.util.find_spec("torch") is not None, "needs the compare extra"),
    "cross-compile": (can_cross_compile(), "needs Python 3.12 and the cross-compile extra"),
    "data": ((DATA / "enwik8").is_dir(), "needs the real texts under LONGFORMER_JAX_TEST_DATA"),
    "slow": (False, "is one of the slower tests: set REQUIRE=slow"),
    "exhaustive": (False, "is one of many slow cases: set REQUIRE='slow exhaustive'"),
    "download": (False, "downloads 6.3 GB of models from the hub: set REQUIRE=download"),
}


def needs(name, but=None):
    """`but` is a pattern for the ids of the cases that run without it."""
    return pytest.mark.needs(what=name, but=but)


def why_skipped(name):
    present, reason = _NEEDS[name]
    return None if present or name in REQUIRED else reason
