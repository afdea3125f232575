"""The models with their sequence and their weights split, against one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import longformer_jax as lf
from longformer_jax.models.pretrained import named_arrays, with_weights
from longformer_jax.tasks.mlm import predict_masked
from tests.encoder.samples import randomized, small_config
from tests.meshes import mesh_of, traffic
from tests.models.samples import small_model
from tests.needs import needs

pytestmark = pytest.mark.usefixtures("full_precision")

ONE_LAYER = {"num_hidden_layers": 1, "attention_window": 8, "max_position_embeddings": 1026}


def encoder(**fields):
    model = randomized(lf.LongformerModel, small_config(**ONE_LAYER | fields), remat=True)

    def loss(model, ids, key):
        masks = {"attention_mask": ids != 1, "global_attention_mask": ids == 0, "segment_ids": ids < 40}
        out = model(ids, **masks, max_global_tokens=3, dropout_key=key)
        return jnp.sin(out.last_hidden_state).mean() + out.pooler_output.mean()

    return model, loss


def masked_lm():
    def loss(model, ids, key):
        positions = np.broadcast_to(np.arange(2, ids.shape[1], 3), (len(ids), ids.shape[1] // 3))
        labels = np.where(positions % 5, positions % 50, -1)
        losses, right, scored = predict_masked(model, {"input_ids": ids, "positions": positions, "labels": labels}, key)
        return (losses + right).sum() / scored.sum()

    return randomized(lf.LongformerForMaskedLM, small_config(**ONE_LAYER)), loss


def char_lm(positions):
    def loss(model, ids, key):
        return jnp.sin(model(ids, dropout_key=key).logits).mean()

    return small_model(positions, attention_probs_dropout_prob=0.2), loss


MODELS = {
    "encoder": encoder,
    "rotary and pooled": lambda: encoder(position_embedding_type="rotary", pooling_layers=0, pooling_window=48),
    "masked LM": masked_lm,
    "relative char-LM": lambda: char_lm("relative"),
}


def compiled(model, loss, length, mesh=None):
    ids = np.random.default_rng(0).integers(2, 50, (4, length))
    ids[0, [0, length // 2 - 1, -1]], ids[1, length // 2], ids[1:3, :3], ids[2, -9:] = 0, 0, 1, 1
    with jax.set_mesh(mesh):
        if mesh is not None:
            model = with_weights(model, named_arrays(model))
            ids = jax.device_put(ids, NamedSharding(mesh, jax.P(None, "sequence" if length % 4 == 0 else None)))
        arguments = (model, ids, jax.random.key(0))
        return jax.jit(jax.value_and_grad(loss)).lower(*arguments).compile(), arguments


def assert_same(program, arguments, model, loss, length):
    alone, own_arguments = compiled(model, loss, length)
    (value, gradients), (wanted, wanted_gradients) = program(*arguments), alone(*own_arguments)
    assert float(value) == pytest.approx(float(wanted), rel=1e-5)
    for name, gradient in named_arrays(wanted_gradients).items():
        np.testing.assert_allclose(named_arrays(gradients)[name], gradient, atol=3e-6, rtol=1e-4, err_msg=name)


@needs("slow")
@pytest.mark.parametrize("name", MODELS)
def test_results_equal_one_devices_and_the_traffic_does_not_grow_with_the_length(name):
    (model, loss), mesh = MODELS[name](), mesh_of(fsdp=2, sequence=2)
    program, arguments = compiled(model, loss, 128, mesh)
    assert_same(program, arguments, model, loss, 128)
    assert traffic(program)["collective-permute"]
    assert traffic(program) == traffic(compiled(model, loss, 1024, mesh)[0])


@needs("slow")
@pytest.mark.parametrize("name", ["encoder", pytest.param("masked LM", marks=needs("exhaustive"))])
def test_a_length_that_the_mesh_does_not_divide(name):
    model, loss = MODELS[name]()
    assert_same(*compiled(model, loss, 13, mesh_of(sequence=4)), model, loss, 13)


def test_a_model_is_loaded_in_shards(tmp_path):
    model, _ = encoder()
    model.save_pretrained(tmp_path)
    with jax.set_mesh(mesh_of(fsdp=4)):
        loaded = named_arrays(lf.LongformerModel.from_pretrained(tmp_path))
    for name, array in named_arrays(model).items():
        assert loaded[name].addressable_data(0).size == array.size // (4 if array.ndim == 2 else 1)
        np.testing.assert_array_equal(loaded[name], array)


def test_explicit_axes_get_the_cure():
    model, _ = encoder()
    with jax.set_mesh(mesh_of(AxisType.Explicit, sequence=4)), pytest.raises(ValueError, match=r"AxisType\.Auto"):
        model([[5, 6, 7, 8]])
