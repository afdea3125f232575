"""The project's targets, from one run's results. One whose figures are missing is not met."""

from collections.abc import Iterator
from typing import Any

from benchmarks.speed.attention.sections import PEERS
from benchmarks.speed.attention.timing import Result
from benchmarks.target import Target


def targets(results: list[Result], device: str) -> Iterator[Target]:
    """`device` is "cpu", "hopper" or "other"."""
    sections = {result.section for result in results}
    for backward, passes in ((False, "forward"), (True, "both passes")):
        own = [result for result in results if result.work.backward == backward and not result.work.causal]
        by_name = {result.name: result for result in own if result.section == "peers"}
        by_note = {result.note: result for result in own if result.section == "scaling"}
        if "peers" in sections and device != "other":
            found = _on_cpu(by_name, backward) if device == "cpu" else _on_hopper(by_name, backward)
            yield from (target._replace(what=f"{target.what}, {passes}") for target in found)
        if "scores" in sections and device != "other":
            found = _scores([result for result in own if result.section == "scores"], device == "cpu", backward)
            yield from (target._replace(what=f"{target.what}, {passes}") for target in found)
        if "scaling" in sections:
            yield from (target._replace(what=f"{target.what}, {passes}") for target in _scaling(by_note))


def crossover_length(results: list[Result]) -> int | None:
    """The shortest measured length from which banded attention is always the faster."""
    pairs = [result for result in results if result.section == "crossover"]
    shortest = None
    for banded, dense in reversed(list(zip(pairs[::2], pairs[1::2], strict=True))):
        if (_ratio(dense, banded) or 0) <= 1:
            break
        shortest = banded.work.length
    return shortest


def _on_cpu(results: dict[str, Result], backward: bool) -> Iterator[Target]:
    ours = results["chunked"]
    yield Target("speed-up over transformers", _ratio(results["transformers"], ours), "at least", 10)
    yield Target("share of the matmul rate", ours.matmul_share, "at least", 0.7)
    if backward:
        yield Target("scratch MB", ours.scratch_bytes and ours.scratch_bytes / 1e6, "at most", 100)
    else:
        yield Target("speed-up over FlexAttention", _ratio(results["FlexAttention"], ours), "at least", 1)


def _on_hopper(results: dict[str, Result], backward: bool) -> Iterator[Target]:
    ours = results["mosaic"]
    yield Target("Mosaic's useful TFLOP/s", ours.tflops, "at least", 250 if backward else 350)
    ratios = [ratio for name in PEERS if (ratio := _ratio(results[name], ours))]
    yield Target("speed-up over the fastest peer that ran", min(ratios, default=None), "at least", 1)


def _scores(results: list[Result], is_cpu: bool, backward: bool) -> Iterator[Target]:
    ours, theirs = ({x.note: x for x in results if (x.name == "FlexAttention") == is_peer} for is_peer in (False, True))
    for kind in ("soft cap", "ALiBi"):
        yield Target(f"{kind} over plain", _ratio(ours[kind], ours["plain"]), "at most", 1.3 if is_cpu else 1.25)
        if is_cpu and not backward:
            yield Target(f"{kind}: speed-up over FlexAttention", _ratio(theirs[kind], ours[kind]), "above", 1)


def _scaling(results: dict[str, Result]) -> Iterator[Target]:
    plain, long = results["plain"], results["10x the length"]
    yield Target("time at 10x the length", _ratio(long, plain), "at most", 12)
    yield Target("memory at 10x the length", _ratio(long, plain, "total_bytes"), "at most", 12)
    yield Target("time at a quarter of the window", _ratio(results["a quarter of the window"], plain), "at most", 1)


def _ratio(top: Result, bottom: Result, field: str = "milliseconds") -> Any:
    return getattr(top, field) and getattr(bottom, field) and getattr(top, field) / getattr(bottom, field)
