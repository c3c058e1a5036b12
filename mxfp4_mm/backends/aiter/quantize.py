"""One launch that quantizes A with aiter's own rounding and writes shuffled, padded scales."""

from typing import Any

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.triton.format import tl_scale_offset
from mxfp4_mm.backends.triton.launch import checked, launch
from mxfp4_mm.format import quantize
from mxfp4_mm.layouts import ceil_div, shuffle_scales, shuffled_scale_shape
from mxfp4_mm.problem import Problem


@triton.jit(do_not_specialize=["m"])
def quantize_for_aiter_kernel(
    a_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    m: tl.tensor,
    K: tl.constexpr,
    QUANTIZE: tl.constexpr,
) -> None:
    """Quantize 32 x 64 values, the block that was fastest in a public log of MI355X runs."""
    group, step = tl.program_id(0) // (K // 64), tl.program_id(0) % (K // 64)
    rows = group * 32 + tl.arange(0, 32)[:, None]
    x = tl.load(a_ptr + (rows * K + step * 64 + tl.arange(0, 64)), rows < m, other=0)
    packed, scales = QUANTIZE(x.to(tl.float32), 64, 32, 32)
    tl.store(packed_ptr + (rows * (K // 2) + step * 32 + tl.arange(0, 32)), packed, rows < m)
    tl.store(scale_ptr + tl_scale_offset(rows, step * 2 + tl.arange(0, 2), K), scales)
    if group == (m - 1) // 32:
        # Scales are padded to 256 rows. Each further group of 32 rows is K contiguous bytes.
        padding = group // 8 * 8 + tl.arange(0, 8)[:, None]
        tl.store(scale_ptr + (padding * K + step * 64 + tl.arange(0, 64)), 0, padding > group)


def quantize_for_aiter(a: torch.Tensor, rounding: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """`rounding` is aiter's Triton function `_mxfp4_quant_op`, and K is a multiple of 256."""
    m, k = a.shape
    packed = a.new_empty((m, k // 2), dtype=torch.uint8)
    scales = a.new_empty(shuffled_scale_shape(m, k), dtype=torch.uint8)
    programs = ceil_div(m, 32) * (k // 64)
    launch(quantize_for_aiter_kernel, programs, a, packed, scales, m, k, rounding, num_warps=2)
    return packed, scales


def checked_quantizer(problem: Problem, rounding: Any) -> Any:
    def trial(run: Any) -> bool:
        a = torch.randn(35, problem.shape.k, generator=torch.Generator().manual_seed(0)).bfloat16()
        result, (packed, scales) = run(a.to(problem.target.device)), quantize(a)
        return torch.equal(result[0].cpu(), packed) and torch.equal(
            result[1].cpu(), shuffle_scales(scales)
        )

    return checked(quantizer(problem, rounding), problem.target, trial)


def quantizer(problem: Problem, rounding: Any) -> Any:
    return lambda a: quantize_for_aiter(a, rounding)
