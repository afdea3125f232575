"""transformers' Longformer attention, FlexAttention and FlashAttention-2, without projections, each in its layout."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

from benchmarks.speed.attention.contenders import CannotRunError, Runner, on_gpu
from benchmarks.speed.attention.workload import CAP, Workload


class _Given(torch.nn.Module):
    """Stands in for a projection."""

    def __init__(self, tensor: torch.Tensor, copy: bool) -> None:
        super().__init__()
        self.tensor, self.copy = tensor, copy

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return (self.tensor.clone() if self.copy else self.tensor).flatten(2)


def huggingface(work: Workload) -> Runner:
    if work.causal:
        raise CannotRunError("it has no causal window")
    sizes = {"hidden_size": work.heads * work.head_dim, "num_attention_heads": work.heads}
    config: Any = transformers.LongformerConfig
    layer: Any = LongformerSelfAttention(config(**sizes, attention_window=[work.window]), layer_id=0).eval()
    mask = torch.zeros(work.batch, work.length, device=_device(), dtype=getattr(torch, work.dtype))
    hidden, masked, is_global = mask.new_zeros(*mask.shape, sizes["hidden_size"]), mask < 0, mask > 0

    def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        # The layer scales its query in place, so that one is copied.
        layer.query, layer.key, layer.value = _Given(query, True), _Given(key, False), _Given(value, False)
        return layer(hidden, mask, masked, is_global, False)[0].transpose(0, 1).unflatten(2, (work.heads, -1))

    return _runner(attention, work, swapped=(0, 1))


def flex(work: Workload) -> Runner:
    if work.backward and not on_gpu():
        raise CannotRunError("it has no backward pass on a CPU")
    left, right = work.sides

    def in_band(row: Any, head: Any, i: Any, j: Any) -> Any:
        return (i - j <= left) & (j - i <= right)

    mask = create_block_mask(in_band, None, None, work.length, work.length, device=_device())
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    slopes = torch.tensor(work.slopes, dtype=torch.float32, device=_device())
    score_mod = {
        "soft cap": lambda score, row, head, i, j: CAP * torch.tanh(score / CAP),
        "ALiBi": lambda score, row, head, i, j: score - slopes[head] * (i - j).abs(),
        None: None,
    }[work.scores]
    return _runner(lambda *projections: compiled(*projections, score_mod, block_mask=mask), work, swapped=(1, 2))


def flash(work: Workload) -> Runner:
    """The FlashAttention-2 that torch is built with. Only its private op takes a window."""
    if not on_gpu():
        raise CannotRunError("it needs an NVIDIA card")
    left, right = work.sides

    def attention(*projections: torch.Tensor) -> torch.Tensor:
        arguments = (None, None, work.length, work.length, 0.0, work.causal, False)
        window = {"window_size_left": left, "window_size_right": right}
        return torch.ops.aten._flash_attention_forward(*projections, *arguments, **window)[0]

    return _runner(attention, work, swapped=(0, 0))


def _runner(attention: Callable[..., torch.Tensor], work: Workload, swapped: tuple[int, int]) -> Runner:
    """`swapped` are the two axes that the peer has in the other order."""

    def tensor(array: np.ndarray) -> torch.Tensor:
        values = torch.tensor(array.astype(np.float32), device=_device(), dtype=getattr(torch, work.dtype))
        return values.transpose(*swapped).contiguous()

    *projections, d_out = map(tensor, work.inputs())
    for projection in projections:
        projection.requires_grad_(work.backward)

    def run(d_out: torch.Tensor) -> list[torch.Tensor]:
        with torch.set_grad_enabled(work.backward):
            out = attention(*projections)
        return [out.detach(), *(torch.autograd.grad(out, projections, d_out) if work.backward else ())]

    return Runner(
        start=lambda: run(d_out),
        wait=lambda _: torch.cuda.synchronize() if on_gpu() else None,
        probe=lambda: [x.transpose(*swapped).float().cpu().numpy() for x in run(tensor(work.probe()))],
    )


def _device() -> str:
    if on_gpu() and not torch.cuda.is_available():
        raise CannotRunError("this build of torch cannot use the card")
    return "cuda" if on_gpu() else "cpu"
