"""Tries a back end on the real device, as a program of its own: a faulty kernel can hang or crash its process.

`python -m longformer_jax.attention.trial [NAME]` prints one line of JSON. Without a name it describes the devices.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from longformer_jax.attention import backends
from longformer_jax.attention.device import target_device
from longformer_jax.attention.op import banded_attention

# For each token's relative error. A card multiplies float32 as TF32, which keeps 10 bits and cuts off the rest.
TOLERANCE = {"float32": 1e-2, "float16": 5e-3, "bfloat16": 4e-2}

_REPEATS = 3  # a race need not show the first time


class Call(NamedTuple):
    dtype: str
    head_dim: int
    length: int
    window: int
    features: tuple[str, ...] = ()
    heads: int = 6

    def __str__(self) -> str:
        return ", ".join((self.dtype, f"head size {self.head_dim}", *self.features))


CHECKED = (
    Call("bfloat16", 64, 1024, 512),
    Call("bfloat16", 64, 5, 512, ("padding",)),  # shorter than any tile, as in decoding
    Call("bfloat16", 64, 1101, 300, ("padding", "globals", "dropout", "dilation", "causal")),
    Call("float16", 128, 1001, 300, ("padding", "segments", "globals", "dropout")),
    Call("bfloat16", 64, 1001, 300, ("bias", "dropout", "dilation", "causal")),
    Call("float32", 32, 1001, 300, ("bias", "padding", "globals")),
)
TIMED = Call("bfloat16", 64, 4096, 512, ("padding", "dropout"), heads=12)


def describe_devices() -> dict[str, Any]:
    device = jax.local_devices()[0]
    request = backends.Request(target_device(), TIMED.dtype, TIMED.head_dim)
    return {
        "platform": device.platform,
        "runtime": " ".join(device.client.platform_version.split()),
        "kinds": [device.device_kind for device in jax.local_devices()],
        "obstacles": {name: backends.obstacle(name, request) for name in ("chunked", *backends.KERNELS)},
    }


def try_backend(name: str) -> dict[str, Any]:
    """Compares outputs and gradients with the reference, and if they agree times both passes."""
    device = target_device()
    # On a card, enough rows that a kernel's blocks take several jobs each.
    batch = 1 if device.is_cpu else 8
    worst = 0.0
    for call in CHECKED:
        if backends.obstacle(name, backends.Request(device, call.dtype, call.head_dim, "bias" in call.features)):
            continue
        call = _in_native_dtype(call)
        part, error = max(relative_errors(name, call, batch).items(), key=lambda item: item[1])
        if error > TOLERANCE[call.dtype]:
            return {"status": "wrong", "detail": f"{part} has a relative error of {error:.2g} ({call})"}
        worst = max(worst, error)
    milliseconds = _milliseconds(name, _in_native_dtype(TIMED), batch)
    return {"status": "passed", "detail": f"largest relative error {worst:.1e}", "milliseconds": milliseconds}


def relative_errors(name: str, call: Call, batch: int) -> dict[str, float]:
    """The worst token's, for the output and each gradient."""
    arrays, d_out, tokens = _inputs(call, batch)
    with jax.default_matmul_precision("highest"):
        in_float32 = jax.tree.map(lambda x: x.astype(jnp.float32), (arrays, d_out))
        expected = jax.device_get(_both_passes("reference", call)(*in_float32, tokens))
    run = _both_passes(name, call)
    results = [jax.device_get(run(arrays, d_out, tokens)) for _ in range(_REPEATS)]
    return {part: max(_worst_token(result[part], want) for result in results) for part, want in expected.items()}


def _worst_token(got: np.ndarray, want: np.ndarray) -> float:
    errors, sizes = (np.square(x).sum((2, 3)) for x in (got.astype(np.float32) - want, want))
    # The mean is a floor for the tokens whose true value is about zero.
    return float(np.sqrt(errors / np.maximum(sizes, sizes.mean())).max()) if np.isfinite(errors).all() else np.inf


def _milliseconds(name: str, call: Call, batch: int) -> float:
    run, arguments = _both_passes(name, call), _inputs(call, batch)

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(run(*arguments))
        return 1000 * (time.perf_counter() - start)

    once()
    deadline = time.perf_counter() + 1
    times = [once()]
    while time.perf_counter() < deadline:
        times.append(once())
    return round(statistics.median(times), 3)


def _in_native_dtype(call: Call) -> Call:
    return call._replace(dtype="float32") if call.dtype == "bfloat16" and not target_device().has_bfloat16 else call


def _inputs(call: Call, batch: int) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    random = np.random.default_rng(0)
    shape = (4, batch, call.length, call.heads, call.head_dim)
    query, key, value, d_out = random.standard_normal(shape, np.float32)
    arrays, tokens = {"query": query, "key": key, "value": value}, {}
    positions, rows = np.arange(call.length), np.arange(batch)[:, None]
    if "bias" in call.features:
        arrays["bias"] = random.standard_normal((batch, call.heads, call.length, call.window + 1), np.float32)
    if "padding" in call.features:
        tokens["attention_mask"] = positions < call.length - 1 - rows * (call.length // 90)
    if "segments" in call.features:
        tokens["segment_ids"] = (positions > call.length // 2 + rows).astype(np.int32)
    if "globals" in call.features:
        tokens["global_indices"] = np.hstack([0 * rows, call.length // 3 + rows, 0 * rows - 1])
    rounded = jax.tree.map(lambda x: x.astype(jnp.dtype(call.dtype)), (arrays, d_out))
    return jax.device_put((*rounded, tokens))


def _both_passes(name: str, call: Call) -> Callable[..., dict[str, Any]]:
    options: dict[str, Any] = {
        "window": call.window,
        "dilation": 2 if "dilation" in call.features else 1,
        "causal": "causal" in call.features,
        "dropout_rate": 0.1 if "dropout" in call.features else 0.0,
        "dropout_key": jax.random.key(0),
        "implementation": name,
    }

    def run(arrays: dict[str, Any], d_out: Any, tokens: dict[str, Any]) -> dict[str, Any]:
        out, pullback = jax.vjp(lambda arrays: banded_attention(**arrays, **tokens, **options), arrays)
        by_token = {name: x.swapaxes(1, 2) if name == "bias" else x for name, x in pullback(d_out)[0].items()}
        return {"the output": out} | {f"the {name}'s gradient": x for name, x in by_token.items()}

    return jax.jit(run)


if __name__ == "__main__":
    jax.config.update("jax_cuda_visible_devices", os.environ.get("LONGFORMER_JAX_TRIAL_CARDS", "all"))
    print(json.dumps(try_backend(sys.argv[1]) if sys.argv[1:] else describe_devices()))
