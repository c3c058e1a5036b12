"""The launches of `linear` and `grouped_linear`, for a weight in the standard layout."""

from typing import Any

import torch

from mxfp4_mm.backends.triton.config import LinearConfig, linear_k_schedule, takes_scaled
from mxfp4_mm.backends.triton.gemm import mxfp4_reduce_kernel
from mxfp4_mm.backends.triton.launch import launch, require_recent_triton
from mxfp4_mm.backends.triton.linear_kernels import (
    fp4_quantize_kernel,
    fp8_quantize_kernel,
    mxfp4_linear_kernel,
)
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem, Run
from mxfp4_mm.shapes import MAX_ELEMENTS
from mxfp4_mm.target import Capabilities

Tensor = torch.Tensor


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


def bind_linear(problem: Problem, config: LinearConfig) -> Run:
    require_recent_triton()
    (m, n, k), gpu, operation = problem.shape, problem.target.capabilities, problem.operation
    split, trips = linear_k_schedule(k, config)
    if split * m * n > MAX_ELEMENTS:
        raise InputError(f"{problem.shape}: expected a smaller split_k: {config}")
    quantizes = operation.activations == "mxfp4" and not config.quantize_once
    # Where x has too few rows for the scaled instruction, the weight is its left operand.
    is_scaled = takes_scaled(gpu, max(config.block_m, config.block_n), config.num_warps)
    is_quantized = operation.activations in ("mxfp4", "fp8")
    looks_up = gpu.vendor == "amd" and not gpu.scaled_matrix and not quantizes
    named: dict[str, Any] = {
        "N": n,
        "K": k,
        "GROUPS": operation.groups,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "SPLIT": split,
        "TRIPS": trips,
        "CHIPLETS": 8 if config.chiplet_order else 1,
        "LOAD_CACHE": config.weight_cache_hint,
        "QUANTIZE": quantizes,
        "LOOK_UP": looks_up,
        "FP4_CONVERSION": gpu.fp4_conversion,
        "SCALED_MATRIX": is_scaled,
        "MIXED_MATRIX": gpu.mixed_matrix,
        "WEIGHT_FIRST": is_scaled and is_quantized and config.block_m < gpu.scaled_rows,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }
    if gpu.vendor == "amd":
        named |= {"waves_per_eu": config.waves_per_eu, "matrix_instr_nonkdim": 16}
    if looks_up:
        named["kpack"] = 2  # a lane takes eight values along K, which are one word of codes
    reducing = {
        "FIXED_M": 0,
        "N": n,
        "SPLIT": split,
        "SIZE": 256,
        "STORE_CACHE": "",
        "num_warps": 1,
    }

    def run(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, out: Any, ends: Any) -> Tensor:
        m, x_scales = len(x), None
        out = x.new_empty((m, n)) if out is None else out
        parts = x.new_empty((split, m, n), dtype=torch.float32) if split > 1 else out
        if operation.activations == "fp8":
            x, x_scales = _quantize_fp8(x, is_scaled)
        elif operation.activations == "mxfp4" and config.quantize_once:
            x, x_scales = _quantize_fp4(x, is_scaled, gpu)
        # Each weight of a stack may end in a tile that is partly empty.
        tiles_m = ceil_div(m, config.block_m) + min(operation.stacked, m)
        launch(
            mxfp4_linear_kernel,
            tiles_m * ceil_div(n, config.block_n) * split,
            x_ptr=x,
            codes_ptr=codes,
            scales_ptr=scales,
            out_ptr=parts,
            m=m,
            x_scale_ptr=x_scales,
            bias_ptr=bias,
            ends_ptr=ends,
            **named,
        )
        if split > 1:
            launch(mxfp4_reduce_kernel, ceil_div(m * n, 256), parts, out, m, **reducing)
        return out

    return run
