"""AMD's aiter on gfx950: its quantizer and its assembly GEMMs."""

from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec

import torch

from mxfp4_mm.backends.aiter_table import aiter_kernel_with_rows, aiter_own_kernel
from mxfp4_mm.backends.base import Backend
from mxfp4_mm.errors import UnsupportedError
from mxfp4_mm.layouts import round_up
from mxfp4_mm.problem import Gemm, Problem
from mxfp4_mm.shapes import Shape
from mxfp4_mm.tiles import ASM_KERNELS, Tile, TileRow, asm_kernel_name, kernel_fault, tile_of_kernel


def aiter_is_installed() -> bool:
    """Whether `aiter` is AMD's library. PyPI has an unrelated one of that name."""
    spec = find_spec("aiter")
    folders = spec.submodule_search_locations if spec else None
    return bool(folders) and PathFinder.find_spec("ops", folders) is not None


def _plan_aiter_kernel(shape: Shape, kernel: str | None) -> tuple[str, Gemm]:
    """Quantize as the task's reference does, then run `kernel`, or aiter's choice if None."""
    import aiter
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility.fp4_utils import e8m0_shuffle

    fp4, e8m0 = aiter.dtypes.fp4x2, aiter.dtypes.fp8_e8m0

    def run(a: torch.Tensor, b_shuffle: torch.Tensor, b_scale_sh: torch.Tensor) -> torch.Tensor:
        # Not get_triton_quant, whose kernel rounds ties the other way at the task's commit.
        packed, scales = dynamic_mxfp4_quant(a)
        a_scale_sh = e8m0_shuffle(scales).view(e8m0)
        operands = packed.view(fp4), b_shuffle.view(fp4), a_scale_sh, b_scale_sh.view(e8m0)
        if kernel is None:
            return aiter.gemm_a4w4(*operands, dtype=torch.bfloat16, bpreshuffle=True)
        out = a.new_empty((round_up(shape.m, 32), shape.n))
        aiter.gemm_a4w4_asm(*operands, out, kernel, bpreshuffle=True, log2_k_split=0)
        return out[: shape.m]

    return "{}x{}".format(*ASM_KERNELS[kernel]) if kernel else "own choice", run


class AiterBackend(Backend):
    def refusal(self, problem: Problem) -> str | None:
        if problem.target.kind != "gfx950":
            return f"the aiter backend needs a gfx950 GPU, got {problem.target.arch}"
        if not aiter_is_installed():
            return "AMD's aiter is not installed; see https://github.com/ROCm/aiter"
        if problem.shape.k % 256:
            return (
                "aiter's kernels read uninitialised padding unless K is a multiple of 256, "
                f"got K = {problem.shape.k}; the fused strategy takes it"
            )
        return None

    def plan(self, problem: Problem, tile: Tile | None = None) -> tuple[str, Gemm]:
        shape = problem.shape
        if tile:
            return _plan_aiter_kernel(shape, asm_kernel_name(tile))
        # aiter's table names tiles that are wrong for some N, and at large M so can its heuristic.
        own = aiter_own_kernel(shape)
        risky = kernel_fault(own, shape.n) if own else shape.m > 256 and shape.n % 256
        return _plan_aiter_kernel(shape, asm_kernel_name((256, 128)) if risky else None)

    def plan_from_table(self, problem: Problem, gaps: Sequence[TileRow]) -> tuple[str, Gemm]:
        kernel = aiter_kernel_with_rows(problem.shape, problem.settings.tile_rows, gaps)
        if kernel == aiter_own_kernel(problem.shape):
            return self.plan(problem)
        if kernel not in ASM_KERNELS:
            raise UnsupportedError(
                f"the row for {problem.shape} names {kernel}, but aiter fixes its choice of "
                "Composable Kernel tiles when it is built; name an assembly kernel"
            )
        return self.plan(problem, tile_of_kernel(kernel))
