"""The launches of `linear` and `grouped_linear`, for a weight in the standard layout."""

from typing import Any

import torch

from mxfp4_mm.backends.triton.config import FusedConfig, takes_scaled
from mxfp4_mm.backends.triton.launch import launch
from mxfp4_mm.backends.triton.linear_kernels import (
    fp4_quantize_kernel,
    fp8_quantize_kernel,
    mxfp4_linear_kernel,
)
from mxfp4_mm.backends.triton.tiling import bind_tiles
from mxfp4_mm.errors import require_choices
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem, Run
from mxfp4_mm.target import Capabilities

Tensor = torch.Tensor


def rounded_to_bf16(activations: str, gpu: Capabilities, x: Tensor) -> Tensor:
    """The "fp8" or "mxfp4" values of x."""
    return (_quantize_fp8(x, False) if activations == "fp8" else _quantize_fp4(x, False, gpu))[0]


def _quantize_fp8(x: Tensor, is_scaled: bool) -> tuple[Tensor, Tensor | None]:
    """Without a scaled matrix instruction, the FP8 values go to the bf16 one."""
    m, k = x.shape
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn if is_scaled else torch.bfloat16)
    scales = x.new_empty(m, dtype=torch.uint8) if is_scaled else None
    launch(fp8_quantize_kernel, m, x, values, scales, K=k, STEP=1024, enable_fp_fusion=False)
    return values, scales


def _quantize_fp4(x: Tensor, is_scaled: bool, gpu: Capabilities) -> tuple[Tensor, Tensor | None]:
    """Likewise, so that x is not decoded again for each column of tiles."""
    (m, k), blocks = x.shape, x.numel() // 32
    if is_scaled:
        values, scales = (x.new_empty((m, k // per), dtype=torch.uint8) for per in (2, 32))
    else:
        values, scales = torch.empty_like(x, dtype=torch.bfloat16), None
    named = {"BLOCKS": 128, "FP4_CONVERSION": gpu.fp4_conversion}
    launch(fp4_quantize_kernel, ceil_div(blocks, 128), x, values, scales, blocks, **named)
    return values, scales


def bind_linear(problem: Problem, config: FusedConfig) -> Run:
    sizes = {"block_m": (16, 32, 64, 128, 256), "block_k": (128, 256, 512)}
    require_choices(config, **sizes, unroll_k=(1,), fold_k=(1,))
    gpu, activations = problem.target.capabilities, problem.operation.activations
    quantizes = activations == "mxfp4" and not config.quantize_once
    looks_up = gpu.vendor == "amd" and not gpu.scaled_matrix and not quantizes
    is_scaled = activations in ("mxfp4", "fp8") and takes_scaled(
        gpu, max(config.block_m, config.block_n), config.num_warps
    )
    multiply = bind_tiles(
        mxfp4_linear_kernel,
        problem,
        config,
        GROUPS=problem.operation.groups,
        QUANTIZE=quantizes,
        FP16=activations == "fp16",
        LOOK_UP=looks_up,
        SCALED_MATRIX=is_scaled,
        MIXED_MATRIX=gpu.mixed_matrix,
        # Where x has too few rows for the scaled instruction, the weight is its left operand.
        WEIGHT_FIRST=is_scaled and config.block_m < gpu.scaled_rows,
        # A lane looks up eight values along K, which are one word of codes.
        **({"kpack": 2} if looks_up else {}),
    )

    def run(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, out: Any, ends: Any) -> Tensor:
        out, x_scales = x.new_empty((len(x), problem.shape.n)) if out is None else out, None
        if activations == "fp8":
            x, x_scales = _quantize_fp8(x, is_scaled)
        elif activations == "mxfp4" and config.quantize_once:
            x, x_scales = _quantize_fp4(x, is_scaled, gpu)
        weight = {"codes_ptr": codes, "scales_ptr": scales, "bias_ptr": bias, "ends_ptr": ends}
        return multiply(out, x_ptr=x, x_scale_ptr=x_scales, **weight)

    return run
