"""Compiles the Mosaic kernels to an H100's machine code, and reads what came out."""

import dataclasses
import re

import jax
import pytest

import longformer_jax as lf
from benchmarks.cards import CARDS, compile_for
from benchmarks.kernel_resources import Call, measure
from tests.attention.cases import Case
from tests.attention.test_gpu_compilation import KERNELS, compiled_text, kernels_in
from tests.needs import needs

pytestmark = needs("cross-compile")

HEADLINE = Case(4096, 512, batch=8, heads=12, head_dim=64, dtype="bfloat16")


@pytest.mark.parametrize(
    "call",
    [
        Call("bfloat16", 64, "plain"),
        Call("float16", 64, "masks"),
        Call("float16", 128, "plain"),
        Call("bfloat16", 128, "masks"),
    ],
    ids=lambda call: "-".join(map(str, call)),
)
def test_every_shipped_tiling_uses_the_tensor_cores_and_spills_nothing(call):
    from longformer_jax.attention.mosaic.pipeline import REGISTERS

    kernels = measure("h100", "mosaic", call)
    assert {kernel.kernel for kernel in kernels} == KERNELS | ({"backward_global_keys"} if "masks" in call else set())
    for kernel in kernels:
        assert kernel.spilled_bytes == 0
        assert kernel.shared_bytes <= CARDS["h100"].shared_memory
        assert "HGMMA" in kernel.assembly
        assert "UTMALDG" in kernel.assembly  # a TMA load
        assert not re.search(r"\b(ATOMG?|REDG?|UTMAREDG)\.", kernel.assembly)
        assert "Performance Loss" not in kernel.remarks  # as when ptxas serialises wgmma
        computing = kernel.threads // 128 - 1
        if computing in REGISTERS:
            more, fewer = REGISTERS[computing]
            assert computing * more + fewer <= (computing + 1) * kernel.registers  # or the kernel would hang


def test_the_headline_call_copies_nothing():
    text = compiled_text("h100", HEADLINE, implementation="mosaic")
    assert kernels_in(text, "mosaic") == KERNELS
    entry = text[text.index("ENTRY") :]
    made_by = set(re.findall(r"= \(?bf16\[[\d,]+\].*? ([\w-]+)\(", entry))
    assert made_by == {"parameter", "custom-call", "get-tuple-element", "tuple"}


def test_odd_sizes_and_mixed_dilation_compile_under_vmap():
    """A decoding step's few rows, where the copy engine's tiles are larger than the arrays."""
    case = dataclasses.replace(HEADLINE, length=5, batch=1, heads=3, dilation=(1, 3, 1), dropout=0.1)

    def forward(x):
        return lf.banded_attention(x, x, x, **case.options(), implementation="mosaic")

    text = compile_for("h100", jax.vmap(forward), jax.ShapeDtypeStruct((2, 1, 5, 3, 64), "bfloat16")).as_text()
    assert kernels_in(text, "mosaic") == {"forward"}
