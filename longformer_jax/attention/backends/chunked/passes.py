"""The forward pass, and a backward pass that recomputes each step's weights from the log-sum-exp."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from longformer_jax.attention.backends.chunked.step import FlatBias, Plan, Step, flatten_bias, make_plans
from longformer_jax.attention.backends.recompute import Learned, Normalizer, Upstream
from longformer_jax.attention.call import LOWEST_SCORE, Operands, Settings, Tokens
from longformer_jax.attention.dropout import drop
from longformer_jax.attention.score_mod.tracing import Terms, is_float
from longformer_jax.devices.cards import einsum_to_float32, target_device

Results = TypeVar("Results")


def forward(settings: Settings, operands: Operands, tokens: Tokens) -> tuple[Array, Normalizer]:
    batch, queries, heads, _ = operands.query.shape
    is_plain = operands.bias is None and settings.score_mod is None

    def visit(step: Step, results: tuple[Array, Normalizer]) -> tuple[Array, Normalizer]:
        scores = _scores(step, step.read(operands.query, step.i), step.read_keys(operands.key))
        scores = scores if settings.score_mod is None else settings.score_mod(scores, step.terms())
        # A plain call cannot hide all of a query's keys. Without the floor, XLA fuses this step into one loop on a CPU.
        highest = scores.max(-1, keepdims=True, initial=None if is_plain else LOWEST_SCORE)
        weights = jnp.exp(scores - highest)
        total = weights.sum(-1, keepdims=True)
        out = _matmul(step, "qk,kd->qd", drop(weights, step.kept_pairs()), step.read_keys(operands.value))
        no_key = step.is_padding() | (not is_plain and total == 0)
        out = jnp.where(no_key, 0, out / (total * (1 - settings.dropout_rate)))
        if tokens.validity is not None:
            out *= tokens.validity[step.rows][..., None]
        out = step.write_queries(results[0], out)
        shift, log_total = results[1]
        if log_total is None:
            highest += jnp.log(total)
        else:
            log_total = step.write_statistic(log_total, jnp.where(no_key, 0, jnp.log(total)))
        return out, Normalizer(step.write_statistic(shift, jnp.where(no_key, jnp.inf, highest)), log_total)

    per_query = jnp.zeros((batch, heads, queries), jnp.float32)
    # Every row is overwritten. Zeros depend on nothing, so XLA would make those of all layers at the start.
    # Older JAX on a CPU would convert a whole 16-bit array for each step's write.
    is_widened = target_device().is_cpu and jax.__version_info__ < (0, 11)
    rows = operands.query.astype(jnp.float32) if is_widened else operands.query
    empty = (rows, Normalizer(per_query, None if is_plain else per_query))
    out, normalizer = _visit_all(visit, empty, settings, operands, tokens, heads_first=operands.bias is None)
    return out.astype(operands.query.dtype), normalizer


def backward(
    settings: Settings, operands: Operands, tokens: Tokens, upstream: Upstream, learned: Learned
) -> tuple[Operands, Terms | None]:
    kept_share, delta = 1 - settings.dropout_rate, upstream.delta()

    def visit(step: Step, totals: tuple[Operands, Terms | None]) -> tuple[Operands, Terms | None]:
        query, d_out = (step.read(x, step.i) for x in (operands.query, upstream.d_out))
        key, value = (step.read_keys(x) for x in (operands.key, operands.value))
        kept, (gradients, d_terms) = step.kept_pairs(), totals
        shift, log_total = step.read_statistic(upstream.normalizer.shift, jnp.inf), upstream.normalizer.log_total
        scores, pull_back = _scores(step, query, key), None
        if settings.score_mod is not None:
            scores, pull_back = jax.vjp(settings.score_mod, jnp.where(shift == jnp.inf, -jnp.inf, scores), step.terms())
        exponents = scores - shift
        weights = jnp.exp(exponents if log_total is None else exponents - step.read_statistic(log_total, 0.0))
        d_weights = drop(_matmul(step, "qd,kd->qk", d_out, value), kept) / kept_share
        d_scores = weights * (d_weights - step.read_statistic(delta, 0.0))
        if pull_back is not None:
            d_scores, own = pull_back(d_scores)
            d_terms = d_terms and step.add_to_terms(d_terms, own)
        gradients = Operands(
            step.write_queries(gradients.query, settings.scale * _matmul(step, "qk,kd->qd", d_scores, key)),
            step.add_to_keys(gradients.key, settings.scale * _matmul(step, "qk,qd->kd", d_scores, query)),
            step.add_to_keys(gradients.value, _matmul(step, "qk,qd->kd", drop(weights, kept), d_out) / kept_share),
            None if gradients.bias is None else step.add_to_bias(gradients.bias, d_scores),
        )
        return gradients, d_terms

    zeros = Operands(
        jnp.zeros_like(operands.query),
        jnp.zeros_like(operands.key, jnp.float32),
        jnp.zeros_like(operands.value, jnp.float32),
        jnp.zeros_like(operands.bias, jnp.float32) if learned.bias and operands.bias is not None else None,
    )
    d_terms = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32) if is_float(x) else None, tokens.terms)
    gradients, d_terms = _visit_all(visit, (zeros, d_terms if learned.terms else None), settings, operands, tokens)
    return gradients, d_terms and jax.tree.map(
        lambda x, d: None if d is None else d.astype(x.dtype), tokens.terms, d_terms
    )


def _visit_all(
    visit: Callable[[Step, Results], Results],
    results: Results,
    settings: Settings,
    operands: Operands,
    tokens: Tokens,
    heads_first: bool = False,
) -> Results:
    def body(plan: Plan, bias: FlatBias | None, index: Array, results: Results) -> Results:
        return visit(Step(index, plan, settings, operands, tokens, bias), results)

    global_count = 0 if tokens.global_indices is None else tokens.global_indices.shape[1]
    for plan in make_plans(settings, operands, global_count, heads_first):
        queries = operands.query.shape[1]
        bias = None if operands.bias is None else flatten_bias(operands.bias, plan, queries, global_count)
        results = lax.fori_loop(0, plan.steps, functools.partial(body, plan, bias), results)
    return results


def _scores(step: Step, query: Array, key: Array) -> Array:
    scores = step.settings.scale * _matmul(step, "qd,kd->qk", query, key)
    band, hidden = step.band_term(), jnp.where(step.visible(), jnp.float32(0), -jnp.inf)
    if step.bias is None and step.plan.step_shape[1] > 1:  # the heads share one mask
        return scores + lax.optimization_barrier(band + hidden)
    return scores + band + hidden  # each of the two is far smaller than their sum


def _matmul(step: Step, axes: str, left: Array, right: Array) -> Array:
    """A product for each block."""
    batched = "..." + axes.replace(",", ",...").replace("->", "->...")
    return einsum_to_float32(batched, left, right, step.settings.precision, is_plain=not axes.endswith("->kd"))
