"""Bad calls get a clear error, and back ends are chosen from the call and the device alone."""

import logging
import sys
import types

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import longformer_jax as lf
from longformer_jax.attention import backends
from longformer_jax.devices.cards import Device, describe_device, target_device
from tests.attention.cases import BACKENDS_WITH_BIAS, attention, slow_mosaic

X = np.ones((2, 10, 3, 16), np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": X[0]}, r"query must have shape \[batch, length, heads, head_dim\], not \(10, 3, 16\)"),
        ({"key": X[:, :5]}, r"key must have query's shape \(2, 10, 3, 16\), .* not \(2, 5, 3, 16\)"),
        ({"value": X.astype(np.float16)}, "value is float16 and query is float32"),
        ({"query": X.astype(np.int32)}, "query has dtype int32"),
        ({"window": 7}, "must be even, not 7"),
        ({"window": -2}, "window must be a whole number"),
        ({"window": 4.0}, "window must be a whole number"),
        ({"window": (1, 2, 3)}, r"a pair \(left, right\)"),
        ({"dilation": 0}, "1 is contiguous"),
        ({"dilation": (1, 2)}, "2 entries for 3 heads"),
        ({"attention_mask": np.ones((2, 9))}, r"attention_mask must have shape .*\(2, 10\), not \(2, 9\)"),
        ({"attention_mask": np.full((2, 10), 2)}, "attention_mask holds 2.*global_indices"),
        ({"attention_mask": np.full((2, 10), -1e9)}, "0 for padding"),
        ({"segment_ids": np.ones((2, 10))}, "segment_ids must be integers"),
        ({"segment_ids": np.full((2, 10), 2**32)}, "fit in 32 bits"),
        ({"global_indices": np.array([0, 1])}, r"shape \[2, globals\]"),
        ({"global_indices": np.array([[0], [10]])}, "holds 10. Use positions below 10"),
        ({"global_indices": np.ones((2, 10), bool)}, "integer positions, not bool"),
        ({"bias": np.ones((2, 3, 10, 4))}, r"\[2 or 1, 3 or 1, 10 or 1, 5\]"),
        ({"bias": np.ones((2, 3, 10, 1))}, "left \\+ right \\+ 1"),
        ({"bias": np.ones((2, 3, 10, 5), bool)}, "floating point"),
        ({"dropout_rate": 0.1}, "no dropout_key"),
        ({"dropout_rate": 0.1, "dropout_key": 3}, "one key"),
        ({"dropout_rate": 1.0}, "below 1"),
        ({"implementation": "flash"}, "'reference', 'chunked', 'splash', 'triton', 'mosaic'"),
        ({"implementation": "mosaic", "interpret": True}, "'mosaic' cannot run"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        lf.banded_attention(**{"query": X, "key": X, "value": X, "window": 4} | arguments)


@pytest.mark.parametrize("implementation", [*BACKENDS_WITH_BIAS, pytest.param("mosaic", marks=slow_mosaic)])
def test_a_traced_global_out_of_range_spoils_its_row_alone(implementation):
    x, indices = np.ones((2, 10, 1, 64), np.float16), np.array([[10, 3], [9, -1]])
    out = jax.jit(lambda indices: attention(implementation)(x, x, x, window=4, global_indices=indices))(indices)
    assert np.isnan(out[0]).all()
    np.testing.assert_allclose(out[1], 1, atol=1e-3)


def test_no_global_count_and_no_tokens_are_fine():
    np.testing.assert_allclose(lf.banded_attention(X, X, X, window=4, global_indices=[[], []]), 1, atol=1e-3)
    assert lf.banded_attention(X[:, :0], X[:, :0], X[:, :0], window=4).shape == (2, 0, 3, 16)


def test_a_traced_scale_acts_like_a_fixed_one():
    query, key, value = np.random.default_rng(0).normal(size=(3, *X.shape)).astype(np.float32)

    def attend(scale):
        return lf.banded_attention(query, key, value, window=4, scale=scale)

    np.testing.assert_allclose(jax.jit(attend)(0.5), attend(0.5), atol=1e-5)


def request(kind, **changes):
    return backends.Request(Device(kind), "bfloat16", 64)._replace(**changes)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("TPU v5 lite", "splash"),
        *[(kind, "chunked") for kind in ("cpu", "AMD Instinct MI300X", "Tesla T4", "NVIDIA T4G")],
        *[(f"NVIDIA {name}", "chunked") for name in ("GeForce RTX 2080 Ti", "GeForce GTX 1660", "TITAN RTX", "T1000")],
        *[(kind, "chunked") for kind in ("Tesla V100-SXM2-16GB", "Quadro RTX 8000")],
        *[(f"NVIDIA {name}", "triton") for name in ("A100-SXM4-80GB", "A10G", "L4", "B200", "GB10")],
        ("NVIDIA H100 80GB HBM3", "mosaic" if jax.__version_info__ >= (0, 11, 2) else "triton"),
        *[(f"NVIDIA {name}", "triton") for name in ("GeForce RTX 4090", "RTX A2000", "RTX 2000 Ada Generation")],
    ],
)
def test_the_default_back_end(kind, expected):
    assert backends.choose(None, request(kind)).name == expected


def test_a_described_device_wins_over_the_real_one():
    fields = dict.fromkeys(AbstractDevice.__annotations__) | {"device_kind": "NVIDIA L4"}
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("data",), abstract_device=AbstractDevice(**fields))):
        assert target_device().kind == "NVIDIA L4"


def test_a_fallback_is_logged_once_and_a_named_kernel_says_why_not(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("longformer_jax"), "propagate", True)
    too_wide = request("NVIDIA H200", head_dim=256)
    assert [backends.choose(None, too_wide).name for _ in range(2)] == ["chunked"] * 2
    assert caplog.text.count("head sizes up to 128, not 256") == 1
    with pytest.raises(ValueError, match="head sizes up to 128"):
        backends.choose("triton", too_wide)
    with pytest.raises(ValueError, match="or interpret=True, and the device is cpu"):
        backends.choose("triton", request("cpu"))


def test_a_jax_without_triton_falls_back(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("longformer_jax.attention.backends.triton")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.delattr("jax.experimental.pallas.triton", raising=False)
    assert backends.choose(None, request("NVIDIA L4")).name == "chunked"


def test_only_hopper_cards_are_taken_for_hopper():
    hopper = ("H100 80GB HBM3", "H100 PCIe", "H100L-94C", "H200 NVL", "GH200 480GB", "H800", "H20")
    others = ("A100-SXM4-80GB", "B200", "GB200", "L40S", "GeForce RTX 5090")
    assert tuple(name for name in hopper + others if Device(f"NVIDIA {name}").is_hopper) == hopper


@pytest.mark.parametrize(
    ("version", "changes", "message"),
    [
        ((0, 10, 2), {}, "need jax 0.11.2 or newer, and so Python 3.12.*Use 'triton'"),
        ((0, 11, 2), {"interpret": True}, "interpreting the Mosaic kernels needs jax 0.12.1"),
        ((0, 12, 1), {"device": Device("NVIDIA B200")}, "need a Hopper card.*the device is NVIDIA B200"),
        ((0, 12, 1), {"dtype": "float32"}, "take bfloat16 and float16, not float32"),
        ((0, 12, 1), {"head_dim": 256}, "head sizes 64 and 128, not 256. Use 'chunked'"),
        ((0, 12, 1), {"has_bias": True}, "take no bias.*Use 'triton'"),
    ],
)
def test_mosaic_says_why_it_cannot_run(version, changes, message, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    with pytest.raises(ValueError, match=message):
        backends.choose("mosaic", request("NVIDIA H100 PCIe", **changes))


def test_a_2_in_a_traced_mask_makes_its_row_nan_and_leaves_the_others_gradients():
    mask = np.ones((2, 10), np.int32)
    mask[1, 3] = 2

    @jax.jit
    def out_and_gradient(mask):
        out, pull_back = jax.vjp(lambda value: lf.banded_attention(X, X, value, window=4, attention_mask=mask), X)
        return out, pull_back(X)[0]

    (out, gradient), (right, right_gradient) = out_and_gradient(mask), out_and_gradient(mask > 0)
    assert np.isnan(out[1]).all()
    np.testing.assert_array_equal([out[0], gradient[0]], [right[0], right_gradient[0]])


@pytest.mark.parametrize(
    ("kind", "capability", "best"),
    [("GRID A100D-40C", "8.0", True), ("NVIDIA Graphics Device", "7.5", False), ("AMD Instinct", "gfx90a", False)],
)
def test_a_present_card_is_classed_by_its_compute_capability(kind, capability, best):
    device = describe_device(types.SimpleNamespace(device_kind=kind, compute_capability=capability))
    assert (backends.named("triton").obstacle(backends.Request(device, "bfloat16", 64)) is None) == best
    assert describe_device(types.SimpleNamespace(device_kind="GRID H100L-94C", compute_capability="9.0")).is_hopper
