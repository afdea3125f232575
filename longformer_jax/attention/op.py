"""The public op, and the wider private call behind it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from longformer_jax.attention import backends, checks
from longformer_jax.attention.backends import reference
from longformer_jax.attention.backends.recompute import is_perturbed
from longformer_jax.attention.band import Band
from longformer_jax.attention.call import (
    HIDDEN,
    PADDING,
    Attended,
    Operands,
    Settings,
    TokenArrays,
    Tokens,
    describe_tokens,
    features_of,
    has_stray_values,
    nan_in_rows,
    times_validity,
)
from longformer_jax.attention.dropout import draw_seeds, row_keys
from longformer_jax.attention.score_mod.tracing import Scoring, Terms, is_float, prepare
from longformer_jax.attention.tiles import Tilings
from longformer_jax.devices.cards import target_device
from longformer_jax.devices.sharding import BY_TOKEN, SequenceShard, over_mesh, write_rows
from longformer_jax.errors import UsageError, real_number
from longformer_jax.scores import ScoreMod

_LEAST_SCALE = 1e-30


def banded_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    window: int | tuple[int, int],
    dilation: int | Sequence[int] = 1,
    causal: bool = False,
    attention_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    global_indices: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    score_mod: ScoreMod | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    implementation: str | None = None,
    interpret: bool = False,
    mask: None = None,
) -> Any:
    """Sliding-window attention with global tokens, in time and memory linear in the length.

    Key j is in the band of query i on head h when `j = i + dilation[h] * t` for a slot `-left <= t <= right`.
    i attends to j when j is in its band or either token is global, both are real tokens of one segment, and the
    call is not causal or `j <= i`. A padded query gives zeros.

    Under a mesh, the axes `data` and `fsdp` split the batch, and `sequence` splits the length.

    Args:
        query: `[batch, length, heads, head_dim]` in float32, bfloat16 or float16.
        key: Like `query`, but it may have fewer heads, each serving a run of the query's, as in grouped-query
            attention. It may also have more tokens, as a cache does: the queries are then its last ones, and the
            masks and `global_indices` describe the keys.
        value: Same shape and dtype as `key`.
        window: The number of keys besides the token itself: half on each side, or all before it when causal.
            Or the pair `(left, right)`.
        dilation: The stride between keys, as one int or one per head. 1 is contiguous.
        causal: Whether to hide later tokens, global ones included.
        attention_mask: `[batch, length]`, false or 0 at padding and true or 1 elsewhere. Any other value is an
            error, and under `jit` it makes that row NaN.
        segment_ids: `[batch, length]` integers. Tokens see only their own segment.
        global_indices: `[batch, globals]` positions of the global tokens; -1 marks an unused entry. A position out of
            range is an error, and under `jit` it makes that row NaN.
        bias: `[batch or 1, heads or 1, length or 1, left + right + 1]`, added after scaling. Entry `t + left`
            applies to slot t, on pairs where neither token is global. Differentiable.
        scale: Multiplies the scores. Defaults to `head_dim ** -0.5`.
        score_mod: `score_mod(score, batch, head, query_index, key_index)` gives a pair's score, from that after
            `scale` and `bias`. It is traced on scalars, and both indices count the keys. -inf masks the pair.
        sinks: `[heads]`, a logit that takes a share of each query's weight and gives no value. Differentiable.
        return_lse: Whether to give the log-sum-exp too. Differentiable.
        dropout_rate: The share of attention weights to drop.
        dropout_key: One PRNG key, or one per row. Needed when `dropout_rate` is not 0.
        implementation: "reference", "chunked", "triton", "mosaic" or "splash". None takes the best one for the device.
            A kernel is first tried on the device, once for each kind of call.
        interpret: Run a Pallas kernel in the interpreter, as on a CPU.
        mask: Refused. Linen drops a dense mask silently for a function without this name; use `attention_fn`.

    Returns:
        An array with the shape and dtype of `query`. With `return_lse`, that and each query's natural log-sum-exp,
        `[batch, length, heads]` in float32. It includes the sink, and is -inf for a query with nothing to attend to.

    Raises:
        ValueError: If an argument is malformed, or the named implementation cannot run this call or fails its check.

    Example:
        >>> import jax, longformer_jax as lf
        >>> q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 1000, 4, 32))
        >>> lf.banded_attention(q, k, v, window=128, dilation=(1, 1, 2, 2)).shape
        (1, 1000, 4, 32)
    """
    if mask is not None:
        raise UsageError(
            "banded_attention takes no dense mask. Pass attention_mask, or give Flax lf.attention_fn(...)."
        )
    query, key, value = checks.projections(query, key, value)
    (batch, queries, heads, head_dim), length = query.shape, key.shape[1]
    band = Band.parse(window, dilation, causal, heads)
    dropout_rate = real_number("dropout_rate", dropout_rate, 0, below=1)
    seeds = None
    if dropout_rate:
        if dropout_key is None:
            raise UsageError(f"dropout_rate is {dropout_rate} but there is no dropout_key. Pass a key, or a rate of 0.")
        seeds = draw_seeds(row_keys(dropout_key, batch), heads)
    if isinstance(scale, jax.core.Tracer):
        query, scale = (query * scale).astype(query.dtype), 1.0
    positions = jnp.arange(length, dtype=jnp.int32)[None]
    return attend(
        Operands(query, key, value, checks.bias(bias, (batch, heads, queries, band.slots))),
        band,
        attention_mask=checks.attention_mask(attention_mask, (batch, length)),
        segment_ids=checks.segment_ids(segment_ids, (batch, length)),
        global_indices=checks.global_indices(global_indices, (batch, length)),
        scale=head_dim**-0.5 if scale is None else float(scale),
        dropout_rate=dropout_rate,
        dropout_seeds=seeds,
        scoring=None
        if score_mod is None
        else prepare(score_mod, batch, heads, positions[:, length - queries :], positions),
        sinks=checks.sinks(sinks, heads),
        return_lse=return_lse,
        query_start=length - queries,
        implementation=implementation,
        interpret=interpret,
    )


def attend(
    operands: Operands,
    band: Band,
    *,
    scale: float,
    attention_mask: Array | None = None,
    segment_ids: Array | None = None,
    global_indices: Array | None = None,
    global_rows: bool = True,
    dropout_rate: float = 0.0,
    dropout_seeds: Array | None = None,
    scoring: Scoring | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    query_start: int = 0,
    position_offset: Array | int = 0,
    implementation: str | None = None,
    interpret: bool = False,
    tilings: Tilings | None = None,
) -> Any:
    """The op on checked arguments, for the models.

    There may be more keys than queries, as with a cache: query i is the token at key index `query_start + i`, and
    the masks and global indices describe the keys. Key 0 stands at `position_offset` in the whole sequence. A part
    of a batch, or some of the heads, passes its slice of `dropout_seeds`. `operands.global_out` takes the place of
    the global queries' rows, and with a sink or `return_lse` needs its `global_lse`.
    """
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    settings = Settings(
        band=band,
        scale=scale,
        dropout_rate=dropout_rate,
        query_start=query_start,
        packed=segment_ids is not None,
        global_rows=global_rows and operands.global_out is None,
        precision=precision,
        interpret=interpret,
        tilings=tilings,
        score_mod=scoring and scoring.function,
        with_lse=bool(return_lse) or sinks is not None,
    )
    seeds = dropout_seeds if dropout_rate else None
    offset = jnp.asarray(position_offset, jnp.int32)
    arrays = TokenArrays(
        attention_mask, segment_ids, global_indices, seeds, offset, scoring.terms if scoring else Terms()
    )
    query, is_relative = operands.query, operands.relative is not None
    has_bias = operands.bias is not None or (is_relative and global_indices is not None)
    request = backends.Request(
        target_device(), query.dtype.name, query.shape[-1], has_bias, precision, interpret, is_relative
    )
    if query.size == 0:
        backends.candidates(implementation, request)
        return (query, jnp.zeros(query.shape[:3], jnp.float32)) if return_lse else query
    request = request._replace(features=features_of(settings, operands, arrays), scoring=scoring)
    backend = backends.choose(implementation, request)
    if backend.is_kernel and any(map(is_float, jax.tree.leaves(arrays.terms))):
        out, lse = _run_unless_learned(backend, implementation is not None, settings, operands, arrays)
    else:
        out, lse = _run(backend, settings, operands, arrays)
    if sinks is not None:
        out, lse = _with_sinks(out, lse, sinks)
    return (out, lse) if return_lse else out


@jax.jit
def _with_sinks(out: Array, lse: Array, sinks: Array) -> Attended:
    shares, lse = reference.beside_sinks(lse, sinks)
    return Attended((out * shares[..., None]).astype(out.dtype), lse)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _run_unless_learned(
    kernel: backends.Backend, is_named: bool, settings: Settings, operands: Operands, arrays: TokenArrays
) -> Attended:
    """Only differentiation itself tells whether a score function's arrays need a gradient."""
    return _run(kernel, settings, operands, arrays)


def _choose_again(kernel: backends.Backend, is_named: bool, settings: Settings, *given: PyTree) -> PyTree:
    backend = backends.for_learned_terms(kernel, is_named, target_device()) if is_perturbed(given[1].terms) else kernel
    moves = jax.tree.map(is_perturbed, given)

    def run(*inputs: PyTree) -> Attended:
        return _run(
            backend, settings, *jax.tree.map(lambda x, own: x if own else jax.lax.stop_gradient(x), inputs, moves)
        )

    return jax.vjp(run, *custom_vjp_primal_tree_values(given))


def _pull_back(_: object, __: object, ___: object, pull_back: Callable[..., PyTree], upstream: PyTree) -> PyTree:
    return pull_back(jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.zeros(x.shape, x.dtype), upstream))


_run_unless_learned.defvjp(_choose_again, _pull_back, symbolic_zeros=True)


def attend_rows_in_kernel(
    settings: Settings, rows: Array, key: Array, value: Array, tokens: Tokens, implementation: str | None
) -> Array | None:
    """The global queries against all keys of an unsplit sequence, or None if the back end has no kernel for that."""
    if settings.score_mod is not None or settings.with_lse:
        return None
    rate = 0.0 if tokens.dropout_seeds is None else settings.dropout_rate
    assert tokens.global_indices is not None
    features = {
        "dropout": rate > 0,
        "many_globals": tokens.global_indices.shape[1] > 64,
        "padding": True,
        "projected_rows": True,
        "uneven": key.shape[1] % 64 > 0,
    }
    request = backends.Request(
        target_device(), rows.dtype.name, rows.shape[3], False, settings.precision, settings.interpret
    )._replace(features=tuple(name for name, is_on in features.items() if is_on))
    best = backends.candidates(implementation, request)[0]
    if not best.has_projected_rows or best.failure(request):
        return None
    return best.imported().attend_rows(dataclasses.replace(settings, dropout_rate=rate), rows, key, value, tokens)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(backend: backends.Backend, settings: Settings, operands: Operands, arrays: TokenArrays) -> Attended:
    keys = operands.key.shape[1]
    if backend.trims:
        settings, operands = _with_positive_scale(*_trimmed(settings, operands))
    has_cache = keys != operands.query.shape[1]

    def on_one_device(shard: SequenceShard, operands: Operands, arrays: TokenArrays) -> Attended:
        shard, (batch, queries) = SequenceShard(keys) if has_cache else shard, operands.query.shape[:2]
        tokens = describe_tokens(shard, batch, arrays)
        tokens = tokens.with_global_queries(settings.query_start + shard.start, queries)
        own = settings
        has_rows = backend.has_global_rows and shard.parts == 1
        if settings.global_rows and tokens.global_indices is not None and not has_rows:
            rows = reference.global_rows(shard, settings, operands, tokens)
            operands = operands._replace(global_out=rows.out, global_lse=rows.lse)
            own = dataclasses.replace(settings, global_rows=False)
        call = (own, operands._replace(global_lse=None), tokens)
        out, lse = backend.attend(*(call if shard.parts == 1 else with_neighbours(shard, *call)))
        if lse is not None:
            if operands.global_out is not None:
                assert operands.global_lse is not None
                assert tokens.global_queries is not None
                lse = write_rows(lse, tokens.global_queries, operands.global_lse)
            lse = lse if tokens.validity is None else lse + times_validity(jnp.zeros_like(lse), tokens.validity)
        if arrays.attention_mask is None or arrays.attention_mask.dtype == bool:
            return Attended(out, lse)
        is_stray = shard.sum(has_stray_values(arrays.attention_mask).astype(jnp.int32)) > 0
        return jax.tree.map(lambda x: nan_in_rows(x, is_stray), Attended(out, lse))

    return over_mesh(
        on_one_device, (operands, arrays), (Operands.layouts(), TokenArrays.layouts()), BY_TOKEN, whole=has_cache
    )


def _trimmed(settings: Settings, operands: Operands) -> tuple[Settings, Operands]:
    band = settings.band.trimmed(operands.key.shape[1])
    kept = slice(settings.band.left - band.left, settings.band.left - band.left + band.slots)
    if operands.bias is not None:
        operands = operands._replace(bias=operands.bias[..., kept])
    if (relative := operands.relative) is not None:
        operands = operands._replace(relative=relative._replace(distances=relative.distances[:, kept]))
    return dataclasses.replace(settings, band=band), operands


def _with_positive_scale(settings: Settings, operands: Operands) -> tuple[Settings, Operands]:
    """A kernel may hide a pair with -inf before it scales the scores, and divide by the scale."""
    if settings.scale >= _LEAST_SCALE:
        return settings, operands
    sign, scale = (-1, -settings.scale) if settings.scale <= -_LEAST_SCALE else (0, 1.0)
    relative = operands.relative and operands.relative._replace(shift=operands.relative.shift * sign)
    return dataclasses.replace(settings, scale=scale), operands._replace(query=operands.query * sign, relative=relative)


def with_neighbours(
    shard: SequenceShard, settings: Settings, operands: Operands, tokens: Tokens
) -> tuple[Settings, Operands, Tokens]:
    """Makes one shard of a split sequence into an ordinary call with more keys than queries.

    Its keys are the halo before it, its own, the halo after it, and a copy of each global key. The band sees no global
    key wherever it lies, so each pair still counts once.
    """
    assert tokens.segments is not None
    assert tokens.band_segments is not None
    band, globals_at = settings.band, tokens.global_indices
    furthest = (shard.parts - 1) * shard.size
    before, after = (min(side * max(band.dilation), furthest) for side in (band.left, band.right))
    first, keys = shard.start - before, before + shard.size + after
    exists = (first + jnp.arange(keys) >= 0) & (first + jnp.arange(keys) < shard.length)

    def with_globals(near: Array, own: Array) -> Array:
        return near if globals_at is None else jnp.concatenate([near, shard.read_rows(own, globals_at)], axis=1)

    def near_keys(own: Array) -> Array:
        return with_globals(shard.with_halo(own, before, after), own)

    key, value = near_keys(operands.key), near_keys(operands.value)
    band_segments = jnp.where(exists, shard.with_halo(tokens.band_segments, before, after), HIDDEN)
    segments = jnp.where(exists, shard.with_halo(tokens.segments, before, after), PADDING)
    near = tokens._replace(
        segments=with_globals(segments, tokens.segments),
        band_segments=band_segments,
        position_offset=tokens.position_offset + first,
        terms=tokens.terms.map(keys=near_keys),
    )
    if globals_at is not None:
        batch, global_count = globals_at.shape
        near = near._replace(
            band_segments=jnp.pad(band_segments, ((0, 0), (0, global_count)), constant_values=HIDDEN),
            global_indices=jnp.where(globals_at < 0, -1, keys + jnp.arange(global_count, dtype=jnp.int32)),
            key_places=jnp.concatenate(
                [jnp.tile(jnp.arange(keys, dtype=jnp.int32), (batch, 1)), globals_at - first], 1
            ),
        )
    settings = dataclasses.replace(settings, query_start=before, global_rows=False)
    return settings, operands._replace(key=key, value=value), near
