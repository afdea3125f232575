"""Keeps the weights that scored best."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longformer_jax.errors import UsageError
from longformer_jax.training import checkpoints


class BestCheckpoint:
    """Its checkpoints are numbered by count, not by step: a resumed run may go back before the best one."""

    def __init__(self, folder: Path, metric: str, higher_is_better: bool) -> None:
        self.folder, self.metric, self._sign = folder, metric, 1 if higher_is_better else -1
        self._number = checkpoints.latest_step(folder) or 0
        stored = checkpoints.load_metadata(folder, self._number) if self._number else {}
        self.step, self.value = stored.get("step", 0), stored.get("value", -self._sign * math.inf)

    def offer(self, step: int, scores: Mapping[str, Any], params: dict[str, Any], metadata: dict[str, Any]) -> None:
        """Of equal scores, the later wins."""
        if f"eval/{self.metric}" not in scores:
            raise UsageError(f"Task.evaluate gives no {self.metric!r}, which deciding_metric names. Add it there.")
        value = scores[f"eval/{self.metric}"]
        if value is not None and (self._sign * value, step) > (self._sign * self.value, self.step):
            self._number, self.step, self.value = self._number + 1, step, value
            with contextlib.closing(checkpoints.CheckpointWriter(self.folder, keep=1)) as writer:
                writer.save_params(self._number, params, metadata | {"step": step, "value": value})

    def load(self, abstract: dict[str, Any]) -> dict[str, Any]:
        return checkpoints.load_params(self.folder, self._number, abstract)
