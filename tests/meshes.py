"""Small meshes, and what a compiled program sends over them."""

import collections
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

_COLLECTIVE = re.compile(r" = (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(")


def mesh_of(axis_type=AxisType.Auto, **sizes):
    count = math.prod(sizes.values())
    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices")
    devices = np.array(jax.devices()[:count]).reshape(*sizes.values())
    return Mesh(devices, tuple(sizes), axis_types=(axis_type,) * len(sizes))


def collectives(compiled):
    """The kind and the number of values of each array that is sent."""
    for results, kind in _COLLECTIVE.findall(compiled.as_text()):
        for shape in re.findall(r"\w\[([\d,]*)\]", results):
            yield kind, math.prod(int(size) for size in shape.split(",") if size)


def traffic(compiled):
    """The number of values for each kind."""
    counts = collections.Counter()
    for kind, size in collectives(compiled):
        counts[kind] += size
    return dict(counts)
