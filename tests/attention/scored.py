"""Calls with a score function, sinks and the log-sum-exp, against a dense float64 formula that JAX differentiates."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tests.attention.cases import TOLERANCE, Case, attention


@dataclasses.dataclass(frozen=True)
class Scored:
    case: Case
    score_mod: Callable | None = None  # it takes `arrays` first
    arrays: dict = dataclasses.field(default_factory=dict)
    learned: bool = False  # whether those are differentiated
    sinks: bool = False
    lse: bool = False

    def inputs(self):
        (arrays, d_out), random = self.case.arrays(), np.random.default_rng(5)
        arrays |= {"sinks": random.normal(1, 1, self.case.heads).astype("f")} if self.sinks else {}
        arrays |= self.arrays if self.learned else {}
        return arrays, {"out": d_out} | ({"lse": random.normal(0, 2, d_out.shape[:3]).astype("f")} if self.lse else {})

    def bound(self, inputs):
        arrays = jax.tree.map(jnp.asarray, {name: inputs.get(name, x) for name, x in self.arrays.items()})
        return self.score_mod and (lambda *pair: self.score_mod(arrays, *pair))

    def function(self, implementation):
        def op(inputs, fixed):
            own = {name: x for name, x in inputs.items() if name not in self.arrays}
            options = self.case.options() | self.case.token_arrays() | {"return_lse": self.lse}
            results = attention(implementation)(**own, **options, score_mod=self.bound(fixed | inputs))
            return dict(zip(("out", "lse"), results, strict=True)) if self.lse else {"out": results}

        def run(inputs, upstream, fixed):  # the fixed arrays are traced too, as a model's are
            with jax.default_matmul_precision("highest"):
                results, pull_back = jax.vjp(lambda own: jax.jit(op)(own, fixed), inputs)
            return results | pull_back(upstream)[0]

        return jax.jit(run)

    def expected(self):
        case = self.case
        attended, column, dropout = (
            np.broadcast_to(x, case.pattern()[0].shape)[:, :, case.cached :]
            for x in (*case.pattern(), case.dropout_factors())
        )
        b, h, i, j = np.ogrid[: case.batch, : case.heads, case.cached : case.length, : case.length]

        def formula(x):
            key, value = (x[name].repeat(case.group, axis=2) for name in ("key", "value"))
            scores = jnp.einsum("bqhd,bkhd->bhqk", x["query"], key) * (case.scale or case.head_dim**-0.5)
            if "bias" in x:
                places = (own % size for own, size in zip((b, h, i - case.cached), x["bias"].shape, strict=False))
                scores += jnp.where(column >= 0, x["bias"][(*places, column)], 0)
            if self.score_mod:
                scores = self.bound(x)(scores, b, h, *(np.where(attended, own, 0) for own in (i, j)))
            terms = jnp.exp(jnp.where(attended, scores, -jnp.inf))
            total = terms.sum(axis=3) + (jnp.exp(x["sinks"])[:, None] if self.sinks else 0)
            divisor = jnp.where(total == 0, 1, total)
            out = jnp.einsum("bhqk,bkhd->bqhd", terms / divisor[..., None] * dropout, value)
            return {"out": out} | (
                {"lse": jnp.where(total == 0, -np.inf, jnp.log(divisor)).swapaxes(1, 2)} if self.lse else {}
            )

        @jax.jit
        def run(inputs, upstream):
            results, pull_back = jax.vjp(formula, inputs)
            return results | pull_back(upstream)[0]

        inputs = jax.tree.map(lambda x: np.asarray(x, np.float64), self.inputs())
        with jax.enable_x64():
            return jax.device_get(run(*inputs))

    def suited_to(self, implementation):
        return dataclasses.replace(self, case=self.case.suited_to(implementation))

    def check(self, implementation):
        own = self.suited_to(implementation)
        got, expected = own.function(implementation)(*own.inputs(), own.arrays), own.expected()
        assert got.keys() == expected.keys()
        for name, want in expected.items():
            allowed = 2 * TOLERANCE[own.case.dtype] * np.abs(want).max(initial=1, where=np.isfinite(want))
            np.testing.assert_allclose(np.asarray(got[name], float), want, 0, allowed, equal_nan=False, err_msg=name)


def every_operation(score, b, h, i, j):
    """That the kernels take, each on both tokens or on the score."""
    back = i - j
    far, size = back.astype(score.dtype) / 8, 1 + jnp.square(score)
    is_near = ((back < 9) & (back > -5)) ^ ((back == 2) | ~(back <= 6)) ^ ((back != 0) & (back >= 3))
    whole = back // 3 + back % 5 + jnp.abs(back) - jnp.maximum(back, 2) + jnp.minimum(-back, 1) * (back & 1)
    waves = jnp.sin(score) + jnp.cos(far) + jnp.tanh(score) + jax.nn.sigmoid(score) + jnp.exp(-size) + jnp.exp2(-size)
    slow = jnp.log(size) + jnp.log1p(size) + jnp.sqrt(size) + jax.lax.rsqrt(size) + size**-2 + score / size
    others = jnp.clip(far, -1, 2) + jnp.sign(far) + jnp.abs(far).astype(jnp.int32) + far.astype(bool)
    return jnp.where(is_near, score, -score) + (whole / 9 + waves + slow + others) / 4
