"""Makes a back end's two passes differentiable, and gives it relative positions as a bias."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float, PyTree

from longformer_jax.attention.band import by_dilation, take_heads
from longformer_jax.attention.call import Attended, Operands, Relative, Settings, Tokens, times_validity
from longformer_jax.attention.score_mod.tracing import Terms
from longformer_jax.devices.cards import einsum_to_float32, target_device
from longformer_jax.devices.sharding import read_rows, write_rows

RESULTS = "banded_attention_results"

# A policy for `jax.checkpoint`. The forward pass's results are small, and keeping them saves running it again.
KEEP_ATTENTION_RESULTS = jax.checkpoint_policies.save_only_these_names(RESULTS)


# A sequence's bias above this size is built a head at a time. In the paper's last stage it is 6 GB in float32.
_WHOLE_BIAS_BYTES = 2**28
_ALIGNMENT = 8  # XLA pads a 16-bit matmul's sizes to multiples of this, and then copies the wanted part


class Normalizer(NamedTuple):
    """Each query's log-sum-exp, in the back end's own units.

    With a bias or a score function it may be kept in two parts, the first of them in nats: a row of -1e9, as additive
    masks have, would round `log_total` out of the sum.
    """

    shift: Float[Array, "batch heads queries"]  # +inf for a query with no key, so that its weights are 0
    log_total: Float[Array, "batch heads queries"] | None


class Upstream(NamedTuple):
    """What a backward pass needs besides the inputs."""

    d_out: Float[Array, "batch queries heads head_dim"]
    out: Float[Array, "batch queries heads head_dim"]
    normalizer: Normalizer
    d_lse: Float[Array, "batch heads queries"] | None = None

    def delta(self) -> Float[Array, "batch heads queries"]:
        """The softmax gradient's row term."""
        return self._products() if self.d_lse is None else self._products() - self.d_lse

    def _products(self) -> Array:
        out, d_out = self.out.astype(jnp.float32), self.d_out.astype(jnp.float32)
        if not target_device().is_cpu:
            return (out * d_out).sum(axis=3).transpose(0, 2, 1)
        # As a product and a sum, or with the transpose folded in, jax 0.10 on a CPU takes five hidden copies of `out`.
        return jnp.einsum("bqhd,bqhd->bqh", out, d_out, precision="highest").transpose(0, 2, 1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Learned:
    """Which of these need a gradient. A fixed bias, such as a mask, needs no array for one."""

    bias: bool
    terms: bool


class Passes(NamedTuple):
    forward: Callable[[Settings, Operands, Tokens], tuple[Array, Normalizer]]
    backward: Callable[[Settings, Operands, Tokens, Upstream, Learned], tuple[Operands, Terms | None]]
    nats: float = 1.0  # in one of the normalizer's units


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(passes: Passes, settings: Settings, operands: Operands, tokens: Tokens) -> Attended:
    return _attended(passes, settings, *_results(passes, settings, operands, tokens))


def _attended(passes: Passes, settings: Settings, out: Array, normalizer: Normalizer) -> Attended:
    if not settings.with_lse:
        return Attended(out)
    shift, log_total = normalizer
    lse = shift * passes.nats if log_total is None else shift + log_total * passes.nats
    return Attended(out, jnp.where(shift == jnp.inf, -jnp.inf, lse).swapaxes(1, 2))


def _results(passes: Passes, settings: Settings, operands: Operands, tokens: Tokens) -> tuple[Array, Normalizer]:
    """The global rows go in here, so that only one output is kept and its gradient needs no copy without them."""
    out, normalizer = passes.forward(settings, operands, tokens)
    if operands.global_out is None or tokens.global_queries is None:
        return out, normalizer
    no_keys = jnp.full(operands.global_out.shape[:3], jnp.inf, jnp.float32)
    return (
        write_rows(out, tokens.global_queries, times_validity(operands.global_out, tokens.validity)),
        normalizer._replace(shift=write_rows(normalizer.shift, tokens.global_queries, no_keys, axis=2)),
    )


def _forward(passes: Passes, settings: Settings, operands: PyTree, tokens: PyTree) -> tuple[Attended, PyTree]:
    learned = Learned(is_perturbed(operands.bias), is_perturbed(tokens.terms))
    operands, tokens = custom_vjp_primal_tree_values((operands, tokens))
    out, normalizer = checkpoint_name(_results(passes, settings, operands, tokens), RESULTS)
    return _attended(passes, settings, out, normalizer), (operands, tokens, out, normalizer, learned)


def is_perturbed(arguments: PyTree) -> bool:
    """Whether any of these of a `custom_vjp` is differentiated."""
    return any(own.perturbed for own in jax.tree.leaves(arguments))


def _backward(passes: Passes, settings: Settings, saved: PyTree, upstream: PyTree) -> tuple[PyTree, PyTree]:
    (operands, tokens, out, normalizer, learned), (d_out, d_lse) = saved, upstream
    if d_lse is None or isinstance(d_lse, SymbolicZero):
        d_lse = None
    else:
        d_lse = jnp.where(normalizer.shift == jnp.inf, 0, d_lse.swapaxes(1, 2))
    if isinstance(d_out, SymbolicZero):
        if d_lse is None:
            return None, None
        d_out = jnp.zeros_like(out)
    gradients, d_terms = passes.backward(settings, operands, tokens, Upstream(d_out, out, normalizer, d_lse), learned)
    assert learned.terms == (d_terms is not None)
    if gradients.key.shape != operands.key.shape:  # a kernel gives them for each of the query's heads
        by_group = (x.reshape(*operands.key.shape[:3], operands.group, -1) for x in (gradients.key, gradients.value))
        d_key, d_value = (x.sum(axis=3, dtype=jnp.float32) for x in by_group)
        gradients = gradients._replace(key=d_key, value=d_value)
    if operands.global_out is not None:
        gradients = gradients._replace(global_out=read_rows(d_out, tokens.global_queries))
    typed = (
        None if gradient is None else jax.tree.map(lambda g, x: g.astype(x.dtype), gradient, operand)
        for gradient, operand in zip(gradients, operands, strict=True)
    )
    return Operands._make(typed), d_terms and Tokens(*[None] * 5, terms=d_terms)  # type: ignore[arg-type, misc]


attend.defvjp(_forward, _backward, symbolic_zeros=True)


def through_bias(
    attend: Callable[[Settings, Operands, Tokens], Attended],
    settings: Settings,
    operands: Operands,
    tokens: Tokens,
    compact: bool = False,
) -> Attended:
    """Calls `attend` with the bias, which the backward pass builds again instead of keeping it.

    A `compact` bias has the query's dtype and spare columns, so that it passes straight from a matmul to a kernel.
    """
    if operands.relative is None:
        return attend(settings, operands, tokens)

    @functools.partial(jax.checkpoint, static_argnums=0, policy=KEEP_ATTENTION_RESULTS)
    def with_bias(settings: Settings, operands: Operands, seeds: Array | None, terms: Terms) -> Attended:
        assert operands.relative is not None
        bias = _bias(operands.query, operands.relative, settings.scale, compact)
        own = tokens._replace(dropout_seeds=seeds, terms=terms._replace(tables=tokens.terms.tables))
        return attend(settings, operands._replace(bias=bias, relative=None), own)

    (_, queries, heads, _), terms = operands.query.shape, tokens.terms._replace(tables=())
    itemsize = operands.query.dtype.itemsize if compact else 4
    if itemsize * heads * queries * settings.band.slots <= _WHOLE_BIAS_BYTES:
        return with_bias(settings, operands, tokens.dropout_seeds, terms)

    def head_by_head(dilation: int, group: tuple[int, ...]) -> Attended:
        def unstack(arrays: object, axis: int) -> object:
            return jax.tree.map(
                lambda x: jnp.expand_dims(jnp.moveaxis(take_heads(x, group, axis), axis, 0), axis + 1), arrays
            )

        one_head = dataclasses.replace(settings, band=dataclasses.replace(settings.band, dilation=(dilation,)))
        matrices, relative = unstack(operands._replace(relative=None), 2), unstack(operands.relative, 0)
        own_terms = unstack(jax.tree.map(lambda x: jnp.broadcast_to(x, (*x.shape[:2], heads)), terms), 2)
        per_head = (matrices, relative, unstack(tokens.dropout_seeds, 1), own_terms)
        results = lax.map(lambda x: with_bias(one_head, x[0]._replace(relative=x[1]), *x[2:]), per_head)
        return jax.tree.map(lambda x: x[:, :, :, 0], results)

    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), by_dilation(settings.band, head_by_head, axis=0))


def _bias(query: Array, relative: Relative, scale: float, compact: bool) -> Array:
    shifted = (scale * (query + relative.shift)).astype(query.dtype)
    if not compact:
        return einsum_to_float32("bqhd,hsd->bhqs", shifted, relative.distances)
    distances = jnp.pad(relative.distances, ((0, 0), (0, -relative.distances.shape[1] % _ALIGNMENT), (0, 0)))
    # With the rows as a batch axis too, the result comes out in the kernels' order.
    return jnp.einsum("bqhd,bhsd->bhqs", shifted, jnp.broadcast_to(distances, (len(query), *distances.shape)))
