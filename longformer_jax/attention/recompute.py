"""Makes a back end's two passes differentiable. They attend from every query to its band and to the global keys."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from longformer_jax.attention.call import Operands, Settings, Tokens

_RESULTS = "banded_attention_results"

# A policy for `jax.checkpoint`. The forward pass's results are small, and keeping them saves running it again.
KEEP_ATTENTION_RESULTS = jax.checkpoint_policies.save_only_these_names(_RESULTS)


class Normalizer(NamedTuple):
    """Each query's log-sum-exp, in the back end's own units.

    With a bias it is kept in two parts: a row of -1e9, as additive masks have, would round `log_total` out of the sum.
    """

    shift: Float[Array, "batch heads queries"]  # +inf for a query with no key, so that its weights are 0
    log_total: Float[Array, "batch heads queries"] | None


class Upstream(NamedTuple):
    """What a backward pass needs besides the inputs."""

    d_out: Float[Array, "batch queries heads head_dim"]
    normalizer: Normalizer
    delta: Float[Array, "batch heads queries"]  # out . d_out, the softmax gradient's row term


class Passes(NamedTuple):
    forward: Callable[[Settings, Operands, Tokens], tuple[Array, Normalizer]]
    backward: Callable[[Settings, Operands, Tokens, Upstream, bool], Operands]  # the flag asks for the bias's gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(passes: Passes, settings: Settings, operands: Operands, tokens: Tokens) -> Array:
    return passes.forward(settings, operands, tokens)[0]


def _forward(passes: Passes, settings: Settings, operands: Any, tokens: Any) -> tuple[Array, tuple[Any, ...]]:
    # A fixed bias, such as ALiBi, needs no gradient array. None or () carries that fact as static structure.
    learned_bias = () if operands.bias is not None and operands.bias.perturbed else None
    operands, tokens = custom_vjp_primal_tree_values((operands, tokens))
    out, normalizer = checkpoint_name(passes.forward(settings, operands, tokens), _RESULTS)
    return out, (operands, tokens, out, normalizer, learned_bias)


def _backward(passes: Passes, settings: Settings, saved: tuple[Any, ...], d_out: Any) -> tuple[Operands | None, None]:
    if isinstance(d_out, SymbolicZero):
        return None, None
    operands, tokens, out, normalizer, learned_bias = saved
    # As a product and a sum, or with the transpose folded in, jax 0.10 on a CPU takes five hidden copies of `out`.
    delta = jnp.einsum("bqhd,bqhd->bqh", out.astype(jnp.float32), d_out.astype(jnp.float32), precision="highest")
    upstream = Upstream(d_out, normalizer, delta.transpose(0, 2, 1))
    gradients = passes.backward(settings, operands, tokens, upstream, learned_bias is not None)
    return Operands._make(g if g is None else g.astype(x.dtype) for g, x in zip(gradients, operands, strict=True)), None


attend.defvjp(_forward, _backward, symbolic_zeros=True)
