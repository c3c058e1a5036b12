"""Our Triton kernels in two stages: quantize A, then a tiled FP4 x FP4 GEMM."""

from importlib.util import find_spec

import torch

from mxfp4_mm.backends.base import Backend
from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.tiles import Tile


class TritonBackend(Backend):
    def refusal(self, problem: Problem) -> str | None:
        target = problem.target
        if target.kind in ("cpu", "unsupported"):
            return (
                "the triton backend needs a gfx950 GPU or an NVIDIA one from sm_80 on, "
                f"got {target.arch}; MXFP4_BACKEND=torch runs anywhere, slowly"
            )
        if find_spec("triton") is None:
            return "Triton is not installed; GPU builds of torch for Linux include it"
        return None

    def plan(self, problem: Problem, tile: Tile | None = None) -> tuple[str, Gemm]:
        from mxfp4_mm.backends.triton.quantize import triton_quantize
        from mxfp4_mm.backends.triton.two_stage import nearest_triton_tile, triton_gemm

        def run(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
            return triton_gemm(*triton_quantize(a), b_shuffle, b_scale_sh, tile)

        return "{}x{}".format(*nearest_triton_tile(tile)) if tile else "own choice", run
