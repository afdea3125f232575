"""Keeps the weights that scored best."""

import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

from longformer_jax.errors import UsageError
from longformer_jax.training import checkpoints
from longformer_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)


class BestCheckpoint:
    """Its checkpoints are numbered by count, not by step: a resumed run may go back before the best one."""

    def __init__(self, workdir: Workdir, abstract_params: dict[str, Any], metric: str, higher_is_better: bool) -> None:
        self.folder, self.metric, self._sign = workdir.best, metric, 1 if higher_is_better else -1
        self._items = {"params": abstract_params}
        found = checkpoints.load_newest(self.folder, lambda _: self._items)
        self.is_in_model_folder = found is None and workdir.exported()[1]
        if found is None and checkpoints.numbers(self.folder) and not self.is_in_model_folder:
            logger.warning("The best weights so far are lost, so the run's model will be the best from here on.")
        self._number, stored = (found.number, found.metadata) if found else (0, {})
        workdir.set_aside(self.folder, after=self._number)
        self.step, self.value = stored.get("step", 0), stored.get("value", -self._sign * math.inf)

    @property
    def exists(self) -> bool:
        return self._number > 0

    def offer(self, step: int, scores: Mapping[str, Any], params: dict[str, Any], metadata: dict[str, Any]) -> None:
        """Of equal scores, the later wins. Step 0 stands for one that is not known."""
        if f"eval/{self.metric}" not in scores:
            raise UsageError(f"Task.evaluate gives no {self.metric!r}, which deciding_metric names. Add it there.")
        value = scores[f"eval/{self.metric}"]
        if value is not None and (self._sign * value, step) > (self._sign * self.value, self.step):
            self._number, self.step, self.value = self._number + 1, step, value
            with contextlib.closing(checkpoints.CheckpointWriter(self.folder, keep=1)) as writer:
                writer.save(self._number, {"params": params}, metadata | {"step": step, "value": value})

    def load(self) -> dict[str, Any]:
        found = checkpoints.load_newest(self.folder, lambda _: self._items)
        if found is None or found.number != self._number:
            raise UsageError(f"The best weights in {self.folder} cannot be read. Run again to end with the last ones.")
        return found.items["params"]
