"""What is compared with what."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from benchmarks.speed.attention import contenders
from benchmarks.speed.attention.contenders import Runner, in_jax, on_gpu
from benchmarks.speed.attention.timing import Entry, Timer
from benchmarks.speed.attention.workload import Workload
from longformer_jax.attention import backends
from longformer_jax.attention.band import Band
from longformer_jax.attention.call import Operands, Settings
from longformer_jax.attention.tiles import Tiling, Tilings
from longformer_jax.devices.cards import target_device

OURS = ("mosaic", "triton", "chunked")

_CANDIDATES = {
    "mosaic": [Tiling(own, 64, stages) for own in (128, 192, 256) for stages in (5, 10)],
    "triton": [Tiling(*sizes) for sizes in ((64, 32, 3), (64, 64, 2), (64, 64, 3), (64, 128, 2), (128, 64, 3, 8))],
}
_CHUNKED_BLOCKS = (32, 64, 128, 256, 512)


class Sizes(NamedTuple):
    headline: Workload
    figure_heads: int
    figure_lengths: tuple[int, ...]
    crossover_lengths: tuple[int, ...]


def _jax(make: Callable[..., contenders.Attention], *arguments: Any, **options: Any) -> Callable[[Workload], Runner]:
    return functools.partial(in_jax, functools.partial(make, *arguments, **options))


def _torch(name: str) -> Callable[[Workload], Runner]:
    return lambda work: getattr(importlib.import_module("benchmarks.speed.attention.torch_peers"), name)(work)


_BUILDERS = {
    **{name: _jax(contenders.ours, name) for name in (*OURS, "reference")},
    "transformers": _torch("huggingface"),
    "FlexAttention": _torch("flex"),
    "FlashAttention-2": _torch("flash"),
    "tokamax": _jax(contenders.tokamax),
    "jax.nn XLA": _jax(contenders.jax_nn, "xla"),
    "jax.nn cuDNN": _jax(contenders.jax_nn, "cudnn"),
    "dense": _jax(contenders.dense),
    "loop": _jax(contenders.diagonal_loop),
}
PEERS = ("transformers", "FlexAttention", "FlashAttention-2", "tokamax", "jax.nn XLA", "jax.nn cuDNN", "dense")


def entry(name: str, work: Workload, note: str = "") -> Entry:
    return Entry(name, work.but(window=None) if name == "dense" else work, _BUILDERS[name], note)


def available(work: Workload) -> list[str]:
    """Our back ends that run on this device, the one meant to be fastest first."""
    request = backends.Request(target_device(), work.dtype, work.head_dim)
    return [name for name in OURS if backends.named(name).obstacle(request) is None]


def peers(timer: Timer, sizes: Sizes) -> None:
    works = [sizes.headline.but(backward=False), sizes.headline]
    if on_gpu():
        works.append(sizes.headline.but(causal=True))  # the only window that cuDNN has
    for work in works:
        timer.compare("peers", [entry(name, work, "causal" if work.causal else "") for name in (*OURS, *PEERS)])


def lengths(timer: Timer, sizes: Sizes) -> None:
    """The paper's Figure 1."""
    names = [*available(sizes.headline), "loop", "reference"]
    for length in sizes.figure_lengths:
        work = sizes.headline.but(batch=1, heads=sizes.figure_heads, length=length)
        results = timer.compare("lengths", [entry(name, work, f"length {length:,}") for name in names])
        names = [result.name for result in results if result.milliseconds]


def features(timer: Timer, sizes: Sizes) -> None:
    work = sizes.headline
    variants = {
        "plain": work,
        "dilation 4": work.but(dilation=4),
        "1 global token": work.but(global_tokens=1),
        "64 global tokens": work.but(global_tokens=64),
        "dropout 0.1": work.but(dropout=0.1),
    }
    timer.compare("features", [entry(available(work)[0], variant, note) for note, variant in variants.items()])


def scores(timer: Timer, sizes: Sizes) -> None:
    for work in (sizes.headline.but(backward=False), sizes.headline):
        names = (available(work)[0], "FlexAttention")
        variants = (work.but(scores=kind) for kind in (None, "soft cap", "ALiBi"))
        timer.compare("scores", [entry(name, own, own.scores or "plain") for own in variants for name in names])


def crossover(timer: Timer, sizes: Sizes) -> None:
    """With the same number of tokens at every length, so that short ones do not merely time the launch."""
    tokens = sizes.headline.batch * sizes.headline.length
    for length in sizes.crossover_lengths:
        work = sizes.headline.but(batch=tokens // length, length=length)
        timer.compare("crossover", [entry(name, work, f"length {length:,}") for name in (available(work)[0], "dense")])


def scaling(timer: Timer, sizes: Sizes) -> None:
    for work in (sizes.headline.but(backward=False), sizes.headline):
        variants = {
            "plain": work,
            "10x the length": work.but(length=10 * work.length),
            "a quarter of the window": work.but(window=work.sides[0] // 2),
        }
        timer.compare("scaling", [entry("chunked", variant, note) for note, variant in variants.items()])


def tiles(timer: Timer, sizes: Sizes) -> None:
    """The chunked path's block size, and each kernel's tiles with the other kernels' as shipped."""

    def compare(name: str, work: Workload, candidates: dict[str, Tilings]) -> None:
        tried = [Entry(name, work, _jax(contenders.ours, name, tilings=t), note) for note, t in candidates.items()]
        timer.compare("tiles", [entry(name, work, "as shipped"), *tried])

    for name in available(sizes.headline)[:-1]:
        shipped = _shipped_tilings(name, sizes.headline)
        for kernel in Tilings._fields:
            candidates = {f"{kernel} {tiling}": shipped._replace(**{kernel: tiling}) for tiling in _CANDIDATES[name]}
            compare(name, sizes.headline.but(backward=kernel != "forward"), candidates)
    blocks = {f"blocks of {size}": Tilings(*[Tiling(size, size, 1)] * 3) for size in _CHUNKED_BLOCKS}
    for backward in (False, True):
        compare("chunked", sizes.headline.but(backward=backward), blocks)


def _shipped_tilings(name: str, work: Workload) -> Tilings:
    matrix: Any = jax.ShapeDtypeStruct(work.shape, work.dtype)
    settings = Settings(Band.parse(work.sides, 1, work.causal, work.heads), 1.0)
    choose = importlib.import_module(f"longformer_jax.attention.backends.{name}").choose_tilings
    return choose(settings, Operands(matrix, matrix, matrix, None))


SECTIONS = {section.__name__: section for section in (peers, lengths, features, scores, crossover, scaling, tiles)}
