import jax.numpy as jnp
import numpy as np
from flax import nnx

import longformer_jax as lf
from longformer_jax.models.pretrained import named_arrays, with_arrays

TEXT = np.random.default_rng(0).integers(0, 256, 150).astype(np.uint8)


def small_model(positions="relative", *, remat=False, dtype=None, **fields):
    """Its weights are large and all random, so that every term shows in the logits."""
    config = lf.CharLMConfig(
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=64,
        attention_window=(6, 20),
        attention_dilation=(1, (3, 1, 2)),
        position_embedding_type=positions,
        **fields,
    )
    model = nnx.eval_shape(lambda: lf.CharLM(config, rngs=nnx.Rngs(0), remat=remat, dtype=dtype))
    random = np.random.default_rng(0)
    arrays = {name: random.normal("scale" in name, 0.2, x.shape) for name, x in named_arrays(model).items()}
    return with_arrays(model, {name: jnp.asarray(x, jnp.float32) for name, x in arrays.items()})
