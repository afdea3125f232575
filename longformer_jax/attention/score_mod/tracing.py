"""Traces a score function on scalars, and splits it in two.

What does not depend on both tokens is worked out beforehand, as *terms* for each head, query or key. Only the rest
runs for each pair. So a back end never sees an index, and positions are true however it lays the tokens out.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array

from longformer_jax.attention.score_mod.program import Atom, Program, type_of
from longformer_jax.devices.sharding import BY_TOKEN, SHARED
from longformer_jax.errors import UsageError, first_line
from longformer_jax.scores import ScoreMod

_SCORE, _BATCH, _HEAD, _QUERY, _KEY = range(5)
_SAMPLE_SHAPE = (8, 1024, 12)  # rows, tokens and heads: no trial has more


class Terms(NamedTuple):
    """The first three hold arrays of [batch, tokens, heads or 1]. A term of a head has one token."""

    heads: tuple[Any, ...] = ()
    queries: tuple[Any, ...] = ()
    keys: tuple[Any, ...] = ()
    tables: tuple[Any, ...] = ()  # arrays that each pair looks into

    @classmethod
    def layouts(cls) -> "Terms":
        return cls._make((BY_TOKEN, BY_TOKEN, BY_TOKEN, SHARED))

    def map(self, **functions: Callable[[Any], Any]) -> "Terms":
        """Applies a function to each term of the kind that names it."""
        return self._replace(**{kind: tuple(map(own, getattr(self, kind))) for kind, own in functions.items()})

    def for_all_pairs(self) -> "Terms":
        """They then broadcast to [batch, heads, queries, keys]."""
        down, across = (lambda x: x.swapaxes(1, 2)[..., None]), (lambda x: x.swapaxes(1, 2)[:, :, None])
        return self.map(heads=down, queries=down, keys=across)


@dataclasses.dataclass(frozen=True)
class PairFunction:
    """What is left for each pair. Two that compute the same are equal, so a function that is made anew compiles once.

    A pair that was masked before it stays masked: a cap would make -inf finite.
    """

    program: Program
    on_scalars: Callable[..., Array] = dataclasses.field(compare=False)  # it keeps the user's own rules for gradients

    def __call__(self, scores: Array, terms: Terms) -> Array:
        """In XLA, with terms that broadcast to the scores."""
        is_masked = scores == -jnp.inf

        def guarded(x: Array) -> Array:  # a masked pair may give NaN, which must not reach a gradient
            return jnp.where(is_masked, lax.stop_gradient(x), x) if is_float(x) else x

        per_pair = map(guarded, (scores, *terms.heads, *terms.queries, *terms.keys))
        modified = jnp.vectorize(lambda *own: self.on_scalars(*own, *terms.tables))(*per_pair)
        return jnp.where(is_masked, -jnp.inf, modified)


class Sample(NamedTuple):
    """For the trial of a kernel."""

    program: Program
    terms: Terms  # in NumPy, and as large as any trial


class Scoring(NamedTuple):
    """A score function, ready for one call."""

    function: PairFunction
    terms: Terms
    sample: Callable[[], Sample]  # must be called outside any trace


def prepare(score_mod: ScoreMod, batch: int, heads: int, query_positions: Array, key_positions: Array) -> Scoring:
    """The positions are [batch or 1, tokens]."""
    closed = _traced(score_mod)
    jaxpr = closed.jaxpr
    sources = _sources(jaxpr)
    leaves = _leaves(jaxpr, sources)
    variables = Terms._make(tuple(x for x in leaves if _kind(x, sources[x]) == kind) for kind in Terms._fields)
    pair_inputs = [jaxpr.invars[_SCORE], *jax.tree.leaves(variables)]
    for_pairs = _part(jaxpr, pair_inputs, jaxpr.outvars[0])

    def on_scalars(*inputs: Array) -> Array:
        return for_pairs(*(x.astype(type_of(own).dtype) for x, own in zip(inputs, pair_inputs, strict=True)))

    def terms(captured: Sequence[object], rows: Array, head_numbers: Array, queries: Array, keys: Array) -> Terms:
        indices = {_BATCH: rows[:, None, None], _HEAD: head_numbers, _QUERY: queries[..., None], _KEY: keys[..., None]}

        def term(variable: core.Var) -> Array:
            used = sorted(sources[variable])
            part = functools.partial(
                _part(jaxpr, [*jaxpr.constvars, *(jaxpr.invars[n] for n in used)], variable), *captured
            )
            if type_of(variable).shape:
                return jnp.asarray(part())
            values = jnp.asarray(jnp.vectorize(part)(*(indices[n] for n in used)) if used else part())
            return jnp.broadcast_to(values, jnp.broadcast_shapes(values.shape, (len(rows), 1, 1))).astype(
                _stored(variable).dtype
            )

        return jax.tree.map(term, variables)

    def sample() -> Sample:
        rows, tokens, head_count = _SAMPLE_SHAPE
        positions = jnp.arange(tokens, dtype=jnp.int32)[None] * min(tokens, key_positions.shape[1]) // tokens
        own_rows, own_heads = jnp.arange(rows, dtype=jnp.int32) % batch, jnp.arange(head_count, dtype=jnp.int32) % heads
        own = terms(list(map(_stand_in, closed.consts)), own_rows, own_heads, positions, positions)
        return Sample(program, jax.device_get(own))

    floats = tuple(number for number, x in enumerate(pair_inputs) if is_float(type_of(x)))
    with _plain_tracing():
        program = Program.of(jax.make_jaxpr(jax.value_and_grad(on_scalars, floats))(*map(_stored, pair_inputs)))
    all_rows, all_heads = (jnp.arange(size, dtype=jnp.int32) for size in (batch, heads))
    own = terms(closed.consts, all_rows, all_heads, query_positions, key_positions)
    return Scoring(PairFunction(program, on_scalars), own, sample)


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


@contextlib.contextmanager
def _plain_tracing() -> Iterator[None]:
    """Without jit, jnp's own functions can be split too. Without a mesh, the parts run in a shard_map or out of it."""
    with jax.disable_jit(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def _traced(score_mod: ScoreMod) -> core.ClosedJaxpr:
    signature = "score_mod(score, batch, head, query_index, key_index)"

    def checked(*arguments: Array) -> Array:
        score = score_mod(*arguments)
        if not isinstance(score, jax.Array | np.ndarray | np.generic | float | int) or jnp.shape(score):
            found = f"an array of shape {score.shape}" if hasattr(score, "shape") else repr(score)
            raise UsageError(f"{signature} is called for one pair, and must give one score, not {found}.")
        if jnp.result_type(score) == np.bool_:
            raise UsageError("score_mod gave a truth value. To mask, return jnp.where(allowed, score, -jnp.inf).")
        return jnp.asarray(score, jnp.float32)

    try:
        with _plain_tracing():
            return jax.make_jaxpr(checked)(*(jax.ShapeDtypeStruct((), x) for x in ("float32", *["int32"] * 4)))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError):
        raise UsageError("score_mod is traced, so use jnp.where for an if, and index only jnp arrays.") from None
    except jax.errors.TracerArrayConversionError:
        raise UsageError("score_mod is traced, so use jnp in place of NumPy, also for the arrays it indexes.") from None
    except TypeError as error:
        raise UsageError(f"{signature} failed: {first_line(error)}") from error


def _variables(atoms: Sequence[Atom]) -> list[core.Var]:
    return [x for x in atoms if not isinstance(x, core.Literal)]


def _sources(jaxpr: core.Jaxpr) -> dict[core.Var, frozenset[int]]:
    """For each variable, the arguments that it depends on."""
    sources = {x: frozenset[int]() for x in jaxpr.constvars} | {x: frozenset({n}) for n, x in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        sources |= dict.fromkeys(
            equation.outvars, frozenset[int]().union(*(sources[x] for x in _variables(equation.invars)))
        )
    return sources


def _kind(variable: core.Var, sources: frozenset[int]) -> str | None:
    """Of the term that it can be."""
    shape = type_of(variable).shape
    if _SCORE in sources or {_QUERY, _KEY} <= sources or (sources and shape):
        return None
    return "tables" if shape else "queries" if _QUERY in sources else "keys" if _KEY in sources else "heads"


def _leaves(jaxpr: core.Jaxpr, sources: Mapping[core.Var, frozenset[int]]) -> list[core.Var]:
    """The terms that the result is made of."""
    needed = dict.fromkeys(_variables(jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if any(x in needed and not _kind(x, sources[x]) for x in equation.outvars):
            needed |= dict.fromkeys(_variables(equation.invars))
    return [x for x in needed if _kind(x, sources[x])]


def _part(jaxpr: core.Jaxpr, inputs: Sequence[core.Var], result: Atom) -> Callable[..., Array]:
    """The function from those variables to that one."""
    given, needed, equations = set(inputs), set(_variables([result])), list[core.JaxprEqn]()
    for equation in reversed(jaxpr.eqns):
        if any(x in needed and x not in given for x in equation.outvars):
            needed.update(_variables(equation.invars))
            equations.insert(0, equation)
    own = jaxpr.replace(constvars=[], invars=list(inputs), outvars=[result], eqns=equations)
    return lambda *values: jax.core.eval_jaxpr(own, (), *values)[0]


def _stored(variable: core.Var) -> jax.ShapeDtypeStruct:
    """A kernel loads 32-bit numbers."""
    shape, dtype = type_of(variable).shape, type_of(variable).dtype
    return jax.ShapeDtypeStruct(shape, jnp.int32 if dtype == np.bool_ and not shape else dtype)


def _stand_in(array: Any) -> Array:
    """For one whose values are not known until the program runs. Small positive ones suit most functions."""
    if not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True):
        return jnp.asarray(np.asarray(array))
    values = np.random.default_rng(0).uniform(0.5, 1.5, array.shape)
    return jnp.asarray(values if is_float(array) else values > 0.7, array.dtype)
