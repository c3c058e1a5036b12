"""The launches of the task's call, for a shape and its configuration."""

from typing import Any

import torch

from mxfp4_mm.backends.triton.config import FusedConfig, fused_k_schedule, takes_scaled
from mxfp4_mm.backends.triton.gemm import mxfp4_gemm_kernel, mxfp4_reduce_kernel
from mxfp4_mm.backends.triton.launch import launch, require_recent_triton
from mxfp4_mm.backends.triton.quantize import quantize_shuffled
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem, Run
from mxfp4_mm.shapes import MAX_ELEMENTS, TASK_SHAPES


def bind_fused(problem: Problem, config: FusedConfig) -> Run:
    require_recent_triton()
    (m, n, k), gpu = problem.shape, problem.target.capabilities
    split, trips, unroll = fused_k_schedule(k, config)
    columns = ceil_div(n, config.block_n) * split
    # Offsets are 32 bits wide, and so is HIP's count of the threads in a launch.
    threads = ceil_div(m, config.block_m) * columns * config.num_warps * 64
    if split * m * n > MAX_ELEMENTS or threads >= 2**32:
        raise InputError(f"{problem.shape}: expected larger tiles or a smaller split_k: {config}")
    shared: dict[str, Any] = {
        "FIXED_M": m if problem.shape in TASK_SHAPES else 0,  # others compile once for every M
        "N": n,
        "SPLIT": split,
        "STORE_CACHE": config.store_cache_hint,
    }
    named = shared | {
        "K": k,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "FOLD": config.fold_k,
        "UNROLL": unroll,
        "TRIPS": trips,
        "WAVES": min(config.num_warps, config.fold_k * config.block_n // 32),
        "CHIPLETS": 8 if config.chiplet_order else 1,
        "LOAD_CACHE": config.weight_cache_hint,
        "FP4_CONVERSION": gpu.fp4_conversion,
        "SCALED_MATRIX": takes_scaled(gpu, config.block_m, config.num_warps),
        "IN_FLOAT32": gpu.vendor == "amd",
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }
    if gpu.vendor == "amd":
        named |= {"waves_per_eu": config.waves_per_eu, "matrix_instr_nonkdim": 16}

    def run(a: Any, b: Any, b_scales: Any, *nones: None) -> torch.Tensor:
        m = len(a)
        out, programs = a.new_empty((m, n)), ceil_div(m, config.block_m) * columns
        parts = a.new_empty((split, m, n), dtype=torch.float32) if split > 1 else out
        a, a_scales = quantize_shuffled(a, gpu) if config.quantize_once else (a, None)
        launch(mxfp4_gemm_kernel, programs, a, b, b_scales, parts, m, a_scales, **named)
        if split > 1:
            own = shared | {"SIZE": 256, "num_warps": 1}  # four floats for each lane of one wave
            launch(mxfp4_reduce_kernel, ceil_div(m * n, 256), parts, out, m, **own)
        return out

    return run
