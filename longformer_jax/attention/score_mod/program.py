"""A function of scalars as plain data, which can be compared, sent to a trial, and run on a kernel's tiles."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import core
from jaxtyping import Array

Atom = core.Var | core.Literal

# What the kernels can do for each pair, by JAX's names, with what each means in NumPy.
ELEMENTWISE: dict[str, Callable[..., object]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "cos", "exp", "exp2", "log", "sin", "sqrt", "tanh")},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "max": np.maximum, "min": np.minimum},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"rem": np.fmod, "sign": np.sign, "square": np.square, "log1p": np.log1p, "integer_pow": np.power},
    "div": np.divide,  # the result's dtype then rounds integers toward zero
    "rsqrt": lambda x: x**-0.5,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: 1 - x * x,
    "select_n": lambda which, if_not, if_so: np.where(which, if_so, if_not),
    "convert_element_type": np.asarray,
}
DTYPES = ("float32", "int32", "bool")

# Mosaic lacks some of these, and Triton the others.
_IN_A_KERNEL: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "log1p": lambda x: lax.log(1 + x),
    "logistic": lambda x: 1 / (1 + lax.exp(-x)),
    "one_minus_square": lambda x: 1 - x * x,
    "select_n": lambda which, if_not, if_so: jnp.where(which, if_so, if_not),
}
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_NO_CHANGE_TO_A_SCALAR = ("broadcast_in_dim", "copy", "reduce_sum", "reshape", "squeeze", "stop_gradient")


class Operation(NamedTuple):
    name: str  # JAX's, or "input" or "constant"
    arguments: tuple[int, ...]  # the numbers of earlier operations
    dtype: str
    shape: tuple[int, ...]
    detail: Any  # an input's number, a constant's bytes, a power, or the other parameters as text


class Program(NamedTuple):
    """Its first input is the score. Its first two results are the new score and its slope against the old one."""

    operations: tuple[Operation, ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, jaxpr: core.ClosedJaxpr) -> "Program":
        """From a closed jaxpr whose gradients are taken already, since calls with rules of their own are inlined."""
        numbers: dict[Operation, int] = {}

        def add(name: str, arguments: Sequence[int], atom: Atom, detail: object) -> int:
            like = type_of(atom)
            operation = Operation(name, tuple(arguments), str(like.dtype), tuple(like.shape), detail)
            return numbers.setdefault(operation, len(numbers))

        def constant(value: object, atom: Atom) -> int:
            return add("constant", (), atom, np.asarray(value, type_of(atom).dtype).tobytes())

        def inline(closed: core.Jaxpr | core.ClosedJaxpr, arguments: Sequence[int]) -> list[int]:
            own = getattr(closed, "jaxpr", closed)
            known = dict(zip(own.invars, arguments, strict=True))
            known |= {x: constant(y, x) for x, y in zip(own.constvars, getattr(closed, "consts", ()), strict=True)}

            def read(x: Atom) -> int:
                return constant(x.val, x) if isinstance(x, core.Literal) else known[x]

            for equation in own.eqns:
                name, given, settings = equation.primitive.name, list(map(read, equation.invars)), equation.params
                if name in _CALLS:
                    results = inline(settings.get("call_jaxpr") or settings["jaxpr"], given)
                elif name in _NO_CHANGE_TO_A_SCALAR and not any(
                    type_of(x).shape for x in equation.invars + equation.outvars
                ):
                    results = given
                else:
                    name = "add" if name == "add_any" else name
                    detail = settings.get("y") if name in ELEMENTWISE else str(settings)
                    details = [detail, *range(1, len(equation.outvars))]
                    results = [add(name, given, x, y) for x, y in zip(equation.outvars, details, strict=False)]
                known |= zip(equation.outvars, results, strict=True)
            return list(map(read, own.outvars))

        results = inline(jaxpr, [add("input", (), x, number) for number, x in enumerate(jaxpr.jaxpr.invars)])
        return cls(tuple(numbers), tuple(results))

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]

    @property
    def is_additive(self) -> bool:
        """Whether the slope is 1 everywhere, as with a bias."""
        slope = self.operations[self.results[1]]
        return slope.name == "constant" and bool(_value(slope) == 1)

    @property
    def obstacle(self) -> str | None:
        """Why no kernel can run it, if none can."""
        for own in self._needed(self.results[:2]):
            if own.shape:
                return "score_mod looks up an array by both the query and the key, or by the score"
            if own.name not in ("input", "constant", *ELEMENTWISE) or (own.name == "select_n" and self._is_switch(own)):
                return f"the kernels have no {own.name}, which score_mod applies to each pair"
            if (own.name, own.dtype) == ("rem", "float32"):
                return "the kernels take remainders of integers only"
            if own.dtype not in DTYPES:
                return f"score_mod computes in {own.dtype} for each pair, and the kernels in {' or '.join(DTYPES[:2])}"
        return None

    @property
    def soft_cap(self) -> float | None:
        """The cap, if it is `cap * tanh(score / cap)` in any spelling."""
        needed, probes = self._needed(self.results[:1]), np.float32([-300, -7, 0.1, 1, 20])
        others = [own.name for own in needed if own.name not in ("constant", "mul", "div", "convert_element_type")]
        if self.obstacle or others != ["input", "tanh"] or sum(own.name == "input" for own in self.operations) > 1:
            return None
        if not 0 < (cap := float(self.in_numpy(np.float32(np.inf), ())[0])) < np.inf:
            return None
        (values, slopes), squeezed = self.in_numpy(probes, ()), np.tanh(probes / cap)
        has_its_slope = np.allclose(slopes, 1 - squeezed**2, 0, 1e-6)  # a user may have a rule of their own
        return cap if has_its_slope and np.allclose(values, cap * squeezed, 1e-6, 0) else None

    def in_kernel(
        self, scores: Array, terms: Sequence[Array], with_slopes: bool = False, scale: float = 1.0
    ) -> list[Any]:
        """From `scale * scores`, the new ones and then their slopes. All broadcast with the scores."""
        if cap := self.soft_cap:  # a compiler may not join its constants
            squeezed = lax.tanh(scores * (scale / cap))
            return [cap * squeezed, 1 - squeezed * squeezed] if with_slopes else [cap * squeezed]
        return self._run(_in_a_kernel, (scores * scale, *terms), self.results[: 1 + with_slopes])

    def in_numpy(self, scores: np.ndarray | np.generic, terms: Sequence[np.ndarray]) -> list[Any]:
        def apply(own: Operation, *arguments: np.ndarray | np.generic) -> np.ndarray:
            power = [own.detail] * (own.name == "integer_pow")
            return np.asarray(ELEMENTWISE[own.name](*arguments, *power)).astype(own.dtype)

        with np.errstate(all="ignore"):
            return self._run(apply, (scores, *terms), self.results[:2])

    def _run(self, apply: Callable[..., Any], inputs: Sequence[object], results: Sequence[int]) -> list[Any]:
        @functools.cache
        def value(number: int) -> Any:
            if (own := self.operations[number]).name == "input":
                return inputs[own.detail]
            return _value(own) if own.name == "constant" else apply(own, *map(value, own.arguments))

        return list(map(value, results))

    def _needed(self, results: Sequence[int]) -> list[Operation]:
        needed = set(results)
        for number in reversed(range(len(self.operations))):
            needed.update(self.operations[number].arguments * (number in needed))
        return [self.operations[number] for number in sorted(needed)]

    def _is_switch(self, own: Operation) -> bool:
        return self.operations[own.arguments[0]].dtype != "bool" or len(own.arguments) != 3


def type_of(atom: Atom) -> ShapedArray:
    """A score function has only arrays."""
    return cast(ShapedArray, atom.aval)


def _value(constant: Operation) -> np.generic:
    return np.frombuffer(constant.detail, constant.dtype)[0]


def _in_a_kernel(own: Operation, *arguments: Any) -> Array | np.generic:
    if own.name == "convert_element_type":
        return _converted(jnp.asarray(arguments[0]), own.dtype)
    if own.name == "div" and own.dtype == "float32" and isinstance(arguments[1], np.generic):
        return arguments[0] * np.reciprocal(np.asarray(arguments[1]))[()]  # a division takes several instructions
    if own.name == "integer_pow":
        power = functools.reduce(lax.mul, arguments * abs(own.detail) or [jnp.ones((), own.dtype)])
        return 1 / power if own.detail < 0 else power
    return (_IN_A_KERNEL.get(own.name) or getattr(lax, own.name))(*arguments)


def _converted(array: Array, dtype: str) -> Array:
    """Mosaic converts neither to nor from truth values."""
    if (array.dtype == bool) == (dtype == "bool"):
        return array.astype(dtype)
    return array != 0 if dtype == "bool" else jnp.where(array, np.ones((), dtype), np.zeros((), dtype))
