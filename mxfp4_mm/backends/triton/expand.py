"""Expanding MXFP4 to bf16 or float32 in one launch, at the speed of memory."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from mxfp4_mm.backends.triton.launch import checked, launch
from mxfp4_mm.format import BLOCK, expand_blocks
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.target import Target

_WORDS = 512  # of eight codes, for each program


@triton.jit(do_not_specialize=["words"])
def expand_kernel(
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    words: tl.int64,
    WORDS: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WORDS
    at, place = tl.arange(0, WORDS)[:, None], tl.arange(0, 8)[None, :]
    inside = at < tl.minimum(words - start, WORDS).to(tl.int32)
    codes = tl.load(words_ptr + start + at, inside).to(tl.uint32) >> 4 * place
    scales = tl.load(scales_ptr + start // 4 + at // 4, inside).to(tl.int32)
    # E2M1 bits at the bottom of float32's exponent are the value times 2^-126.
    values = ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    powers = tl.where(scales == 255, 0x7FC00000, tl.maximum(scales << 23, 1 << 22))
    values *= powers.to(tl.float32, bitcast=True)
    if out_ptr.dtype.element_ty == tl.bfloat16:  # whose half of the bits holds the value exactly
        halves = values.to(tl.uint32, bitcast=True) >> 16
        values = halves.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(out_ptr + 8 * start + (8 * at + place), values, inside)


def expand(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`expand_blocks`, of tensors that are contiguous, aligned and on the current GPU."""
    out, words = codes.new_empty((len(codes), BLOCK), dtype=dtype), codes.view(torch.int32)
    count = words.numel()
    launch(expand_kernel, ceil_div(count, _WORDS), words, scales, out, count, _WORDS, num_warps=4)
    return out


def expands_rightly(device: torch.device, dtype: torch.dtype, run: Any) -> bool:
    """On every code under every scale, and a ragged end."""
    blocks = torch.arange(256 + 3)[:, None]
    codes, scales = (17 * torch.arange(16) + blocks).to(torch.uint8), blocks.to(torch.uint8)
    result = run(codes.to(device), scales.to(device), dtype).cpu()
    return torch.allclose(result, expand_blocks(codes, scales, dtype), 0, 0, equal_nan=True)


@functools.cache
def checked_expand(target: Target, dtype: torch.dtype) -> Any:
    return checked(expand, target, functools.partial(expands_rightly, target.device, dtype))
