"""Importing this gives `dequantize`, and with it the backward pass, a kernel on a GPU."""

import torch

from mxfp4_mm.backends.triton.family import has_c_compiler
from mxfp4_mm.format import EXPANSIONS, expand_blocks
from mxfp4_mm.ops.moe import triton_target
from mxfp4_mm.ops.transforms import is_observed
from mxfp4_mm.runtime.operands import kernel_ready
from mxfp4_mm.runtime.variables import current_settings


def _expand_on_gpu(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_plain = is_observed(codes, scales) or dtype is torch.float64 or not len(codes)
    target = None if is_plain else triton_target(codes.device, current_settings())
    if not (target and has_c_compiler()):
        return expand_blocks(codes, scales, dtype)
    from mxfp4_mm.backends.triton.expand import checked_expand

    run = checked_expand(target, dtype)
    with torch.cuda.device(codes.device):
        return run(kernel_ready(codes), kernel_ready(scales), dtype)


EXPANSIONS["cuda"] = _expand_on_gpu
