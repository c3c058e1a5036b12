"""The FP8 rounding of activations in plain torch: the definition that the kernels are held to."""

import torch

from mxfp4_mm.errors import InputError
from mxfp4_mm.format import require_tensor


def quantize_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """bf16 or fp16 `[..., K]` to e4m3 `values [..., K]` and float32 `scales [..., 1]`.

    A row's scale is the smallest power of two, from 2^-126 up, that brings its largest magnitude
    to 448 or less. Values round to nearest, ties to even. A row with NaN or infinity is all NaN.
    """
    require_tensor("x", x, (torch.bfloat16, torch.float16))
    if x.ndim == 0 or x.shape[-1] == 0:
        raise InputError(f"x: expected shape [..., K] with K at least 1, got {list(x.shape)}")
    wide = x.detach().float()
    peak = wide.abs().amax(dim=-1, keepdim=True)
    # 448 is 1.75 * 2^8, so a larger mantissa carries into the exponent.
    exponent = (((peak.view(torch.int32) & 0x7FFFFFFF).clamp(max=0x7F800000) + 0x1FFFFF) >> 23) - 8
    scales = (exponent.clamp(min=1) << 23).view(torch.float32).where(peak.isfinite(), torch.nan)
    return (wide / scales).to(torch.float8_e4m3fn), scales
