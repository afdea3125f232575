import jax
import numpy as np
import pytest
from flax import nnx

import longformer_jax as lf
from tests.encoder.samples import call, randomized, small_config, weights
from tests.needs import needs

pytestmark = pytest.mark.usefixtures("full_precision")

IDS = np.random.default_rng(0).integers(3, 50, (2, 19))


@pytest.fixture(scope="module")
def model():
    return randomized(lf.LongformerForMaskedLM, small_config())


def test_logits_at_chosen_positions_are_those_of_a_full_pass(model):
    places = np.array([[4, 0, 4], [18, 2, 7]])
    expected = np.take_along_axis(call(model, input_ids=IDS).logits, places[..., None], axis=1)
    np.testing.assert_allclose(call(model, input_ids=IDS, logit_positions=places).logits, expected, atol=1e-5)


@needs("slow")
def test_rotary_positions_take_vectors_of_any_length_and_depend_on_distances_alone():
    model = randomized(lf.LongformerModel, small_config(position_embedding_type="rotary"))
    assert "embeddings.position" not in weights(model)
    vectors = np.random.default_rng(0).normal(size=(1, 100, 24)).astype(np.float32)
    plain, shifted, stretched = (
        call(model, inputs_embeds=vectors, global_indices=np.array([[3]]), position_ids=positions).last_hidden_state
        for positions in (None, np.arange(100)[None] + 10**6, 2 * np.arange(100)[None])
    )
    np.testing.assert_allclose(plain, shifted, atol=1e-4)
    assert np.abs(plain - stretched).max() > 0.1


@needs("slow")
def test_dropout_and_gradients_depend_on_neither_remat_nor_the_other_rows():
    keys = jax.random.split(jax.random.key(0), 2)

    def first_row(rows, remat):
        def loss(model):
            places = np.zeros((rows, 1), int)
            return model(IDS[:rows], global_indices=places, dropout_key=keys[:rows]).last_hidden_state[0, :, 0].sum()

        return weights(jax.jit(jax.grad(loss))(randomized(lf.LongformerModel, small_config(), remat=remat)))

    plain, other = first_row(2, remat=False), first_row(1, remat=True)
    assert np.abs(plain["layers.0.attention.value_global.kernel"]).max() > 0
    for name in plain:
        np.testing.assert_allclose(plain[name], other[name], atol=1e-4)


def test_bfloat16_stays_near_float32(model):
    inputs = {"input_ids": IDS, "global_indices": np.array([[0], [5]])}
    low = call(randomized(lf.LongformerForMaskedLM, small_config(), dtype="bfloat16"), **inputs).logits
    assert low.dtype == np.float32
    assert 1e-4 < np.abs(low - call(model, **inputs).logits).mean() < 0.05


@needs("slow")
@pytest.mark.parametrize("tied", [True, False])
def test_resizing_keeps_the_old_tokens_and_survives_saving(tied, tmp_path):
    model = randomized(lf.LongformerForMaskedLM, small_config(tie_word_embeddings=tied))
    before = call(model, input_ids=IDS).logits
    model.resize_token_embeddings(53, rngs=nnx.Rngs(0))
    model.save_pretrained(tmp_path)
    reopened = lf.LongformerForMaskedLM.from_pretrained(tmp_path)
    assert jax.tree.structure(reopened) == jax.tree.structure(model)
    after = call(reopened, input_ids=IDS).logits
    assert after.shape[2] == 53
    np.testing.assert_allclose(after[..., :50], before, atol=1e-5)
    assert len(np.unique(weights(model)["longformer.embeddings.word"][50:, 0])) == 3
    model.resize_token_embeddings(7, rngs=nnx.Rngs(0))
    assert weights(model)["lm_head.bias"].shape == (7,)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": np.full((1, 65), 5)}, "has 65 tokens, and the model takes 64"),
        ({"input_ids": IDS * 0 + 50}, "input_ids holds 50, but ids run from 0 to 49"),
        ({"input_ids": IDS * 0 - 100}, "input_ids holds -100"),
        ({"input_ids": IDS + 2**32}, "input_ids holds 42"),
        ({"input_ids": IDS[0]}, r"shape \[batch, length\]"),
        ({"input_ids": [[1, 2], [3]]}, "all of one length"),
        ({"input_ids": None}, "either input_ids or inputs_embeds"),
        ({"input_ids": None, "inputs_embeds": np.ones((1, 3, 5))}, r"\[batch, length, 24\]"),
        ({"token_type_ids": IDS * 0 + 2}, "token_type_ids holds 2"),
        ({"position_ids": IDS * 0 + 66}, "position_ids holds 66"),
        ({"attention_mask": IDS * 0 + 2}, "attention_mask holds 2.*global_attention_mask"),
        ({"attention_mask": IDS[:, 1:] > 0}, "attention_mask must have shape"),
        ({"global_attention_mask": IDS * 0 + 3}, "global_attention_mask holds 3"),
        ({"global_attention_mask": IDS > 0, "global_indices": [[0], [0]]}, "not both"),
        ({"global_indices": [[0], [19]]}, "global_indices holds 19"),
        ({"logit_positions": [[0], [19]]}, "logit_positions holds 19"),
    ],
)
def test_bad_input_gets_a_clear_error(model, inputs, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: model(**{"input_ids": IDS} | inputs))


def test_under_jit_an_id_out_of_range_gives_nan(model):
    logits = call(model, input_ids=np.where(np.arange(19) == 3, [[50], [7]], IDS)).logits
    assert np.isnan(logits[0, 3]).all()
    assert np.isfinite(logits[1]).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attention_window": 5}, "must be even"),
        ({"attention_window": (4, 4, 4)}, "3 entries for 2 layers"),
        ({"attention_dilation": 0}, "at least 1"),
        ({"hidden_size": 25}, "multiple of num_attention_heads"),
        ({"hidden_act": "mish"}, "hidden_act must be one of"),
        ({"vocab_size": 1}, "pad_token_id .* below vocab_size"),
    ],
)
def test_a_bad_config_gets_a_clear_error(fields, message):
    with pytest.raises(ValueError, match=message):
        small_config(**fields)


def test_the_default_model_has_longformer_bases_parameter_counts():
    for kind, count in ((lf.LongformerModel, 148_659_456), (lf.LongformerForMaskedLM, 148_711_257)):
        model = nnx.eval_shape(lambda kind=kind: kind(lf.LongformerConfig(), rngs=nnx.Rngs(0)))
        assert sum(array.size for array in jax.tree.leaves(model)) == count


@needs("slow")
def test_a_bfloat16_residual_stream_stays_close_and_gives_float32():
    config = lf.LongformerConfig(
        vocab_size=50, hidden_size=32, num_attention_heads=2, num_hidden_layers=2, attention_window=8
    )
    ids = np.random.default_rng(0).integers(3, 50, (1, 300))

    def encode(**options):
        model = randomized(lf.LongformerModel, config, **options)
        return jax.jit(lambda model: model(ids, global_indices=[[0]]).last_hidden_state)(model)

    exact, rounded = encode(), encode(residual_dtype="bfloat16")
    assert rounded.dtype == np.float32
    assert (rounded.astype("bfloat16") == rounded).all()
    assert np.linalg.norm(rounded - exact) < 0.03 * np.linalg.norm(exact)
    with pytest.raises(ValueError, match="residual_dtype must be one of"):
        encode(residual_dtype="float16")
