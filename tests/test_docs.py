import re

import pytest

from tests.needs import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", "docs/attention.md", "docs/char-lm.md", "docs/encoder.md", "docs/led.md", "docs/training.md"]
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {"__name__": "example"})
