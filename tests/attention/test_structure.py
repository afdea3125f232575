"""What the back ends may and may not do, read from their programs instead of timed."""

import contextlib
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from longformer_jax.attention.backends.triton import walk
from longformer_jax.attention.tiles import Tiling
from tests.attention.cases import BACKENDS_WITH_BIAS, Case, assert_matches, attention, needs_mosaic, slow_mosaic
from tests.needs import slow

fast_backends = pytest.mark.parametrize(
    "implementation", ["chunked", "triton", pytest.param("mosaic", marks=needs_mosaic)]
)
FULL = Case(8192, 256, batch=1, dilation=(1, 2), globals=((0, 9),), segments=3, bias="bhl", dropout=0.1)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for parameter in jax.tree.leaves(equation.params):
            inner = getattr(parameter, "jaxpr", parameter)
            if hasattr(inner, "eqns"):
                yield from equations(inner)


def traced(case, implementation):
    case = case.suited_to(implementation)
    return list(equations(case.function(implementation).trace(*case.arrays(), case.token_arrays()).jaxpr.jaxpr))


def largest_array(case, implementation):
    shapes = [getattr(variable.aval, "shape", ()) for eq in traced(case, implementation) for variable in eq.outvars]
    return max(map(np.prod, shapes))


@fast_backends
def test_only_the_reference_has_a_length_squared_array(implementation):
    assert largest_array(FULL, "reference") >= 8192**2
    assert largest_array(FULL, implementation) < 8192**2 / 8


@fast_backends
def test_a_short_input_is_not_padded_to_the_window(implementation):
    assert largest_array(Case(32, 4096, batch=1, heads=1), implementation) <= 64 * 64


@fast_backends
def test_no_probabilities_are_kept_for_the_backward_pass(implementation):
    case = dataclasses.replace(FULL, bias=None).suited_to(implementation)
    arrays, _ = case.arrays()

    def residuals(arrays):
        return jax.vjp(lambda a: attention(implementation)(**a, **case.token_arrays(), **case.options()), arrays)[1]

    kept = sum(x.size for x in jax.tree.leaves(jax.eval_shape(residuals, arrays)))
    assert kept < 8 * arrays["query"].size  # the weights alone would be 16 times the query


@fast_backends
def test_the_kernels_use_no_atomics_and_scatters_are_to_distinct_places(implementation):
    found = traced(FULL, implementation)
    assert not [eq for eq in found if "atomic" in eq.primitive.name]
    scatters = [eq for eq in found if eq.primitive.name.startswith("scatter")]
    assert scatters
    assert all(eq.params["unique_indices"] for eq in scatters)


@pytest.mark.parametrize("implementation", BACKENDS_WITH_BIAS)
def test_both_passes_honour_the_precision_at_the_call(implementation):
    precisions = [eq.params["precision"] for eq in traced(FULL, implementation) if eq.primitive.name == "dot_general"]
    assert len(precisions) >= 6
    assert set(precisions) == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize(("first", "stride", "visited", "masked"), [(2048, 1, 9, 2), (1027, 4, 9, 2), (0, 1, 5, 1)])
def test_a_kernel_visits_the_bands_tiles_and_masks_only_the_edges(first, stride, visited, masked):
    def count(rows, in_band, totals):
        return totals + jnp.array([1, in_band is not None])

    own = walk.OwnTile(jnp.int32(first), stride, first + stride * jnp.arange(64))
    arguments = {"sides": (256, 256), "lengths": (4096, 4096), "shift": 0}
    assert walk.walk_band(count, jnp.zeros(2, int), own, Tiling(64, 64, 2), **arguments).tolist() == [
        visited,
        masked,
    ]


@pytest.mark.parametrize(
    ("implementation", "axis_type", "in_context"),
    [
        slow("chunked", AxisType.Auto, False),
        ("chunked", AxisType.Explicit, True),
        slow("triton", AxisType.Auto, True),
        pytest.param("mosaic", AxisType.Auto, True, marks=slow_mosaic),
    ],
)
def test_under_a_mesh_each_device_takes_its_own_rows(implementation, axis_type, in_context):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    case = Case(70, 8, batch=4, globals=((0,), (5,), (-1,), (69,)), bias="hl", dropout=0.2)
    case = case.suited_to(implementation)
    shape = (1, 2) if implementation == "mosaic" else (2, 2)  # its interpreter needs a device to spare
    mesh = jax.make_mesh(shape, ("data", "fsdp"), axis_types=(axis_type,) * 2)
    arguments = jax.tree.map(
        lambda x: jax.device_put(x, NamedSharding(mesh, jax.P(("data", "fsdp")) if len(x) == 4 else jax.P())),
        (*case.arrays(), case.token_arrays()),
    )
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        compiled = case.function(implementation).lower(*arguments).compile()
    assert_matches(compiled(*arguments), case.expected(), case.dtype)
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


def test_a_batch_that_the_mesh_does_not_divide_still_works():
    case = Case(40, 8, batch=3, dropout=0.2)
    expected = case.expected()
    with jax.set_mesh(jax.make_mesh((jax.device_count(), 1), ("data", "sequence"), axis_types=(AxisType.Auto,) * 2)):
        assert_matches(case.run("chunked"), expected)


def test_on_a_cpu_the_memory_of_inference_does_not_grow_with_the_layers():
    x = jax.ShapeDtypeStruct((1, 4096, 8, 64), jnp.float32)

    def scratch(layers):
        def run(x):
            for _ in range(layers):
                x += attention("chunked")(2 * x, x, x, window=8)
            return x

        return jax.jit(run).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert scratch(6) < scratch(2) + 4 * x.size
