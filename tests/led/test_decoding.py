import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import longformer_jax as lf
from longformer_jax.models.led.decoding import SpecialTokens, decode
from longformer_jax.models.pretrained import named_arrays, with_arrays
from longformer_jax.weights.generation import GenerationSettings
from tests.encoder.samples import randomized
from tests.led.samples import led_config, sources
from tests.needs import needs

pytestmark = pytest.mark.usefixtures("full_precision")

LED = lf.LEDForConditionalGeneration
AS_BART_LARGE_CNN = {"num_beams": 4, "length_penalty": 2.0, "min_length": 5, "max_length": 14, "early_stopping": True}
AS_BART_LARGE_CNN |= {"no_repeat_ngram_size": 3, "forced_bos_token_id": 0, "forced_eos_token_id": 2}


def varied_model(**fields):
    """Its output depends much on the source and on its own last tokens, and often ends early."""
    model = randomized(LED, led_config(encoder_layers=1, attention_window=4, **fields))
    arrays = {name: x * 0.1 if "bias" in name else x for name, x in named_arrays(model).items()}
    arrays |= {name: 3 * x for name, x in arrays.items() if re.search(r"decoder.*(query|key).kernel|position", name)}
    return with_arrays(model, arrays | {"final_logits_bias": jnp.zeros(12).at[2].set(1.0)})


@needs("compare")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_beams": 1, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "early_stopping": False, "length_penalty": 0.7, "min_length": 0, "repetition_penalty": 1.5},
        {"num_beams": 2, "early_stopping": "never", "forced_eos_token_id": None, "max_new_tokens": 7},
        {"num_beams": 3, "num_return_sequences": 2, "decoder_input_ids": [[0, 5]] * 24, "max_new_tokens": 8},
        {"num_beams": 1, "decoder_input_ids": [[2, 0, 7]] * 24, "min_new_tokens": 3},
        {"num_beams": 1, "bad_words_ids": ((4,), (2,), (0, 6), (9, 9), (7, 5, 3)), "begin_suppress_tokens": (8, 10)},
        {"num_beams": 2, "suppress_tokens": (5, 9), "begin_suppress_tokens": (3, 4, 6), "forced_bos_token_id": None},
    ],
)
def test_tokens_equal_those_of_transformers(tmp_path, changes):
    import torch

    varied_model(generation=AS_BART_LARGE_CNN).save_pretrained(tmp_path)
    ids, mask = sources(rows=24)
    ours = np.asarray(LED.from_pretrained(tmp_path).generate(ids, attention_mask=mask, **changes))
    first = torch.zeros(ids.shape, dtype=int).index_fill(1, torch.tensor([0]), 1)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    changes = {
        name: torch.tensor(x) if isinstance(x, list) else json.loads(json.dumps(x)) for name, x in changes.items()
    }
    theirs = peer.generate(torch.tensor(ids), attention_mask=torch.tensor(mask), global_attention_mask=first, **changes)
    np.testing.assert_equal(ours, np.pad(theirs, ((0, 0), (0, ours.shape[1] - theirs.shape[1])), constant_values=1))
    assert len(np.unique(ours, axis=0)) > 5
    assert len(set((ours[:, 1:] == 2).argmax(axis=1))) > 1


@needs("slow")
def test_bfloat16_with_a_second_level_stays_near_float32():
    config, (ids, mask) = led_config(pooling_layers=(1,), pooling_window=16, decoder_layers=1), sources(rows=2)

    @jax.jit
    def logits_and_tokens(model):
        return model(ids, attention_mask=mask, labels=ids[:, :5]).logits, model.generate(ids, max_length=3, num_beams=2)

    exact = jax.jit(lambda model: model(ids, attention_mask=mask, labels=ids[:, :5]).logits)(randomized(LED, config))
    rounded, tokens = logits_and_tokens(randomized(LED, config, dtype="bfloat16"))
    assert 1e-4 < np.abs(rounded - exact).max() < 0.2
    assert (tokens >= 0).all()


def test_the_source_is_encoded_once_and_never_copied_for_a_beam():
    ids, _ = sources(rows=3, length=37)
    program = jax.jit(lambda model: model.generate(ids, num_beams=5, max_length=9)).lower(varied_model()).as_text()
    shapes = {tuple(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)xf32>", program)}
    assert (3, 2, 37, 12) in shapes  # the keys, by head
    assert (3, 2, 5, 37) in shapes  # the beams' scores on them
    assert not [shape for shape in shapes if 37 in shape and np.prod(shape) >= 3 * 5 * 37 * 24]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 0}, [0.1, 0.4, 0.3, 0.2]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 9 / 30, 4 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 3 / 7, 0]),
        ({"top_p": 0.75}, [0, 4 / 9, 3 / 9, 2 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 3 / 7, 0]),
    ],
)
def test_samples_follow_the_cut_distribution(settings, expected):
    def step(cache, tokens, position):
        return jnp.broadcast_to(jnp.log(jnp.array([0.1, 0.4, 0.3, 0.2])), (len(tokens), 4)), cache

    chosen = GenerationSettings(do_sample=True, max_length=11, **settings)
    sample = jax.jit(lambda keys: decode(step, None, jnp.zeros((1000, 1), int), SpecialTokens(9, 9), chosen, keys))
    tokens = np.asarray(sample(jax.random.split(jax.random.key(0), 1000)))[:, 1:]
    np.testing.assert_allclose(np.bincount(tokens.ravel(), minlength=4) / tokens.size, expected, atol=0.015)
    assert (tokens[:, 0] != tokens[:, 1]).mean() > 0.4


@needs("slow")
def test_a_sample_depends_on_its_rows_key():
    keys, model = jax.random.split(jax.random.key(0), 2)[np.array([0, 0, 1])], varied_model()
    settings = {"do_sample": True, "temperature": 3.0, "min_length": 9, "max_length": 9}
    first, same, other = model.generate([[0, 5, 6, 2]] * 3, key=keys, **settings).tolist()
    assert first == same != other


@pytest.mark.parametrize("beams", [1, 2])
def test_a_row_of_nan_gives_no_tokens(beams):
    def step(cache, tokens, position):
        return jnp.repeat(jnp.array([[0.0, 1, 2, 3], [0, 1, jnp.nan, 3]]), beams, axis=0), cache

    settings = GenerationSettings(max_length=3, num_beams=beams)
    tokens = jax.jit(lambda: decode(step, None, jnp.zeros((2, 1), int), SpecialTokens(1, 2), settings, None))()
    assert tokens.tolist() == [[0, 3, 3], [-1, -1, -1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 16}, "max_length is 17, past the decoder's limit of 16"),
        ({"do_sample": True, "num_beams": 1}, "needs a key"),
        ({"do_sample": True}, "Pass num_beams=1"),
        ({"num_beam": 2}, "Did you mean num_beams"),
        ({"temperature": 0}, "temperature must be"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        varied_model(generation=AS_BART_LARGE_CNN).generate([[0, 2]], **settings)


@pytest.mark.parametrize(
    ("stored", "expected", "refused"),
    [
        ({"temperature": 0, "top_k": -1, "forced_eos_token_id": [2]}, {"top_k": 0, "forced_eos_token_id": 2}, []),
        ({"do_sample": True, "temperature": 0.0, "num_beams": 4.0}, {"num_beams": 4}, []),
        ({"use_cache": True, "mine": [1], "min_p": 0.1, "bad_words_ids": [[3, 4]]}, None, []),
        ({"min_p": 0.1, "do_sample": True}, None, ["min_p"]),
        ({"forced_eos_token_id": [2, 3], "num_beams": 2}, None, ["forced_eos_token_id"]),
        (
            {"dola_layers": "high", "num_beam_groups": 1, "transformers_version": "5"},
            {"dola_layers": "high"},
            ["dola_layers"],
        ),
    ],
)
def test_stored_settings_are_kept_and_those_that_would_change_the_output_are_known(stored, expected, refused):
    settings = GenerationSettings.from_dict(stored)
    assert (settings.to_dict(), settings.not_followed()) == (expected or stored, refused)


def test_a_setting_that_decoding_cannot_follow_is_saved_and_refused_until_it_is_turned_off(tmp_path):
    varied_model(generation=GenerationSettings.from_dict({"encoder_no_repeat_ngram_size": 2})).save_pretrained(tmp_path)
    assert transformers.GenerationConfig.from_pretrained(tmp_path).encoder_no_repeat_ngram_size == 2
    model = LED.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="encoder_no_repeat_ngram_size=2, which decoding cannot follow"):
        model.generate([[0, 2]], max_length=3)
    assert jax.eval_shape(lambda: model.generate([[0, 2]], max_length=3, encoder_no_repeat_ngram_size=None)).shape == (
        1,
        3,
    )


@needs("slow")
def test_embeddings_stand_for_ids_and_samples_share_their_source():
    model, (ids, mask) = varied_model(decoder_layers=1), sources(rows=2)
    sampling = {"do_sample": True, "temperature": 9.0, "min_length": 9, "max_length": 9, "num_return_sequences": 3}

    @jax.jit
    def run(model, **given):
        given |= {"attention_mask": mask}
        whole, tokens = model(**given, labels=ids[:, :3]), model.generate(**given, key=jax.random.key(0), **sampling)
        return model.encode(**given), whole.encoder_last_hidden_state, whole.logits, tokens

    by_ids, by_embeddings = run(model, input_ids=ids), run(model, inputs_embeds=model.shared[...][ids])
    for one, other in [*zip(by_ids, by_embeddings, strict=True), by_ids[:2]]:
        np.testing.assert_allclose(one, other, atol=1e-5)
    assert np.unique(by_ids[3], axis=0).shape == (6, 9)
