"""The targets for an H100. One whose figures are missing is not met."""

from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.speed.gpu.jobs import FULL_SIZE
from benchmarks.target import Target

# Forward, and with the backward pass.
_MILLISECONDS = {"plain": (0.153, 0.54), "dropout": (0.21, 0.74)}
_TIMES_PLAIN = {"padding mask": 1.05, "packed documents": 1.05, "1 global token": 1.25, "64 global tokens": 1.6}
_TIMES_PLAIN |= {"soft cap": 1.25, "ALiBi": 1.25}


def targets(figures: Mapping[str, Any]) -> Iterator[Target]:
    def figure(*path: str) -> Any:
        found: Any = figures
        for name in path:
            found = found and found.get(name)
        return found or None

    for name in ("mosaic", "triton"):
        status = figure(f"check of {name}", "status")
        yield Target(f"{name} is right on every feature", status and float(status == "passed"), "at least", 1)
    results = [
        x
        for call in FULL_SIZE.calls
        for passes in ("forward", "both passes")
        for x in (figure(call, passes) or {}).values()
    ]
    wrong = sum(bool(result["wrong"]) for result in results if result["name"] in ("mosaic", "triton"))
    yield Target("timed calls of ours that were wrong", wrong if results else None, "at most", 0)

    for number, passes in enumerate(("forward", "both passes")):
        ours = {call: figure(call, passes, "mosaic", "milliseconds") for call in FULL_SIZE.calls}
        for call, bounds in _MILLISECONDS.items():
            yield Target(f"{call}, {passes}, ms", ours[call], "at most", bounds[number])
        for call, bound in _TIMES_PLAIN.items():
            yield Target(f"{call} over plain, {passes}", _ratio(ours[call], ours["plain"]), "at most", bound)
        cudnn = figure("causal, window 4,096", passes, "jax.nn cuDNN", "milliseconds")
        yield Target(f"causal over cuDNN, {passes}", _ratio(ours["causal, window 4,096"], cudnn), "at most", 1)
        peers = (figure("plain", passes, name, "milliseconds") for name in FULL_SIZE.calls["plain"][1][2:])
        fastest = min(filter(None, peers), default=None)
        yield Target(f"plain over the fastest peer, {passes}", _ratio(ours["plain"], fastest), "at most", 1)

    yield Target("MLM step of 8 x 4,096, ms", figure("MLM step", "milliseconds"), "at most", 58)
    hours = [figure(name, "hours") for name in FULL_SIZE.steps if name.startswith("enwik8")]
    yield Target("enwik8's whole recipe, hours", sum(hours) if all(hours) else None, "at most", 20)
    for config in FULL_SIZE.commands:
        for start, bound in (("cold", 60), ("warm", 15)):
            yield Target(
                f"first step of {config} from {start}, s", figure(f"first step of {config}", start), "at most", bound
            )


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None
