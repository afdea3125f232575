import gc
import logging
import os
import socket
import tempfile
from pathlib import Path
from typing import Self

import jax
import pytest
from beartype import BeartypeConf, beartype
from hypothesis import HealthCheck, Phase, settings
from jaxtyping import install_import_hook


def check_types(function):
    """Enforces type and shape annotations, except where the op checks a user's arguments itself."""
    takes_bad_input = function.__module__ in ("longformer_jax.attention.op", "longformer_jax.attention.checks")
    needs_its_class = function.__annotations__.get("return") is Self
    return (
        function if takes_bad_input or needs_its_class else beartype(function, conf=BeartypeConf(is_pep484_tower=True))
    )


install_import_hook(
    [f"longformer_jax.{name}" for name in ("devices", "attention", "layers", "models")], "tests.conftest.check_types"
)

# Nearly all of the suite's time is compiling small programs. This leaves XLA's own passes on and skips LLVM's.
_QUICKLY = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
_QUICKLY += " --xla_llvm_disable_expensive_passes" + " --xla_cpu_use_fusion_emitters=false" * (
    jax.__version_info__ < (0, 11)
)
os.environ.setdefault("XLA_FLAGS", _QUICKLY)
gc.set_threshold(100_000, 20, 100)  # tracing makes millions of objects, and few cycles
os.environ["HF_MODULES_CACHE"] = (_MODULES := tempfile.TemporaryDirectory()).name  # for the code that folders carry
jax.config.update("jax_num_cpu_devices", 4)
if "download" not in os.environ.get("REQUIRE", "").split():
    os.environ["HF_HUB_OFFLINE"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("RANDOM_CASES", "12" if "slow" in os.environ.get("REQUIRE", "") else "5")),
    phases=[Phase.generate],  # shrinking would compile hundreds of programs
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _no_terminal(prompt):
    raise EOFError(prompt)


def pytest_collection_modifyitems(items):
    from tests.needs import why_skipped  # it imports the package, which must come after the hook above

    for item in items:
        for mark in item.iter_markers("needs"):
            if reason := why_skipped(mark.kwargs["what"]):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True, scope="session")
def no_network(tmp_path_factory):
    """No test may reach the real corpus server or the user's cache."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        patch.setenv("LONGFORMER_JAX_MIRROR", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        patch.setenv("LONGFORMER_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("builtins.input", _no_terminal)  # transformers asks before it runs a folder's code
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(autouse=True, scope="session")
def no_kernel_check():
    """On a card, the suite is the kernels' check, and each of its many kinds of call would start a process first."""
    from longformer_jax.attention.selfcheck import gate

    with pytest.MonkeyPatch.context() as patch:
        settle = gate._settle
        patch.setattr(
            gate,
            "_settle",
            lambda kind, *others: kind.backend in ("mosaic", "triton", "splash") or settle(kind, *others),
        )
        yield


@pytest.fixture(autouse=True, scope="session")
def no_compilation_cache_here():
    """A command in this process would set variables that the next test's child processes inherit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longformer_jax.cli.use_compilation_cache", lambda: None)
        yield


@pytest.fixture
def unchecked_conversion(monkeypatch):
    """For a test of something else that converts many models, as the checks compile three programs for each."""
    monkeypatch.setattr("longformer_jax.conversion.convert.Conversion.check", lambda *_: [""])
    monkeypatch.setattr("longformer_jax.conversion.convert.agreement_at_length", lambda *_: None)


@pytest.fixture(autouse=True)
def log_as_a_library(monkeypatch):
    """A command takes the package's logger for itself, which would hide it from later tests."""
    logger = logging.getLogger("longformer_jax")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)


@pytest.fixture(autouse=True)
def room_for_compiled_code():
    """Linux allows a process 65,530 mappings. An interpreted kernel's programs take hundreds, and XLA then aborts."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield
