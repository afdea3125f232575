"""Orbax checkpoints. Its v1 API is still experimental, so only this file imports it."""

import errno
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from longformer_jax.devices import processes
from longformer_jax.errors import UsageError, first_line, is_out_of_memory
from longformer_jax.files import JsonDict

logger = logging.getLogger(__name__)


Items = dict[str, PyTree]  # trees of arrays, by name

# These say nothing against the checkpoint, so a run must not go back for them.
_NO_DAMAGE = tuple(map(os.strerror, (errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ESTALE, errno.ETIMEDOUT)))


class Checkpoint(NamedTuple):
    number: int
    items: Items
    metadata: JsonDict


def numbers(folder: Path) -> list[int]:
    """Orbax names a checkpoint by its number only once it is whole."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())


def load_newest(folder: Path, describe: Callable[[JsonDict], Items], alone: bool = False) -> Checkpoint | None:
    """The newest one that is undamaged. Each newer one gets a warning.

    `describe` gives the shapes and shardings of the items to load, from a checkpoint's metadata. Unless this process
    loads `alone`, all must call this, and all get the same one.
    """
    exchange = (lambda value: [value]) if alone else processes.all_gather
    for number in reversed(exchange(numbers(folder))[0]):
        found, problem, sums = None, None, {}
        try:
            found = _load(folder, number, describe)
            sums = _own_checksums(found.items)
        except Exception as error:  # damage shows as nearly any kind
            if is_out_of_memory(error):
                raise
            problem = next((words for words in _NO_DAMAGE if words in str(error)), first_line(error))
        problems, all_sums = zip(*exchange((problem, sums)), strict=True)
        for problem in set(problems) & set(_NO_DAMAGE):
            raise UsageError(f"{folder / str(number)} cannot be read now: {problem}. Mend that, and run again.")
        problem = next(filter(None, problems), None)
        if found is not None and problem is None:
            expected = found.metadata.get("checksums", {})
            if all(expected.get(name, total) == total for name, total in _added(all_sums).items()):
                return found
        logger.warning("The checkpoint %s is damaged (%s).", folder / str(number), problem or "its checksum differs")
    return None


class CheckpointWriter:
    """Saves in the background. An old checkpoint is deleted only once its successor is whole."""

    def __init__(self, folder: Path, keep: int) -> None:
        from orbax.checkpoint import v1 as ocp  # it takes a second, and most commands never need it

        self._checkpointer = ocp.training.Checkpointer(
            folder.resolve(),
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
            lightweight_initialize=True,  # a kill may have left an old checkpoint half deleted
        )
        self._saving: Any = None

    def save(self, number: int, items: Items, metadata: JsonDict) -> None:
        self.wait()
        metadata = metadata | {"checksums": _added(processes.all_gather(_own_checksums(items)))}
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


def checksum(array: jax.Array | np.ndarray) -> int:
    """A sum of the values' bits, which does not depend on how they are split."""
    values = np.asarray(array)
    return int(values.view(f"u{values.itemsize}").sum(dtype=np.uint64))


def _load(folder: Path, number: int, describe: Callable[[JsonDict], Items]) -> Checkpoint:
    # Without barriers: a process that meets damage would leave the others waiting at one.
    from orbax.checkpoint import v1 as ocp

    context, path = ocp.Context(), folder.resolve() / str(number)
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    with context:
        metadata: Any = ocp.checkpointables_metadata(path).custom_metadata
        if not metadata:
            raise ValueError("its metadata is missing")
        wanted = describe(metadata)
        return Checkpoint(number, ocp.load_checkpointables(path, wanted) if wanted else {}, metadata)


def _own_checksums(items: Items) -> dict[str, int]:
    """Of this process's shards. Orbax reads changed bytes without complaint."""

    def total(array: jax.Array) -> int:
        return sum(checksum(shard.data) for shard in array.addressable_shards if shard.replica_id == 0)

    return {name: sum(map(total, jax.tree.leaves(tree))) for name, tree in items.items()}


def _added(checksums: Sequence[dict[str, int]]) -> dict[str, int]:
    return {name: sum(own[name] for own in checksums) % 2**52 for name in checksums[0]}  # JSON holds that exactly
