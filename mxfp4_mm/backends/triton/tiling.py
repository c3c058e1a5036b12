"""What both GEMM kernels share: a configuration's tiles, its split of K, and the sum of that.

The kernels themselves stay apart. Each layout of the weight needs its own loads and its own order
of columns, so they have no line of the loop over K in common. And a bundle holds all that its
kernel can reach, which would add `linear`'s loops to a file whose size the server limits.
"""

from collections.abc import Callable
from typing import Any

import torch

from mxfp4_mm.backends.triton.config import FusedConfig, k_schedule
from mxfp4_mm.backends.triton.gemm import mxfp4_reduce_kernel
from mxfp4_mm.backends.triton.launch import launch, require_recent_triton
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div
from mxfp4_mm.problem import Problem
from mxfp4_mm.shapes import MAX_ELEMENTS


def bind_tiles(
    kernel: Any, problem: Problem, config: FusedConfig, **own: Any
) -> Callable[..., torch.Tensor]:
    """`multiply(out, **pointers)`, which launches `kernel` with its `own` constants."""
    require_recent_triton()
    (m, n, k), gpu, stacked = problem.shape, problem.target.capabilities, problem.operation.stacked
    split, trips, _ = k_schedule(k, config)

    def programs(m: int) -> int:
        """Each weight of a stack may end in a tile that is partly empty."""
        return (ceil_div(m, config.block_m) + min(stacked, m)) * ceil_div(n, config.block_n) * split

    # Offsets are 32 bits wide, and so is HIP's count of the threads in a launch.
    if split * m * n > MAX_ELEMENTS or programs(m) * config.num_warps * 64 >= 2**32:
        raise InputError(f"{problem.shape}: expected larger tiles or a smaller split_k: {config}")
    shared: dict[str, Any] = {"N": n, "SPLIT": split, "STORE_CACHE": config.store_cache_hint}
    # Four floats for each lane of one wave.
    reducing = shared | {"FIXED_M": own.get("FIXED_M", 0), "SIZE": 256, "num_warps": 1}
    named = shared | own
    named |= {
        "K": k,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "TRIPS": trips,
        "CHIPLETS": 8 if config.chiplet_order else 1,
        "LOAD_CACHE": config.weight_cache_hint,
        "FP4_CONVERSION": gpu.fp4_conversion,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }
    if gpu.vendor == "amd":
        named |= {"waves_per_eu": config.waves_per_eu, "matrix_instr_nonkdim": 16}

    def multiply(out: torch.Tensor, **pointers: Any) -> torch.Tensor:
        m = len(out)
        parts = out.new_empty((split, m, n), dtype=torch.float32) if split > 1 else out
        launch(kernel, programs(m), **pointers, out_ptr=parts, m=m, **named)
        if split > 1:
            launch(mxfp4_reduce_kernel, ceil_div(m * n, 256), parts, out, m, **reducing)
        return out

    return multiply
