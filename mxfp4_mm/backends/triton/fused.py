"""The launches of the task's call, for a shape and its configuration."""

from typing import Any

import torch

from mxfp4_mm.backends.triton.config import FusedConfig, k_schedule, takes_scaled
from mxfp4_mm.backends.triton.gemm import mxfp4_gemm_kernel
from mxfp4_mm.backends.triton.quantize import quantize_shuffled
from mxfp4_mm.backends.triton.tiling import bind_tiles
from mxfp4_mm.errors import require_choices
from mxfp4_mm.problem import Problem, Run
from mxfp4_mm.shapes import TASK_SHAPES


def bind_fused(problem: Problem, config: FusedConfig) -> Run:
    # The shuffled layout keeps the scales of 256 values along K together.
    require_choices(config, block_m=(4, 8, 16, 32, 64, 128), block_k=(256, 512, 1024, 2048))
    (m, n, k), gpu = problem.shape, problem.target.capabilities
    multiply = bind_tiles(
        mxfp4_gemm_kernel,
        problem,
        config,
        FIXED_M=m if problem.shape in TASK_SHAPES else 0,  # others compile once for every M
        FOLD=config.fold_k,
        UNROLL=k_schedule(k, config)[2],
        WAVES=min(config.num_warps, config.fold_k * config.block_n // 32),
        SCALED_MATRIX=takes_scaled(gpu, config.block_m, config.num_warps),
        IN_FLOAT32=gpu.vendor == "amd",
    )

    def run(a: Any, b: Any, b_scales: Any, *nones: None) -> torch.Tensor:
        out = a.new_empty((len(a), n))
        a, a_scales = quantize_shuffled(a, gpu) if config.quantize_once else (a, None)
        return multiply(out, a_ptr=a, b_ptr=b, b_scale_ptr=b_scales, a_scale_ptr=a_scales)

    return run
