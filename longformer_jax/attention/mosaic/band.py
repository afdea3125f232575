"""Runs a program along the band: one launch for each dilation."""

from jaxtyping import Array

from longformer_jax.attention.call import Settings
from longformer_jax.attention.mosaic.layout import Side, from_lanes, join_heads
from longformer_jax.attention.mosaic.pipeline import Program, launch
from longformer_jax.attention.mosaic.schedule import Schedule
from longformer_jax.attention.tiles import Tiling


def along_band(
    program: Program, tiling: Tiling, settings: Settings, own: Side, other: Side, global_keys: Side | None = None
) -> list[Array]:
    """The program's results, as [batch, length, heads, ...]."""
    band = settings.band
    batch, _, all_heads, _ = own.matrices[0].shape
    sides, shift = (band.left, band.right), settings.query_start
    if not program.owns_queries:
        sides, shift = (band.right, band.left), -shift
    results = {}
    for stride, heads in band.heads_by_dilation().items():
        schedule = Schedule(tiling, batch, all_heads, heads, stride, (own.length, other.length), sides, shift)
        by_lane = launch(program, schedule, settings, own, other, global_keys)
        results[heads] = [from_lanes(result, stride, own.length) for result in by_lane]
    return [join_heads({heads: parts[n] for heads, parts in results.items()}) for n in range(len(program.results))]
