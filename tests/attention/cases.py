"""Builds a call of the op from a short description, and holds a back end's result to the oracle's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import longformer_jax as lf
from longformer_jax.attention import backends
from longformer_jax.attention.dropout import draw_seeds, keep_mask, row_keys
from longformer_jax.devices.cards import target_device
from tests.attention import oracle
from tests.needs import REQUIRED, needs

INTERPRET = jax.default_backend() == "cpu"

_obstacle = backends.named("mosaic").obstacle(backends.Request(target_device(), "float16", 64, interpret=INTERPRET))
needs_mosaic = pytest.mark.skipif(bool(_obstacle) and "mosaic" not in REQUIRED, reason=str(_obstacle))
# Its interpreter takes about ten seconds a call.
slow_mosaic = [needs_mosaic, needs("slow")] if INTERPRET else [needs_mosaic]

BACKENDS_WITH_BIAS = ("reference", "chunked", "triton")
MOSAIC = pytest.param("mosaic", marks=[*slow_mosaic, *[needs("exhaustive")] * INTERPRET])
SPLASH = pytest.param("splash", marks=pytest.mark.skipif(jax.default_backend() == "gpu", reason="is for TPUs"))
BACKENDS = (*BACKENDS_WITH_BIAS, SPLASH, MOSAIC)

# The largest error, as a share of the largest value: a few roundings in that dtype.
TOLERANCE = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


def attention(implementation):
    """The op on a GPU if there is one, and otherwise with its kernels interpreted."""
    return functools.partial(lf.banded_attention, implementation=implementation, interpret=INTERPRET)


@dataclasses.dataclass(frozen=True)
class Case:
    length: int
    window: int | tuple
    batch: int = 2
    heads: int = 2
    head_dim: int = 16
    dilation: int | tuple = 1
    causal: bool = False
    real: tuple | None = None  # the range of real tokens in each row
    segments: int = 0
    globals: tuple | None = None
    bias: str | None = None  # the axes that it does not share: any of "b", "h" and "l"
    scale: float | None = None
    dropout: float = 0.0
    dtype: str = "float32"
    magnitude: float = 1.0
    group: int = 1  # of the query's heads, for each of the key's
    cached: int = 0  # keys before the first query

    @property
    def sides(self):
        if isinstance(self.window, tuple):
            return self.window
        return (self.window, 0) if self.causal else (self.window // 2, self.window // 2)

    @property
    def strides(self):
        return self.dilation if isinstance(self.dilation, tuple) else (self.dilation,) * self.heads

    def suited_to(self, implementation):
        """The nearest call that a back end takes."""
        if implementation == "splash":
            return dataclasses.replace(
                self, dtype="float32" if self.dtype == "float32" else "bfloat16", bias=None, dropout=0.0
            )
        if implementation != "mosaic":
            return self
        dtype = "float16" if self.dtype == "float32" else self.dtype
        return dataclasses.replace(self, dtype=dtype, head_dim=64 if self.head_dim <= 64 else 128, bias=None)

    def shapes(self):
        """Of the differentiable inputs by name, and of the output's cotangent."""
        matrix = jax.ShapeDtypeStruct((self.batch, self.length, self.heads, self.head_dim), self.dtype)
        shapes = dict.fromkeys(("query", "key", "value"), matrix)
        if self.bias is not None:
            sizes = zip("bhl", (self.batch, self.heads, self.length), strict=True)
            shape = [size if axis in self.bias else 1 for axis, size in sizes]
            shapes["bias"] = jax.ShapeDtypeStruct((*shape, sum(self.sides) + 1), self.dtype)
        return shapes, matrix

    def arrays(self):
        arrays, d_out = self._square_arrays()
        own = {name: x[:, :, :: self.group] for name, x in arrays.items() if name in ("key", "value")}
        if self.bias is not None:
            own["bias"] = arrays["bias"][:, :, self.cached * ("l" in self.bias) :]
        return own | {"query": arrays["query"][:, self.cached :]}, d_out[:, self.cached :]

    def _square_arrays(self):
        """The same call with every query, and with each head's own keys."""
        random, (shapes, matrix) = np.random.default_rng(0), self.shapes()
        query, key, value, d_out = random.normal(size=(4, *matrix.shape))
        key, value = (x[:, :, :: self.group].repeat(self.group, axis=2) for x in (key, value))
        d_out[:, : self.cached] = 0
        arrays = {"query": query * self.magnitude, "key": key, "value": value}
        if self.bias is not None:
            arrays["bias"] = random.normal(size=shapes["bias"].shape)
        return jax.tree.map(lambda x: x.astype(jnp.dtype(self.dtype)), (arrays, d_out))

    def token_arrays(self):
        positions = np.arange(self.length)
        arrays = {}
        if self.real is not None:
            arrays["attention_mask"] = np.array(
                [(start <= positions) & (positions < stop) for start, stop in self.real]
            )
        if self.segments:
            ids = np.random.default_rng(1).integers(-1, self.segments - 1, (self.batch, self.length))
            arrays["segment_ids"] = np.sort(ids)
        if self.globals is not None:
            arrays["global_indices"] = np.array(self.globals)
        return arrays

    def options(self):
        options = {"window": self.window, "dilation": self.dilation, "causal": self.causal, "scale": self.scale}
        return options | {"dropout_rate": self.dropout, "dropout_key": jax.random.key(7)}

    def pattern(self, global_rows=True):
        tokens = self.token_arrays()
        return oracle.pattern(
            self.length,
            self.heads,
            self.batch,
            left=self.sides[0],
            right=self.sides[1],
            dilation=self.strides,
            causal=self.causal,
            mask=tokens.get("attention_mask"),
            segments=tokens.get("segment_ids"),
            global_indices=tokens.get("global_indices"),
            global_rows=global_rows,
        )

    def seeds(self):
        return draw_seeds(row_keys(jax.random.key(7), self.batch), self.heads)

    def dropout_factors(self):
        if not self.dropout:
            return 1.0
        seeds, positions = self.seeds()[:, :, None, None], jnp.arange(self.length)
        kept = keep_mask(seeds[..., 0], seeds[..., 1], positions[:, None], positions, self.dropout)
        return np.asarray(kept) / (1 - self.dropout)

    def expected(self, d_out=None, global_rows=True):
        arrays, own_d_out = self._square_arrays()
        results = oracle.attention(
            *(arrays.get(name) for name in ("query", "key", "value", "bias")),
            own_d_out if d_out is None else d_out,
            *self.pattern(global_rows),
            self.head_dim**-0.5 if self.scale is None else self.scale,
            self.dropout_factors(),
        )
        for name in ("key", "value"):
            results[name] = results[name].reshape(self.batch, self.length, -1, self.group, self.head_dim).sum(axis=3)
        if self.bias is not None:
            results["bias"] = results["bias"][:, :, self.cached * ("l" in self.bias) :]
        return results | {name: results[name][:, self.cached :] for name in ("out", "query")}

    def function(self, implementation):
        """Maps (arrays, d_out, token arrays) to the output and the gradients."""

        def run(arrays, d_out, tokens):
            with jax.default_matmul_precision("highest"):
                out, pullback = jax.vjp(lambda a: attention(implementation)(**a, **tokens, **self.options()), arrays)
            return {"out": out, **pullback(d_out)[0]}

        return jax.jit(run)

    def run(self, implementation):
        return self.function(implementation)(*self.arrays(), self.token_arrays())

    def check(self, implementation):
        case = self.suited_to(implementation)
        assert_matches(case.run(implementation), case.expected(), case.dtype)


def assert_matches(got, expected, dtype="float32"):
    assert got.keys() == expected.keys()
    for name, want in expected.items():
        assert got[name].dtype == dtype
        assert got[name].shape == want.shape
        allowed = TOLERANCE[dtype] * max(np.abs(want).max(), 1)
        np.testing.assert_allclose(np.asarray(got[name], np.float64), want, rtol=0, atol=allowed, err_msg=name)
