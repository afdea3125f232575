"""The op with the sequence split over devices."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from tests.attention.cases import Case, assert_matches, attention, slow_mosaic
from tests.meshes import mesh_of, traffic
from tests.needs import needs, slow

GLOBALS = ((0, 63, 31, -1), (17, 17, 60, 32))  # at the shards' edges, twice, and on padding
EVERYTHING = Case(
    64, 12, dilation=(1, 2), real=((0, 64), (3, 50)), segments=3, globals=GLOBALS, bias="bhl", dropout=0.3
)
CAUSAL = Case(64, 9, causal=True, dilation=(2, 1), globals=GLOBALS, dropout=0.3)
THREE_HOPS = Case(62, (19, 13), dilation=(1, 3), globals=((61,), (2,)), bias="h", dropout=0.3)


def sharded(case, mesh):
    """The arguments of `Case.function`, with every axis that can be split already so."""
    rows = "data" if "data" in mesh.axis_names else None

    def place(array):
        is_split = case.length in array.shape[1:3] and case.length % mesh.size == 0
        tokens = [*[None] * array.shape[1:].index(case.length), "sequence"] if is_split else []
        return jax.device_put(array, NamedSharding(mesh, jax.P(rows if len(array) > 1 else None, *tokens)))

    return jax.tree.map(place, (*case.arrays(), case.token_arrays()))


@pytest.mark.parametrize(
    ("implementation", "case", "axes"),
    [
        ("chunked", EVERYTHING, {"data": 2, "sequence": 2}),
        slow("chunked", CAUSAL, {"sequence": 4}),
        slow("chunked", THREE_HOPS, {"sequence": 4}),
        ("chunked", Case(5, 8, batch=1), {"sequence": 4}),  # the last shard is empty
        slow("reference", CAUSAL, {"sequence": 4}),
        slow("triton", EVERYTHING, {"sequence": 4}),
        slow("triton", CAUSAL, {"sequence": 3}),
        pytest.param("mosaic", CAUSAL, {"sequence": 2}, marks=slow_mosaic),
    ],
)
def test_outputs_and_gradients_equal_the_formula(implementation, case, axes):
    case, mesh = case.suited_to(implementation), mesh_of(**axes)
    with jax.set_mesh(mesh):
        got = case.function(implementation)(*sharded(case, mesh))
    assert_matches(got, case.expected(), case.dtype)


@pytest.mark.parametrize(
    ("axis_type", "in_context", "length"),
    [(AxisType.Auto, False, 32), (AxisType.Explicit, True, 32), (AxisType.Explicit, True, 31)],
)
def test_any_kind_of_mesh_will_do_also_eagerly(axis_type, in_context, length):
    case, mesh = Case(length, 8, globals=((0,), (30,))), mesh_of(axis_type, sequence=4)
    arrays, _, tokens = sharded(case, mesh)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext(), jax.default_matmul_precision("highest"):
        out = attention("chunked")(**arrays, **tokens, window=8)
    np.testing.assert_allclose(out, case.expected()["out"], atol=1e-5)
    assert out.addressable_data(0).shape[1] == (8 if length == 32 else length)


@needs("slow")
def test_only_the_halo_and_the_global_tokens_travel():
    mesh = mesh_of(sequence=4)

    def sent(**changes):
        case = dataclasses.replace(EVERYTHING, **changes)
        with jax.set_mesh(mesh):
            return traffic(case.function("chunked").lower(*sharded(case, mesh)).compile())

    short, long = sent(length=128), sent(length=1024)
    assert short == long
    assert short.keys() == {"collective-permute", "all-reduce"}
    # 12 tokens on each side: their keys and values and the gradients of both, and two words that describe each.
    assert short["collective-permute"] <= 2 * 12 * EVERYTHING.batch * (4 * 2 * 16 + 2)
