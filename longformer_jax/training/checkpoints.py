"""Orbax checkpoints. Its v1 API is still experimental, so only this file imports it."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from longformer_jax.errors import first_line, is_out_of_memory
from longformer_jax.training import processes

logger = logging.getLogger(__name__)

Items = dict[str, Any]  # trees of arrays, by name


class Checkpoint(NamedTuple):
    number: int
    items: Items
    metadata: dict[str, Any]


def steps(folder: Path) -> list[int]:
    """Orbax names a checkpoint by its number only once it is whole."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())


def load_newest(folder: Path, describe: Callable[[dict[str, Any]], Items], alone: bool = False) -> Checkpoint | None:
    """The newest one that is undamaged. Each newer one gets a warning.

    `describe` gives the shapes and shardings of the items to load, from a checkpoint's metadata. Unless this process
    loads `alone`, all must call this, and all get the same one.
    """
    exchange = (lambda value: [value]) if alone else processes.everyones
    for number in reversed(exchange(steps(folder))[0]):
        path, problem, sums = folder.resolve() / str(number), None, {}
        try:
            with _without_barriers():
                metadata: Any = ocp.checkpointables_metadata(path).custom_metadata
                expected, wanted = metadata["checksums"], describe(metadata)
                items = ocp.load_checkpointables(path, wanted) if wanted else {}
            sums = _own_checksums(items)
        except Exception as error:  # damage shows as nearly any kind
            if is_out_of_memory(error):
                raise
            problem = first_line(error)
        problems, all_sums = zip(*exchange((problem, sums)), strict=True)
        problem = next(filter(None, problems), None)
        if problem is None and _added(all_sums).items() <= expected.items():
            return Checkpoint(number, items, metadata)
        logger.warning("The checkpoint %s is damaged (%s).", folder / str(number), problem or "its checksum differs")
    return None


class CheckpointWriter:
    """Saves in the background. An old checkpoint is deleted only once its successor is whole."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._checkpointer = ocp.training.Checkpointer(
            folder.resolve(),
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
            lightweight_initialize=True,  # a kill may have left an old checkpoint half deleted
        )
        self._saving: Any = None

    def save(self, number: int, items: Items, metadata: dict[str, Any]) -> None:
        self.wait()
        metadata = metadata | {"checksums": _added(processes.everyones(_own_checksums(items)))}
        self._saving = self._checkpointer.save_checkpointables_async(
            number, items, force=True, custom_metadata=metadata
        )

    def raise_if_failed(self) -> None:
        if self._saving is not None and not self._checkpointer.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._checkpointer.close()


def _without_barriers() -> Any:
    """A process that meets damage would leave the others waiting at one."""
    context = ocp.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    return context


def _own_checksums(items: Items) -> dict[str, int]:
    """Orbax reads changed bytes without complaint. A sum of the values' bits does not depend on the mesh."""

    def total(array: jax.Array) -> int:
        shards = (np.asarray(shard.data) for shard in array.addressable_shards if shard.replica_id == 0)
        return sum(int(shard.view(f"u{shard.itemsize}").sum(dtype=np.uint64)) for shard in shards)

    return {name: sum(map(total, jax.tree.leaves(tree))) for name, tree in items.items()}


def _added(checksums: Any) -> dict[str, int]:
    return {name: sum(own[name] for own in checksums) % 2**52 for name in checksums[0]}  # JSON holds that exactly
