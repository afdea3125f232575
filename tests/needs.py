"""What some tests need besides the package. They skip without it, unless REQUIRE names it, as it does in CI."""

import importlib.util
import os
from pathlib import Path

import pytest

from benchmarks.cards import can_cross_compile

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("LONGFORMER_JAX_TEST_DATA", ROOT.parent / "shared" / "data"))

_NEEDS = {
    "compare": (importlib.util.find_spec("transformers") is not None, "needs the compare extra"),
    "cross-compile": (can_cross_compile(), "needs Python 3.12 and the cross-compile extra"),
    "data": ((DATA / "enwik8").is_dir(), "needs enwik8/enwik8.head.gz under LONGFORMER_JAX_TEST_DATA"),
}


def needs(name):
    present, reason = _NEEDS[name]
    return pytest.mark.skipif(not present and name not in os.environ.get("REQUIRE", "").split(), reason=reason)
