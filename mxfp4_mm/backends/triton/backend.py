"""The Triton kernels in two stages: quantize A, then a tiled FP4 x FP4 GEMM."""

from dataclasses import replace

from mxfp4_mm.backends.base import Backend
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.backends.triton.family import build_triton, task_default, triton_refusal
from mxfp4_mm.errors import InputError
from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.target import Capabilities
from mxfp4_mm.tiles import Tile


def tiled_config(tile: Tile, gpu: Capabilities) -> FusedConfig:
    """What runs in place of aiter's tile. Like aiter's kernels, it does not split K.

    Triton needs powers of two, and operands expanded to bf16 must fit shared memory, so each side
    is rounded down, to 128 at most. 32x128, 64x128 and 128x128 run as they are.
    """
    if min(tile) < 32:
        raise InputError(f"tile: expected at least 32x32, got {tile[0]}x{tile[1]}")
    m, n = (min(1 << side.bit_length() - 1, 128) for side in tile)
    return FusedConfig(m, n, num_warps=4 if gpu.fp4_conversion else 8, quantize_once=True)


class TritonBackend(Backend):
    def refusal(self, problem: Problem) -> str | None:
        return triton_refusal(problem)

    def plan(self, problem: Problem, tile: Tile | None = None) -> tuple[str, Gemm]:
        gpu = problem.target.capabilities
        config = tiled_config(tile, gpu) if tile else task_default(problem)
        _, run = build_triton(problem, replace(config, quantize_once=True))
        return f"{config.block_m}x{config.block_n}" if tile else "own choice", run
