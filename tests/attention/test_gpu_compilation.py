"""Compiles the kernels for real cards. A tile too large for a card's shared memory fails here as it would there."""

import dataclasses
import re

import pytest

from benchmarks.memory.kernels import Call, both_passes, measure
from benchmarks.tools.cards import compile_for
from benchmarks.tools.hlo import launches
from tests.attention.cases import Case
from tests.attention.compiling import KERNELS, compiled_text, kernels_in
from tests.needs import needs, slow

pytestmark = needs("cross-compile")

PLAIN = Case(4096, 512, heads=4, head_dim=64, dtype="bfloat16")
EVERYTHING = dataclasses.replace(
    PLAIN,
    length=1001,
    dilation=(1, 1, 3, 3),
    real=((0, 9),) * 2,
    segments=2,
    globals=((0, 5),) * 2,
    bias="bhl",
    dropout=0.1,
)


def test_the_default_is_triton_on_other_cards_and_nothing_is_copied_for_it():
    text = compiled_text("a100", PLAIN)
    assert kernels_in(text) == KERNELS
    assert not re.search(r"bf16\[[\d,]+\]\S* (transpose|pad|copy)\(", text)


@pytest.mark.parametrize(
    ("card", "call"),
    [
        slow("a100", Call("bfloat16", 128, "masks")),
        ("l4", Call("bfloat16", 64, "bias")),
        slow("h100", Call("bfloat16", 64, "bias")),
        slow("b200", Call("float32", 64, "masks")),
    ],
    ids=str,
)
def test_a_cards_tiles_spill_nothing_and_leave_room_for_two_blocks(card, call):
    """One entry of each card's table. benchmarks/kernel_resources.py reports them all."""
    kernels = measure(card, "triton", call)
    assert {kernel.kernel for kernel in kernels} == KERNELS | {"backward_global_keys"}
    assert [kernel.spilled_bytes for kernel in kernels] == [0] * 4
    assert min(kernel.resident_blocks(card) for kernel in kernels) >= 2


@needs("slow")
@pytest.mark.parametrize(("dtype", "head_dim"), [("bfloat16", 16), ("float16", 80), ("float32", 128)])
def test_every_feature_and_head_size_fits_the_smallest_shared_memory(dtype, head_dim):
    case = dataclasses.replace(EVERYTHING, dtype=dtype, head_dim=head_dim, globals=(tuple(range(70)),) * 2)
    assert kernels_in(compiled_text("l4", case)) == KERNELS | {"backward_global_keys"}


def test_hopper_takes_triton_for_a_call_that_mosaic_does_not():
    assert kernels_in(compiled_text("h100", dataclasses.replace(PLAIN, bias="h"))) == KERNELS


def test_on_triton_the_position_term_passes_in_16_bits_between_matmuls_and_kernels_alone():
    function, arguments = both_passes("triton", Call("bfloat16", 64, "relative"))
    band = 8 * 12 * 4096 * 513
    large = [x for x in launches(compile_for("l4", function, *arguments).as_text()) if x.bytes * x.runs > 2 * band]
    assert sorted((x.kind, x.dtype) for x in large) == [("kernel", "")] * 3 + [("matmul", "bf16")] * 4
    assert {shape.dtype for x in large for shape in x.made if shape.elements >= band} == {"bf16"}


@needs("slow")
def test_the_highest_precision_compiles():
    assert kernels_in(compiled_text("l4", dataclasses.replace(PLAIN, dtype="float32"), "highest")) == KERNELS


@needs("slow")
def test_a_t4_gets_the_chunked_path():
    assert not kernels_in(compiled_text("t4", dataclasses.replace(EVERYTHING, dtype="float32")))
