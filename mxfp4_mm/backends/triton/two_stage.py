"""The tiled FP4 x FP4 GEMM of the two-stage strategies, for A that is already quantized."""

import functools

import torch

from mxfp4_mm.backends.triton.config import FusedConfig, default_fused_config
from mxfp4_mm.backends.triton.launch import describe_gemm
from mxfp4_mm.backends.triton.plan import TritonPlan
from mxfp4_mm.backends.triton.quantize import describe_quantize
from mxfp4_mm.errors import InputError
from mxfp4_mm.shapes import Shape
from mxfp4_mm.target import target_of


def nearest_triton_tile(tile: tuple[int, int]) -> tuple[int, int]:
    """The tile that runs in place of aiter's `(m, n)`.

    Triton needs powers of two, and operands expanded to bf16 must fit 99 KB of shared memory, so
    each side is rounded down, to 128 at most. 32x128, 64x128 and 128x128 run as they are.
    """
    if min(tile) < 32:
        raise InputError(f"tile: expected at least 32x32, got {tile[0]}x{tile[1]}")
    m, n = (min(1 << side.bit_length() - 1, 128) for side in tile)
    return m, n


@functools.lru_cache(maxsize=256)
def describe_tiled_gemm(shape: Shape, tile: tuple[int, int] | None, native: bool) -> TritonPlan:
    """The launches that make `out` from `a_q`, `a_scale_sh`, `b_shuffle` and `b_scale_sh`."""
    if tile is None:
        config = default_fused_config(shape, native)
    else:  # like aiter's kernels, a named tile does not split K
        m, n = nearest_triton_tile(tile)
        config = FusedConfig(m, n, num_warps=4 if native else 8, quantize_once=True)
    return describe_gemm(shape, config, native, describe_quantize(shape.m, shape.k, native).created)


def triton_gemm(
    a_q: torch.Tensor,
    a_scale_sh: torch.Tensor,
    b_shuffle: torch.Tensor,
    b_scale_sh: torch.Tensor,
    tile: tuple[int, int] | None,
) -> torch.Tensor:
    """bf16 `[M, N]` from uint8 operands. `tile` is one of aiter's, or None to choose by shape."""
    shape = Shape(a_q.shape[0], b_shuffle.shape[0], a_q.shape[1] * 2)
    plan = describe_tiled_gemm(shape, tile, target_of(a_q.device).kind == "gfx950")
    return plan.run(a_q, a_scale_sh, b_shuffle, b_scale_sh)["out"]
