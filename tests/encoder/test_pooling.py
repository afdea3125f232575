"""Poolingformer's second level, against a loop over the tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.models.pretrained import named_arrays, with_arrays
from tests.encoder.samples import call, randomized, small_config, weights, write_source
from tests.needs import needs, slow
from tests.tasks.samples import COLOURS, task_config, text_with, tiny_config, write_lines, write_model

pytestmark = pytest.mark.usefixtures("full_precision")

POOLED = {"pooling_layers": (0,), "pooling_window": 16, "pooling_kernel": 3, "pooling_stride": 2}
# 0 marks padding. The first row has it on the left and in a document, and the second on the right.
DOCUMENTS = np.array([[0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2], [1] * 16 + [0] * 3])


def by_token(config, arrays, hidden):
    """Both levels for one row after another, in float64. The first real token of a row is global."""
    heads, size = config.num_attention_heads, config.head_dim
    kernel, reach, method = config.pooling_kernel, config.pooling_window // 2, config.pooling_method

    def project(name, x):
        return (x @ arrays[f"{name}.kernel"] + arrays[f"{name}.bias"]).reshape(-1, heads, size)

    def mix(scores, values):
        weights = np.exp(scores - scores.max(0))
        return np.einsum("kh,khd->hd", weights / weights.sum(0), values)

    def attend(query, keys, values):
        return mix(np.einsum("hd,khd->kh", query, keys) / np.sqrt(size), values).ravel()

    def pool(x, name, members):
        if not method.endswith("ldconv"):
            return getattr(np, method)(x[members], axis=0)
        centre = members[0] + kernel // 2
        summary = x[members].mean(0) if method == "mean_ldconv" else x[centre] if centre in members else 0 * x[0]
        scores = (summary.ravel() @ arrays[f"pooled.{name}_pool.kernel"]).reshape(heads, kernel)
        return mix(scores.T[np.array(members) - members[0]], x[members])

    out = np.zeros_like(hidden)
    for x, documents, y in zip(hidden, DOCUMENTS, out, strict=True):
        real, first = np.flatnonzero(documents), np.argmax(documents > 0)
        for i in real:
            seen = [j for j in real if documents[j] == documents[i] and (abs(i - j) <= 2 or first in (i, j))]
            query, key, value = (project(name + "_global" * int(i == first), x) for name in ("query", "key", "value"))
            y[i] = attend(query[i], key[seen], value[seen])
        owner, source = "" if config.pooling_shares_weights else "pooled.", x if config.pooling_mix else y
        query, key, value = (project(owner + name, source) for name in ("query", "key", "value"))
        for i in real:
            own = [j for j in real if documents[j] == documents[i]]
            starts = [p for p in range(i - reach, i + reach - kernel + 2, config.pooling_stride) if p in own]
            pools = [[j for j in own if p <= j < p + kernel] for p in starts]
            y[i] += attend(
                query[i], *(np.array([pool(z, name, x) for x in pools]) for z, name in ((key, "key"), (value, "value")))
            )
    return out


@pytest.mark.parametrize(
    "fields",
    [
        {"pooling_method": "mean", "pooling_mix": True},
        slow({"pooling_method": "max", "pooling_shares_weights": True}),
        slow({"pooling_method": "ldconv", "pooling_kernel": 5, "pooling_stride": 4}),
        slow({"pooling_method": "mean_ldconv", "pooling_kernel": 2}),
    ],
)
def test_outputs_and_gradients_equal_the_loops(fields):
    config, random = small_config(**POOLED | fields), np.random.default_rng(0)
    layer = randomized(lf.LongformerSelfAttention, config)
    hidden, cotangent = random.normal(size=(2, 2, 19, 24))
    masks = {"attention_mask": DOCUMENTS > 0, "segment_ids": DOCUMENTS, "global_indices": np.array([[2], [0]])}

    def total(values):
        out = with_arrays(layer, values)(values["hidden"], **masks)
        return (out * cotangent).sum(), out

    values = {name: np.asarray(x, float) for name, x in weights(layer).items()} | {"hidden": hidden}
    gradients, out = jax.jit(jax.grad(total, has_aux=True))(values)
    np.testing.assert_allclose(out, by_token(config, values, hidden), atol=1e-4)
    for name, value in values.items():
        direction = random.normal(size=value.shape)
        moved = (values | {name: value + step * direction} for step in (1e-6, -1e-6))
        high, low = ((by_token(config, own, own["hidden"]) * cotangent).sum() for own in moved)
        assert (gradients[name] * direction).sum() == pytest.approx((high - low) / 2e-6, rel=1e-3, abs=2e-3), name


def test_with_rotary_positions_padding_on_the_left_changes_nothing():
    layer = randomized(lf.LongformerSelfAttention, small_config(**POOLED, position_embedding_type="rotary"))
    hidden = np.random.default_rng(0).normal(size=(1, 14, 24))
    rows = np.concatenate([np.pad(hidden, ((0, 0), sides, (0, 0)), constant_values=9) for sides in ((3, 0), (0, 3))])
    out = call(layer, hidden_states=rows, attention_mask=rows[..., 0] != 9)
    np.testing.assert_allclose(out[0, 3:], out[1, :-3], atol=1e-4)


def test_the_defaults_are_the_papers():
    config = lf.LongformerConfig(num_hidden_layers=24, pooling_layers="auto")
    assert [layer + 1 for layer in config.pooling_layers] == [15, 16, 17, 18, 19, 20]
    band = config.pooling_band(1)
    assert (band.left, band.right, band.dilation) == (128, 127, (4,))
    for fields, message in (({"pooling_layers": (24,)}, "from 0 to 23"), ({"pooling_window": 1020}, "a multiple of")):
        with pytest.raises(ValueError, match=message):
            dataclasses.replace(config, **fields)


@needs("slow")
def test_the_converter_changes_no_output_unless_weights_are_shared(tmp_path, capsys):
    lf.convert(write_source(tmp_path / "short"), tmp_path / "plain", max_length=40, window=8)
    ids, outputs = np.random.default_rng(0).integers(5, 99, (1, 40)), {}
    for name, flags, said in (
        ("plain", None, ""),
        ("own", ["--pooling_method=max"], "changes no output"),
        ("shared", ["--pooling_shares_weights"], "changes the outputs at once"),
    ):
        if flags:
            paths = [f"--model={tmp_path / 'plain'}", f"--output={tmp_path / name}"]
            assert main(["convert", *paths, "--pooling_layers=0,1", "--pooling_window=32", *flags]) == 0
        assert said in capsys.readouterr().out
        outputs[name] = call(lf.LongformerForMaskedLM.from_pretrained(tmp_path / name), input_ids=ids).logits
    config = lf.LongformerForMaskedLM.from_pretrained(tmp_path / "own").config
    assert (config.max_length, config.source_max_length) == (40, 20)
    np.testing.assert_allclose(outputs["own"], outputs["plain"], atol=1e-5)
    assert np.abs(outputs["shared"] - outputs["plain"]).max() > 0.1
    with pytest.raises(ValueError, match="already has a second level"):
        lf.convert(tmp_path / "own", tmp_path / "other", pooling_method="mean")
    with pytest.raises(ValueError, match="need pooling_layers"):
        lf.convert(tmp_path / "plain", tmp_path / "other", pooling_method="mean")


@needs("compare")
def test_transformers_refuses_a_second_level(tmp_path):
    import transformers

    randomized(lf.LongformerModel, small_config(**POOLED)).save_pretrained(tmp_path)
    for kind in (transformers.AutoModel, transformers.LongformerModel):
        with pytest.raises(Exception, match=r"trust_remote_code|attention_window"):
            kind.from_pretrained(tmp_path)


@needs("slow")
def test_the_example_config_adds_the_level_and_trains_it(tmp_path):
    random = np.random.default_rng(0)
    rows = [{"question": "who ?", "context": text_with(random, [x], longest=20), "answers": x} for x in COLOURS * 3]
    config = task_config("poolingformer", write_model(tmp_path / "start"), write_lines(tmp_path / "a.jsonl", rows))
    config.stages.epochs = 3
    model = lf.train(config, tmp_path / "run")
    assert (model.config.pooling_layers, model.config.attention_window, model.config.max_length) == ((0,), 256, 32)
    for name in ("value", "key_pool"):
        assert weights(model)[f"longformer.layers.0.attention.pooled.{name}.kernel"].any()


@needs("slow")
def test_only_the_second_level_reaches_evidence_outside_the_window():
    """No token is global. The first level reaches 2 tokens, the second 24, and the evidence is 10 to 20 away."""
    random = np.random.default_rng(0)
    ids, labels = random.integers(5, 11, (120, 32, 32)), random.integers(2, size=(120, 32))
    np.put_along_axis(ids, random.integers(10, 21, (120, 32, 1)), 11 + labels[..., None], axis=2)
    optimizer = optax.adam(0.005)

    def accuracy_on_new_batches(**fields):
        model = lf.LongformerForTokenClassification(tiny_config(**fields), rngs=nnx.Rngs(0))

        def loss(arrays, ids, labels):
            logits = with_arrays(model, arrays)(ids).logits[:, 0]
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits.argmax(1) == labels

        def step(carry, batch):
            gradients, right = jax.grad(loss, has_aux=True)(carry[0], *batch)
            updates, moments = optimizer.update(gradients, carry[1])
            return (optax.apply_updates(carry[0], updates), moments), right

        start = named_arrays(model)
        return jnp.mean(jax.lax.scan(step, (start, optimizer.init(start)), (ids, labels))[1][-20:])

    assert accuracy_on_new_batches(pooling_layers=(0,), pooling_window=48) > 0.97
    assert accuracy_on_new_batches() < 0.58
