"""Compiles the Mosaic kernels to an H100's machine code, and reads what came out."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import longformer_jax as lf
from benchmarks.memory.kernels import FEATURES, Call, measure
from benchmarks.tools.cards import CARDS, compile_for
from benchmarks.tools.hlo import launches
from tests.attention import ptx
from tests.attention.cases import Case
from tests.attention.compiling import KERNELS, compiled_text, kernels_in
from tests.attention.scored import every_operation
from tests.needs import needs, slow

pytestmark = needs("cross-compile")

HEADLINE = Case(4096, 512, batch=8, heads=12, head_dim=64, dtype="bfloat16")


GLOBAL_KERNELS = {"forward_global_rows", "backward_global_rows", "backward_global_keys"}


@pytest.mark.parametrize(
    "call",
    [
        Call("bfloat16", 64, "plain"),
        slow(Call("bfloat16", 64, "relative")),
        slow(Call("bfloat16", 64, "encoder")),
        *(slow(Call("bfloat16", 64, name)) for name in ("soft-cap", "alibi")),
        *(
            pytest.param(Call(*call), marks=needs("exhaustive"))
            for call in (("float16", 64, "masks"), ("float16", 64, "relative-masks"), ("float16", 128, "masks"))
        ),
        slow(Call("float16", 128, "projected")),
    ],
    ids=lambda call: "-".join(map(str, call)),
)
def test_every_shipped_tiling_uses_the_tensor_cores_and_spills_little(call):
    from longformer_jax.attention.backends.mosaic.pipeline import REGISTERS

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


@pytest.mark.parametrize("slots", [0, slow(1), pytest.param(64, marks=needs("exhaustive"))])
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


@needs("slow")
@pytest.mark.parametrize("implementation", ["mosaic", "triton"])
def test_every_operation_of_a_score_function_compiles(implementation):
    def loss(x):
        options = {"score_mod": every_operation, "implementation": implementation}
        return lf.banded_attention(x, x, x, window=512, **options).astype(np.float32).sum()

    assert kernels_in(compile_for("h100", jax.grad(loss), HEADLINE.shapes()[1]).as_text(), implementation) == KERNELS


@needs("slow")
def test_odd_sizes_and_mixed_dilation_compile_under_vmap():
    """A decoding step's few rows, where the copy engine's tiles are larger than the arrays."""
    case = dataclasses.replace(HEADLINE, length=5, batch=1, heads=3, dilation=(1, 3, 1), dropout=0.1)

    def forward(x):
        return lf.banded_attention(x, x, x, **case.options(), implementation="mosaic")

    text = compile_for("h100", jax.vmap(forward), jax.ShapeDtypeStruct((2, 1, 5, 3, 64), "bfloat16")).as_text()
    assert kernels_in(text, "mosaic") == {"forward"}


@pytest.mark.parametrize("owns_queries", [True, False])
def test_the_compiled_shift_moves_each_number_where_it_should(owns_queries, tmp_path, monkeypatch):
    """The interpreter runs a plain equivalent of these few lines of PTX, so here they are run themselves."""
    from longformer_jax.attention.backends.mosaic import api, relative

    pitch = relative.PITCH

    def body(block, thread, tile, outputs, buffer):
        api.scatter(buffer, relative._places(*((pitch, 0, 1) if owns_queries else (1, 0, pitch))), api.read_tile(tile))
        outputs[0] = api.read_tile(buffer.at[:, :64])
        outputs[1] = api.gather(buffer, relative._places(pitch, 0, 1))
        outputs[2] = api.gather(buffer, relative._places(0, pitch, 1))

    tile, results = np.arange(64 * 64, dtype=np.float32).reshape(64, 64), np.zeros((3, 64, 64), np.float32)
    shapes = jax.ShapeDtypeStruct(results.shape, np.float32), api.plain_buffer((64, pitch), np.float32)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    compile_for(
        "h100", lambda x: api.run_kernel(body, x, *shapes, name="shift", blocks=1, threads=1, interpret=False), tile
    )
    shifted, back, transposed = ptx.run(next(tmp_path.glob("*.ptx")).read_text(), [tile, results], 64 * pitch)[1]

    by_key = np.stack([np.roll(row, number) for number, row in enumerate(tile)])
    np.testing.assert_array_equal(shifted, by_key if owns_queries else by_key.T)
    np.testing.assert_array_equal(back, np.stack([np.roll(row, -number) for number, row in enumerate(shifted)]))
    np.testing.assert_array_equal(transposed, back.T)
