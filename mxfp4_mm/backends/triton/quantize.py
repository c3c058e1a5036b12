"""Quantizing A in a launch of its own."""

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.triton.format import tl_quantize, tl_scale_offset
from mxfp4_mm.backends.triton.launch import launch
from mxfp4_mm.layouts import ceil_div, shuffled_scale_shape
from mxfp4_mm.target import Capabilities


@triton.jit(do_not_specialize=["m"])
def mxfp4_quantize_kernel(
    a_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    m: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    FP4_CONVERSION: tl.constexpr,
) -> None:
    """Quantize `ROWS` x 256 values. Padding reads as zeros, so its scales are 0."""
    TILES_K: tl.constexpr = (K + 255) // 256
    rows = tl.program_id(0) // TILES_K * ROWS + tl.arange(0, ROWS)[:, None]
    tile_k = tl.program_id(0) % TILES_K
    columns = tile_k * 256 + tl.arange(0, 256)
    x = tl.load(a_ptr + (rows * K + columns), (rows < m) & (columns < K), other=0)
    packed, scales = tl_quantize(x, FP4_CONVERSION)
    packed = tl.where(scales[:, :, None] == 255, 0, packed.reshape(ROWS, 8, 16)).reshape(ROWS, 128)
    pairs = tile_k * 128 + tl.arange(0, 128)
    tl.store(packed_ptr + (rows * (K // 2) + pairs), packed, (rows < m) & (pairs < K // 2))
    tl.store(scale_ptr + tl_scale_offset(rows, tile_k * 8 + tl.arange(0, 8), K), scales)


def quantize_shuffled(a: torch.Tensor, gpu: Capabilities) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes of `a`, and its scales in the shuffled layout."""
    (m, k), rows = a.shape, 16
    packed = a.new_empty((m, k // 2), dtype=torch.uint8)
    scales = a.new_empty(shuffled_scale_shape(m, k), dtype=torch.uint8)
    programs = len(scales) // rows * ceil_div(k, 256)
    launch(mxfp4_quantize_kernel, programs, a, packed, scales, m, k, rows, gpu.fp4_conversion)
    return packed, scales
