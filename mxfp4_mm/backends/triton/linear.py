"""The launches of `linear` and `grouped_linear`, for a weight in the standard layout."""

from typing import Any

import torch

from mxfp4_mm.backends.triton.config import LinearConfig
from mxfp4_mm.backends.triton.launch import launch, require_recent_triton
from mxfp4_mm.backends.triton.linear_kernels import fp8_quantize_kernel, mxfp4_linear_kernel
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem, Run

Tensor = torch.Tensor


def _quantize_fp8(x: Tensor, is_scaled: bool) -> tuple[Tensor, Tensor | None]:
    """Without a scaled matrix instruction, the FP8 values go to the bf16 one."""
    m, k = x.shape
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn if is_scaled else torch.bfloat16)
    scales = x.new_empty(m, dtype=torch.uint8) if is_scaled else None
    launch(fp8_quantize_kernel, m, x, values, scales, K=k, STEP=1024, enable_fp_fusion=False)
    return values, scales


def bind_linear(problem: Problem, config: LinearConfig) -> Run:
    require_recent_triton()
    (_, n, k), gpu, operation = problem.shape, problem.target.capabilities, problem.operation
    named: dict[str, Any] = {
        "N": n,
        "K": k,
        "GROUPS": operation.groups,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "QUANTIZE": operation.activations == "mxfp4",
        "FP4_CONVERSION": gpu.fp4_conversion,
        "SCALED_MATRIX": gpu.scaled_matrix,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }
    if gpu.vendor == "amd":
        named["matrix_instr_nonkdim"] = 16

    def run(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, out: Any, ends: Any) -> Tensor:
        m, x_scales = len(x), None
        out = x.new_empty((m, n)) if out is None else out
        if operation.activations == "fp8":
            x, x_scales = _quantize_fp8(x, gpu.scaled_matrix)
        # Each weight may end in a tile that is partly empty.
        tiles = ceil_div(m, config.block_m) + (0 if ends is None else min(operation.groups, m))
        launch(
            mxfp4_linear_kernel,
            tiles * ceil_div(n, config.block_n),
            x_ptr=x,
            codes_ptr=codes,
            scales_ptr=scales,
            out_ptr=out,
            m=m,
            x_scale_ptr=x_scales,
            bias_ptr=bias,
            ends_ptr=ends,
            **named,
        )
        return out

    return run
