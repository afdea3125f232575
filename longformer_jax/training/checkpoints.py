"""Orbax checkpoints. Its v1 API is still experimental, so only this file imports it."""

from pathlib import Path
from typing import Any

import optax
from orbax.checkpoint import v1 as ocp

from longformer_jax.training.step import TrainState


def latest_step(folder: Path) -> int | None:
    """Orbax names a checkpoint by its step only once it is whole."""
    return max((int(path.name) for path in folder.glob("*") if path.name.isdigit()), default=None)


def load_state(folder: Path, step: int, abstract: TrainState) -> TrainState:
    loaded: Any = ocp.load_checkpointables(folder.resolve() / str(step), _items(abstract))
    return TrainState(loaded["params"], optax.ScaleByAdamState(**loaded["optimizer"]))


def load_metadata(folder: Path, step: int) -> Any:
    return ocp.checkpointables_metadata(folder.resolve() / str(step)).custom_metadata


def load_params(folder: Path, step: int, abstract: dict[str, Any]) -> dict[str, Any]:
    loaded: Any = ocp.load_checkpointables(folder.resolve() / str(step), {"params": abstract})
    return loaded["params"]


class CheckpointWriter:
    """Saves in the background. Closing waits for the last save."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._checkpointer = ocp.training.Checkpointer(
            folder.resolve(),
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
            lightweight_initialize=True,  # a kill may have left an old checkpoint half deleted
        )

    def save(self, step: int, state: TrainState, metadata: dict[str, Any]) -> None:
        self._checkpointer.save_checkpointables_async(step, _items(state), force=True, custom_metadata=metadata)

    def save_params(self, number: int, params: dict[str, Any], metadata: dict[str, Any]) -> None:
        """Waits until they are written."""
        self._checkpointer.save_checkpointables(number, {"params": params}, force=True, custom_metadata=metadata)

    def close(self) -> None:
        self._checkpointer.wait()
        self._checkpointer.close()


def _items(state: TrainState) -> dict[str, Any]:
    return {"params": state.params, "optimizer": state.optimizer._asdict()}
