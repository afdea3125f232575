"""Compiles the Mosaic kernels to an H100's machine code, and reads what came out."""

import dataclasses
import re

import jax
import pytest

import longformer_jax as lf
from benchmarks.cards import CARDS, compile_for
from benchmarks.hlo import launches
from benchmarks.kernel_resources import FEATURES, Call, measure
from tests.attention.cases import Case
from tests.attention.test_gpu_compilation import KERNELS, compiled_text, kernels_in
from tests.needs import needs

pytestmark = needs("cross-compile")

HEADLINE = Case(4096, 512, batch=8, heads=12, head_dim=64, dtype="bfloat16")


GLOBAL_KERNELS = {"forward_global_rows", "backward_global_rows", "backward_global_keys"}


@pytest.mark.parametrize(
    "call",
    [
        Call("bfloat16", 64, "plain"),
        Call("bfloat16", 64, "relative"),
        Call("bfloat16", 64, "encoder"),
        *(
            pytest.param(Call(*call), marks=needs("exhaustive"))
            for call in (("float16", 64, "masks"), ("float16", 64, "relative-masks"), ("float16", 128, "masks"))
        ),
        Call("float16", 128, "projected"),
    ],
    ids=lambda call: "-".join(map(str, call)),
)
def test_every_shipped_tiling_uses_the_tensor_cores_and_spills_little(call):
    from longformer_jax.attention.mosaic.pipeline import REGISTERS

    kernels = measure("h100", "mosaic", call)
    more = {"global": GLOBAL_KERNELS, "projected": {"backward_keys_of_rows"}}
    assert {kernel.kernel for kernel in kernels} == KERNELS.union(*(more.get(x, ()) for x in FEATURES[call.features]))
    for kernel in kernels:
        assert kernel.spilled_bytes <= 64
        assert kernel.shared_bytes <= CARDS["h100"].shared_memory
        assert "HGMMA" in kernel.assembly
        assert "UTMALDG" in kernel.assembly  # a TMA load
        assert not re.search(r"\b(ATOMG?|REDG?|UTMAREDG)\.", kernel.assembly)
        assert "Performance Loss" not in kernel.remarks  # as when ptxas serialises wgmma
        computing = kernel.threads // 128 - 1
        if computing in REGISTERS:
            more, fewer = REGISTERS[computing]
            assert computing * more + fewer <= (computing + 1) * kernel.registers  # or the kernel would hang


@pytest.mark.parametrize("slots", [0, 1, pytest.param(64, marks=needs("exhaustive"))])
def test_by_default_nothing_but_mosaic_kernels_makes_or_reads_an_array_of_the_querys_size(slots):
    features = {"real": ((0, 9),) * 8, "dropout": 0.1, "globals": (tuple(range(slots)),) * 8} if slots else {}
    text = compiled_text("h100", dataclasses.replace(HEADLINE, **features))
    assert kernels_in(text, "mosaic") == KERNELS | (GLOBAL_KERNELS if slots else set())
    others, query_bytes = [launch for launch in launches(text) if launch.kind != "kernel"], 8 * 4096 * 12 * 64 * 2
    assert max((launch.bytes for launch in others), default=0) < query_bytes / 3
    assert not [shape for launch in others for shape in launch.made if shape.bytes > query_bytes / 8]


def test_the_reader_of_compiled_text_sees_such_an_array():
    def doubled(x):
        return 2 * lf.banded_attention(x, x, x, window=512)

    text = compile_for("h100", doubled, HEADLINE.shapes()[1]).as_text()
    size = 8 * 4096 * 12 * 64 * 2
    assert [(x.bytes, x.made[0].bytes) for x in launches(text) if x.kind != "kernel"] == [(2 * size, size)]


def test_odd_sizes_and_mixed_dilation_compile_under_vmap():
    """A decoding step's few rows, where the copy engine's tiles are larger than the arrays."""
    case = dataclasses.replace(HEADLINE, length=5, batch=1, heads=3, dilation=(1, 3, 1), dropout=0.1)

    def forward(x):
        return lf.banded_attention(x, x, x, **case.options(), implementation="mosaic")

    text = compile_for("h100", jax.vmap(forward), jax.ShapeDtypeStruct((2, 1, 5, 3, 64), "bfloat16")).as_text()
    assert kernels_in(text, "mosaic") == {"forward"}
