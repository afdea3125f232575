import numpy as np
import pytest

from longformer_jax.cli import main
from tests.tasks.samples import (
    COLOURS,
    classification_arguments,
    text_with,
    write_csv,
    write_model,
)


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A trained classifier, its start and its data. The tests of other tasks override it."""
    home, random = tmp_path_factory.mktemp("classification"), np.random.default_rng(0)
    write_model(home / "start")
    for name, count in (("train", 150), ("test", 23)):
        write_csv(home / f"{name}.csv", [(text_with(random, [x]), x.title()) for x in random.choice(COLOURS, count)])
    assert main(classification_arguments(home, home / "run")) == 0
    return home
