"""Estimates a step's memory on each device from its trace, since compiling it to find out takes ten times as long."""

import collections
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from longformer_jax.training.step import StageProgram

# XLA fuses the other operations into their users, and stores only what one of these reads or writes.
_STORING = ("dot_general", "reduce_", "arg", "scatter", "sort", "cum", "pallas_call", "mpmd_map", "conv_general")
_LOOPS = ("scan", "while", "cond")


def state_bytes(program: StageProgram) -> int:
    """The weights, the optimizer's state and the gradients."""
    state = program.abstract_state()
    arrays = jax.tree.leaves((state, [state.params[name] for name in program.trainable]))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def estimate_memory(program: StageProgram, traced: jax.stages.Traced) -> int:
    weights = {x.shape for x in program.abstract_state().params.values()}
    timeline, jaxpr = _Timeline(weights), traced.jaxpr.jaxpr
    timeline.run(jaxpr, [_Value(0, stored=True) for _ in jaxpr.invars], program.mesh.size)
    return state_bytes(program) + timeline.peak()


class _Value:
    """An array, which either is stored or can be worked out from the stored ones in `sources`."""

    def __init__(self, size: int, made: int = 0, *, stored: bool, sources: frozenset["_Value"] = frozenset()) -> None:
        self.size, self.made, self.last_use, self.stored, self.sources = size, made, made, stored, sources

    def roots(self) -> set["_Value"]:
        return {self} if self.stored else {root for source in self.sources for root in source.roots()}


class _Timeline:
    def __init__(self, weights: set[tuple[int, ...]]) -> None:
        self.weights, self.now = weights, 0
        self.stored: list[_Value] = []

    def run(self, jaxpr: Jaxpr, arguments: list[_Value], devices: int) -> list[_Value]:
        """Activations are taken to be split evenly over `devices`."""
        values, nothing = dict(zip(jaxpr.invars, arguments, strict=True)), _Value(0, stored=True)

        def read(variables: Iterable[Var | Literal]) -> list[_Value]:
            return [values.get(x, nothing) if isinstance(x, Var) else nothing for x in variables]

        for equation in jaxpr.eqns:
            self.now += 1
            name, inputs = equation.primitive.name, read(equation.invars)
            bodies = [] if name.startswith(_STORING) else list(jaxprs_in_params(equation.params))
            if len(bodies) == 1 and name not in _LOOPS and len(bodies[0].invars) == len(inputs):
                results = self.run(bodies[0], inputs, 1 if name == "shard_map" else devices)
            elif bodies or name.startswith(_STORING):
                results = self._stored(equation, bodies, inputs, devices)
            else:
                sources = frozenset(root for value in inputs for root in value.roots())
                sizes = (self._size(x.aval, devices) for x in equation.outvars)
                results = [_Value(size, self.now, stored=False, sources=sources) for size in sizes]
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def peak(self) -> int:
        changes: collections.Counter[int] = collections.Counter()
        for value in self.stored:
            changes[value.made] += value.size
            changes[value.last_use + 1] -= value.size
        return max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)

    def _stored(self, equation: JaxprEqn, bodies: list[Jaxpr], inputs: list[_Value], devices: int) -> list[_Value]:
        for value in inputs:
            self._store(value)
        for body in bodies:
            for result in self.run(body, [_Value(0, stored=True) for _ in body.invars], devices):
                self._store(result)
        for value in inputs:
            value.last_use = self.now
        results = [_Value(self._size(x.aval, devices), self.now, stored=True) for x in equation.outvars]
        self.stored += results
        return results

    def _store(self, value: _Value) -> None:
        for root in value.roots():
            root.last_use = self.now
        if not value.stored:
            value.stored, value.made, value.last_use = True, self.now, self.now
            self.stored.append(value)

    def _size(self, array: Any, devices: int) -> int:
        if not hasattr(array, "shape") or array.shape in self.weights:  # those are counted with the state
            return 0
        return math.prod(array.shape) * array.dtype.itemsize // devices
