import os
import socket

import jax
import pytest
from beartype import BeartypeConf, beartype
from hypothesis import HealthCheck, Phase, settings
from jaxtyping import install_import_hook

# Enforces the source's type and shape annotations.
check_types = beartype(conf=BeartypeConf(is_pep484_tower=True))
install_import_hook(["longformer_jax.attention", "longformer_jax.models"], "tests.conftest.check_types")

jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("RANDOM_CASES", "12")),
    phases=[Phase.generate],  # shrinking would compile hundreds of programs
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def no_network(tmp_path_factory):
    """No test may reach the real corpus server or the user's cache."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        patch.setenv("LONGFORMER_JAX_MIRROR", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        patch.setenv("LONGFORMER_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield
