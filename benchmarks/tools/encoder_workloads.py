"""The same base-size work in this package and in transformers, each giving a function to time and its first result."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

LENGTH, SHORT_LENGTH, MATMUL_SIZE = 4096, 128, 2048

Workload = Callable[[], np.ndarray]


def token_ids(length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(5, 50_000, (1, length))


def masked_batch(length: int = LENGTH) -> dict[str, np.ndarray]:
    ids = token_ids(length)
    positions = np.sort(np.random.default_rng(1).permutation(length)[: round(0.15 * length)])[None]
    labels = ids[0, positions]
    ids[0, positions] = 50_264
    return {"input_ids": ids, "positions": positions, "labels": labels}


def mlm_program(
    mesh: Any, rows: int, length: int = LENGTH, model: Any = None, **settings: Any
) -> tuple[Any, dict[str, np.ndarray]]:
    """The training loop's own step for configs/mlm.py, on a model and a batch that need no files."""
    import longformer_jax as lf
    from longformer_jax.tasks.mlm import MaskedLMTask
    from longformer_jax.tasks.starting_model import StartingModel
    from longformer_jax.training.config import split_stages
    from longformer_jax.training.step import StageProgram
    from longformer_jax.weights.folder import Source

    config = lf.load_config("mlm")
    config.update(settings)
    config.data.path = __file__  # never read
    task = MaskedLMTask(config)
    task.starting_model = StartingModel(
        model or lf.LongformerConfig(), cast(Any, None), Source(".")
    )  # the step needs no tokenizer
    batch = {name: np.repeat(array, rows, axis=0).astype(np.int32) for name, array in masked_batch(length).items()}
    return StageProgram(task, split_stages(config)[0], mesh), batch


def write_model(folder: Path) -> None:
    from flax import nnx

    import longformer_jax as lf

    lf.LongformerForMaskedLM(lf.LongformerConfig(), rngs=nnx.Rngs(0)).save_pretrained(folder)


def ours(work: str, folder: Path) -> Workload:
    import jax

    import longformer_jax as lf
    from longformer_jax.devices.mesh import arrange
    from longformer_jax.models.pretrained import named_arrays

    if work == "matmul":
        square = jax.numpy.ones((MATMUL_SIZE, MATMUL_SIZE))
        return lambda: np.asarray(square @ square)
    model = lf.LongformerForMaskedLM.from_pretrained(folder, implementation="reference" if "dense" in work else None)
    if work == "training":
        program, batch = mlm_program(arrange(jax.local_devices()[:1]), rows=1)
        step, state = program.compile(program.trace(batch, 1)), program.first_state(named_arrays(model))

        def train() -> np.ndarray:
            nonlocal state
            state, metrics = jax.block_until_ready(step(state, *program.step_arguments(batch, 1)))
            return np.asarray(metrics["loss"])

        return train
    ids = token_ids(LENGTH if work == "inference" else SHORT_LENGTH)
    places = np.zeros((1, 1), int) if work == "inference" else None
    encode = jax.jit(lambda encoder, ids, places: encoder(ids, global_indices=places).last_hidden_state)
    return lambda: np.asarray(encode(model.backbone, ids, places))


def theirs(work: str, folder: Path) -> Workload:
    import torch
    import transformers

    if work == "matmul":
        square = torch.ones(MATMUL_SIZE, MATMUL_SIZE)
        return lambda: (square @ square).numpy()
    model: Any = transformers.LongformerForMaskedLM.from_pretrained(folder)
    if work == "inference":
        ids, first = torch.tensor(token_ids(LENGTH)), (torch.arange(LENGTH) == 0)[None].long()
        return torch.no_grad()(lambda: model.longformer(ids, global_attention_mask=first).last_hidden_state.numpy())
    batch = {name: torch.tensor(array) for name, array in masked_batch().items()}
    labels = torch.full((1, LENGTH), -100).scatter(1, batch["positions"], batch["labels"])
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=6e-8, fused=True)

    def train() -> np.ndarray:
        loss = model(batch["input_ids"], labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().numpy()

    return train
