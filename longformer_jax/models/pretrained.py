"""Loading, saving and resizing: what the encoder, its heads and LED share."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from longformer_jax.errors import UsageError, whole_number
from longformer_jax.models.config import FORMAT_VERSION
from longformer_jax.models.encoder_config import LongformerConfig
from longformer_jax.models.state import named_arrays, with_arrays
from longformer_jax.weights import folder, names
from longformer_jax.weights.source import Source

logger = logging.getLogger(__name__)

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
        **config_overrides: Any,
    ) -> Self:
        """Opens a model saved by this package, by transformers or by the authors' code.

        A head that the checkpoint lacks starts from random weights, and that is logged.

        Args:
            path_or_hub_id: A model folder, or a model on the Hugging Face hub.
            revision: A branch, tag or commit on the hub.
            dtype: The dtype of matmuls; float32 by default.
            implementation: The attention back end, as in `banded_attention`.
            remat: Recompute each layer in the backward pass.
            **config_overrides: Fields of the config that hold no weights, such as `attention_window`.
        """
        source = Source(path_or_hub_id, revision)
        return cls._open(source, config_overrides, dtype=dtype, implementation=implementation, remat=remat)

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Writes config.json and model.safetensors into the folder `path`, as transformers lays them out."""
        folder.write_folder(Path(path).expanduser(), self.stored_config(), names.to_stored(named_arrays(self)))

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

    @classmethod
    def _read_config(cls, source: Source) -> dict[str, Any]:
        return folder.read_config(source, FORMAT_VERSION)

    @classmethod
    def _open(cls, source: Source, overrides: Mapping[str, Any], **options: Any) -> Self:
        stored = cls._read_config(source)
        config = cls.CONFIG.from_dict(stored, **overrides)
        arrays = cls.NAMES.canonical(folder.read_arrays(source), config.tie_word_embeddings)
        if not config.tie_word_embeddings and stored.get("tie_word_embeddings", True) and "lm_head.bias" in arrays:
            arrays.setdefault(names.DECODER, arrays[names.WORDS])  # the caller asked to untie it
        return cls._from_arrays(config, arrays, source.name, **options)

    @classmethod
    def _from_arrays(
        cls,
        config: Any,
        stored: Mapping[str, np.ndarray],
        origin: str,
        needs_head: bool = False,
        **options: Any,
    ) -> Self:
        """`stored` has transformers' names, made canonical."""
        if config.tie_word_embeddings and names.DECODER in stored:
            logger.warning("The decoder in %s differs from the word embeddings, so they stay untied.", origin)
            config = dataclasses.replace(config, tie_word_embeddings=False)

        def build() -> Any:
            return cls(config, rngs=nnx.Rngs(0), **options)  # type: ignore[call-arg]

        model = nnx.eval_shape(build)
        shapes = {name: array.shape for name, array in named_arrays(model).items()}
        arrays: dict[str, Any] = cls.NAMES.from_stored(stored, shapes, origin)
        if fresh := sorted(shapes.keys() - arrays.keys()):
            heads = " and ".join(sorted({names.part_of(name) for name in fresh}))
            if needs_head:
                raise UsageError(f"{origin} has no {heads}, and a random one is of no use here. Train it first.")
            logger.warning("%s has no %s, which starts from random weights. Train it before use.", origin, heads)
            # Under jit, the weights that are not asked for are never drawn.
            arrays |= jax.jit(lambda: {name: x for name, x in named_arrays(build()).items() if name in fresh})()
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise UsageError(f"Tensor {name} in {origin} holds NaN or infinity. Use an earlier copy of the model.")
        return with_arrays(model, {name: jnp.asarray(array, jnp.float32) for name, array in arrays.items()})
