"""For TPUs: the band on the splash attention that ships with JAX, and the global keys in XLA beside it.

Its own interface cannot differentiate the log-sum-exp, and builds its mask in quadratic time. So this lists the band's
blocks itself, and calls the two backward kernels directly.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel, splash_attention_mask_info
from jaxtyping import Array, PyTree

from longformer_jax.attention.backends import reference
from longformer_jax.attention.backends.recompute import RESULTS
from longformer_jax.attention.band import by_dilation, take_heads
from longformer_jax.attention.call import HIDDEN, PADDING, Attended, Operands, Settings, Tokens

splash: Any = splash_attention_kernel

_SMALLEST_BLOCK, _LARGEST_BLOCK = 128, 512


@dataclasses.dataclass(frozen=True)
class Walk:
    """A band over contiguous tokens, in whole blocks. Query i is the token at key `offset + i`."""

    left: int
    right: int
    offset: int
    block: int
    queries: int
    keys: int
    cap: float | None = None
    precision: str = "default"
    interpret: bool = False

    def __call__(self, i: Array, j: Array) -> Array:
        return (j >= i - self.left) & (j <= i + self.right)

    def blocks(self, of_keys: bool = False) -> splash_attention_mask_info.MaskInfo:
        """For each block of queries, or `of_keys`, the other side's that meet its band."""
        own, other = (self.keys, self.queries) if of_keys else (self.queries, self.keys)
        before, after, shift = (
            (self.right, self.left, -self.offset) if of_keys else (self.left, self.right, self.offset)
        )
        starts, count = shift + np.arange(0, own, self.block)[:, None], other // self.block
        first = np.maximum(0, (starts - before) // self.block)
        last = np.minimum(count - 1, (starts + self.block - 1 + after) // self.block)
        wanted = first + np.arange(max(1, int((last - first).max()) + 1))
        # A step with no work names the block that is loaded already.
        tables = (np.clip(np.minimum(wanted, last), 0, count - 1), wanted <= last)
        numbers, has_work = (jnp.asarray(x.T if of_keys else x, jnp.int32)[None] for x in tables)
        positions: Any = self.offset + jnp.arange(self.queries, dtype=jnp.int32)
        return splash_attention_mask_info.MaskInfo(numbers, None, has_work, None, positions)

    def options(self) -> dict[str, object]:
        own = {"is_mqa": False, "mask_value": splash.DEFAULT_MASK_VALUE, "mask_function": self}
        return own | {"attn_logits_soft_cap": self.cap, "interpret": self.interpret}


class Lanes(NamedTuple):
    """Each of a dilated head's interleaved subsequences is a row of its own here."""

    query: Array  # [rows, heads, steps, head_dim], scaled
    key: Array
    value: Array


def attend(settings: Settings, operands: Operands, tokens: Tokens) -> Attended:
    out, lse = by_dilation(settings.band, functools.partial(_attend_heads, settings, operands, tokens), axis=2)
    if tokens.global_indices is not None:
        out, lse = _merged((out, lse), reference.to_global_keys(settings, operands, tokens))
    return reference.finished(settings, operands, tokens, out, lse)


def _attend_heads(
    settings: Settings, operands: Operands, tokens: Tokens, stride: int, heads: tuple[int, ...]
) -> tuple[Array, ...]:
    (query, key, value), band = operands[:3], settings.band
    (batch, queries), keys = query.shape[:2], key.shape[1]
    if len(heads) < query.shape[2]:
        query = take_heads(query, heads, 2)
        key, value = (x[:, :, np.array(heads) // operands.group] for x in (key, value))
    offset, front = divmod(settings.query_start, stride)
    steps = -(-(front + queries) // stride), -(-keys // stride)
    block = _SMALLEST_BLOCK
    while block < _LARGEST_BLOCK and 2 * block <= min(band.slots // 2, steps[0]):
        block *= 2
    is_precise = settings.precision not in (None, "default", "bfloat16") and query.dtype == jnp.float32
    cap = None if settings.score_mod is None else settings.score_mod.program.soft_cap
    own_steps, key_steps = (-(-x // block) * block for x in steps)
    precision = "highest" if is_precise else "default"
    walk = Walk(band.left, band.right, offset, block, own_steps, key_steps, cap, precision, settings.interpret)

    def in_lanes(array: Array, size: int, before: int = 0, filler: int = 0) -> Array:
        widths = [(0, 0), (before, size * stride - before - array.shape[1]), *[(0, 0)] * (array.ndim - 2)]
        array = jnp.pad(array, widths, constant_values=filler).reshape(batch, size, stride, *array.shape[2:])
        return jnp.moveaxis(array, 1, min(3, array.ndim - 1)).reshape(
            batch * stride, *array.shape[3:4], size, *array.shape[4:]
        )

    def in_order(array: Array) -> Array:
        array = jnp.moveaxis(array.reshape(batch, stride, *array.shape[1:]), 3, 1)
        return array.reshape(batch, -1, *array.shape[3:])[:, front : front + queries]

    segments = None
    if tokens.segments is not None or walk.keys * stride > keys:
        own, theirs = (jnp.zeros((batch, keys), jnp.int32) if x is None else x for x in tokens[:2])
        own = own[:, settings.query_start : settings.query_start + queries]
        segments = splash.SegmentIds(
            in_lanes(own, walk.queries, front, PADDING), in_lanes(theirs, walk.keys, 0, HIDDEN)
        )
    scaled = (query.astype(jnp.float32) * settings.scale).astype(query.dtype)
    lanes = Lanes(in_lanes(scaled, walk.queries, front), in_lanes(key, walk.keys), in_lanes(value, walk.keys))
    return tuple(map(in_order, _along_band(walk, lanes, segments)))


def _merged(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
    """Attention over the keys of all parts."""
    outs, lses = zip(*parts, strict=True)
    shares, lse = reference.softmax_with_lse(jnp.stack(lses, axis=-1))
    return (jnp.stack(outs, axis=-1) * shares[..., None, :]).sum(axis=-1), lse


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _along_band(walk: Walk, lanes: Lanes, segments: PyTree) -> tuple[Array, Array]:
    sizes = splash.BlockSizes(block_q=walk.block, block_kv=walk.block)
    kernel = splash.SplashAttentionKernel(
        walk.blocks(),
        None,
        None,
        block_sizes=sizes,
        save_residuals=True,
        residual_checkpoint_name=None,
        **walk.options(),
    )
    with jax.default_matmul_precision(walk.precision):
        out, (lse,) = jax.vmap(kernel)(*lanes, segments)
    has_keys = ~(lse < splash.DEFAULT_MASK_VALUE / 2)  # it spreads the weight of any other query over masked keys
    return jnp.where(has_keys[..., None], out, 0), jnp.where(has_keys, lse, -jnp.inf)


def _forward(walk: Walk, lanes: Lanes, segments: PyTree) -> tuple[tuple[Array, Array], PyTree]:
    results = checkpoint_name(_along_band(walk, lanes, segments), RESULTS)
    return results, (lanes, segments, *results)


def _backward(walk: Walk, saved: PyTree, upstream: tuple[Array, Array]) -> tuple[Lanes, None]:
    (lanes, segments, out, lse), (d_out, d_lse) = saved, upstream
    delta = jnp.where(lse == -jnp.inf, 0, (out.astype(jnp.float32) * d_out).sum(axis=-1) - d_lse)
    arrays = (*lanes, segments, None, jnp.where(lse == -jnp.inf, jnp.inf, lse), d_out, delta)
    options = walk.options() | {"bq": walk.block, "bkv": walk.block}
    options |= {f"{name}_layout": splash.QKVLayout.HEAD_DIM_MINOR for name in "qkv"}
    by_query = functools.partial(splash._splash_attention_bwd_dq, mask_info=walk.blocks(), **options)
    options |= {"bkv_compute": walk.block, "use_fused_bwd_kernel": False}
    by_key = functools.partial(splash._splash_attention_bwd_dkv, mask_info=walk.blocks(of_keys=True), **options)
    with jax.default_matmul_precision(walk.precision):
        return Lanes(jax.vmap(by_query)(*arrays), *jax.vmap(by_key)(*arrays)[1:]), None


_along_band.defvjp(_forward, _backward)
