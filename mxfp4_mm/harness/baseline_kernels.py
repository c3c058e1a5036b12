"""Triton kernels that exist only to be timed against: see `mxfp4_mm.harness.baselines`."""

import torch
import triton
import triton.language as tl

from mxfp4_mm.layouts import ceil_div


@triton.jit
def _quantize_kernel(
    source: tl.tensor, target: tl.tensor, size: tl.tensor, ROWS: tl.constexpr
) -> None:
    index = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * 32 + tl.arange(0, 32)
    x = tl.load(source + index, mask=index < size, other=0.0).to(tl.float32)
    peak = tl.max(tl.abs(x), axis=1, keep_dims=True).to(tl.int32, bitcast=True)
    scale = tl.maximum(((peak + 0x200000) & 0x7F800000) - (2 << 23), 1 << 23)
    # A number whose last place is the grid's step at x: adding it rounds, ties to even.
    power = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, scale)
    offset = (power + (22 << 23) + (1 << 22)).to(tl.float32, bitcast=True)
    tl.store(target + index, ((x + offset) - offset).to(tl.bfloat16), mask=index < size)


def quantize_to_bf16(a: torch.Tensor) -> torch.Tensor:
    """MXFP4 values held in bf16. Exact for block maxima from 2^-124 to 2^100."""
    out = torch.empty_like(a)
    _quantize_kernel[(ceil_div(a.numel(), 1024),)](a, out, a.numel(), ROWS=32)
    return out


@triton.jit
def _traffic_kernel(
    a: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    a_size: tl.tensor,
    weights_size: tl.tensor,
    scales_size: tl.tensor,
    out_size: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    index = tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    mixed = tl.load(a + index, mask=index < a_size, other=0)
    mixed ^= tl.load(weights + index, mask=index < weights_size, other=0)
    mixed ^= tl.load(scales + index, mask=index < scales_size, other=0)
    # Past the output, a store that almost never happens keeps the loads alive.
    tl.store(out + index, mixed, mask=index < out_size)
    if tl.max((mixed == 0x5EED5EED).to(tl.int32)):
        tl.store(out, 0)


def move_bytes(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
    """Read each input once and write an output of C's size, with no useful arithmetic."""
    out = a.new_empty((len(a), len(b_shuffle)))
    words = [tensor.view(torch.int32) for tensor in (a, b_shuffle, b_scale_sh, out)]
    sizes = [tensor.numel() for tensor in words]
    _traffic_kernel[(ceil_div(max(sizes), 2048),)](*words, *sizes, WORDS=2048, num_warps=8)
    return out
