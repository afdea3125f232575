"""metrics.jsonl and TensorBoard."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class MetricsLog:
    """One line for each logged step. Opening it drops whatever a dead run logged after its last checkpoint."""

    def __init__(self, path: Path, tensorboard: Path, resume_step: int) -> None:
        from tensorboardX import SummaryWriter  # here, because it imports torch wherever that is installed

        path.touch()
        self._file = path.open("rb+")
        self.last: dict[str, Any] = {}
        self._last_offset = end = 0
        for line in self._file:
            record = _parse(line)
            if record is not None and record["step"] > resume_step:
                break
            if record is not None:
                self.last, self._last_offset = record, end
            elif not line.endswith(b"\n"):
                break
            end += len(line)
        self._file.truncate(end)
        self._tensorboard = SummaryWriter(str(tensorboard), purge_step=resume_step + 1, flush_secs=10)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Adds a line, or adds to the last one if it has this step."""
        if self.last.get("step") != step:
            self.last, self._last_offset = {"step": step}, self._file.seek(0, os.SEEK_END)
        self.last |= {name: value if math.isfinite(value) else None for name, value in values.items()}
        # The new line is the old one extended, so one write replaces it whole.
        self._file.seek(self._last_offset)
        self._file.write(json.dumps(self.last).encode() + b"\n")
        self._file.flush()
        for name, value in values.items():
            self._tensorboard.add_scalar(name, value, step)

    def evaluation(self, step: int) -> dict[str, Any]:
        """The evaluation already logged for the newest step, if that is `step`."""
        line = self.last if self.last.get("step") == step else {}
        return {name: value for name, value in line.items() if name.startswith("eval/")}

    def sync(self) -> None:
        """Makes the lines durable. A checkpoint must not outlive the lines before it."""
        os.fsync(self._file.fileno())
        self._tensorboard.flush()

    def close(self) -> None:
        self._file.close()
        self._tensorboard.close()


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if line.endswith(b"\n") and isinstance(record, dict) and "step" in record else None
