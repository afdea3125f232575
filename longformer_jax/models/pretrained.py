"""Loading, saving and resizing: what the encoder, its heads and LED share."""

import dataclasses
import os
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from longformer_jax.errors import whole_number
from longformer_jax.models.encoder_config import LongformerConfig
from longformer_jax.models.loading import checked_arrays, open_model
from longformer_jax.weights import folder, names
from longformer_jax.weights.source import Source

_PER_TOKEN = ("embeddings.word", "lm_head.decoder", "lm_head.bias", "shared", "final_logits_bias")


class Pretrained(nnx.Module):
    CONFIG: ClassVar[Any] = LongformerConfig
    NAMES: ClassVar[Any] = names  # a module of `weights`

    config: Any

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | os.PathLike[str],
        revision: str | None = None,
        dtype: Any = None,
        implementation: str | None = None,
        *,
        remat: bool = False,
        residual_dtype: Any = None,
        **config_overrides: Any,
    ) -> Self:
        """Opens a model saved by this package, by transformers or by the authors' code.

        A head that the checkpoint lacks starts from random weights, and that is logged. Under `jax.set_mesh` with
        an `fsdp` axis, each device gets only its shard of the weights.

        Args:
            path_or_hub_id: A model folder, or a model on the Hugging Face hub.
            revision: A branch, tag or commit on the hub.
            dtype: The dtype of matmuls; float32 by default.
            implementation: The attention back end, as in `banded_attention`.
            remat: Recompute each layer in the backward pass.
            residual_dtype: The dtype of the hidden states inside the encoder's layers; float32 by default.
            **config_overrides: Fields of the config that hold no weights, such as `attention_window`.
        """
        options = {"dtype": dtype, "implementation": implementation, "remat": remat}
        if residual_dtype is not None:  # a user's subclass may not take it
            options["residual_dtype"] = residual_dtype
        return open_model(cls, Source(path_or_hub_id, revision), config_overrides, **options)

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Writes config.json and model.safetensors into the folder `path`, as transformers lays them out.

        Raises:
            ValueError: If the folder would not open again, as when layers were wrapped or a weight is NaN.
        """
        folder.write_folder(Path(path).expanduser(), self.stored_config(), names.to_stored(checked_arrays(self)))

    def stored_config(self) -> dict[str, Any]:
        """What config.json holds."""
        return {"architectures": [type(self).__name__], **self.config.to_dict()}

    def resize_token_embeddings(self, size: int, *, rngs: nnx.Rngs) -> None:
        """Cuts or extends the vocabulary in place. New tokens start near the old ones' mean."""
        config = dataclasses.replace(self.config, vocab_size=whole_number("size", size, 1))
        for path, node in list(nnx.iter_graph(self)):
            if isinstance(node, nnx.Module) and isinstance(getattr(node, "config", None), self.CONFIG):
                node.config = config  # type: ignore[attr-defined]
            elif isinstance(node, nnx.Param) and ".".join(map(str, path)).endswith(_PER_TOKEN):
                old = node[...]
                noise = jax.random.normal(rngs.params(), (max(0, size - len(old)), *old.shape[1:]), old.dtype)
                node.set_value(jnp.concatenate([old[:size], old.mean(0) + config.initializer_range * noise]))
