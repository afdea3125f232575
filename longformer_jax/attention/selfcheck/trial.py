"""Tries a back end on the real device, as a program of its own: a faulty kernel can hang or crash its process.

`python -m longformer_jax.attention.selfcheck.trial SECONDS` describes the devices. Given also the names of some kinds
of call, it tries those, and given a back end's name, calls that cover every feature. Its last line is JSON.
"""

import contextlib
import faulthandler
import json
import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from longformer_jax import scores
from longformer_jax.attention import backends
from longformer_jax.attention.band import Band
from longformer_jax.attention.call import CallKind, Operands, Relative, Settings, TokenArrays, describe_tokens
from longformer_jax.attention.op import attend, attend_rows_in_kernel
from longformer_jax.attention.score_mod.tracing import PairFunction, Sample, Scoring, Terms, prepare
from longformer_jax.attention.selfcheck import formula, gate
from longformer_jax.attention.selfcheck.children import REACHED_THE_DEVICE
from longformer_jax.devices.cards import COMPILER_OPTIONS, local_device, target_device
from longformer_jax.devices.sharding import SequenceShard, read_rows
from longformer_jax.files import JsonDict

# For each token's relative error. A card multiplies float32 as TF32, which keeps 10 bits and cuts off the rest.
TOLERANCE = {"float32": 1e-2, "float16": 5e-3, "bfloat16": 4e-2}

EVERY_FEATURE = (
    ("bfloat16", 64, ()),
    ("bfloat16", 64, ("padding", "short", "uneven")),  # shorter than any tile, as in decoding
    ("bfloat16", 64, ("causal", "dilation", "dropout", "globals", "padding", "uneven")),
    ("float16", 128, ("dilation", "dropout", "global_keys", "grouped", "many_globals", "offset", "padding")),
    ("bfloat16", 64, ("dropout", "padding", "projected_rows")),
    ("bfloat16", 64, ("causal", "dilation", "relative")),
    ("bfloat16", 64, ("bias", "causal", "dilation", "dropout", "uneven")),
    ("float32", 32, ("bias", "globals", "padding", "uneven")),
    ("bfloat16", 32, ("full", "padding")),
    ("bfloat16", 64, ("causal", "dilation", "globals", "lse", "padding", "scores_capped", "uneven")),
    ("bfloat16", 128, ("global_keys", "grouped", "lse", "offset", "padding", "scores_capped")),
    ("bfloat16", 64, ("causal", "dropout", "lse", "offset", "relative", "scores_chained")),
    # What an interpreter cannot show. Accumulators start at -inf outside a table's band and for a query with no key.
    ("bfloat16", 64, ("causal", "padding", "relative", "uneven")),
    ("bfloat16", 64, ("dilation", "globals", "padding", "poisoned", "uneven")),  # NaN lies past each row's ends
    ("bfloat16", 64, ("dropout", "globals", "padding", "uneven", "vmapped")),
)

_SCORE_MODS = {
    "scores_capped": scores.soft_cap(2),
    "scores_chained": scores.chain(scores.alibi(12), scores.soft_cap(9)),
}

_REPEATS = 3  # a race need not show the first time
_DROPOUT_RATE = 0.1

Named = dict[str, PyTree]  # a call's arrays, or their gradients


class Call(NamedTuple):
    kind: CallKind
    batch: int
    length: int
    heads: int
    window: int
    sample: Sample | None = None

    @classmethod
    def of(cls, kind: CallKind, sample: Sample | None = None) -> "Call":
        """On a card, it has enough rows and heads that a kernel's blocks take several jobs each."""
        batch, heads = (2, 3) if target_device().is_cpu else (8, 10)
        length, window = (1001, 300) if "uneven" in kind.features else (1024, 256)
        if "full" in kind.features:
            length, window = length // 4, length // 2
        heads += heads % 2 * ("grouped" in kind.features)
        if kind.scores in _SCORE_MODS:
            sample = prepare(_SCORE_MODS[kind.scores], batch, heads, *[jnp.arange(length)[None]] * 2).sample()
        return cls(kind, batch, 23 if "short" in kind.features else length, heads, window, sample)

    @property
    def terms(self) -> Terms:
        """With a query for each key."""
        whole = Terms() if self.sample is None else self.sample.terms
        return jax.tree.map(lambda x: x[: self.batch, : self.length, : self.heads], whole)

    def scoring(self) -> Scoring | None:
        if (sample := self.sample) is None:
            return None
        # For the global rows that XLA computes. The user's own function stayed behind.
        function = jax.custom_jvp(lambda score, *terms: sample.program.in_kernel(score, terms)[0])
        function.defjvp(lambda x, d: (function(*x), d[0] * sample.program.in_kernel(x[0], x[1:], True)[1]))
        terms = jax.tree.map(jnp.asarray, self.terms.map(queries=lambda x: x[:, self.query_start :]))
        return Scoring(PairFunction(sample.program, function), terms, lambda: sample)

    def request(self) -> backends.Request:
        _, dtype, head_dim, features = self.kind
        has_bias, is_relative = "bias" in features, "relative" in features
        return backends.Request(
            target_device(), dtype, head_dim, has_bias, None, False, is_relative, features, self.scoring()
        )

    @property
    def query_start(self) -> int:
        """Between two steps of the dilated head."""
        return self.length // 39 * 3 + 2 if "offset" in self.kind.features else 0

    @property
    def sound_rows(self) -> range:
        """The others are NaN throughout."""
        return range(1, self.batch, 2) if "poisoned" in self.kind.features else range(self.batch)

    @property
    def group(self) -> int:
        return 2 if "grouped" in self.kind.features else 1

    @property
    def band(self) -> Band:
        dilated = 3 if "dilation" in self.kind.features else 1
        dilation = (*(1,) * (self.heads - 1), dilated)
        return Band.parse(self.window, dilation, "causal" in self.kind.features, self.heads)


def describe_devices() -> JsonDict:
    device = jax.local_devices()[0]
    request = backends.Request(target_device(), "bfloat16", 64)
    return {
        "platform": device.platform,
        "runtime": " ".join(device.client.platform_version.split()),
        "kinds": [device.device_kind for device in jax.local_devices()],
        "obstacles": {x.name: x.obstacle(request) for x in reversed(backends.BACKENDS) if x.name != "reference"},
    }


def try_calls(kinds: Sequence[CallKind], seconds: float | None = None, sample: Sample | None = None) -> JsonDict:
    """Compares outputs and gradients with the formula. A run on the device that takes `seconds` ends the process."""
    worst = 0.0
    for kind in kinds:
        errors = relative_errors(Call.of(kind, sample), seconds)
        # The scores' gradient is a difference, which for a query with few keys is mostly the output's rounding.
        shares = {part: x / (1 if part in ("output", "lse", "value") else 2) for part, x in errors.items()}
        error = errors[part := max(shares, key=shares.__getitem__)]
        if shares[part] > TOLERANCE["bfloat16" if target_device().is_tpu else kind.dtype]:  # its matmuls round so
            name = f"the {part}" if part in ("output", "lse") else f"the {part}'s gradient"
            return {"status": "wrong", "detail": f"{name} has a relative error of {error:.2g} ({kind})"}
        worst = max(worst, *errors.values())
    return {"status": "passed", "detail": f"largest relative error {worst:.1e}"}


def every_feature(name: str) -> list[CallKind]:
    """The calls of `EVERY_FEATURE` that this back end takes."""
    kinds = (CallKind(name, _native(dtype), head_dim, features) for dtype, head_dim, features in EVERY_FEATURE)
    return [kind for kind in kinds if not backends.named(name).obstacle(Call.of(kind).request())]


def try_backend(name: str, seconds: float | None = None) -> JsonDict:
    """If it is right, both passes are timed."""
    result = try_calls(every_feature(name), seconds)
    kind = CallKind(name, _native("bfloat16"), 64, ("padding",) if target_device().is_tpu else ("dropout", "padding"))
    timed = Call(kind, 1 if target_device().is_cpu else 8, 4096, 12, 512)
    return result | ({"milliseconds": _milliseconds(timed, seconds)} if result["status"] == "passed" else {})


def relative_errors(call: Call, seconds: float | None = None) -> dict[str, float]:
    """The worst token's, for the output and each gradient, in every row.

    It compares the first and the last head, or all of them if each has a table of distances.
    """
    arrays, tokens = _inputs(call)
    run = _compiled(call, arrays, tokens)
    with _time_limit(seconds):
        results = [jax.device_get(run()) for _ in range(_REPEATS)]
    errors: dict[str, float] = {}
    for head in range(call.heads) if "distances" in arrays else {0, call.heads - 1}:
        group = range(head - head % call.group, head - head % call.group + call.group)
        rows = {own: [_expected(call, arrays, tokens, row, own) for row in call.sound_rows] for own in group}
        for part in results[0]:
            sharing = group if part in ("key", "value") else [head]
            want = np.sum([[row[part] for row in rows[own]] for own in sharing], axis=0)
            want = want.sum(axis=0) if part in Relative._fields else want
            compared = slice(None) if part in Relative._fields else list(call.sound_rows)
            found = (_worst_token(_of_head(call, part, result[part], head)[compared], want) for result in results)
            errors[part] = max(errors.get(part, 0.0), *found)
    return errors


def _native(dtype: str) -> str:
    return target_device().usual_dtype if dtype == "bfloat16" else dtype


def _expected(call: Call, arrays: Named, tokens: Named, row: int, head: int) -> Named:
    own = {name: _of_head(call, name, x, head) for name, x in arrays.items()}
    own = {name: (x if name in Relative._fields else x[row]).astype(np.float32) for name, x in own.items()}
    segments = np.zeros(call.length, int)
    if "segment_ids" in tokens:
        segments = np.where(tokens["attention_mask"][row], tokens["segment_ids"][row], -1)
    is_global = np.isin(np.arange(call.length), tokens["global_indices"][row] if "global_indices" in tokens else [])
    seeds = tokens["dropout_seeds"][row, head] if "dropout_seeds" in tokens else None
    inputs: Any = (*(own.get(name) for name in formula.Head._fields[:7]), segments, is_global, seeds)
    if "lse" in call.kind.features:
        inputs += (own["d_lse"],)
    head_inputs = formula.Head(*inputs)
    if (sample := call.sample) is not None:
        terms = [x[row, head % x.shape[1]] for x in jax.tree.leaves(call.terms.for_all_pairs())]
        head_inputs = head_inputs._replace(score_mod=lambda given: sample.program.in_numpy(given, terms))
    stride, has_rows = call.band.dilation[head], "global_keys" not in call.kind.features
    expected = formula.attention(head_inputs, call.band, stride, dropout_rate=_DROPOUT_RATE, global_rows=has_rows)
    for name in expected.keys() & {"output", "lse"}:
        expected[name][: call.query_start] = 0
    return expected


def _of_head(call: Call, name: str, array: np.ndarray, head: int) -> np.ndarray:
    head //= call.group if name in ("key", "value") else 1
    return array.take(head, axis=0 if name in Relative._fields else 1 if name == "bias" else 2)


def _worst_token(got: np.ndarray, want: np.ndarray) -> float:
    errors, sizes = (np.square(x).sum(-1) for x in (got.astype(np.float32) - want, want))
    # The mean is a floor for the tokens whose true value is about zero.
    return float(np.sqrt(errors / np.maximum(sizes, sizes.mean() or 1)).max()) if np.isfinite(errors).all() else np.inf


def _milliseconds(call: Call, seconds: float | None) -> float:
    run = _compiled(call, *_inputs(call))

    def once() -> float:
        start = time.perf_counter()
        with _time_limit(seconds):
            jax.block_until_ready(run())
        return 1000 * (time.perf_counter() - start)

    once()
    deadline = time.perf_counter() + 1
    times = [once()]
    while time.perf_counter() < deadline:
        times.append(once())
    return round(statistics.median(times), 3)


@contextlib.contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    """Only around the device's work, which takes milliseconds unless it hangs. Compiling has no limit."""
    if seconds is None:
        yield
        return
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _inputs(call: Call) -> tuple[Named, Named]:
    random, features, head_dim = np.random.default_rng(0), call.kind.features, call.kind.head_dim
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("query", "key", "value", "d_out"), (call.batch, call.length, call.heads, head_dim)
    )
    shapes |= dict.fromkeys(("key", "value"), (call.batch, call.length, call.heads // call.group, head_dim))
    if "bias" in features:
        shapes["bias"] = (call.batch, call.heads, call.length, call.band.slots)
    if "relative" in features:
        shapes |= {"distances": (call.heads, call.band.slots, head_dim), "shift": (call.heads, head_dim)}
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for name in arrays.keys() & Relative._fields:
        arrays[name] /= 2  # so that the scores spread about as without them
    arrays = {name: x if name == "shift" else x.astype(jnp.dtype(call.kind.dtype)) for name, x in arrays.items()}

    if "lse" in features:
        arrays["d_lse"] = head_dim**0.5 * random.standard_normal(
            (*shapes["query"][:3], 1), np.float32
        )  # as large as d_out's part
    for name in arrays.keys() & {"d_out", "d_lse"}:
        arrays[name][:, : call.query_start] = 0
    for name in ("query", "key", "value", "d_out"):
        arrays[name][[row for row in range(call.batch) if row not in call.sound_rows]] = np.nan

    tokens: Named = {}
    positions, rows = np.arange(call.length), np.arange(call.batch)[:, None]
    if "padding" in features:
        tokens["attention_mask"] = positions < call.length - 1 - rows * (call.length // 20)
        tokens["attention_mask"][2:3] = False  # whole tiles, and so queries with no key at all
        segments = np.where(rows % 4 == 1, positions // 37, positions > call.length // 2 + rows)  # as in packed rows
        tokens["segment_ids"] = segments.astype(np.int32)
    if {"globals", "global_keys", "projected_rows"}.intersection(features):
        others = 3 * np.arange(70 if "many_globals" in features else 30 if "several_globals" in features else 1)
        others = np.where(others < call.length, (call.length // 3 + rows + others) % call.length, -1)  # most stay local
        indices = np.hstack([0 * rows, others, 0 * rows - 1])
        tokens["global_indices"] = indices.astype(np.int32)
    if "dropout" in features:
        tokens["dropout_seeds"] = random.integers(2**32, size=(call.batch, call.heads, 2), dtype=np.uint32)
    return arrays, tokens


def _program(call: Call) -> Callable[..., Named]:
    """From the arrays and the tokens' description, the output and the gradients."""
    options: JsonDict = {
        "scale": call.kind.head_dim**-0.5,
        "dropout_rate": _DROPOUT_RATE if "dropout" in call.kind.features else 0.0,
        "global_rows": "global_keys" not in call.kind.features,
        "implementation": call.kind.backend,
        "scoring": call.scoring(),
        "return_lse": "lse" in call.kind.features,
    }

    def run(arrays: Named, tokens: Named) -> Named:
        def op(x: Named) -> Named:
            relative = Relative(x["distances"], x["shift"]) if "distances" in x else None
            start, bias = call.query_start, x["bias"][:, :, call.query_start :] if "bias" in x else None
            operands = Operands(x["query"][:, start:], x["key"], x["value"], bias, relative)
            if "projected_rows" in call.kind.features:
                operands = operands._replace(global_out=_projected_rows(call, operands, tokens))
            out = attend(operands, call.band, **tokens, **options, query_start=start)
            results = {"output": out}
            if options["return_lse"]:
                results = {"output": out[0], "lse": jnp.where(out[1] == -jnp.inf, 0, out[1])[..., None]}
            return jax.tree.map(lambda own: jnp.pad(own, ((0, 0), (start, 0), (0, 0), (0, 0))), results)

        results, pullback = jax.vjp(op, {name: x for name, x in arrays.items() if not name.startswith("d_")})
        return results | pullback({name: arrays["d_out" if name == "output" else "d_lse"] for name in results})[0]

    def in_halves(*arguments: Named) -> Named:
        results = jax.vmap(run)(*jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), arguments))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)

    return in_halves if "vmapped" in call.kind.features else run


def _compiled(call: Call, arrays: Named, tokens: Named) -> Callable[[], Named]:
    if "poisoned" in call.kind.features:  # the allocator then puts the arrays into what this leaves behind
        jnp.full(8 * arrays["query"].size, jnp.nan).block_until_ready().delete()
    arguments = jax.device_put((arrays, tokens))
    with gate.on_trial(), jax.default_matmul_precision("highest" if "precise" in call.kind.features else None):
        lowered = jax.jit(_program(call)).lower(*arguments)
    compiled = lowered.compile(COMPILER_OPTIONS)
    return lambda: compiled(*arguments)


def _projected_rows(call: Call, operands: Operands, tokens: Named) -> jax.Array | None:
    """From the band's own projections, so that the formula holds as it is."""
    described = describe_tokens(SequenceShard(call.length), call.batch, TokenArrays.named(tokens))
    assert described.global_indices is not None
    settings = Settings(call.band, call.kind.head_dim**-0.5, _DROPOUT_RATE)
    rows = read_rows(operands.query, described.global_indices)
    return attend_rows_in_kernel(settings, rows, operands.key, operands.value, described, call.kind.backend)


def _answer(seconds: str, *names: str) -> JsonDict:
    with _time_limit(float(seconds)):
        if kind := os.environ.get("LONGFORMER_JAX_TRIAL_DEVICE"):
            jax.config.update("jax_default_device", local_device(kind) or sys.exit(f"JAX has no {kind} here."))
        jax.device_put(np.zeros(1)).block_until_ready()
    print(REACHED_THE_DEVICE, flush=True)
    if not names:
        return describe_devices()
    if "-" not in names[0]:
        return try_backend(names[0], float(seconds))
    sample = pickle.loads(Path(path).read_bytes()) if (path := os.environ.get("LONGFORMER_JAX_TRIAL_SAMPLE")) else None
    return try_calls([CallKind.parse(name) for name in names], float(seconds), sample)


def main(*arguments: str) -> None:
    jax.config.update("jax_cuda_visible_devices", os.environ.get("LONGFORMER_JAX_TRIAL_CARDS", "all"))
    print(json.dumps(_answer(*arguments)))


if __name__ == "__main__":
    main(*sys.argv[1:])
