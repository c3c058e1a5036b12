"""From a shape and its configuration to the launches of the Triton GEMM."""

import torch

from mxfp4_mm.backends.triton.config import FusedConfig, fused_k_schedule
from mxfp4_mm.backends.triton.gemm import mxfp4_gemm_kernel, mxfp4_reduce_kernel
from mxfp4_mm.backends.triton.plan import TRITON_OPTIONS, TritonBuffers, TritonLaunch, TritonPlan
from mxfp4_mm.backends.triton.quantize import describe_quantize
from mxfp4_mm.errors import InputError
from mxfp4_mm.layouts import ceil_div, shuffled_scale_shape
from mxfp4_mm.shapes import MAX_ELEMENTS, TASK_SHAPES, Shape
from mxfp4_mm.target import Capabilities


def _describe_gemm(
    shape: Shape, config: FusedConfig, gpu: Capabilities, a_buffers: TritonBuffers
) -> TritonPlan:
    """The launches that make `out` from B and `a_buffers`: `a`, or `a_q` and `a_scale_sh`."""
    m, n, k = shape
    split, trips, unroll = fused_k_schedule(k, config)
    programs = ceil_div(m, config.block_m) * ceil_div(n, config.block_n) * split
    # Offsets are 32 bits wide, and so is HIP's count of the threads in a launch.
    if split * m * n > MAX_ELEMENTS or programs * config.num_warps * 64 >= 2**32:
        raise InputError(f"shape {shape}: expected larger tiles or a smaller split_k than {config}")

    shared = {
        "m": m,
        "FIXED_M": m if shape in TASK_SHAPES else 0,  # other shapes compile once for every M
        "N": n,
        "SPLIT": split,
        "STORE_CACHE": config.store_cache_hint,
    }
    values = shared | {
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
        "SCALED_MATRIX": gpu.scaled_matrix,
    }
    tensors = {"b_ptr": "b_shuffle", "b_scale_ptr": "b_scale_sh"}
    tensors["out_ptr"] = "parts" if split > 1 else "out"
    if "a" in a_buffers:
        tensors["a_ptr"], values["a_scale_ptr"] = "a", None
    else:
        tensors["a_ptr"], tensors["a_scale_ptr"] = "a_q", "a_scale_sh"
    options = {**TRITON_OPTIONS, "num_warps": config.num_warps, "num_stages": config.num_stages}
    if gpu.vendor == "amd":
        options |= {"waves_per_eu": config.waves_per_eu, "matrix_instr_nonkdim": 16}
    launches = [TritonLaunch(mxfp4_gemm_kernel, programs, tensors, values, options)]
    created: TritonBuffers = {"out": ((m, n), torch.bfloat16)}
    if split > 1:
        created["parts"] = ((split, m, n), torch.float32)
        size = 256  # four floats for each lane of one wave
        launches.append(
            TritonLaunch(
                mxfp4_reduce_kernel,
                ceil_div(m * n, size),
                {"parts_ptr": "parts", "out_ptr": "out"},
                shared | {"SIZE": size},
                {**TRITON_OPTIONS, "num_warps": 1},
            )
        )
    weights: TritonBuffers = {
        "b_shuffle": ((n, k // 2), torch.uint8),
        "b_scale_sh": (shuffled_scale_shape(n, k), torch.uint8),
    }
    return TritonPlan(a_buffers | weights, created, tuple(launches))


def describe_fused(shape: Shape, config: FusedConfig, gpu: Capabilities) -> TritonPlan:
    """The launches that make `out` from `a`, `b_shuffle` and `b_scale_sh`."""
    first = describe_quantize(shape.m, shape.k, gpu)
    if not config.quantize_once:
        return _describe_gemm(shape, config, gpu, first.inputs)
    rest = _describe_gemm(shape, config, gpu, first.created)
    weights = {name: spec for name, spec in rest.inputs.items() if name not in first.created}
    return TritonPlan(
        first.inputs | weights, first.created | rest.created, first.launches + rest.launches
    )
